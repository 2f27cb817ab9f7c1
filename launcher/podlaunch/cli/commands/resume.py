from typing import Any

import click

from podlaunch import api
from podlaunch.cli import cloud_prompts, completing, options, output, watching


@click.command()
@options.run_name
@click.option(
    "--step",
    type=click.IntRange(min=0),
    help="Resume from this step's checkpoint, and abandon later ones. 0 starts over.",
)
@click.option(
    "--stack",
    "-s",
    callback=options.remember_stack,
    shell_complete=completing.stacks,
    help="Move the run to this stack, with the hosts that the stack has now.",
)
@options.overrides
@click.option("--sync", is_flag=True, help="Use the job file and the code as they are now.")
@options.for_starting
def command(detach: bool, yes: bool, as_json: bool, **arguments: Any) -> int:
    """RUN defaults to the latest run. By default the run continues from its newest checkpoint, with the same code,
    settings and environment as before. Any change must be compatible with the checkpoint.
    """
    if (step := arguments["step"]) is not None:
        steps = [checkpoint.step for checkpoint in api.checkpoints(arguments["name"])]
        if (step == 0 or step in steps) and (later := [str(other) for other in steps if other > step]):
            options.confirm(f"This abandons the checkpoints of steps {', '.join(later)}. Go on?", yes)
    with output.Reporter(as_json) as reporter:
        started = cloud_prompts.start_run(api.resume, arguments, reporter, yes, detach)
        return watching.watch(started, reporter, detach, as_json, yes)
