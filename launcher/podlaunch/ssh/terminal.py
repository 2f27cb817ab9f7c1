"""Joins this process's terminal, or its plain input and output, to a command on one host."""

import contextlib
import os
import signal
import termios
import threading
import tty
from collections.abc import Iterator

from podlaunch.ssh.fanout import worker_variables
from podlaunch.ssh.remote import Remote
from podlaunch_payload.helper import activity, commands
from podlaunch_payload.helper.frames import CHUNK, Kind, Stream


def interact(remote: Remote, command: str | list[str] | None) -> int:
    """None is the account's login shell. Returns the exit code."""
    remote.call(activity.ping)  # a passphrase is asked for while the terminal is still itself
    has_terminal = os.isatty(0) and os.isatty(1)
    env = worker_variables(remote) | ({"TERM": os.environ.get("TERM", "xterm")} if has_terminal else {})
    call = remote.begin(commands.run, command=command, env=env, terminal=_size() if has_terminal else None)
    with _raw_terminal(call.stream) if has_terminal else contextlib.nullcontext():
        threading.Thread(target=_feed, args=(call.stream,), daemon=True).start()
        return remote.finish(call, lambda data, is_error: commands.write_all(2 if is_error else 1, data))["exit_code"]


def _size() -> list[int]:
    columns, rows = os.get_terminal_size(1)
    return [rows, columns]


def _feed(stream: Stream) -> None:
    with contextlib.suppress(OSError):
        while (data := os.read(0, CHUNK)) and stream.send(data):
            pass
    stream.tell(Kind.END_OF_DATA)


@contextlib.contextmanager
def _raw_terminal(stream: Stream) -> Iterator[None]:
    settings = termios.tcgetattr(0)
    handler = signal.signal(signal.SIGWINCH, lambda *_: stream.tell(Kind.RESIZE, _size()))
    try:
        tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, settings)
        signal.signal(signal.SIGWINCH, handler)
