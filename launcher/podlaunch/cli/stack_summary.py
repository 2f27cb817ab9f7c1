"""Prints a stack that is ready, for `up` and `adopt`."""

from podlaunch import api
from podlaunch.cli import output


def show(stack: api.StackStatus, as_json: bool) -> None:
    if as_json:
        output.as_json(stack)
        return
    price = f"${stack.price_per_hour:,.2f} an hour" if stack.price_per_hour else ""
    traits = ", ".join(filter(None, [stack.device or stack.accelerator, stack.zone, price]))
    output.line(f"Stack {stack.name} is ready ({traits}).")
    if stack.guarded is not False and (idle := output.idle_text(stack.idle_minutes)):
        output.line(f"{idle[0].upper()}{idle[1:]}.")
    rows = [
        (host.worker, host.host, host.address, host.private_address, host.slots, host.scratch) for host in stack.hosts
    ]
    output.table(("WORKER", "HOST", "ADDRESS", "PRIVATE ADDRESS", "SLOTS", "SCRATCH"), rows)
    if stack.guarded is False:
        _show_unguarded(stack)


def _show_unguarded(stack: api.StackStatus) -> None:
    """Print what the hosts lack permission to do. This comes last, where it does not scroll away."""
    failed = {check.name for check in stack.guards if check.status == "failed"}
    output.line("")
    if "self-delete" in failed:
        command = f"`launch down --stack {stack.name}`"
        output.line(f"UNGUARDED: the hosts cannot end themselves. They bill until you run {command}.")
    if "bucket" in failed:
        output.line("UNGUARDED: the hosts cannot write to the bucket by themselves.")
    output.line("An unattended run on this stack needs --allow-unguarded.")
