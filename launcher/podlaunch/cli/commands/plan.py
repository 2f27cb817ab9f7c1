import click

from podlaunch import api
from podlaunch.cli import completing, options, output, plans

DOES_NOT_FIT, CANNOT_BE_SIZED = 1, 2


@click.command()
@options.job
@click.option(
    "--stack",
    "-s",
    envvar="LAUNCH_STACK",
    shell_complete=completing.stacks,
    help="The stack's name. Without it, all stacks are compared.",
)
@options.overrides
@options.as_json
def command(job: str | None, stack: str | None, overrides: tuple[str, ...], as_json: bool) -> int:
    """It reads the model's config and a sample of the data, and touches no host. It exits with 1 if the job does not
    fit, or without --stack if it fits none."""
    if stack:
        found = [api.plan(job, stack, overrides=overrides)]
        output.as_json(found[0]) if as_json else plans.show(found[0])
    else:
        found = api.compare(job, overrides=overrides)
        output.as_json(found) if as_json else plans.show_all(found)
    if uncounted := next((each for each in found if each.model and each.fits is None and not each.memory), None):
        output.error(
            f"{uncounted.reasons[0]}, so its memory is not estimated. `launch run` runs the job as written. "
            "For an estimate, plan an unquantized model of the same size with --set train.model=NAME."
        )
        return CANNOT_BE_SIZED
    return DOES_NOT_FIT if all(each.fits is False for each in found) else 0
