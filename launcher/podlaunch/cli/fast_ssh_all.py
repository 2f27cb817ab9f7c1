"""The everyday `ssh-all`, in less time than click takes to import: the pool knows the hosts, and runs the command.

Whatever is unusual, from an option to a host that is not connected, is left to the full command before anything runs.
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
_VALUED = {"-s": "stack", "--stack": "stack", "-w": "workers", "--worker": "workers"}


def parse(words: list[str]) -> tuple[str, str, list[str]] | None:
    """The stack, the workers and the command."""
    given, rest = {"stack": os.environ.get("LAUNCH_STACK") or "local", "workers": "all"}, list(words)
    reads_input = True
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        name, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
        if word in ("-n", "--no-stdin"):
            reads_input = False
        elif name in _VALUED and (equals or rest):
            given[_VALUED[name]] = value if equals else rest.pop(0)
        else:
            return None
    if not any(rest) or (reads_input and not os.isatty(0) and not os.path.samestat(os.fstat(0), os.stat(os.devnull))):
        return None
    return given["stack"], given["workers"], rest


class Command:
    def __init__(self, stack: str, workers: str, words: list[str]) -> None:
        self.stack = stack
        self.endings: dict[int, tuple[int, bytes]] = {}  # by worker, the kind and body of its last frame
        self._socket = _socket.socket(_socket.AF_UNIX)
        self._socket.settimeout(_SILENCE_SECONDS)
        self._socket.connect(pool_socket())
        self._reader = wire.Reader(self._socket.recv)
        self._reader.next(with_heartbeats=True)  # its greeting: a pool that is just exiting gives none
        self._request = b"\0".join(map(os.fsencode, [context_of(stack), workers, *words]))
        self._lines: LiveLines | None = None
        self._owed: dict[int, int] = {}
        self.workers: list[int] = []
        self.cluster = b""

    @property
    def has_succeeded(self) -> bool:
        return all(self.endings.get(worker) == _SUCCESS for worker in self.workers)

    def run(self) -> bool:
        """False if the pool has declined it."""
        self._tell(Kind.RUN_ON_STACK, 0, self._request)
        try:
            listed, _, self.cluster = self._reader.next()[2].partition(b"\n")
        except OSError:  # it may have begun the command, which must not run twice
            from podlaunch.errors import UnreachableError

            raise UnreachableError("podlaunch's connection pool went away. Run this again.") from None
        self.workers = list(map(int, listed.split()))
        try:
            self._relay(float("inf"))
        except KeyboardInterrupt:
            # Return only when the hosts have ended their commands, or had the time to.
            for worker in self.workers:
                self._tell(Kind.CANCEL, worker + 1, b"")
            self._relay(time.monotonic() + _ENDING_SECONDS)
            raise
        finally:
            self._socket.close()
            if self._lines:
                self._lines.finish()
        return bool(self.workers)

    def _relay(self, deadline: float) -> None:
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
        self._owed[worker] = self._owed.get(worker, 0) + len(data)
        if self._owed[worker] >= wire.WINDOW // 4:
            self._tell(Kind.CREDIT, worker + 1, b"%d" % self._owed[worker])
            self._owed[worker] = 0

    def _tell(self, kind: int, call: int, body: bytes) -> None:
        try:  # noqa: SIM105 (contextlib is slow to import)
            self._socket.sendall(wire.encode(kind, call, body))
        except OSError:
            pass  # the next read finds out


def prepared() -> Command | None:
    """None unless this is such an `ssh-all`, and a pool listens."""
    try:
        found = parse(sys.argv[2:]) if sys.argv[1:2] == ["ssh-all"] else None
        return Command(*found) if found else None
    except Exception:  # the full command meets it too, and explains it
        return None
