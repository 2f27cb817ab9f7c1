"""The detached process that takes a run from its record to its end. It may be killed at any instant."""

import contextlib
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from podlaunch.errors import InputError, LaunchError, StoreError
from podlaunch.provision import stacks
from podlaunch.runs import controller_process, forced_stop, relocation
from podlaunch.runs.controller import prevent_sleep
from podlaunch.runs.controller.driver import Controller
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.verdict import Verdict
from podlaunch.ssh.session import Session
from podlaunch_payload import records

MAX_CRASHES = 3
_HEALTHY_SECONDS = 300  # a crash after this long is taken for a new problem, and is counted from 1 again


def main(folder: Path, crashes: int = 0) -> None:
    """Control the run. After a crash, start over as a new process, and fail the run if that keeps happening."""

    def exit_when_removed() -> None:
        while not threading.Event().wait(1):
            if not (folder / "run.json").exists():
                os._exit(1)

    threading.Thread(target=exit_when_removed, daemon=True).start()
    run, began = RunRecord(folder), time.monotonic()
    try:
        _control(run)
    except relocation.MovedError:
        _start_over(folder, crashes)
    except Exception as error:
        if not _is_a_crash(error):
            raise
        traceback.print_exc()
        crashes = crashes + 1 if time.monotonic() - began < _HEALTHY_SECONDS else 1
        if crashes < MAX_CRASHES:
            time.sleep(crashes / 2)
            _start_over(folder, crashes)
        _give_up(run, error)


def _control(run: RunRecord) -> None:
    relocation.follow(run)
    relocation.merge_old_path(run)
    with contextlib.suppress(OSError):
        os.chdir(run.header.working_folder)  # pip's settings may hold relative paths
    is_on_a_cloud = stacks.cached_stack(Definition.load(run.folder).cluster) is not None
    with Session() as session, prevent_sleep.kept_awake() if is_on_a_cloud else contextlib.nullcontext():
        Controller(run, session).run_to_end()


def _is_a_crash(error: Exception) -> bool:
    """Return whether `error` is a fault of ours, and not a cause that may pass, such as a lost network."""
    if isinstance(error, records.RecordError):
        return not isinstance(error, records.NewerRecordError)
    return not isinstance(error, LaunchError | InputError | StoreError)


def _start_over(folder: Path, crashes: int) -> NoReturn:
    """Replace this process, and so all its threads, with a new controller. That inherits the run's lock."""
    sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, "-P", "-m", controller_process.MODULE, str(folder), str(crashes)])


def _give_up(run: RunRecord, error: Exception) -> None:
    """End the job and the run, after the controller has crashed too often."""
    progress = run.progress()
    run.save(progress)  # if the record cannot be written, as on a full disk, the job is better left running
    request = run.stop_request(progress)
    message = (
        f"Its controller crashed {MAX_CRASHES} times in a row: {type(error).__name__}: {str(error)[:500]}\n"
        f"See {run.controller_log}."
    )
    forced_stop.conclude(run, Verdict("stopped" if request else "failed", 1, message), may_save=request != "abandon")


if __name__ == "__main__":
    try:
        if _folder := controller_process.assigned_folder(sys.argv[1]):
            main(_folder, *map(int, sys.argv[2:]))
    except Exception:
        traceback.print_exc()  # the run stays live, since its job may be, and the next command tries again
    os._exit(0)  # without waiting for threads that may be stuck on a host
