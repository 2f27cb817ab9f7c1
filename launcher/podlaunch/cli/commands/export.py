import click

from podlaunch import api
from podlaunch.cli import options, output
from podlaunch.progress import size_text


@click.command()
@options.run_name
@click.option("--to", required=True, metavar="PLACE", help="A folder, s3://..., gs://... or hf://OWNER/NAME.")
@click.option("--step", type=click.IntRange(min=1), help="Export this step's checkpoint instead of the final model.")
@click.option("--merge", is_flag=True, help="Merge an adapter into its base model.")
@click.option("--public", is_flag=True, help="Make the Hub repository public. By default it is private.")
@click.option(
    "--overwrite", is_flag=True, help="Allow a destination that is not empty, and replace files of the same name."
)
@options.as_json
def command(name: str | None, to: str, step: int | None, as_json: bool, **choices: bool) -> None:
    """RUN defaults to the latest run. While the run's stack is up, one of its hosts merges and uploads the model."""
    with output.Reporter(stdout_is_taken=True) as reporter:
        export = api.export(name, to, step=step, report=reporter, ask_passphrase=options.ask_passphrase, **choices)
    size = f"{export.files} files, {size_text(export.bytes)}"
    output.result(export, f"The model of run {export.run} is in {export.destination}: {size}.", as_json)
