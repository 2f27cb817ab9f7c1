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
    help="The stack to plan for. Without this option, all stacks are compared.",
)
@options.overrides
@options.as_json
def command(job: str | None, stack: str | None, overrides: tuple[str, ...], as_json: bool) -> int:
    """JOB is a job file or the name of a bundled recipe, and defaults to ./launch.yaml. The command reads the model's
    config and a sample of the data, and contacts no host. It exits with 1 if the job does not fit the stack or, without
    --stack, fits no stack.
    """
    stack_plans = [api.plan(job, stack, overrides=overrides)] if stack else api.compare(job, overrides=overrides)
    if as_json:
        output.as_json(stack_plans[0] if stack else stack_plans)
    elif stack:
        plans.show(stack_plans[0])
    else:
        plans.show_all(stack_plans)
    uncounted = next((plan for plan in stack_plans if plan.model and plan.fits is None and not plan.memory), None)
    if uncounted:
        output.error(
            f"{uncounted.reasons[0]}, so its memory is not estimated. `launch run` runs the job as written. "
            "For an estimate, plan an unquantized model of the same size with --set train.model=NAME."
        )
        return CANNOT_BE_SIZED
    return DOES_NOT_FIT if all(plan.fits is False for plan in stack_plans) else 0
