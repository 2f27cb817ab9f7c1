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
from podlaunch_payload.helper.frames import Kind, Stream


def interact(remote: Remote, command: str | list[str] | None) -> int:
    """Run a command, or the account's login shell if `command` is None, and return its exit code."""
    remote.call(activity.ping)  # so that any passphrase is asked for before the terminal is put in raw mode
    has_terminal = os.isatty(0) and os.isatty(1)
    env = worker_variables(remote) | ({"TERM": os.environ.get("TERM", "xterm")} if has_terminal else {})
    call = remote.begin(commands.run, command=command, env=env, terminal=_size() if has_terminal else None)
    with _raw_terminal(call.stream) if has_terminal else contextlib.nullcontext():
        threading.Thread(target=call.stream.send_input, args=(lambda size: os.read(0, size),), daemon=True).start()
        return remote.finish(call, lambda data, is_error: commands.write_all(2 if is_error else 1, data))["exit_code"]


def _size() -> list[int]:
    columns, rows = os.get_terminal_size(1)
    return [rows, columns]


@contextlib.contextmanager
def _raw_terminal(stream: Stream) -> Iterator[None]:
    """Put the terminal in raw mode, and send changes of its size to the host."""
    settings = termios.tcgetattr(0)
    handler = signal.signal(signal.SIGWINCH, lambda *_: stream.send_control(Kind.RESIZE, _size()))
    try:
        tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, settings)
        signal.signal(signal.SIGWINCH, handler)
