import click

from podlaunch import api
from podlaunch.cli import options, output


@click.command()
@options.run_name
@click.option("--checkpoints", is_flag=True, help="Also download the checkpoints from the run's bucket.")
@options.as_json
def command(name: str | None, checkpoints: bool, as_json: bool) -> None:
    """RUN defaults to the latest run. A run normally collects its results by itself. Use this command for a large model
    that stayed in a bucket, for a host that was unreachable when the run ended, or for results that you deleted.
    """
    with output.Reporter(as_json) as reporter:
        run = api.collect(name, checkpoints=checkpoints, report=reporter, ask_passphrase=options.ask_passphrase)
    output.result(run, f"The results of {run.name} are in {run.results}.", as_json)
