"""Ends an attempt on one host: its processes, its results and its final status. It also works after the agent died."""

import contextlib
import os
import time
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent import hardlinks, marks, named_saves, processes, results, sealing
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.modelcheck import ModelError
from podlaunch_payload.agent.protocol import Ending, HostAssignment, Status
from podlaunch_payload.helper import files


def publish(folder: AttemptFolder, status: Status) -> None:
    """Write the status for the controller. On a full disk, free the reserved space to do so."""
    if not folder.order.exists():
        return  # the attempt's folder was removed, and writing would create a part of it again
    try:
        # While checkpoints are being written, waiting for the disk would delay noticing a failure.
        records.save(folder.status, status, durable=status.ended)
    except OSError:
        files.remove(folder.reserve)
        records.save(folder.status, status)


def end_processes(assignment: HostAssignment, status: Status) -> None:
    """End every process of the job, and add a warning about any that survive."""
    if survivors := processes.end_all(assignment.marker):
        status.warnings.append(
            f"processes {survivors} survived SIGKILL; they are stuck in a driver, or belong to another user"
        )


def seal_results(folder: AttemptFolder, assignment: HostAssignment, status: Status) -> None:
    """Gather and check the results, and mark the status as ended."""
    assert status.ending
    succeeded = status.ending.outcome == "succeeded"
    left_out = _classify_checkpoints(folder, status, succeeded, bool(assignment.pattern))
    files.remove(folder.reserve)
    # Offloaded state, tokenized data and copies of another host's files are not results.
    files.remove(folder.swap)
    files.remove(folder.extended_model)
    files.remove(folder.rows)
    for copy in hardlinks.unchanged_copies(folder):
        files.remove(copy)
    _end_last_metrics_line(folder)
    status.ungathered = ""
    try:
        saves, not_kept = named_saves.files_by_save(folder), named_saves.files_not_kept(folder, assignment.keep)
        status.warnings += results.gather(folder, assignment.outputs, left_out, saves, not_kept if succeeded else None)
        status.unmatched_outputs = results.unmatched(folder, assignment.outputs)
        status.has_left_files = folder.left_behind.exists()
        sealing.seal(folder, folder.results, assignment)
        if succeeded:
            results.check(folder)
    except ModelError as error:
        status.ending = Ending("failed", "model", time.time(), f"the saved model is unsound: {error}", code=error.code)
    except OSError as error:
        # The results are still on the disk, and a later `end` tries again.
        status.ungathered = str(error)
    status.ended = True
    publish(folder, status)


def _end_last_metrics_line(folder: AttemptFolder) -> None:
    """Add the newline that a script may have left out. The controller takes only whole lines."""
    with contextlib.suppress(OSError), folder.metrics.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":
            file.write(b"\n")


def _classify_checkpoints(folder: AttemptFolder, status: Status, succeeded: bool, has_pattern: bool) -> set[Path]:
    """Record which checkpoint folders were staged, and return the paths to leave out of the output.

    Those are the files that were staged, and a save that was interrupted.
    """
    survey = marks.survey(folder, has_pattern)
    status.spent_steps = {
        str(path.relative_to(folder.root)): step
        for path, step in (survey.staged | named_saves.spent_paths(folder)).items()
        if path.is_relative_to(folder.root)
    }
    status.spent = sorted(status.spent_steps)
    left_out, problems = {*survey.staged, *survey.staged_files}, survey.problems
    if survey.unfinished:
        # A job that failed or was stopped may have been saving. A job that succeeded has finished writing.
        problems.append(marks.unmarked_warning(folder, survey.unfinished, is_kept_on_host=not succeeded))
        if not succeeded:
            left_out.add(survey.unfinished)
    status.warnings += [problem for problem in problems if problem not in status.warnings]
    return left_out


def after_agent_died(folder: AttemptFolder, assignment: HostAssignment) -> None:
    """End the job's processes, and seal whatever checkpoints and results the agent has not sealed."""
    status = records.load_if_present(Status, folder.status) or Status()
    end_processes(assignment, status)
    if (status.ended and not status.ungathered) or not folder.order.exists():
        return
    if not status.ending:
        tail = folder.agent_log.read_text(errors="replace")[-4000:] if folder.agent_log.exists() else ""
        message = "the agent died: it was killed, or the host restarted"
        status.ending = Ending("failed", "agent", time.time(), message, tail=tail)
    sealer = sealing.Sealer(folder, assignment, status.warnings.append)
    sealer.finish(status.ending.outcome)
    sealer.update(status)
    seal_results(folder, assignment, status)
