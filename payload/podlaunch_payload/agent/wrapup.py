"""The end of an attempt on one host, whether its agent lived to see it or not."""

import time
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent import processes, results, sealing
from podlaunch_payload.agent.layout import AttemptFolder, checkpoints_in
from podlaunch_payload.agent.modelcheck import ModelError
from podlaunch_payload.agent.protocol import Ending, Order, Status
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


def end_processes(order: Order, status: Status) -> None:
    if survivors := processes.end_all(order.marker):
        status.warnings.append(
            f"processes {survivors} survived SIGKILL; they are stuck in a driver, or belong to another user"
        )


def seal_results(folder: AttemptFolder, order: Order, status: Status) -> None:
    """Gather and check the results, and mark the status as ended."""
    assert status.ending
    succeeded = status.ending.outcome == "succeeded"
    left_out = _sort_checkpoints(folder, status, succeeded)
    files.remove(folder.reserve)
    files.remove(folder.swap)
    files.remove(folder.rows)
    status.ungathered = ""
    try:
        status.warnings += results.gather(folder, order.outputs, left_out)
        status.has_left_files = results.left_behind(folder).exists()
        sealing.seal(folder, folder.results, order)
        if succeeded:
            results.check(folder)
    except ModelError as error:
        status.ending = Ending("failed", "model", time.time(), f"the saved model is unsound: {error}")
    except OSError as error:
        status.ungathered = str(error)
    status.ended = True
    publish(folder, status)


def _sort_checkpoints(folder: AttemptFolder, status: Status, succeeded: bool) -> set[Path]:
    """The job's own checkpoint folders that are not output. A `checkpoint-N` anywhere else is just a folder."""
    homes = {folder.output, *([Path(folder.trainer_output.read_text())] if folder.trainer_output.exists() else [])}
    found = [item for home in homes for item in checkpoints_in(home).items()]
    spent = {path for step, path in found if step <= max(status.sealed, default=-1)}
    status.spent = sorted(str(path.relative_to(folder.root)) for path in spent if path.is_relative_to(folder.root))
    unmarked = {path for _, path in found} - spent
    # A job that was cut short may have been in mid-save; one that succeeded meant what it wrote.
    for path in sorted(unmarked):
        fate = "is collected as output" if succeeded and path.parent == folder.output else "stays on the host"
        status.warnings.append(f"{path} was not finished with a .done file, so it {fate} and cannot be resumed")
    return spent if succeeded else spent | unmarked


def after_agent_died(folder: AttemptFolder, order: Order) -> None:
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
    status.sealed = sealer.sealed
    seal_results(folder, order, status)
