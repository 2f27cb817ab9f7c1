"""Takes a cloud stack down: the provider ends its machines, Pulumi removes the rest, and the provider confirms it."""

import contextlib
import time

from podlaunch import daemons
from podlaunch.errors import InputError, LaunchError
from podlaunch.progress import Event, Report
from podlaunch.providers.base import Machine
from podlaunch.providers.failures import CloudError
from podlaunch.providers.registry import kind_of
from podlaunch.provision import diagnosis, state_cache, state_repair
from podlaunch.provision.pulumi_stack import Engine
from podlaunch.provision.pulumi_state import Snapshot
from podlaunch.provision.state_cache import CachedStack
from podlaunch.provision.workspace import Workspace
from podlaunch.spec.outputs import Provider

# How Pulumi fails when it is missing, or its state is locked, damaged or out of reach.
_FAILURES = (LaunchError, InputError, OSError)


def check_possible(known: CachedStack) -> None:
    """Before a run that is to take its stack down, when nobody may be watching any more."""
    Engine(known.workspace, known.backend).check_passphrase()
    diagnosis.existing_machines(known)


def last_known(workspace: Workspace) -> CachedStack:
    """Read the stack's state. If Pulumi cannot, return this machine's record, which is enough to end the hosts."""
    try:
        return state_cache.current(workspace, afresh=True)
    except _FAILURES:
        known = state_cache.load(workspace.state_folder)
        if known and known.provider and known.is_unconfirmed:
            return known  # `take_down` meets the same error, and raises it once the hosts have ended
        raise


def take_down(workspace: Workspace, report: Report, unlock: bool = False, only_without_hosts: bool = False) -> bool:
    """True if the provider has confirmed that the machines are gone, and False if the stack names no provider."""
    with state_repair.exclusive(workspace, report):
        if only_without_hosts:
            # From the state as it is now, since a colleague may have made new hosts.
            known, snapshot = state_cache.learn(state_repair.open_engine(workspace, report))
            if snapshot.pending or diagnosis.existing_machines(known):
                return False
        return destroy(workspace, report, unlock)


def destroy(workspace: Workspace, report: Report, unlock: bool = False) -> bool:
    """As `take_down`, for a caller that already has the stack to itself."""
    try:
        engine, snapshot = _end_machines_and_open(workspace, report, unlock)
        if snapshot.pending:
            snapshot = state_repair.settle(engine, report).snapshot
        if snapshot.resources:
            report(Event("phase", f"Taking stack {workspace.stack} down"))
            state_repair.forget_ended_spot_hosts(engine, snapshot.machines)
            engine.destroy()
        known, _ = state_cache.learn(engine)
        if known.provider and known.is_unconfirmed:
            _see_out(known, known.provider, report)
    except (LaunchError, InputError) as error:
        error.args = (f"{error}\n{what_is_left(workspace)} Run `launch down --stack {workspace.stack}` again.",)
        raise
    known.save(is_unconfirmed=False)
    return known.provider is not None


def what_is_left(workspace: Workspace) -> str:
    """Say which of the stack's machines the provider still lists."""
    with contextlib.suppress(*_FAILURES):
        known = last_known(workspace)
        if known.provider:
            if left := diagnosis.existing_machines(known):
                return f"Still there, and perhaps billing: {', '.join(map(str, left))}."
            return "The provider confirms that no host is left."
    return "Hosts may still exist, and bill."


def _end_machines_and_open(workspace: Workspace, report: Report, unlock: bool) -> tuple[Engine, Snapshot]:
    """End the machines whether or not Pulumi can open the stack. If it cannot, raise its error afterwards."""
    try:
        engine = state_repair.open_engine(workspace, report, unlock)
        known, snapshot = state_cache.learn(engine)
    except _FAILURES:
        if remembered := state_cache.load(workspace.state_folder):
            _end_machines(remembered, Snapshot(), report)
        raise
    _end_machines(known, snapshot, report)
    return engine, snapshot


def _end_machines(known: CachedStack, snapshot: Snapshot, report: Report) -> None:
    """A program of the user's own may export hosts that it did not make, and those are left alone."""
    if not (known.provider and known.is_unconfirmed):
        return
    machines = diagnosis.existing_machines(known)
    if not known.provider.name:
        machines = [machine for machine in machines if machine.id in {each["id"] for each in snapshot.machines}]
    state_repair.end(known.provider, machines, snapshot, report)


def _see_out(known: CachedStack, provider: Provider, report: Report) -> None:
    """Pulumi's word is not enough: a state can be lost, and a provider can give up on a deletion."""
    left: list[Machine] = diagnosis.existing_machines(known)
    if left and provider.name:
        report(Event("phase", f"Deleting what Pulumi has left: {', '.join(map(str, left))}"))
        kind_of(provider).remove(provider, left)
    deadline = time.monotonic() + daemons.seconds_setting("LAUNCH_GONE_SECONDS", 300)
    while left and (left := diagnosis.existing_machines(known)):
        if time.monotonic() > deadline:
            raise CloudError(f"the hosts of stack {known.workspace.stack} were deleted, but have not gone.", "other")
        time.sleep(2)
