"""Deletes a run: from its store, from the hosts that are up, and from this machine."""

import contextlib
import os
import threading

from podlaunch.errors import InputError, LaunchError, StoreError
from podlaunch.provision import stacks
from podlaunch.runs import forced_stop, relocation
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.results import takeover
from podlaunch.runs.results.takeover import StoredRun
from podlaunch.runs.storage import staged_inputs
from podlaunch.ssh.remote import CallOptions, Remote, remotes, try_each
from podlaunch.ssh.session import Session
from podlaunch_payload import records
from podlaunch_payload.helper import files, filesystem
from podlaunch_payload.store import commits
from podlaunch_payload.store.base import Store

# With force, how long a host has to delete the run's files, and the bucket to answer.
_HOST_SECONDS, _BUCKET_SECONDS = 60, 30


def remove(session: Session, run: RunRecord, force: bool = False) -> list[str]:
    """Delete the run, and return a sentence for each place where some of it may be left.

    The record goes last, so that a removal that is cut short can be run again. With `force` it goes even if the bucket
    cannot be emptied.
    """
    left = _remove_from_hosts(session, run, force)  # first, since they may still be uploading
    try:
        if force and run.bucket:
            _require_an_answer(run.bucket)
        if run.bucket and _is_ours(run.bucket, run):
            if force and _may_be_live_elsewhere(run.bucket, run):
                left.append("Another machine's attempt, which may still be running and writing to the bucket.")
            _empty(run.bucket)
            _remove_unused_inputs(run, Definition.load(run.folder))
    except (LaunchError, InputError, OSError) as error:
        if not force:
            raise
        left.append(f"{run.header.bucket}, or the inputs staged beside it: {error}")
    left += _remove_from_this_machine(run)
    files.remove(run.folder)
    return left


def _remove_from_hosts(session: Session, run: RunRecord, force: bool) -> list[str]:
    def remove_from(remote: Remote) -> None:
        runs, within = str(remote.host.folders.runs), _HOST_SECONDS if force else None
        remote.call_with(CallOptions(within=within), filesystem.remove, folder=runs, patterns=[run.header.run_id])

    if not run.header.state_folder:
        return []  # it has only run on another machine's stack
    try:
        cluster = forced_stop.cluster_of(run)
        # Local hosts that have gone idle count as down, and still have their disks.
        has_local_disks = cluster.is_this_machine and any(os.path.exists(host.scratch) for host in cluster.hosts)
        if not (has_local_disks or stacks.is_up(cluster)):
            return []
        progress = run.progress()
        is_unconfirmed = ("unreachable" in progress.hosts or not progress.is_final) and not progress.attempt.collected
        problems = [problem for problem in forced_stop.end_job(run, progress) if problem] if is_unconfirmed else []
        outcomes = try_each(remotes(session, stacks.wake(cluster)), remove_from)
    except (LaunchError, InputError, OSError) as error:
        return [f"Its files on the hosts of stack {run.header.stack}, and any job of it that still runs there: {error}"]
    left = [f"Its job, which may still be running: {problem}" for problem in dict.fromkeys(problems)]
    return left + [f"Its files on a host: {outcome}" for outcome in outcomes if outcome]


def _remove_from_this_machine(run: RunRecord) -> list[str]:
    is_in_place, left = relocation.is_in_place(run), []
    doomed = [run.results] if is_in_place else []
    if not run.mirror.root.is_relative_to(run.results):
        with contextlib.suppress(records.RecordError):
            doomed += [run.mirror.root] if run.header.bucket or _is_ours(run.mirror, run) else []
        if run.mirror.root not in doomed:
            left.append(f"Its store, which was not found at {run.mirror.root}.")
    if not is_in_place:
        left.append(f"Its results, if they were moved: they were not found at {run.results}.")
    for folder in doomed:
        # `files.remove` gives a folder a hidden name first, and passes over what it may not delete.
        hidden = set(folder.parent.glob(f".*{files.PARTIAL_SUFFIX}"))
        files.remove(folder)
        remains = {folder, *folder.parent.glob(f".*{files.PARTIAL_SUFFIX}")} - hidden
        left += [f"{path}, which could not be emptied. Check its owner." for path in remains if path.exists()]
    return left


def _require_an_answer(store: Store) -> None:
    """Raise StoreError if the bucket is silent. Its own retries would go on for minutes."""

    def ask() -> None:
        with contextlib.suppress(OSError):  # a refusal is an answer, and the next request gets it again
            store.read("run.json")

    (asking := threading.Thread(target=ask, daemon=True)).start()
    asking.join(_BUCKET_SECONDS)
    if asking.is_alive():
        raise StoreError(f"it did not answer within {_BUCKET_SECONDS} s")


def _may_be_live_elsewhere(store: Store, run: RunRecord) -> bool:
    return any(
        claim.claimant != run.claimant and commits.read_outcome(store, claim.attempt, 0) is None
        for claim in commits.claims(store)[-1:]
    )


def _is_ours(store: Store, run: RunRecord) -> bool:
    raw = store.read("run.json")
    return bool(raw) and records.decode(StoredRun, raw or b"", store.where("run.json")).run_id == run.header.run_id


def _empty(store: Store) -> None:
    for step in commits.steps(store):
        commits.delete_step(store, step)
    for name in sorted(store.children(), key=lambda name: name == "run.json"):
        store.delete(name)


def _remove_unused_inputs(run: RunRecord, stored: Definition) -> None:
    """A run that is starting, and is missed here, gets them over SSH."""
    from podlaunch.providers import buckets

    root = buckets.open_store(staged_inputs.root_of(run), run.header.profile)
    unused = {bundle.digest for bundle in stored.cargo.values()}
    for name in root.children() if unused else ():
        if raw := root.read(key := f"{name}/{takeover.DEFINITION}"):
            unused -= {bundle.digest for bundle in records.decode(Definition, raw, root.where(key)).cargo.values()}
    for digest in unused:
        root.delete(f"{staged_inputs.STAGED}/{digest}")
