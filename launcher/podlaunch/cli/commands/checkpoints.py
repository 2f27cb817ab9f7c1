import click

from podlaunch import api
from podlaunch.cli import options, output
from podlaunch.progress import size_text


@click.command()
@options.run_name
@click.option("--verify", is_flag=True, help="Hash every file again.")
@options.as_json
def command(name: str | None, verify: bool, as_json: bool) -> int:
    """A checkpoint is committed once every host's part of it is whole in the store."""
    with output.Reporter(stdout_is_taken=True) as reporter:
        found = api.checkpoints(name, verify=verify, report=reporter)
    if as_json:
        output.as_json(found)
    elif found:
        rows = [(each.step, size_text(each.bytes), each.attempt, each.path) for each in found]
        output.table(("STEP", "SIZE", "ATTEMPT", "FOLDER"), rows)
    else:
        output.line("No checkpoint is committed.")
    damaged = [checkpoint for checkpoint in found if checkpoint.damaged]
    for checkpoint in damaged:
        output.error(f"checkpoint {checkpoint.step}: {checkpoint.damaged} fails its hash. A resume passes over it.")
    return 1 if damaged else 0
