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
        _show(found)
    else:
        output.line("No checkpoint is committed.")
    damaged = [checkpoint for checkpoint in found if checkpoint.damaged]
    for checkpoint in damaged:
        output.error(f"checkpoint {checkpoint.step}: {checkpoint.damaged} fails its hash. A resume passes over it.")
    return 1 if damaged else 0


def _show(found: list[api.Checkpoint]) -> None:
    columns: dict[str, list[object]] = {"STEP": [each.step for each in found]}
    if any(each.stage > 1 for each in found):
        columns["STAGE"] = [f"{each.stage}, step {each.stage_step}" for each in found]
    if any(each.best for each in found):
        columns["BEST"] = ["best" if each.best else "" for each in found]
    columns["SIZE"] = [size_text(each.bytes) for each in found]
    columns["ATTEMPT"] = [each.attempt for each in found]
    columns["FOLDER"] = [each.path for each in found]
    output.table(tuple(columns), list(zip(*columns.values(), strict=True)))
