import sys

import click

from podlaunch import api
from podlaunch.cli import options, output


@click.command()
@options.run_name
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
@options.workers
@options.as_json
def command(name: str | None, follow: bool, workers: str | None, as_json: bool) -> None:
    """RUN defaults to the latest run. Each line starts with its worker's number, unless you choose a single worker."""
    events = api.logs(name, workers=workers, follow=follow)
    if as_json:
        output.as_json([{"worker": event.worker, "line": event.message} for event in events])
        return
    is_single = bool(workers and workers.isdigit())
    for event in events:
        sys.stdout.write(output.plain(("" if is_single else output.prefix(event.worker or 0)) + event.message) + "\n")
        if follow:
            sys.stdout.flush()
