"""Hosts that the cloud may take away: hearing of it, making sure of it, and making them anew."""

import time
from collections.abc import Callable

from podlaunch import daemons
from podlaunch.errors import RefusedError
from podlaunch.progress import Event, Report
from podlaunch.providers.failures import CloudError
from podlaunch.providers.registry import cloud_of, kind_of
from podlaunch.provision import bringup, diagnosis, pulumi_source, stacks, state_cache
from podlaunch.provision.capacity import Room
from podlaunch.provision.state_cache import CachedStack
from podlaunch.spec import outputs
from podlaunch.spec.cluster import Cluster
from podlaunch.ssh.session import Session
from podlaunch_payload.store.access import Metadata

# How long to try for capacity: not long while other hosts bill for nothing, and are about to end themselves.
_SECONDS_BESIDE_SURVIVORS, _SECONDS_ALONE = 1200, 24 * 3600
# A host that has just ended can still count against the quota. A refusal that outlasts this is taken to be meant.
_LINGERING_SECONDS = 1200
_PASSING = ("capacity", "network", "busy")
_LINGERING = ("quota", "propagation")


def is_spot(cluster: Cluster) -> bool:
    known = stacks.known_of(cluster)
    config = known.cloud_config() if known else None
    return config is not None and kind_of(config).is_spot(config)


def metadata_of(cluster: Cluster) -> Metadata | None:
    """Only of hosts that Pulumi has made, in a cloud that it names."""
    known, url = stacks.known_of(cluster), outputs.metadata_url()
    return Metadata(cloud_of(known.provider).metadata_name, url) if url and known and known.provider else None


def loss(cluster: Cluster) -> str:
    """What the provider says of hosts that will not answer again. Empty if none, or if it cannot be asked."""
    known = stacks.known_of(cluster)
    return "; ".join(diagnosis.lost_machines(known)) if known else ""


def can_ask(cluster: Cluster) -> bool:
    try:
        if known := stacks.known_of(cluster):
            diagnosis.existing_machines(known)
    except CloudError as error:
        return error.cause != "network"
    return True


def has_survivors(known: CachedStack) -> bool:
    """Return whether some hosts still run, or may. A TPU goes as a whole."""
    if not (known.provider and kind_of(known.provider).has_separate_hosts):
        return False
    try:
        machines = diagnosis.existing_machines(known)
    except CloudError as error:
        if error.cause not in _PASSING:
            raise
        return True
    return any(machine.state in ("starting", "running") for machine in machines)


def replace(session: Session, cluster: Cluster, report: Report) -> None:
    """The user agreed to these hosts when the run began, and to no others."""
    known = stacks.known_of(cluster)
    assert known

    def agree(_: object) -> None:
        if not state_cache.current(known.workspace).has_resources:
            raise RefusedError(f"stack {cluster.stack} has been taken down, so its hosts are not made anew.")
        if _shape(pulumi_source.planned(known.workspace, None)) != _shape(cluster) or not is_spot(cluster):
            raise RefusedError(f"{known.workspace.stack_file} now names other hosts, so they are not made unasked.")

    agree(None)  # and again once the stack is locked
    session.disconnect(cluster.state_folder)
    deadline = time.monotonic() + (_SECONDS_BESIDE_SURVIVORS if has_survivors(known) else _SECONDS_ALONE)
    room = Room()
    _keep_trying(
        lambda: bringup.bring_up(session, known.workspace, bringup.Choices(), agree, report, room), deadline, report
    )


def _keep_trying(attempt: Callable[[], object], deadline: float, report: Report) -> None:
    """Repeat the attempt while it fails with errors that pass."""
    lingering_until: float | None = None
    while True:
        try:
            attempt()
            return
        except CloudError as error:
            now = time.monotonic()
            lingering_until = (lingering_until or now + _LINGERING_SECONDS) if error.cause in _LINGERING else None
            if error.cause not in (*_PASSING, *_LINGERING) or now > min(deadline, lingering_until or deadline):
                raise
            report(Event("detail", str(error).splitlines()[0]))
        seconds = daemons.seconds_setting("LAUNCH_RETRY_SECONDS", 60)
        report(Event("phase", f"Trying again in {seconds:g} s"))
        time.sleep(seconds)


def _shape(cluster: Cluster) -> tuple[str, list[int]]:
    return cluster.device_name, [host.slots for host in cluster.hosts]
