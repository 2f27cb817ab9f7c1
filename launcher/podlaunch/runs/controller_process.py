"""Keeps each live run in the hands of exactly one controller."""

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
_waiting: list[tuple[socket.socket, dict[str, str]]] = []
_CATCH_UP_SECONDS = 20
_EXIT_SECONDS = 10
_SEIZE_SECONDS = 5


def _environment() -> dict[str, str]:
    return {**os.environ, "LAUNCH_HOME": str(paths.home()), "LAUNCH_CACHE": str(paths.cache())}


@contextlib.contextmanager
def standing_by() -> Iterator[None]:
    """A controller that has been given no run by the end is ended."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        spare = (ours, _environment())
        process = daemons.spawn(MODULE, Path(str(theirs.fileno())), Path(os.devnull), spare[1], theirs.fileno())
        theirs.close()
        _waiting.append(spare)
        try:
            yield
        finally:
            if spare in _waiting:
                _waiting.remove(spare)
                process.kill()
                process.wait()


def start_controller(folder: Path, log: Path, lock: int) -> None:
    environment = _environment()
    if _waiting and _waiting[-1][1] == environment:
        with contextlib.suppress(OSError), _waiting.pop()[0] as line, log.open("ab") as output:
            socket.send_fds(line, [os.fsencode(folder)], [lock, output.fileno()])
            return
    daemons.spawn(MODULE, folder, log, environment, keep_open=lock)


def assigned_folder(argument: str) -> Path | None:
    """In the controller, whose argument is a run's folder or the socket on which it will be given one."""
    if not argument.isdecimal():
        return Path(argument)
    with socket.socket(fileno=int(argument)) as line:
        folder, descriptors, *_ = socket.recv_fds(line, 1 << 16, 2)
    for output in (1, 2) if folder else ():
        os.dup2(descriptors[1], output)
    return Path(os.fsdecode(folder)) if folder else None


def waiting_message(run: RunRecord, secrets: list[str]) -> str:
    return (
        f"run {run.name} waits to start an attempt, which needs the secret {', '.join(secrets)}. "
        f"Export it and run `launch attach {run.name}`, or end the run with `launch stop {run.name}`."
    )


def lacks_secrets_for(run: RunRecord) -> bool:
    progress = run.progress()
    return not all(map(os.environ.get, progress.needs)) and not run.stop_request(progress)


def ensure_controller(run: RunRecord) -> bool:
    """Start a controller if the run is live and has none, and this process can give it what it needs."""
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
    if relocation.has_strays(run) and (lock := locks.acquire(run.lock, wait=False)) is not None:
        try:
            relocation.gather_strays(run)
        finally:
            os.close(lock)


def catch_up(run: RunRecord, settle: bool = False) -> Progress:
    """The run's progress, after a controller that had to be started anew has looked at the hosts.

    With `settle`, a run that is found collecting gets a while to finish.
    """
    follow_move(run)
    if ensure_controller(run):
        daemons.wait_until(
            lambda: run.progress().controller_pid is not None or not run.has_controller(), _CATCH_UP_SECONDS
        )
    if settle:
        daemons.wait_until(lambda: run.progress().state != "collecting", _CATCH_UP_SECONDS)
    return run.progress()


@contextlib.contextmanager
def exclusive(run: RunRecord, advice: str) -> Iterator[None]:
    """Stand in for the controller of a run that has ended."""
    catch_up(run, settle=True)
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
def seized(run: RunRecord) -> Iterator[None]:
    """Stand in for the run's controller, whatever state it is in. A controller that is still there is killed."""
    from podlaunch_payload.agent import processes  # slow to import

    deadline = time.monotonic() + _SEIZE_SECONDS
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

    needed = processes.with_file_open(processes.running(MODULE), run.lock)
    needed += processes.running("podlaunch.ssh.pool", pool_socket())
    for folder in Path(run.header.state_folder).glob("host-*") if run.header.state_folder else ():
        needed += processes.running("podlaunch.localhosts.server", str(folder))
    processes.signal_all(needed, signal.SIGCONT)


def model_of(run: RunRecord) -> Path:
    """The collected model's folder."""
    progress = catch_up(run, settle=True)
    if not (run.results / "model").is_dir():
        advice = {"succeeded": f"If it made one, `launch collect {run.name}` brings it here."}.get(
            progress.state, "It has one once it has succeeded."
        )
        if earlier := sorted(path.name for path in run.results.glob("model-attempt-*")):
            advice += f" An earlier attempt's is in {', '.join(earlier)} there."
        raise RefusedError(f"run {run.name} has no model in {run.results} (its state is {progress.state}). {advice}")
    return run.results / "model"


def write_off(run: RunRecord) -> None:
    """The run's hosts were destroyed, so there is nothing more to collect from them."""
    with exclusive(run, "Stop it."):
        progress = run.progress()
        for attempt in progress.attempts:
            attempt.collected, attempt.left_on = True, []
        run.save(progress)
