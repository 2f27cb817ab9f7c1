"""The hosts that a rehearsal runs on, and the folder that it works in."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from podlaunch import engines, paths
from podlaunch.errors import InputError, LaunchError, RefusedError, StoreError
from podlaunch.localhosts import cluster as local
from podlaunch.provision import adopted
from podlaunch.runs import controller_process, record
from podlaunch.runs.results import follow, removal
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch.ssh.session import Session
from podlaunch_payload.helper import files, locks
from podlaunch_payload.train import strategy

NAME = "rehearsal"


def _linux_dependency(job: Job) -> str | None:
    """Return the part of a job that runs only on Linux, if there is one."""
    if dependency := engines.find(job.engine).linux_dependency:
        return dependency
    config = job.train.strategy.config() if job.train and job.train.strategy else {}
    return "offloading to NVMe" if "async_io" in (*strategy.ops_for(config), *job.ops) else None


def hosts_for(job: Job, target: Cluster, borrowed: str | None, folder: Path) -> Cluster:
    """Return the hosts that stand in for `target`: local ones, or those of the adopted stack named `borrowed`.

    There are two ranks if the target has several, and they are on two hosts if the target has several hosts.
    """
    hosts = min(2, len(target.hosts))
    ranks = 2 if sum(host.slots for host in target.hosts) > 1 else 1
    if borrowed is None:
        cluster = local.describe(NAME, folder, hosts, ranks // hosts)
    elif borrowed in adopted.names():
        stack = adopted.describe(borrowed)
        used = [dataclasses.replace(host, slots=ranks // min(hosts, len(stack.hosts))) for host in stack.hosts[:hosts]]
        cluster = dataclasses.replace(stack, hosts=used, device_name="")
    else:
        raise InputError(f"--on {borrowed}: that is not an adopted stack. `launch adopt` makes one of your own hosts.")
    if (dependency := _linux_dependency(job)) and not cluster.platform.startswith("linux"):
        raise RefusedError(
            f"{dependency} runs only on Linux, and this is {cluster.platform}. Adopt a Linux host with "
            "`launch adopt`, and name it with --on."
        )
    return cluster


@contextlib.contextmanager
def working_folder(session: Session) -> Iterator[Path]:
    """Yield a new folder, whose name is also the name of the rehearsal's run.

    Both are removed afterwards. The leftovers of a rehearsal that was killed are removed by the next one.
    """
    home = paths.home() / "rehearsals"
    for lock in home.glob("*.lock"):
        if (held := locks.acquire(lock, wait=False)) is not None:
            with contextlib.suppress(LaunchError, InputError, StoreError):
                _clean_up(session, lock.with_suffix(""))
            os.close(held)
    folder = home / f"{NAME}-{secrets.token_hex(3)}"
    with locks.holding(folder.with_suffix(".lock")):
        try:
            folder.mkdir(mode=0o700)
            yield folder
        finally:
            with Session() as own:  # Ctrl-C closes the caller's session
                _clean_up(own, folder)


def _clean_up(session: Session, folder: Path) -> None:
    """Stop and remove a rehearsal's run, its local hosts and its folder."""
    if folder.name in record.run_names():
        run = record.find_run(folder.name)
        if not (progress := run.progress()).is_final:
            run.request_stop(progress.attempt.number, force=True)
            for _ in follow.until_final(run):
                pass
        with controller_process.exclusive(run, "Stop it."):
            removal.remove(session, run)
    session.disconnect(str(folder))
    local.down(local.describe(NAME, folder, 1, 1))
    files.remove(folder)
    files.remove(folder.with_suffix(".lock"))
