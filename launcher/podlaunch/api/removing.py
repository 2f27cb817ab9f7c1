"""Deletes runs."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

from podlaunch.errors import LaunchError, RefusedError
from podlaunch.progress import ignore
from podlaunch.runs import controller_process, forced_stop, record_repair, relocation
from podlaunch.runs.chains import dependents
from podlaunch.runs.record import RunRecord
from podlaunch.runs.results import removal, takeover
from podlaunch.ssh.session import AskPassphrase, Session
from podlaunch_payload.helper import files
from podlaunch_payload.locations import is_url


@dataclass(frozen=True)
class Removal:
    """A run that is to be deleted, or has been.

    `places` are where its checkpoints and results are. `left` says what may remain after the removal.
    `warnings` name the later runs that need its model, and say what they lose.
    """

    name: str
    places: list[str]
    left: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def remove(
    name: str,
    *,
    force: bool = False,
    confirm: Callable[[Removal], None] | None = None,
    ask_passphrase: AskPassphrase | None = None,
) -> Removal:
    """Delete a run that has ended, with its checkpoints and results, and free its name.

    Args:
        name: The run's name, or the URL of its store.
        force: Stop a live run first, and forget the run even if some of it cannot be deleted.
        confirm: Called with what will be deleted. It can raise to cancel.
        ask_passphrase: Asks the user for the passphrase of a locked SSH key.
    """
    if force:
        return _remove_by_force(name, confirm or (lambda _: None), ask_passphrase)
    run = takeover.find(name, ignore)
    with (
        controller_process.exclusive(run, f"End it first, with `launch stop {run.name}`."),
        Session(ask_passphrase) as session,
    ):
        if not relocation.is_in_place(run) and not relocation.is_deleted(run) and not run.header.is_rehearsal:
            raise RefusedError(f"{relocation.lost_message(run)}. To forget the run and leave them, add --force.")
        if takeover.import_attempts(run):
            raise RefusedError(
                f"another machine's attempt of run {run.name} has stored no outcome, and may be live. "
                "Have it stopped there, or add --force."
            )
        planned = _planned_removal(run, asks_store=True)
        if confirm:
            confirm(planned)
        return dataclasses.replace(planned, left=removal.remove(session, run))


def _remove_by_force(name: str, confirm: Callable[[Removal], None], ask_passphrase: AskPassphrase | None) -> Removal:
    try:
        run = takeover.find(name, ignore) if is_url(name) else record_repair.find_run(name)
    except record_repair.UnrepairableError as error:
        planned = Removal(error.folder.name, [str(error.folder)])
        confirm(planned)
        files.remove(error.folder)
        left = "Its record was damaged, so its results, its store and its hosts are untouched. Its job may be running."
        return dataclasses.replace(planned, left=[left])
    relocation.follow(run)
    planned = _planned_removal(run, asks_store=False)  # the store may not answer
    confirm(planned)
    controller_process.wake_daemons(run)
    if not run.progress().is_final:
        with contextlib.suppress(LaunchError):  # the stop could not be recorded, as on a full disk
            forced_stop.stop(run)
    with controller_process.holding_by_force(run), Session(ask_passphrase) as session:
        relocation.merge_old_path(run)
        return dataclasses.replace(planned, left=removal.remove(session, run, force=True))


def _planned_removal(run: RunRecord, asks_store: bool) -> Removal:
    outside = [] if run.mirror.root.is_relative_to(run.results) else [str(run.mirror.root)]
    places = list(filter(None, [run.header.bucket, *outside, str(run.results)]))
    return Removal(run.name, places, warnings=dependents.of_run(run, asks_store))
