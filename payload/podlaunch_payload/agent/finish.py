"""The end of an attempt on one host, whether its agent lived to see it or not."""

import contextlib
import os
import time
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent import hardlinks, marks, processes, results, sealing
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.modelcheck import ModelError
from podlaunch_payload.agent.protocol import Ending, HostAssignment, Status
from podlaunch_payload.helper import files


def publish(folder: AttemptFolder, status: Status) -> None:
    if not folder.order.exists():
        return  # the folder was removed under us, and must not come back half
    try:
        # While checkpoints are being written, waiting for the disk would delay noticing a failure.
        records.save(folder.status, status, durable=status.ended)
    except OSError:
        files.remove(folder.reserve)
        records.save(folder.status, status)


def end_processes(order: HostAssignment, status: Status) -> None:
    if survivors := processes.end_all(order.marker):
        status.warnings.append(
            f"processes {survivors} survived SIGKILL; they are stuck in a driver, or belong to another user"
        )


def seal_results(folder: AttemptFolder, order: HostAssignment, status: Status) -> None:
    """Gather and check the results, and mark the status as ended."""
    assert status.ending
    succeeded = status.ending.outcome == "succeeded"
    left_out = _sort_checkpoints(folder, status, succeeded)
    files.remove(folder.reserve)
    files.remove(folder.swap)
    files.remove(folder.rows)
    for copy in hardlinks.unchanged_copies(folder):
        files.remove(copy)
    _end_last_metrics_line(folder)
    status.ungathered = ""
    try:
        status.warnings += results.gather(folder, order.outputs, left_out)
        status.unmatched_outputs = results.unmatched(folder, order.outputs)
        status.has_left_files = folder.left_behind.exists()
        sealing.seal(folder, folder.results, order)
        if succeeded:
            results.check(folder)
    except ModelError as error:
        status.ending = Ending("failed", "model", time.time(), f"the saved model is unsound: {error}", code=error.code)
    except OSError as error:
        status.ungathered = str(error)
    status.ended = True
    publish(folder, status)


def _end_last_metrics_line(folder: AttemptFolder) -> None:
    """Add the newline that a script may have left out. The controller takes only whole lines."""
    with contextlib.suppress(OSError), folder.metrics.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":
            file.write(b"\n")


def _sort_checkpoints(folder: AttemptFolder, status: Status, succeeded: bool) -> set[Path]:
    """Return what is left out of the output: the files that were staged, and a save that was cut short."""
    found = marks.survey(folder)
    status.spent_steps = {
        str(path.relative_to(folder.root)): step
        for path, step in found.staged.items()
        if path.is_relative_to(folder.root)
    }
    status.spent = sorted(status.spent_steps)
    left_out, problems = {*found.staged, *found.staged_files}, found.problems
    if found.unfinished:
        # A job that was cut short may have been in mid-save; one that succeeded meant what it wrote.
        problems.append(marks.unmarked_warning(folder, found.unfinished, is_kept_on_host=not succeeded))
        left_out |= set() if succeeded else {found.unfinished}
    status.warnings += [problem for problem in problems if problem not in status.warnings]
    return left_out


def after_agent_died(folder: AttemptFolder, order: HostAssignment) -> None:
    status = records.load_if_present(Status, folder.status) or Status()
    end_processes(order, status)
    if (status.ended and not status.ungathered) or not folder.order.exists():
        return
    if not status.ending:
        said = folder.agent_log.read_text(errors="replace")[-4000:] if folder.agent_log.exists() else ""
        message = "the agent died: it was killed, or the host restarted"
        status.ending = Ending("failed", "agent", time.time(), message, tail=said)
    sealer = sealing.Sealer(folder, order, status.warnings.append)
    sealer.finish()
    sealer.update(status)
    seal_results(folder, order, status)
