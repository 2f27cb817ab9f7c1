"""The process that keeps SSH connections open. It routes frames between commands and helpers, and exits when idle."""

import contextlib
import json
import logging
import os
import resource
import socket
import sys
import threading
import time
from pathlib import Path
from typing import assert_never

from podlaunch import daemons, paths
from podlaunch.errors import InputError
from podlaunch.spec.cluster import Host, select_workers
from podlaunch.ssh import pool_messages
from podlaunch.ssh.dialer import Dialer
from podlaunch.ssh.helper_connection import HelperConnection
from podlaunch.ssh.pool_messages import CachedCluster, Caller
from podlaunch.ssh.session import request_for
from podlaunch_payload import records
from podlaunch_payload.helper import change_detection, commands, locks
from podlaunch_payload.helper.frames import Frame, FrameReader, FrameWriter, Kind

_FIRST_CLIENT_SECONDS = 10
_MAX_CACHED_CLUSTERS = 64


class Pool:
    """The connections to hosts, and the clusters that commands have cached."""

    def __init__(self) -> None:
        self.dialer = Dialer()
        self._clusters: dict[str, CachedCluster] = {}  # by context
        self._lock = threading.Lock()
        self._connections: dict[bytes, HelperConnection] = {}
        self._clients: list[threading.Thread] = []

    def serve(self, address: Path) -> None:
        """Accept commands at `address` until the pool has been idle for long enough, or LAUNCH_HOME is removed."""
        home, idle_seconds = paths.home(), daemons.idle_seconds()
        with socket.socket(socket.AF_UNIX) as listener:
            address.unlink(missing_ok=True)
            listener.bind(str(address))
            listener.listen(128)
            listener.settimeout(0.25)
            last_busy, exit_after = time.monotonic(), float(_FIRST_CLIENT_SECONDS)
            while self._clients or (time.monotonic() - last_busy < exit_after and home.exists()):
                with contextlib.suppress(TimeoutError):
                    self._clients.append(threading.Thread(target=Client(self, listener.accept()[0]).serve, daemon=True))
                    self._clients[-1].start()
                if self._clients:
                    last_busy = time.monotonic()
                    self._clients = [client for client in self._clients if client.is_alive()]
                    is_connected = any(connection.is_usable for connection in list(self._connections.values()))
                    exit_after = idle_seconds if is_connected else 0.5
            address.unlink(missing_ok=True)
        self.disconnect(None)

    def connection_to(self, target: bytes, caller: Caller) -> HelperConnection:
        """Return the connection for a `Remote.target`, and open one if there is none or it has failed."""
        with self._lock:
            connection = self._connections.get(target)
            if connection is None or not connection.is_usable:
                fields, state_folder = json.loads(target)
                connection = HelperConnection(records.build(Host, fields), Path(state_folder), self.dialer, caller)
                self._connections[target] = connection
            return connection

    def cache(self, cached: CachedCluster) -> None:
        if len(self._clusters) >= _MAX_CACHED_CLUSTERS:
            self._clusters.clear()
        self._clusters[cached.context] = cached

    def connected_cluster(
        self, context: str, selection: str | None
    ) -> tuple[CachedCluster, dict[int, HelperConnection]] | None:
        """Return a cached cluster with the connections to the selected workers.

        Return None unless all of them are connected, since otherwise the stack may have to be started or looked up.
        """
        cached = self._clusters.get(context)
        if cached is None or not _is_current(cached):
            return None
        try:
            workers = select_workers(selection, len(cached.targets))
        except InputError:
            return None
        connections = {}
        for worker in workers:
            connection = self._connections.get(cached.targets[worker].encode())
            if connection is None or not connection.is_connected:
                return None
            connections[worker] = connection
        return cached, connections

    def disconnect(self, state_folder: str | None) -> None:
        """Close the connections to one stack's hosts, or to all hosts if `state_folder` is None."""
        with self._lock:
            folders = {key: str(connection.state_folder) for key, connection in self._connections.items()}
            connections = [self._connections.pop(key) for key in folders if state_folder in (None, folders[key])]
        for connection in connections:
            connection.close("the connection was closed by another launch command")


