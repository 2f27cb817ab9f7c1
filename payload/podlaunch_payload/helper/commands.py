"""Runs a command for the length of a call, and ends all that it started when the call is cancelled."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import queue
import select
import signal
import struct
import subprocess
import termios
import threading
import time
from typing import TypedDict

from podlaunch_payload.helper.frames import CHUNK, Kind, Stream

MARKER = "LAUNCH_COMMAND_ID"  # a variable that identifies all the descendants of one command
GRACE_SECONDS = 2.0
TIMED_OUT = 124


class Options(TypedDict, total=False):
    """The arguments of `run` that say where and how a command runs."""

    env: dict[str, str]
    cwd: str | None
    path_first: str | None
    timeout: float | None
    starts_daemon: bool


class Exit(TypedDict):
    # The fast path of `ssh-all` compares the JSON of a success as bytes, so `run` must keep the keys in this order.
    exit_code: int
    timed_out: bool


def run(
    stream: Stream,
    command: str | list[str] | None,
    env: dict[str, str] | None = None,
    cwd: str | None = None,
    path_first: str | None = None,
    timeout: float | None = None,
    terminal: list[int] | None = None,
    starts_daemon: bool = False,
    with_input: bool = True,
) -> Exit:
    """Run a command, send its output, and return how it ended.

    A string is a shell line, a list is run as it is, and None is the account's login shell. `path_first` is put at the
    front of PATH. `terminal` asks for a terminal with these rows and columns. With `starts_daemon`, processes that
    leave the command's process group are not killed with it.
    """
    argv = _argv(command)
    marker = os.urandom(16).hex()
    variables = {**os.environ, **(env or {}), **({} if starts_daemon else {MARKER: marker})}
    if path_first:
        variables["PATH"] = f"{path_first}:{variables['PATH']}"
    try:
        process, stdin, outputs = _spawn(argv, variables, cwd, terminal)
    except OSError as error:
        stream.send(os.fsencode(f"{error.filename or argv[0]}: {error.strerror}\n"), Kind.ERROR_DATA)
        return {"exit_code": 127 if isinstance(error, FileNotFoundError) else 126, "timed_out": False}

    finished, timed_out = threading.Event(), threading.Event()
    if with_input:
        threading.Thread(target=_feed, args=(stream, stdin, finished, bool(terminal)), daemon=True).start()
    else:
        os.close(stdin)

    def guard() -> None:
        deadline = time.monotonic() + (timeout or float("inf"))
        while not finished.wait(0.05):
            if time.monotonic() > deadline:
                timed_out.set()
            if timed_out.is_set() or stream.ended.is_set():
                _kill(process, marker)
                return

    guard_thread = threading.Thread(target=guard)
    guard_thread.start()
    _relay(stream, process, outputs)
    code = process.wait()
    finished.set()
    guard_thread.join()
    if timed_out.is_set():
        code = TIMED_OUT
    elif code < 0:  # killed by a signal, which a shell reports as 128 plus its number
        code = 128 - code
    return {"exit_code": code, "timed_out": timed_out.is_set()}


def _argv(command: str | list[str] | None) -> list[str]:
    if command is None:
        return [os.environ.get("SHELL", "/bin/sh"), "-l"]
    if isinstance(command, str):
        # Not the login shell: one line has to mean the same on every host.
        return [*_shell(), "-c", command]
    return command


@functools.lru_cache(maxsize=1)
def _shell() -> list[str]:
    candidates = (os.path.join(folder, "bash") for folder in os.get_exec_path())
    bash = next((path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)), None)
    return [bash, "--norc"] if bash else ["/bin/sh"]


def _spawn(
    argv: list[str], variables: dict[str, str], cwd: str | None, terminal: list[int] | None
) -> tuple[subprocess.Popen[bytes], int, dict[int, int]]:
    """Start a process, and return it, the descriptor of its input, and the frame kind of each output descriptor."""
    if terminal:
        master, slave = os.openpty()
        _resize(master, terminal)
        child_ends, stdin, outputs = [slave] * 3, os.dup(master), {master: Kind.DATA}
    else:
        (child_in, stdin), (out, child_out), (err, child_err) = os.pipe(), os.pipe(), os.pipe()
        child_ends, outputs = [child_in, child_out, child_err], {out: Kind.DATA, err: Kind.ERROR_DATA}
    try:
        process = subprocess.Popen(
            argv,
            env=variables,
            cwd=cwd,
            stdin=child_ends[0],
            stdout=child_ends[1],
            stderr=child_ends[2],
            start_new_session=True,
            preexec_fn=_take_terminal if terminal else None,  # noqa: PLW1509 (one ioctl, which takes no lock)
        )
    except OSError:
        for descriptor in (stdin, *outputs):
            os.close(descriptor)
        raise
    finally:
        for descriptor in set(child_ends):
            os.close(descriptor)
    return process, stdin, outputs


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _resize(descriptor: int, size: list[int]) -> None:
    fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("HHHH", size[0], size[1], 0, 0))


def write_all(descriptor: int, data: bytes) -> None:
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[os.write(descriptor, remaining) :]


def _feed(stream: Stream, stdin: int, finished: threading.Event, is_terminal: bool) -> None:
    with contextlib.suppress(OSError):  # the command need not read its input
        while not finished.is_set():
            try:
                frame = stream.receive(timeout=0.5)
            except queue.Empty:
                continue
            if frame.kind == Kind.DATA:
                write_all(stdin, frame.body)
            elif frame.kind == Kind.RESIZE and is_terminal:
                _resize(stdin, frame.value())
            else:
                break
    os.close(stdin)


def _relay(stream: Stream, process: subprocess.Popen[bytes], outputs: dict[int, int]) -> None:
    """Send output until it ends, or until only something that the command left behind holds it open."""
    poller = select.poll()
    for descriptor in outputs:
        poller.register(descriptor, select.POLLIN)
    exited_at = None
    while outputs:
        if exited_at is None and process.poll() is not None:
            exited_at = time.monotonic()
        # Read once more after deciding, so that nothing written before the exit is dropped.
        last_round = exited_at is not None and time.monotonic() - exited_at > 0.5
        for descriptor, _ in poller.poll(100):
            data = _read(descriptor)
            if data:
                stream.send(data, outputs[descriptor])
            else:
                poller.unregister(descriptor)
                del outputs[descriptor]
                os.close(descriptor)
        if last_round:
            break
    for descriptor in outputs:
        threading.Thread(target=_discard, args=(descriptor,), daemon=True).start()


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, CHUNK)
    except OSError:  # a terminal raises this when its other end has been closed
        return b""


def _discard(descriptor: int) -> None:
    """Keep a background job's output open, or its next write would kill it."""
    while _read(descriptor):
        pass
    os.close(descriptor)


def _kill(process: subprocess.Popen[bytes], marker: str) -> None:
    """End a command and its descendants, with SIGKILL for those that outlast the grace period."""
    for signals in ((signal.SIGTERM, signal.SIGHUP, signal.SIGCONT), (signal.SIGKILL,)):
        for number in signals:
            for pid in (-process.pid, *_marked_processes(marker)):
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
        deadline = time.monotonic() + GRACE_SECONDS
        while (process.poll() is None or _marked_processes(marker)) and time.monotonic() < deadline:
            time.sleep(0.02)


def _marked_processes(marker: str) -> list[int]:
    """Return the processes that carry the marker, even outside the process group. This finds them on Linux only."""
    needle, pids = f"{MARKER}={marker}".encode(), []
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as variables:
            if needle in variables.read():
                pids.append(int(pid))
    return pids
