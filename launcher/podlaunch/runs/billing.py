"""Tells the user what a cloud stack that has been left up is costing."""

from podlaunch.progress import hosts_text
from podlaunch.provision import guards
from podlaunch.provision.state_cache import CachedStack
from podlaunch.spec.offer import price_text


def notice(cached: CachedStack) -> str:
    """Say what is billing, at what price, for how long, and which command ends it."""
    stack, cluster = cached.workspace.stack, cached.cluster
    command = f"`launch down --stack {stack}` ends it."
    if cluster is None:
        return f"Stack {stack} is partly up, and may bill. {command}"
    hosts = hosts_text(len(cluster.hosts))
    if cluster.device_name:
        hosts += f" ({cluster.device_name})"
    proofs = [check for check in cached.guards if check.name == guards.SELF_DELETE]
    can_end = any(check.status == "passed" for check in proofs) and not guards.failures(proofs)
    if cluster.idle_minutes and can_end:
        until = f"until it has been idle for {cluster.idle_minutes:g} minutes"
    else:
        until = "until it is taken down"
    price = price_text(cluster.price_per_hour or None)
    return f"Stack {stack} is still up, and bills: {hosts} at {price}, {until}. {command}"


def without_notice(message: str, added_notice: str, stack: str) -> str:
    """Return a run's message without the notice that was added to it."""
    lines = message.split("\n")
    if added_notice:
        return "\n".join(line for line in lines if line != added_notice)
    # Earlier releases did not store the notice apart. This must keep matching their wording.
    return "\n".join(line for line in lines if not line.endswith(f"`launch down --stack {stack}` ends it."))
