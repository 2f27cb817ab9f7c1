"""This machine's record of each cloud stack, so that day-to-day commands need neither Pulumi nor the cloud."""

import dataclasses
import re
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from podlaunch import paths
from podlaunch.checklist import Check
from podlaunch.errors import InputError, LaunchError, RefusedError
from podlaunch.providers.registry import cloud_of
from podlaunch.provision import cluster_from_output
from podlaunch.provision.pulumi_stack import PulumiStack
from podlaunch.provision.pulumi_state import Snapshot
from podlaunch.provision.workspace import Workspace
from podlaunch.spec import outputs
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.stackconfig import CloudConfig
from podlaunch_payload import records

# A remote backend is asked again after this long, and whenever a host does not answer.
_TRUSTED_SECONDS = 600
_FILE = "known.json"
_IPV4 = re.compile(r"\d+(\.\d+){3}")


@dataclass(frozen=True)
class CachedStack:
    """What was last read of a stack. It is stored as known.json, so its fields keep their names."""

    workspace: Workspace
    backend: str
    state_mark: str | None = None  # see `Workspace.state_mark`
    checked: float = 0  # when the state was read
    has_resources: bool = False
    output_fields: dict[str, Any] | None = None
    cluster: Cluster | None = None
    problem: str = ""  # why the output gives no cluster
    born: float = 0  # when the newest machine was made
    is_ready: bool = False  # every host has been seen prepared, from this machine
    guards: tuple[Check, ...] = ()  # the last results of `guards.examine` on these hosts
    # Each worker's public and private address, if the provider has changed them since Pulumi made the hosts.
    addresses: tuple[tuple[str, ...], ...] = ()
    # These outlast the stack. `is_unconfirmed` holds until the provider has confirmed that the machines are gone.
    is_unconfirmed: bool = False
    provider_fields: dict[str, Any] | None = None
    instance_ids: tuple[str, ...] = ()
    store: str = ""

    @cached_property
    def output(self) -> outputs.ClusterOutput | None:
        return outputs.ClusterOutput.model_validate(self.output_fields) if self.output_fields else None

    @cached_property
    def provider(self) -> outputs.Provider | None:
        return outputs.Provider.model_validate(self.provider_fields) if self.provider_fields else None

    def require_cluster(self) -> Cluster:
        """Return the stack's hosts, or raise an error that says why it has none."""
        if self.cluster:
            return self.cluster
        stack = self.workspace.stack
        if self.problem:
            raise InputError(self.problem)
        if self.has_resources:
            raise RefusedError(
                f"stack {stack} is only partly up, or its program exports no `cluster`. Finish it with "
                f"`launch up --stack {stack}`, or remove it with `launch down --stack {stack}`."
            )
        raise RefusedError(f"stack {stack} is down. Bring it up with `launch up --stack {stack}`.")

    def cloud_config(self) -> CloudConfig | None:
        """Return the stack's settings, or None if they name no kind of host or cannot be read.

        Hosts that are up take runs without their stack's file, so a broken file is no error here.
        """
        try:
            config = self.workspace.config()
        except InputError:
            return None
        return config if isinstance(config, CloudConfig) else None

    def save(self, **changes: Any) -> "CachedStack":
        """Store the record with these fields changed, and return it."""
        changed = dataclasses.replace(self, **changes)
        records.save(file_in(self.workspace.state_folder), changed)
        return changed


def load(state_folder: Path) -> CachedStack | None:
    return records.load_if_present(CachedStack, file_in(state_folder))


def latest_cluster(cluster: Cluster) -> Cluster:
    """Return the stack's hosts as last seen, which may have replaced these, unless their number has changed."""
    cached = load(Path(cluster.state_folder))
    return cached.cluster if cached and cached.cluster and len(cached.cluster.hosts) == len(cluster.hosts) else cluster


def file_in(state_folder: Path) -> Path:
    return state_folder / _FILE


def cache_dependencies(cached: CachedStack) -> tuple[list[Path], float | None]:
    """Return the files whose change outdates the record, and the time at which it expires, if it does."""
    state = cached.workspace.state_files(cached.backend)
    until = None if state else cached.checked + _TRUSTED_SECONDS
    return [file_in(cached.workspace.state_folder), *state], until


def everything_up(or_unconfirmed: bool = False) -> list[CachedStack]:
    """Return the stacks of every project that were last seen up.

    `or_unconfirmed` adds those whose state is empty, but whose machines may still exist.
    """
    stacks = filter(None, (load(path.parent) for path in sorted(paths.home().glob(f"stacks/*/*/{_FILE}"))))
    return [cached for cached in stacks if cached.has_resources or (or_unconfirmed and cached.is_unconfirmed)]