class Client:
    """One command's connection. When it ends, however abruptly, its calls are cancelled."""

    def __init__(self, pool: Pool, client_socket: socket.socket) -> None:
        self._pool = pool
        self._socket = client_socket
        self._writer = FrameWriter(client_socket.sendall)
        # By the client's number for a call: its connection, and its number on that connection.
        self._calls: dict[int, tuple[HelperConnection, int]] = {}
        self._calls_lock = threading.RLock()  # a failed connection replies from inside `begin`
        self._caller = Caller({}, 0)

    def serve(self) -> None:
        reader = FrameReader(self._socket.recv)
        self._writer.put(Frame(Kind.HEARTBEAT, 0))  # tells the client that this pool is not just exiting
        try:
            while True:
                frame = reader.read()
                if frame.kind == Kind.CALL:
                    self._begin(frame.call, *frame.body.split(b"\n", 1))
                elif frame.kind == Kind.RUN_ON_STACK:
                    self._run_on_stack(*map(os.fsdecode, frame.body.split(b"\0")))
                elif call := self._calls.get(frame.call):
                    connection, number = call
                    connection.forward(frame._replace(call=number))
        except OSError:
            pass
        finally:
            for connection, number in list(self._calls.values()):
                connection.forward(Frame(Kind.CANCEL, number))
            self._writer.close()
            self._socket.close()

    def _begin(self, call: int, target: bytes, request: bytes) -> None:
        if target:
            self._forward_call(call, self._pool.connection_to(target, self._caller), request)
        else:
            self._writer.put(Frame.of(Kind.RESULT, call, self._answer(pool_messages.decode(request))))

    def _run_on_stack(self, context: str, selection: str, *words: str) -> None:
        """Run a command on the selected workers of a cached cluster, for the fast path of `ssh-all`.

        The first reply lists the workers and the cluster, and is empty if nothing was run. Worker K's call has the
        number K + 1.
        """
        if not (connected := self._pool.connected_cluster(context, selection)):
            self._writer.put(Frame(Kind.RUN_ON_STACK, 0))
            return
        cached, connections = connected
        self._writer.put(Frame(Kind.RUN_ON_STACK, 0, f"{' '.join(map(str, connections))}\n{cached.cluster}".encode()))
        for worker, connection in connections.items():
            command = words[0] if len(words) == 1 else list(words)
            request = request_for(commands.run, command, env=cached.variables[worker], with_input=False)
            self._forward_call(worker + 1, connection, request)

    def _forward_call(self, call: int, connection: HelperConnection, request: bytes) -> None:
        def reply(frame: Frame) -> None:
            if frame.kind in (Kind.RESULT, Kind.FAULT):
                with self._calls_lock:
                    self._calls.pop(call, None)
            self._writer.put(frame._replace(call=call))

        with self._calls_lock:
            self._calls[call] = (connection, connection.begin(request, reply))

    def _answer(self, message: pool_messages.Message) -> object:
        """Carry out a request to the pool itself, and return the reply."""
        match message:
            case pool_messages.LookUpCluster(context, selection):
                connected = self._pool.connected_cluster(context, selection)
                return connected[0].cluster if connected else None
            case pool_messages.Unlock(path, passphrase):
                return self._pool.dialer.keyring.unlock(path, passphrase)
            case Caller():
                self._caller = message
            case CachedCluster():
                self._pool.cache(message)
            case pool_messages.Disconnect(state_folder):
                self._pool.disconnect(state_folder)
            case _:
                assert_never(message)
        return None


def _is_current(cached: CachedCluster) -> bool:
    if cached.until is not None and time.time() >= cached.until:
        return False
    return all(change_detection.at(path) == tuple(stamp) for path, stamp in cached.stamps.items())


def main(address: Path) -> None:
    lock_path = address.with_suffix(".lock")
    if locks.acquire(lock_path, wait=False) is None:  # another pool is running
        return
    logging.getLogger("paramiko").addHandler(logging.NullHandler())  # its failures reach the caller anyway
    # Each host takes a descriptor or more, and the default limit can be as low as 256.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10240)), hard))
    Pool().serve(address)
    lock_path.unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)
