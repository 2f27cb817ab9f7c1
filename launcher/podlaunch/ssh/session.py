"""A command's connection to the pool, which it starts when none is running."""

import contextlib
import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from podlaunch import daemons, paths
from podlaunch.errors import UnreachableError
from podlaunch.ssh import pool_messages
from podlaunch.ssh.address import pool_socket
from podlaunch_payload.helper.frames import Fault, Frame, FrameReader, FrameWriter, Kind, Stream

P = ParamSpec("P")
T = TypeVar("T")
# A function in `podlaunch_payload.helper`. Its arguments and its result travel as JSON, so tuples arrive as lists.
Operation = Callable[Concatenate[Stream, P], T]
AskPassphrase = Callable[[str], str | None]

POOL_GONE: Fault = {"cause": "unreachable", "message": "podlaunch's connection pool went away"}
_POOL_START_SECONDS = 60
_PASSPHRASE_TRIES = 3


class ClosedError(Exception):
    """The session was closed on purpose while it was in use."""


def request_for(operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> bytes:
    """Return the request that makes a helper call `operation` with these arguments."""
    return json.dumps([operation.__module__, operation.__name__, args, kwargs]).encode()


class _Connection:
    """One socket to the pool, which carries many calls at once."""

    def __init__(self, connected: socket.socket) -> None:
        self.is_open = True
        self._socket = connected
        self._writer = FrameWriter(connected.sendall)
        self._numbers = itertools.count(1)
        self._streams: dict[int, Stream] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def begin(self, target: str, request: bytes) -> Stream:
        with self._lock:
            stream = Stream(next(self._numbers), self._writer)
            self._streams[stream.call] = stream
        self._writer.put(Frame(Kind.CALL, stream.call, f"{target}\n".encode() + request))
        if not self.is_open:
            self._fail_all()
        return stream

    def cancel_all(self) -> None:
        for stream in list(self._streams.values()):
            stream.send_control(Kind.CANCEL)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _listen(self) -> None:
        reader = FrameReader(self._socket.recv)
        with contextlib.suppress(OSError), self._socket:
            while True:
                frame = reader.read()
                with self._lock:
                    is_last = frame.kind in (Kind.RESULT, Kind.FAULT)
                    stream = self._streams.pop(frame.call, None) if is_last else self._streams.get(frame.call)
                if stream:
                    stream.deliver(frame)
        self.is_open = False
        self._writer.close()
        self._fail_all()

    def _fail_all(self) -> None:
        with self._lock:
            streams, self._streams = self._streams, {}
        for stream in streams.values():
            stream.deliver(Frame.of(Kind.FAULT, stream.call, POOL_GONE))


class Session:
    """A command's access to hosts. It is safe to share between threads, and closing it ends its calls on the hosts."""

    def __init__(self, ask_passphrase: AskPassphrase | None = None) -> None:
        self.is_closed = False
        self._timeout = daemons.seconds_setting("LAUNCH_SSH_TIMEOUT", 15)
        self._ask_passphrase = ask_passphrase
        self._unlocked: dict[str, bool] = {}
        self._connection: _Connection | None = None
        self._connecting = threading.Lock()
        self._asking = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin(self, target: str, request: bytes) -> Stream:
        """Start a call to the host `target`, or to the pool itself if `target` is empty."""
        with self._connecting:
            if not self.is_closed and (self._connection is None or not self._connection.is_open):
                self._connection = self._connect()
            if self.is_closed or self._connection is None:
                self.close()
                raise ClosedError
            return self._connection.begin(target, request)

    def disconnect(self, state_folder: str) -> None:
        """Close the pool's connections to a stack's hosts, so that the next call connects again."""
        self._ask_pool(pool_messages.Disconnect(state_folder))

    def cache_cluster(self, cached: pool_messages.CachedCluster) -> None:
        self._ask_pool(cached)

    def cached_cluster(self, context: str, selection: str | None) -> str | None:
        """Return the record of a cluster that a running pool has cached, if the selected workers are connected."""
        if not os.path.exists(pool_socket()):
            return None
        record = self._ask_pool(pool_messages.LookUpCluster(context, selection))
        return record if isinstance(record, str) else None

    def _ask_pool(self, message: pool_messages.Message) -> object:
        """Return the pool's reply, or None if the pool went away."""
        reply = self.begin("", pool_messages.encode(message)).receive()
        return reply.value() if reply.kind == Kind.RESULT else None

    def unlock(self, key_path: str) -> bool:
        """Ask for a key's passphrase, once however many hosts need it."""
        with self._asking:
            if key_path not in self._unlocked:
                self._unlocked[key_path] = self._try_passphrases(key_path)
            return self._unlocked[key_path]

    def _try_passphrases(self, key_path: str) -> bool:
        for _ in range(_PASSPHRASE_TRIES):
            passphrase = self._ask_passphrase(key_path) if self._ask_passphrase else None
            if not passphrase:
                return False
            if self._ask_pool(pool_messages.Unlock(key_path, passphrase)):
                return True
        return False

    def cancel_all(self) -> None:
        """End every running call and start no more. The calls' results still arrive."""
        self.is_closed = True
        if self._connection:
            self._connection.cancel_all()

    def close(self) -> None:
        self.is_closed = True
        if self._connection:
            self._connection.close()

    def _connect(self) -> _Connection:
        """Connect to the pool, and start one if none answers."""
        address, log = pool_socket(), paths.home() / "pool.log"
        deadline = time.monotonic() + _POOL_START_SECONDS
        process = None
        while time.monotonic() < deadline:
            pool = socket.socket(socket.AF_UNIX)
            pool.settimeout(max(self._timeout, 15))  # the pool sends heartbeats
            if pool.connect_ex(address) == 0:
                connection = _Connection(pool)
                hello = pool_messages.encode(pool_messages.Caller(dict(os.environ), self._timeout))
                if connection.begin("", hello).receive().kind == Kind.RESULT:
                    return connection
            pool.close()
            if process and process.returncode not in (None, 0):
                break
            if process is None or process.returncode == 0:  # 0: it found the lock held by a pool that was exiting
                daemons.idle_seconds()  # a bad setting is reported here, not in the pool's log
                environment = {**daemons.bare_environment(), "LAUNCH_HOME": str(paths.home())}
                process = daemons.spawn("podlaunch.ssh.pool", Path(address), log, environment)
            time.sleep(0.01)
        raise UnreachableError(f"podlaunch's connection pool does not answer at {address}. See {log}.")
