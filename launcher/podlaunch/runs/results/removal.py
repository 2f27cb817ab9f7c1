"""Deletes a run: from its store, from the hosts that are up, and from this machine."""

import contextlib
import os

from podlaunch.errors import InputError, LaunchError
from podlaunch.provision import stacks
from podlaunch.runs import forced_stop, relocation
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage.table import storage_of
from podlaunch.ssh.remote import CallOptions, Remote, remotes, try_each
from podlaunch.ssh.session import Session
from podlaunch_payload import records
from podlaunch_payload.helper import files, filesystem

_HOST_SECONDS = 60  # with force, how long a host has to delete the run's files


def remove(session: Session, run: RunRecord, force: bool = False) -> list[str]:
    """Delete the run, and return a sentence for each place where some of it may be left.

    The record goes last, so that a removal that is cut short can be run again. With `force` it goes even if the bucket
    cannot be emptied.
    """
    leftovers = _remove_from_hosts(session, run, force)  # first, since they may still be uploading
    try:
        storage_of(run).remove(force, leftovers.append)
    except (LaunchError, InputError, OSError) as error:
        if not force:
            raise
        leftovers.append(f"{run.header.bucket}, or the inputs staged beside it: {error}")
    leftovers += _remove_from_this_machine(run)
    files.remove(run.folder)
    return leftovers


def _remove_from_hosts(session: Session, run: RunRecord, force: bool) -> list[str]:
    """Delete the run's files from its hosts, if they are up, and return what may be left."""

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
        errors = try_each(remotes(session, stacks.wake(cluster)), remove_from)
    except (LaunchError, InputError, OSError) as error:
        return [f"Its files on the hosts of stack {run.header.stack}, and any job of it that still runs there: {error}"]
    leftovers = [f"Its job, which may still be running: {problem}" for problem in dict.fromkeys(problems)]
    return leftovers + [f"Its files on a host: {error}" for error in errors if error]


def _remove_from_this_machine(run: RunRecord) -> list[str]:
    """Delete the run's results and its folder store, and return what may be left."""
    is_in_place, leftovers = relocation.is_in_place(run), []
    folders = [run.results] if is_in_place else []
    if not run.mirror.root.is_relative_to(run.results):
        with contextlib.suppress(records.RecordError):
            if storage_of(run).owns_mirror():
                folders.append(run.mirror.root)
        if run.mirror.root not in folders:
            leftovers.append(f"Its store, which was not found at {run.mirror.root}.")
    if not is_in_place:
        leftovers.append(f"Its results, if they were moved: they were not found at {run.results}.")
    for folder in folders:
        # `files.remove` gives a folder a hidden name first, and passes over what it may not delete.
        hidden = set(folder.parent.glob(f".*{files.PARTIAL_SUFFIX}"))
        files.remove(folder)
        remains = {folder, *folder.parent.glob(f".*{files.PARTIAL_SUFFIX}")} - hidden
        leftovers += [f"{path}, which could not be emptied. Check its owner." for path in remains if path.exists()]
    return leftovers
