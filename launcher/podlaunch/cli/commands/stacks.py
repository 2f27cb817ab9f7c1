import time

import click

from podlaunch import api
from podlaunch.cli import options, output


@click.command()
@options.as_json
def command(as_json: bool) -> None:
    """The list has this project's stacks, the bundled stacks and the adopted stacks. If a stack's hosts have shut
    themselves down, the command removes the rest of that stack.
    """
    with output.Reporter(stdout_is_taken=True) as reporter:
        stacks = api.list_stacks(report=reporter)
    if as_json:
        output.as_json(stacks)
        return
    rows = [
        (
            stack.name,
            stack.kind,
            _state(stack),
            len(stack.hosts),
            stack.device or stack.accelerator,
            f"{stack.price_per_hour:,.2f}" if stack.price_per_hour else "-",
            time.strftime("%b %d %H:%M", time.localtime(stack.since)) if stack.since else "",
            f"{stack.cost:,.2f}" if stack.cost else "",
        )
        for stack in stacks
    ]
    output.table(("STACK", "KIND", "STATE", "HOSTS", "DEVICES", "$/HOUR", "SINCE", "$ SO FAR"), rows)


def _state(stack: api.StackStatus) -> str:
    if not stack.up:
        return "down"
    return "up, UNGUARDED" if stack.guarded is False else "up"
