"""Runs a simple `ssh-all` in less time than click takes to import, by handing it to the connection pool.

Anything unusual, such as another option or a host that is not connected, is left to the full command before anything
runs.
"""

from __future__ import annotations

import _socket  # `socket` itself takes longer to import than all of this
import os
import sys
import time

from podlaunch.ssh.address import context_of, pool_socket
from podlaunch_payload.helper import wire
from podlaunch_payload.helper.wire import Kind

TYPE_CHECKING = False
if TYPE_CHECKING:
    from podlaunch.cli.host_output import LiveLines

_SUCCESS = (Kind.RESULT, b'{"exit_code": 0, "timed_out": false}')
_SILENCE_SECONDS = 15  # the pool sends heartbeats
_ENDING_SECONDS = 6
_OPTIONS_WITH_VALUE = {"-s": "stack", "--stack": "stack", "-w": "workers", "--worker": "workers"}


def parse(words: list[str]) -> tuple[str, str, list[str]] | None:
    """Return the stack, the workers and the command, or None if the arguments or stdin need the full command."""
    options, rest = {"stack": os.environ.get("LAUNCH_STACK") or "local", "workers": "all"}, list(words)
    reads_input = True
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        name, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
        if word in ("-n", "--no-stdin"):
            reads_input = False
        elif name in _OPTIONS_WITH_VALUE and (equals or rest):
            options[_OPTIONS_WITH_VALUE[name]] = value if equals else rest.pop(0)
        else:
            return None
    if not any(rest) or (reads_input and not os.isatty(0) and not os.path.samestat(os.fstat(0), os.stat(os.devnull))):
        return None
    return options["stack"], options["workers"], rest


class Command:
    """An `ssh-all` that the pool runs. Creating it connects to the pool."""

    def __init__(self, stack: str, workers: str, words: list[str]) -> None:
        self.stack = stack
        self.endings: dict[int, tuple[int, bytes]] = {}  # by worker, the kind and body of its last frame
        self._socket = _socket.socket(_socket.AF_UNIX)
        self._socket.settimeout(_SILENCE_SECONDS)
        self._socket.connect(pool_socket())
        self._reader = wire.Reader(self._socket.recv)
        self._reader.next(with_heartbeats=True)  # the pool's greeting; a pool that is exiting sends none
        self._request = b"\0".join(map(os.fsencode, [context_of(stack), workers, *words]))
        self._lines: LiveLines | None = None
        self._unacknowledged: dict[int, int] = {}
        self.workers: list[int] = []
        self.cluster = b""

    @property
    def has_succeeded(self) -> bool:
        return all(self.endings.get(worker) == _SUCCESS for worker in self.workers)

    def run(self) -> bool:
        """Run the command and print its output. Return False if the pool declined it, and so ran nothing."""
        self._send(Kind.RUN_ON_STACK, 0, self._request)
        try:
            listed, _, self.cluster = self._reader.next()[2].partition(b"\n")
        except OSError:  # the pool may have begun the command, which must not run twice
            from podlaunch.errors import UnreachableError

            raise UnreachableError("podlaunch's connection pool went away. Run this again.") from None
        self.workers = list(map(int, listed.split()))
        try:
            self._relay(float("inf"))
        except KeyboardInterrupt:
            # Return only when the hosts have ended their commands, or had the time to.
            for worker in self.workers:
                self._send(Kind.CANCEL, worker + 1, b"")
            self._relay(time.monotonic() + _ENDING_SECONDS)
            raise
        finally:
            self._socket.close()
            if self._lines:
                self._lines.finish()
        return bool(self.workers)

    def _relay(self, deadline: float) -> None:
        """Print the hosts' output until every command has ended, the pool is gone, or `deadline` has passed."""
        while len(self.endings) < len(self.workers) and time.monotonic() < deadline:
            try:
                kind, call, body = self._reader.next(with_heartbeats=True)
            except OSError:
                return
            if kind in (Kind.RESULT, Kind.FAULT):
                self.endings[call - 1] = (kind, body)
            elif kind in (Kind.DATA, Kind.ERROR_DATA):
                self._print(call - 1, body, kind == Kind.ERROR_DATA)

    def _print(self, worker: int, data: bytes, is_error: bool) -> None:
        if self._lines is None:
            from podlaunch.cli.host_output import LiveLines

            self._lines = LiveLines()
        self._lines(worker, data, is_error)
        self._unacknowledged[worker] = self._unacknowledged.get(worker, 0) + len(data)
        if self._unacknowledged[worker] >= wire.WINDOW // 4:
            self._send(Kind.CREDIT, worker + 1, b"%d" % self._unacknowledged[worker])
            self._unacknowledged[worker] = 0

    def _send(self, kind: int, call: int, body: bytes) -> None:
        try:  # noqa: SIM105 (contextlib is slow to import)
            self._socket.sendall(wire.encode(kind, call, body))
        except OSError:
            pass  # the next read fails too, and handles it


def from_argv() -> Command | None:
    """Return the command in `sys.argv` if it is a simple `ssh-all` and a pool is listening, and otherwise None."""
    try:
        parsed = parse(sys.argv[2:]) if sys.argv[1:2] == ["ssh-all"] else None
        return Command(*parsed) if parsed else None
    except Exception:  # the full command gets the same error, and explains it
        return None
