import click

from podlaunch import api
from podlaunch.cli import options, output, watching


@click.command()
@options.run_name
@options.as_json
def command(name: str | None, as_json: bool) -> int:
    """RUN defaults to the latest run. The exit code is the one that `launch run` would have had. Ctrl-C stops watching,
    and the run continues.
    """
    run = api.status(name)
    with output.Reporter(as_json, since=run.created) as reporter:
        return watching.watch(run, reporter, False, as_json)
