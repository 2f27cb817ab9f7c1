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


def needs_linux(job: Job) -> str | None:
    if dependency := engines.find(job.engine).linux_dependency:
        return dependency
    config = job.train.strategy.config() if job.train and job.train.strategy else {}
    return "offloading to NVMe" if "async_io" in (*strategy.ops_for(config), *job.ops) else None


def hosts_for(job: Job, target: Cluster, borrowed: str | None, folder: Path) -> Cluster:
    """Two ranks where the target has several: on two hosts if it has several of those."""
    hosts = min(2, len(target.hosts))
    ranks = 2 if sum(host.slots for host in target.hosts) > 1 else 1
    if borrowed is None:
        cluster = local.describe(NAME, folder, hosts, ranks // hosts)
    elif borrowed in adopted.names():
        found = adopted.describe(borrowed)
        used = [dataclasses.replace(host, slots=ranks // min(hosts, len(found.hosts))) for host in found.hosts[:hosts]]
        cluster = dataclasses.replace(found, hosts=used, device_name="")
    else:
        raise InputError(f"--on {borrowed}: that is not an adopted stack. `launch adopt` makes one of your own hosts.")
    if (need := needs_linux(job)) and not cluster.platform.startswith("linux"):
        raise RefusedError(
            f"{need} runs only on Linux, and this is {cluster.platform}. Adopt a Linux host with `launch adopt`, and "
            "name it with --on."
        )
    return cluster


@contextlib.contextmanager
def working_folder(session: Session) -> Iterator[Path]:
    """Yields a new folder, whose name is that of the rehearsal's run too.

    Afterwards nothing of either is left. What a killed rehearsal left is cleared by the next.
    """
    home = paths.home() / "rehearsals"
    for lock in home.glob("*.lock"):
        if (held := locks.acquire(lock, wait=False)) is not None:
            with contextlib.suppress(LaunchError, InputError, StoreError):
                _strike(session, lock.with_suffix(""))
            os.close(held)
    folder = home / f"{NAME}-{secrets.token_hex(3)}"
    with locks.holding(folder.with_suffix(".lock")):
        try:
            folder.mkdir(mode=0o700)
            yield folder
        finally:
            with Session() as own:  # Ctrl-C closes the other
                _strike(own, folder)


def _strike(session: Session, folder: Path) -> None:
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
