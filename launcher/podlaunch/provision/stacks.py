"""Finds stacks by name. A kind of host is one module and one entry in `_KINDS`."""

import contextlib
import os
from pathlib import Path
from typing import Protocol

from podlaunch import paths
from podlaunch.errors import InputError, LaunchError, nearest
from podlaunch.localhosts import cluster as local
from podlaunch.progress import Report
from podlaunch.provision import adopted, pulumi_source, ready, state_cache
from podlaunch.provision.workspace import Workspace
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.stack import PROJECT_FILE, read_project, stack_files
from podlaunch.spec.stackconfig import LocalConfig
from podlaunch.ssh.session import Session


class Kind(Protocol):
    def wake(self, cluster: Cluster, /) -> Cluster: ...
    def is_up(self, cluster: Cluster, /) -> bool: ...


_KINDS: dict[str, Kind] = {
    local.KIND: local,
    adopted.KIND: adopted,
    **dict.fromkeys(pulumi_source.KINDS, pulumi_source),
}


def defined_in_files() -> dict[str, Path]:
    """A project's own stacks come before the bundled ones. Like Pulumi, this works from inside `stacks/` too."""
    own = Path() if Path.cwd().name == "stacks" and Path("Pulumi.yaml").exists() else Path("stacks")
    bundled = {name: path for name, path in stack_files(paths.bundled("stacks")).items() if name not in adopted.names()}
    return bundled | stack_files(own)


def names() -> list[str]:
    """A cloud stack that is up is listed from any folder: as PROJECT/NAME, where its name alone means another."""
    here = {*defined_in_files(), *adopted.names()}
    own_folders = {_in_files(name).state_folder for name in defined_in_files()}
    elsewhere = [known.workspace for known in state_cache.everything_up()]
    here |= {f"{each.project}/{each.stack}" for each in elsewhere if each.state_folder not in own_folders}
    return sorted(here, key=lambda name: (name != local.KIND, "/" in name, name))


def cloud_workspace(name: str) -> Workspace | None:
    """None for a local or adopted stack. While cloud resources exist, what the stack's file says does not matter."""
    if name not in defined_in_files():
        for known in state_cache.everything_up(or_unconfirmed=True):
            if name == f"{known.workspace.project}/{known.workspace.stack}":
                return known.workspace
        if name in adopted.names():
            return None
        raise InputError(f"there is no stack '{name}'. {nearest(name, names())} `launch adopt` adds hosts of your own.")
    workspace = _in_files(name)
    before = state_cache.load(workspace.state_folder)
    is_in_a_cloud = (before and (before.has_resources or before.is_unconfirmed)) or workspace.config().kind != "local"
    return workspace if is_in_a_cloud else None


def describe(name: str, cached: bool = False) -> Cluster:
    """Touches no host. With `cached`, no remote backend is asked about a stack that was last seen down."""
    workspace = cloud_workspace(name)
    if workspace:
        before = state_cache.load(workspace.state_folder)
        known = before if cached else state_cache.current(workspace)
        if cached and ((before and before.has_resources) or workspace.state_mark(workspace.chosen_backend())):
            with contextlib.suppress(LaunchError, InputError):
                known = state_cache.current(workspace)
        return (known and known.cluster) or pulumi_source.planned(workspace, known)
    if name not in defined_in_files():
        return adopted.describe(name)
    workspace = _in_files(name)
    config = workspace.config()
    assert isinstance(config, LocalConfig)
    return local.describe(name, workspace.state_folder, config.hosts, config.slots)


def own_recipe(name: str) -> str | None:
    workspace = cloud_workspace(name)
    with contextlib.suppress(InputError):
        return getattr(workspace.config(), "recipe", None) if workspace else None
    return None


def wake(cluster: Cluster) -> Cluster:
    """The cluster as it can be reached now. Local hosts are started; no cloud host is ever made."""
    return _KINDS[cluster.kind].wake(cluster)


def is_up(cluster: Cluster) -> bool:
    return _KINDS[cluster.kind].is_up(cluster)


def known_of(cluster: Cluster) -> state_cache.CachedStack | None:
    """None for a stack that is in no cloud, or has never been up."""
    return state_cache.load(Path(cluster.state_folder)) if cluster.kind in pulumi_source.KINDS else None


def connect(session: Session, cluster: Cluster, report: Report, for_a_run: bool) -> Cluster:
    """As `wake`, but a cloud stack that is down is refused, and one that is starting is waited for."""
    if cluster.kind not in pulumi_source.KINDS:
        return wake(cluster)
    known = known_of(cluster) or state_cache.CachedStack(Workspace(cluster.stack, "", ""), "")
    return (ready.for_a_run if for_a_run else ready.for_commands)(session, known, report)


def grounds_of(name: str, cluster: Cluster) -> tuple[list[Path], float | None]:
    """The files on which it rests that `name` means this connected cluster, and until when if they all stay."""
    named = [
        Path(folder, file)
        for folder in (".", "stacks", paths.bundled("stacks"))
        for file in (PROJECT_FILE, f"Pulumi.{name}.yaml")
    ]
    named.append(adopted.state_folder(name) / "cluster.json")
    if cluster.kind not in pulumi_source.KINDS:
        return [*named, state_cache.file_in(Path(cluster.state_folder))], None
    known = known_of(cluster)
    if not (known and known.is_ready and name in defined_in_files()):
        return named, 0
    own, until = state_cache.grounds_of(known)
    return named + own, until


def _in_files(name: str) -> Workspace:
    folder = defined_in_files()[name].parent
    return Workspace(name, read_project(folder).name, os.path.abspath(folder))