def current(workspace: Workspace, afresh: bool = False) -> CachedStack:
    """Return the stack's record, read from Pulumi again if it is out of date or with `afresh`.

    A stack stays with the backend that holds its resources, whichever the user logs in to meanwhile.
    """
    before = load(workspace.state_folder)
    cached = dataclasses.replace(before, workspace=workspace) if before else CachedStack(workspace, "")
    if cached.has_resources:
        cached = _up_to_date(cached, afresh)
        if cached.has_resources or cached.backend == workspace.chosen_backend():
            return cached
    backend = workspace.chosen_backend()
    if backend != cached.backend:
        cached = dataclasses.replace(cached, backend=backend, state_mark=None)
    return _up_to_date(cached, afresh)


def read_state(pulumi: PulumiStack) -> tuple[CachedStack, Snapshot]:
    """Read the stack's state from Pulumi, store the record, and return both."""
    workspace = pulumi.workspace
    before = load(workspace.state_folder) or CachedStack(workspace, "")
    mark = workspace.state_mark(pulumi.backend)  # first, so that a change meanwhile shows next time
    snapshot = pulumi.snapshot()
    moved = dataclasses.replace(before, workspace=workspace, backend=pulumi.backend)
    return _store_snapshot(moved, snapshot, mark), snapshot


def _up_to_date(cached: CachedStack, afresh: bool) -> CachedStack:
    """Return the record, read from Pulumi again unless it is known to be up to date."""
    mark = cached.workspace.state_mark(cached.backend)
    if mark == "" and not cached.has_resources:
        return cached  # never made, so nothing is written and Pulumi is not needed
    is_recent = cached.cluster is not None and 0 <= time.time() - cached.checked < _TRUSTED_SECONDS
    if not afresh and (is_recent if mark is None else mark == cached.state_mark):
        return cached
    return read_state(PulumiStack(cached.workspace, cached.backend))[0]


def _store_snapshot(cached: CachedStack, snapshot: Snapshot, mark: str | None) -> CachedStack:
    """Store and return the record as it is after this snapshot of the state."""
    provider = snapshot.provider
    config = cached.cloud_config() if provider else None
    profile = cloud_of(config).profile(config) if config else None
    if provider and profile is not None:  # profiles are each person's own; only the account has to stay the same
        provider = provider.model_copy(update={"profile": profile})
    cached = dataclasses.replace(
        cached,
        checked=time.time(),
        problem="",
        has_resources=not snapshot.is_empty,
        is_unconfirmed=cached.is_unconfirmed or not snapshot.is_empty,
        provider_fields=provider.model_dump() if provider else cached.provider_fields,
    )
    # Pulumi keeps a stack's old outputs when an update fails, or removes only the hosts.
    if snapshot.output is None or (provider and not snapshot.machines):
        return cached.save(state_mark=mark, output_fields=None, cluster=None, is_ready=False)
    if snapshot.born != cached.born:
        cached = dataclasses.replace(cached, addresses=())
    try:
        output = with_addresses(outputs.parse(snapshot.output, cached.workspace.stack), cached.addresses)
        cluster = cluster_from_output.cluster_of(cached.workspace, output, snapshot, cached.cluster)
    except (InputError, LaunchError) as error:  # `down` must work whatever is wrong with the output
        return cached.save(state_mark=None, output_fields=None, cluster=None, is_ready=False, problem=str(error))
    provider = provider or output.provider
    has_same_hosts = identities(cached.cluster) == identities(cluster)
    return cached.save(
        state_mark=mark,
        output_fields=output.model_dump(),
        cluster=dataclasses.replace(cluster, profile=provider.profile if provider else ""),
        born=snapshot.born,
        is_ready=cached.is_ready and has_same_hosts,
        guards=cached.guards if has_same_hosts else (),
        provider_fields=provider.model_dump() if provider else None,
        instance_ids=tuple(host.instance_id for host in output.hosts),
        store=output.store,
    )


def with_addresses(output: outputs.ClusterOutput, addresses: tuple[tuple[str, ...], ...]) -> outputs.ClusterOutput:
    """Return the output with its hosts at these addresses. A host that is reached by a name keeps that name."""
    if len(addresses) != len(output.hosts):
        return output
    hosts = []
    for host, (public, private) in zip(output.hosts, addresses, strict=True):
        changes = {}
        if private and _IPV4.fullmatch(host.private_address):
            changes["private_address"] = private
        if private and _IPV4.fullmatch(host.address) and host.address not in (public, private):
            changes["address"] = private if host.address == host.private_address else public or private
        hosts.append(host.model_copy(update=changes))
    return output.model_copy(update={"hosts": hosts})


def identities(cluster: Cluster | None) -> list[str]:
    """Return the hosts' instance ids, which change whenever a host is replaced."""
    return [host.instance_id for host in cluster.hosts] if cluster else []
