import functools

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
@options.force_fit
@options.detach
@options.down_after
@options.allow_unguarded
@options.webhook
@options.retry_until_up
@options.yes
@options.as_json
def command(
    name: str | None,
    step: int | None,
    stack: str | None,
    overrides: tuple[str, ...],
    sync: bool,
    force: bool,
    detach: bool,
    down: bool,
    allow_unguarded: bool,
    webhook: str | None,
    retry_until_up: bool,
    yes: bool,
    as_json: bool,
) -> int:
    """RUN defaults to the latest run. By default the run continues from its newest checkpoint, with the same code,
    settings and environment as before. Any change must be compatible with the checkpoint.
    """
    if step is not None:
        steps = [checkpoint.step for checkpoint in api.checkpoints(name)]
        if (step == 0 or step in steps) and (later := [str(other) for other in steps if other > step]):
            options.confirm(f"This abandons the checkpoints of steps {', '.join(later)}. Go on?", yes)
    with output.Reporter(as_json) as reporter:
        start = functools.partial(
            api.resume,
            name,
            step=step,
            stack=stack,
            overrides=overrides,
            sync=sync,
            force=force,
            down=down,
            webhook=webhook,
            confirm=cloud_prompts.asker(reporter, yes),
            retry_until_up=retry_until_up,
            allow_unguarded=allow_unguarded,
            ask=cloud_prompts.questioner(reporter, is_unattended=yes or detach),
            report=reporter,
            ask_passphrase=options.ask_passphrase,
        )
        started = cloud_prompts.with_pulumi(start, yes)
        return watching.watch(started, reporter, detach, as_json, yes)
