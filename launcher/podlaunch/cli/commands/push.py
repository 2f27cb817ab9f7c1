from typing import Any

import click

from podlaunch import api
from podlaunch.cli import options, output, transfers


@click.command()
@click.argument("source", type=click.Path(readable=False))
@click.argument("destination", default=".")
@options.stack
@options.workers
@click.option(
    "--as-code", is_flag=True, help="Skip the files that `launch run` skips: ignored files, .git, .env and runs/."
)
@options.as_json
def command(as_json: bool, **arguments: Any) -> int:
    """A relative DESTINATION starts at each host's home folder. DESTINATION is the path of the copy or, if it ends in a
    slash, the folder to put the copy in. Only files that differ are sent, and nothing is deleted.
    """
    with output.Reporter(as_json) as reporter:
        results = api.push(**arguments, report=reporter, ask_passphrase=options.ask_passphrase)
    return transfers.show(results, as_json)
