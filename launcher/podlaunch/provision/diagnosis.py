"""Finds out why a cloud stack's hosts do not answer: old outputs, lost machines, a new address or an unknown key."""

import contextlib
from dataclasses import dataclass, field

from podlaunch.errors import InputError, LaunchError
from podlaunch.providers import client_identity
from podlaunch.providers.base import Machine
from podlaunch.providers.registry import kind_of
from podlaunch.provision import addresses, cluster_from_output, state_cache
from podlaunch.provision.state_cache import CachedStack


@dataclass(frozen=True)
class Diagnosis:
    """Why hosts do not answer. `new_address` is this machine's address, if the firewall does not admit it."""

    findings: list[str] = field(default_factory=list)
    new_address: str | None = None


def diagnose(before: CachedStack) -> Diagnosis:
    """Find out why the hosts do not answer, by the stack's state, its provider and this machine's key and address."""
    stack, cached = before.workspace.stack, before
    with contextlib.suppress(LaunchError, InputError):
        cached = addresses.refresh(state_cache.current(before.workspace, afresh=True))
    if cached.cluster is None:
        return Diagnosis([f"Stack {stack} has been taken down." if before.cluster else f"Stack {stack} is not up."])
    if before.cluster and [h.route for h in before.cluster.hosts] != [h.route for h in cached.cluster.hosts]:
        return Diagnosis([f"Stack {stack} has changed since it was last read, and is now up to date. Try again."])
    if lost := lost_machines(cached):
        return Diagnosis([f"The provider says that {'; '.join(lost)}. `launch up --stack {stack}` replaces it."])
    if node_in_maintenance(cached):
        return Diagnosis([f"The provider says that stack {stack} is in maintenance, which can take hours."])
    locked_out = exclusion(cached)
    if locked_out.findings:
        return locked_out
    try:
        existing_machines(cached)
    except (LaunchError, InputError) as error:  # so the checks above have shown nothing
        return Diagnosis([f"The provider cannot be asked what has become of the hosts: {error}"])
    if cached.is_ready:
        return Diagnosis()
    return Diagnosis([f"The hosts may still be starting. `launch up --stack {stack}` waits for them."])


def exclusion(cached: CachedStack) -> Diagnosis:
    """Find out whether this machine is locked out of the hosts, by its key or by its address."""
    output, stack = cached.output, cached.workspace.stack
    if output is None:
        return Diagnosis()
    key_files = cluster_from_output.identity_files(cached.workspace, output)
    own_keys = {client_identity.public_key(), *map(cluster_from_output.public_half, key_files)}
    if output.public_keys and not output.identity_file and not own_keys & {*output.public_keys}:
        return Diagnosis([f"The hosts do not have this machine's key. `launch up --stack {stack}` adds it."])
    with contextlib.suppress(LaunchError, ValueError):
        address = client_identity.public_address() if output.ssh_ranges else None
        if address and not client_identity.is_admitted(address, output.ssh_ranges):
            finding = f"Your address is now {address}, and the firewall admits {', '.join(output.ssh_ranges)}."
            command, config = f"`launch up --stack {stack} --firewall-only`", cached.cloud_config()
            if config and config.ssh_ranges:
                return Diagnosis([f"{finding} Add it to podlaunch:ssh_ranges, then run {command}."])
            return Diagnosis([f"{finding} {command} lets you in, and changes nothing else."], address)
    return Diagnosis()


def existing_machines(cached: CachedStack) -> list[Machine]:
    """Ask the provider which of the stack's machines exist. Returns none if the stack names no provider."""
    return kind_of(cached.provider).machines(cached.provider, cached.instance_ids) if cached.provider else []


def lost_machines(cached: CachedStack) -> list[str]:
    """Describe each machine that has stopped or is gone. Returns nothing if the provider cannot be asked."""
    if cached.provider is None:
        return []
    try:
        machines = existing_machines(cached)
    except (LaunchError, InputError):
        return []
    listed = {machine.id for machine in machines}
    expected = kind_of(cached.provider).machine_ids(cached.provider, cached.instance_ids)
    unusable = [str(machine) for machine in machines if machine.state in ("stopped", "dead")]
    return [*unusable, *(f"{name} no longer exists" for name in expected if name not in listed)]


def node_in_maintenance(cached: CachedStack | None) -> Machine | None:
    """Return the stack's TPU if the provider says that it is in maintenance. None if the provider cannot be asked."""
    if not (cached and cached.provider and kind_of(cached.provider).returns_from_maintenance):
        return None
    try:
        return next((machine for machine in existing_machines(cached) if machine.is_in_maintenance), None)
    except (LaunchError, InputError):
        return None
