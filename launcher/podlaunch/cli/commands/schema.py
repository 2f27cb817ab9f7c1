import click

from podlaunch import api
from podlaunch.cli import output


@click.command()
def command() -> None:
    """`launch init` saves this schema beside the job file, where editors use it to check and complete keys."""
    output.as_json(api.job_schema())
