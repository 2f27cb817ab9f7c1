"""What this machine knows of a cloud stack, so that day-to-day commands need neither Pulumi nor the cloud."""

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
from podlaunch.provision.pulumi_stack import Engine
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
    workspace: Workspace
    backend: str
    state_mark: str | None = None
    checked: float = 0
    has_resources: bool = False
    output_fields: dict[str, Any] | None = None
    cluster: Cluster | None = None
    problem: str = ""  # why the output gives no cluster
    born: float = 0
    is_ready: bool = False  # every host has been seen prepared, from this machine
    guards: tuple[Check, ...] = ()  # what these hosts last proved that they can do by themselves
    # Each worker's public and private address, if the provider has changed them since Pulumi made the hosts.
    addresses: tuple[tuple[str, ...], ...] = ()
    # These outlast the stack: the first until the provider has confirmed that its machines are gone.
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
        changed = dataclasses.replace(self, **changes)
        records.save(file_in(self.workspace.state_folder), changed)
        return changed


def load(state_folder: Path) -> CachedStack | None:
    return records.load_if_present(CachedStack, file_in(state_folder))


def latest_cluster(cluster: Cluster) -> Cluster:
    """Return the stack's hosts as last seen, which may have replaced these, unless their number has changed."""
    known = load(Path(cluster.state_folder))
    return known.cluster if known and known.cluster and len(known.cluster.hosts) == len(cluster.hosts) else cluster


def file_in(state_folder: Path) -> Path:
    return state_folder / _FILE


def grounds_of(known: CachedStack) -> tuple[list[Path], float | None]:
    """The files whose change would outdate it, and the time that will."""
    state = known.workspace.state_files(known.backend)
    until = None if state else known.checked + _TRUSTED_SECONDS
    return [file_in(known.workspace.state_folder), *state], until


def everything_up(or_unconfirmed: bool = False) -> list[CachedStack]:
    """Of every project, as last seen. An unconfirmed stack's state is empty, but its machines may still exist."""
    found = [load(path.parent) for path in sorted(paths.home().glob(f"stacks/*/*/{_FILE}"))]
    return [known for known in found if known and (known.has_resources or (or_unconfirmed and known.is_unconfirmed))]


def current(workspace: Workspace, afresh: bool = False) -> CachedStack:
    """A stack stays with the backend that holds its resources, whichever the user logs in to meanwhile."""
    before = load(workspace.state_folder)
    known = dataclasses.replace(before, workspace=workspace) if before else CachedStack(workspace, "")
    if known.has_resources:
        known = _checked(known, afresh)
        if known.has_resources or known.backend == workspace.chosen_backend():
            return known
    backend = workspace.chosen_backend()
    if backend != known.backend:
        known = dataclasses.replace(known, backend=backend, state_mark=None)
    return _checked(known, afresh)


def learn(engine: Engine) -> tuple[CachedStack, Snapshot]:
    """Read the state, and remember it."""
    workspace = engine.workspace
    before = load(workspace.state_folder) or CachedStack(workspace, "")
    mark = workspace.state_mark(engine.backend)  # first, so that a change meanwhile shows next time
    snapshot = engine.snapshot()
    moved = dataclasses.replace(before, workspace=workspace, backend=engine.backend)
    return _updated(moved, snapshot, mark), snapshot


def _checked(known: CachedStack, afresh: bool) -> CachedStack:
    mark = known.workspace.state_mark(known.backend)
    if mark == "" and not known.has_resources:
        return known  # never made, so nothing is written and Pulumi is not needed
    is_recent = known.cluster is not None and 0 <= time.time() - known.checked < _TRUSTED_SECONDS
    if not afresh and (is_recent if mark is None else mark == known.state_mark):
        return known
    return learn(Engine(known.workspace, known.backend))[0]


def _updated(known: CachedStack, snapshot: Snapshot, mark: str | None) -> CachedStack:
    provider = snapshot.provider
    config = known.cloud_config() if provider else None
    profile = cloud_of(config).profile(config) if config else None
    if provider and profile is not None:  # profiles are each person's own; only the account has to stay the same
        provider = provider.model_copy(update={"profile": profile})
    known = dataclasses.replace(
        known,
        checked=time.time(),
        problem="",
        has_resources=not snapshot.is_empty,
        is_unconfirmed=known.is_unconfirmed or not snapshot.is_empty,
        provider_fields=provider.model_dump() if provider else known.provider_fields,
    )
    # Pulumi keeps a stack's old outputs when an update fails, or removes only the hosts.
    if snapshot.output is None or (provider and not snapshot.machines):
        return known.save(state_mark=mark, output_fields=None, cluster=None, is_ready=False)
    if snapshot.born != known.born:
        known = dataclasses.replace(known, addresses=())
    try:
        output = with_addresses(outputs.parse(snapshot.output, known.workspace.stack), known.addresses)
        cluster = cluster_from_output.cluster_of(known.workspace, output, snapshot, known.cluster)
    except (InputError, LaunchError) as error:  # `down` must work whatever is wrong with the output
        return known.save(state_mark=None, output_fields=None, cluster=None, is_ready=False, problem=str(error))
    provider = provider or output.provider
    has_same_hosts = identities(known.cluster) == identities(cluster)
    return known.save(
        state_mark=mark,
        output_fields=output.model_dump(),
        cluster=dataclasses.replace(cluster, profile=provider.profile if provider else ""),
        born=snapshot.born,
        is_ready=known.is_ready and has_same_hosts,
        guards=known.guards if has_same_hosts else (),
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
    return [host.instance_id for host in cluster.hosts] if cluster else []
