import click

from podlaunch import api
from podlaunch.cli import options, output
from podlaunch.progress import size_text


@click.command()
@options.run_name
@click.option("--verify", is_flag=True, help="Check every file against its recorded hash.")
@options.as_json
def command(name: str | None, verify: bool, as_json: bool) -> int:
    """RUN defaults to the latest run. A checkpoint is committed once the run's store (its folder or bucket) has all the
    files of every host. A run resumes only from a committed checkpoint.
    """
    with output.Reporter(stdout_is_taken=True) as reporter:
        checkpoints = api.checkpoints(name, verify=verify, report=reporter)
    if as_json:
        output.as_json(checkpoints)
    elif checkpoints:
        _show(checkpoints)
    else:
        output.line("No checkpoint is committed.")
    damaged = [checkpoint for checkpoint in checkpoints if checkpoint.damaged]
    for checkpoint in damaged:
        output.error(
            f"checkpoint {checkpoint.step}: {checkpoint.damaged} fails its hash. `launch resume` skips this checkpoint."
        )
    return 1 if damaged else 0


def _show(checkpoints: list[api.Checkpoint]) -> None:
    columns: dict[str, list[object]] = {"STEP": [checkpoint.step for checkpoint in checkpoints]}
    if any(checkpoint.stage > 1 for checkpoint in checkpoints):
        columns["STAGE"] = [f"{checkpoint.stage}, step {checkpoint.stage_step}" for checkpoint in checkpoints]
    if any(checkpoint.best for checkpoint in checkpoints):
        columns["BEST"] = ["best" if checkpoint.best else "" for checkpoint in checkpoints]
    if any(checkpoint.saved_as for checkpoint in checkpoints):
        columns["SAVED AS"] = [", ".join(checkpoint.saved_as) for checkpoint in checkpoints]
    columns["SIZE"] = [size_text(checkpoint.bytes) for checkpoint in checkpoints]
    columns["ATTEMPT"] = [checkpoint.attempt for checkpoint in checkpoints]
    columns["FOLDER"] = [checkpoint.path for checkpoint in checkpoints]
    output.table(tuple(columns), list(zip(*columns.values(), strict=True)))
