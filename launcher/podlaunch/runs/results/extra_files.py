"""Fetches the files that a job wrote into its own folder and that were too large to collect automatically."""

import dataclasses

from podlaunch.progress import Event
from podlaunch.provision import stacks
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import Attempt, RunRecord
from podlaunch.ssh.remote import Remote, remotes
from podlaunch.ssh.session import Session
from podlaunch.ssh.transfer import download, list_files
from podlaunch_payload.helper import files, filesystem


def fetch(run: RunRecord, session: Session) -> None:
    """Copy those files from the hosts into the run's `output/`. The caller holds the run's lock."""
    progress, cluster = run.progress(), Definition.load(run.folder).cluster
    for attempt in progress.attempts:
        if attempt.left_on:
            hosts = remotes(session, stacks.wake(cluster)) if stacks.is_up(cluster) else []
            _fetch_attempt(run, attempt, [remote for remote in hosts if remote.worker in attempt.left_on])
            attempt.left_on = []
            run.save(progress)


def _fetch_attempt(run: RunRecord, attempt: Attempt, hosts: list[Remote]) -> None:
    target = run.results / "output"
    lost = set(attempt.left_on)
    folders = [run.folder_on(remote, attempt.number).left_behind for remote in hosts]
    for remote, folder in zip(hosts, folders, strict=True):
        if not remote.call(filesystem.kind_of, path=str(folder)):
            continue
        lost.remove(remote.worker)
        entries, source_paths = [], {}
        for entry in list_files(remote, folder):
            # As in the rest of the output, a file that differs from the one in its place goes under `worker-K/`.
            is_taken = (place := files.below(target, entry.path)).exists() and not files.holds(place, entry)
            path = f"worker-{remote.worker}/{entry.path}" if is_taken else entry.path
            entries.append(dataclasses.replace(entry, path=path))
            source_paths[path] = entry.path
        download(remote, folder, entries, target, "the job's files", run.report, source_paths, durable=True)
    # Only now, so that a `collect` that is cut off finds all of them again.
    for remote, folder in zip(hosts, folders, strict=True):
        remote.call(filesystem.remove, folder=str(folder.parent), patterns=[folder.name])
    for worker in sorted(lost):
        run.report(Event("warning", f"the files that attempt {attempt.number} left on worker {worker} are gone"))
