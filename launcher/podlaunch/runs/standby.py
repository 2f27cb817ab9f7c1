"""Starts controllers. One can be started early, so that its imports overlap with the checks of the job."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from podlaunch import daemons, paths

MODULE = "podlaunch.runs.controller"
_waiting: list[tuple[socket.socket, dict[str, str]]] = []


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
