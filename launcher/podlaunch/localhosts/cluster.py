"""Describes, starts and stops the hosts of a stack on this machine."""

import contextlib
import dataclasses
import getpass
import hashlib
import os
import signal
from pathlib import Path

from podlaunch import daemons, paths
from podlaunch.errors import UnreachableError
from podlaunch.localhosts.folder import ADDRESS, Listening, LocalHostFolder
from podlaunch.spec.cluster import Cluster, Host, Route
from podlaunch_payload import records
from podlaunch_payload.helper import facts, files, locks

KIND = "local"
_START_SECONDS = 60


def describe(stack: str, state_folder: Path, hosts: int, slots: int) -> Cluster:
    """Return the cluster without ports and host keys, which it has only once `wake` has started it."""
    return Cluster(
        stack=stack,
        kind=KIND,
        state_folder=str(state_folder),
        hosts=[_host(_folder(state_folder, worker), f"{stack}-{worker}", slots) for worker in range(hosts)],
        platform=facts.platform_name(),
        is_this_machine=True,
    )


def wake(cluster: Cluster) -> Cluster:
    """Start the servers that are not running, and return the cluster with their ports and host keys."""
    folders = [_folder(Path(cluster.state_folder), worker) for worker in cluster.workers()]
    with locks.holding(Path(cluster.state_folder) / "hosts.lock"):
        servers = _start(folders)
    return dataclasses.replace(cluster, hosts=list(map(_with_server, servers, cluster.hosts)))


def is_up(cluster: Cluster) -> bool:
    return any(map(_is_running, _existing_folders(cluster)))


def down(cluster: Cluster) -> None:
    """Stop the servers, and delete the hosts' folders."""
    with locks.holding(Path(cluster.state_folder) / "hosts.lock"):
        for folder in _existing_folders(cluster):
            _stop(folder)
            files.remove(folder.root)


def _folder(state_folder: Path, worker: int) -> LocalHostFolder:
    return LocalHostFolder(state_folder / f"host-{worker}")


def _existing_folders(cluster: Cluster) -> list[LocalHostFolder]:
    """Return the folder of every host on disk, including hosts that the stack file no longer lists."""
    return [LocalHostFolder(path) for path in Path(cluster.state_folder).glob("host-*")]


def _host(folder: LocalHostFolder, name: str, slots: int) -> Host:
    key = str(folder.login_key)
    return Host(
        name=name,
        instance_id="",
        route=Route(ADDRESS, 0, getpass.getuser(), (key,), identities_only=True, identity_agent=""),
        private_address=ADDRESS,
        machine=KIND,
        scratch=str(folder.scratch),
        # Shared, so that an environment is built once for this machine and not once a host.
        cache=str(paths.cache()),
        slots=slots,
    )


def _with_server(server: Listening, host: Host) -> Host:
    return dataclasses.replace(
        host,
        instance_id=hashlib.sha256(server.host_key.encode()).hexdigest()[:16],
        route=dataclasses.replace(host.route, port=server.port),
        host_key=server.host_key,
    )


def _is_running(folder: LocalHostFolder) -> bool:
    return locks.is_held(folder.lock)


def _start(folders: list[LocalHostFolder]) -> list[Listening]:
    """Start a server for each folder that has none, and wait for all. The caller holds the stack's lock."""
    for folder in folders:
        if not _is_running(folder):
            folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = locks.acquire(folder.lock)
            assert lock is not None
            files.remove(folder.listening)
            # The server inherits the lock, so it counts as running from this moment.
            daemons.spawn("podlaunch.localhosts.server", folder.root, folder.log, daemons.bare_environment(), lock)
            os.close(lock)
    return [_await_listening(folder) for folder in folders]


def _stop(folder: LocalHostFolder) -> None:
    if _is_running(folder):
        with contextlib.suppress(ProcessLookupError):
            os.kill(_await_listening(folder).pid, signal.SIGKILL)
        daemons.wait_until(lambda: not _is_running(folder), _START_SECONDS)


def _await_listening(folder: LocalHostFolder) -> Listening:
    daemons.wait_until(lambda: folder.listening.exists() or not _is_running(folder), _START_SECONDS)
    if not folder.listening.exists():
        raise UnreachableError(f"a local host did not start. The reason is in {folder.log}.")
    return records.load(Listening, folder.listening)
