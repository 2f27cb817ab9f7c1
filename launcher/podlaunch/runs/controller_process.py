"""Starts controllers, and keeps each live run with exactly one: the process that holds the run's lock."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from podlaunch import daemons, paths
from podlaunch.errors import RefusedError
from podlaunch.runs import relocation
from podlaunch.runs.record import Progress, RunRecord
from podlaunch_payload.helper import locks

MODULE = "podlaunch.runs.controller"
# Controllers that wait to be given a run: the socket to each, and the environment that it was started with.
_standbys: list[tuple[socket.socket, dict[str, str]]] = []
_CATCH_UP_SECONDS = 20
_EXIT_SECONDS = 10
_FORCE_SECONDS = 5


def _environment() -> dict[str, str]:
    return {**os.environ, "LAUNCH_HOME": str(paths.home()), "LAUNCH_CACHE": str(paths.cache())}


@contextlib.contextmanager
def standing_by() -> Iterator[None]:
    """Start a controller early, so that its imports overlap with the checks of the job. End it if it gets no run."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        standby = (ours, _environment())
        process = daemons.spawn(MODULE, Path(str(theirs.fileno())), Path(os.devnull), standby[1], theirs.fileno())
        theirs.close()
        _standbys.append(standby)
        try:
            yield
        finally:
            if standby in _standbys:
                _standbys.remove(standby)
                process.kill()
                process.wait()


def start_controller(folder: Path, log: Path, lock: int) -> None:
    """Give the run and its lock to a controller that is standing by, or else to a new one."""
    environment = _environment()
    if _standbys and _standbys[-1][1] == environment:
        with contextlib.suppress(OSError), _standbys.pop()[0] as connection, log.open("ab") as output:
            socket.send_fds(connection, [os.fsencode(folder)], [lock, output.fileno()])
            return
    daemons.spawn(MODULE, folder, log, environment, keep_open=lock)


def assigned_folder(argument: str) -> Path | None:
    """Return the folder of the run that this controller is given, or None if it gets no run.

    `argument` is that folder, or the number of the socket on which it will arrive.
    """
    if not argument.isdecimal():
        return Path(argument)
    with socket.socket(fileno=int(argument)) as connection:
        folder, descriptors, *_ = socket.recv_fds(connection, 1 << 16, 2)
    if not folder:
        return None
    # The first descriptor is the run's lock, which stays open. The second is the controller's log.
    for output in (1, 2):
        os.dup2(descriptors[1], output)
    return Path(os.fsdecode(folder))


def waiting_message(run: RunRecord, secrets: list[str]) -> str:
    return (
        f"run {run.name} waits to start an attempt, which needs the secret {', '.join(secrets)}. "
        f"Export it and run `launch attach {run.name}`, or end the run with `launch stop {run.name}`."
    )


def lacks_secrets_for(run: RunRecord) -> bool:
    """Return whether the run waits for a secret that this process does not have either."""
    progress = run.progress()
    return not all(map(os.environ.get, progress.needs)) and not run.stop_request(progress)


def ensure_controller(run: RunRecord) -> bool:
    """Start a controller for a live run that has none, unless a secret is missing. Return whether one started."""
    while not run.has_controller() and not run.progress().is_final and not lacks_secrets_for(run):
        # Somebody who only asks whether the lock is held holds it for an instant.
        if (lock := locks.acquire(run.lock, wait=False)) is None:
            continue
        try:
            progress = run.progress()
            if progress.is_final:
                return False
            progress.controller_pid = None
            run.save(progress)
            start_controller(run.folder, run.controller_log, lock)
            return True
        finally:
            os.close(lock)
    return False


def follow_move(run: RunRecord) -> None:
    """Point the run at its results if they have been moved. A controller, if there is one, finishes that itself."""
    relocation.follow(run)
    if relocation.has_files_at_old_path(run) and (lock := locks.acquire(run.lock, wait=False)) is not None:
        try:
            relocation.merge_old_path(run)
        finally:
            os.close(lock)


def catch_up(run: RunRecord, wait_for_collecting: bool = False) -> Progress:
    """Return the run's progress. If its controller had to be restarted, wait until that has observed the hosts.

    With `wait_for_collecting`, a run that is collecting its results gets a while to finish.
    """
    follow_move(run)
    if ensure_controller(run):
        daemons.wait_until(
            lambda: run.progress().controller_pid is not None or not run.has_controller(), _CATCH_UP_SECONDS
        )
    if wait_for_collecting:
        daemons.wait_until(lambda: run.progress().state != "collecting", _CATCH_UP_SECONDS)
    return run.progress()


@contextlib.contextmanager
def exclusive(run: RunRecord, advice: str) -> Iterator[None]:
    """Hold the lock of a run that has ended. Raises RefusedError, with `advice`, if the run is live."""
    catch_up(run, wait_for_collecting=True)
    deadline = time.monotonic() + _EXIT_SECONDS
    while run.progress().is_final and time.monotonic() < deadline:
        if (lock := locks.acquire(run.lock, wait=False)) is not None:
            try:
                if run.progress().is_final:
                    yield
                    return
            finally:
                os.close(lock)
        time.sleep(0.02)
    raise RefusedError(f"run {run.name} is still {run.progress().state}. {advice}")


@contextlib.contextmanager
def holding_by_force(run: RunRecord) -> Iterator[None]:
    """Take the run's lock in any state, killing a controller that holds it. After a few seconds, go on without it."""
    from podlaunch_payload.agent import processes  # slow to import

    deadline = time.monotonic() + _FORCE_SECONDS
    # A command that is watching the run starts another controller, and may be the quicker to take the lock.
    while (lock := locks.acquire(run.lock, wait=False)) is None and time.monotonic() < deadline:
        processes.signal_all(processes.with_file_open(processes.running(MODULE), run.lock), signal.SIGKILL)
        daemons.wait_until(lambda: not run.has_controller(), 0.2)
    try:
        yield
    finally:
        if lock is not None:
            os.close(lock)


def wake_daemons(run: RunRecord) -> None:
    """Continue the processes on this machine that a stop needs, in case something has suspended them."""
    from podlaunch.ssh.address import pool_socket
    from podlaunch_payload.agent import processes  # slow to import

    daemon_processes = processes.with_file_open(processes.running(MODULE), run.lock)
    daemon_processes += processes.running("podlaunch.ssh.pool", pool_socket())
    for folder in Path(run.header.state_folder).glob("host-*") if run.header.state_folder else ():
        daemon_processes += processes.running("podlaunch.localhosts.server", str(folder))
    processes.signal_all(daemon_processes, signal.SIGCONT)


def model_of(run: RunRecord) -> Path:
    """Return the collected model's folder. Raises RefusedError if there is none."""
    progress = catch_up(run, wait_for_collecting=True)
    if not (run.results / "model").is_dir():
        advice = "It has one once it has succeeded."
        if progress.state == "succeeded":
            advice = f"If it made one, `launch collect {run.name}` brings it here."
        if earlier := sorted(path.name for path in run.results.glob("model-attempt-*")):
            advice += f" An earlier attempt's is in {', '.join(earlier)} there."
        raise RefusedError(f"run {run.name} has no model in {run.results} (its state is {progress.state}). {advice}")
    return run.results / "model"


def record_lost_results(run: RunRecord) -> None:
    """Record that nothing more can be collected, because the run's hosts were destroyed."""
    with exclusive(run, "Stop it."):
        progress = run.progress()
        for attempt in progress.attempts:
            attempt.collected, attempt.left_on = True, []
        run.save(progress)
