from typing import Any

import click

from podlaunch import api
from podlaunch.cli import options, output, transfers


@click.command()
@click.argument("source")
@click.argument("destination", default=".")
@options.stack
@options.workers
@options.as_json
def command(as_json: bool, **arguments: Any) -> int:
    """A relative SOURCE starts at each host's home folder. With several hosts, the copy from worker K goes into
    DESTINATION/worker-K/.
    """
    with output.Reporter(as_json) as reporter:
        results = api.pull(**arguments, report=reporter, ask_passphrase=options.ask_passphrase)
    return transfers.show(results, as_json)
