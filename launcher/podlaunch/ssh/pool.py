"""The process that keeps connections warm. It routes frames between commands and helpers, and exits when idle."""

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
from podlaunch.ssh.helper_connection import Link
from podlaunch.ssh.pool_messages import CachedCluster, Caller
from podlaunch.ssh.session import request_for
from podlaunch_payload import records
from podlaunch_payload.helper import change_detection, commands, locks
from podlaunch_payload.helper.frames import Frame, FrameReader, FrameWriter, Kind

_FIRST_CLIENT_SECONDS = 10
_MAX_CACHED_CLUSTERS = 64


class Pool:
    def __init__(self) -> None:
        self.dialer = Dialer()
        self._clusters: dict[str, CachedCluster] = {}  # by context
        self._lock = threading.Lock()
        self._links: dict[bytes, Link] = {}
        self._clients: list[threading.Thread] = []

    def serve(self, address: Path) -> None:
        home, idle_seconds = paths.home(), daemons.idle_seconds()
        with socket.socket(socket.AF_UNIX) as listener:
            address.unlink(missing_ok=True)
            listener.bind(str(address))
            listener.listen(128)
            listener.settimeout(0.25)
            last_busy, patience = time.monotonic(), float(_FIRST_CLIENT_SECONDS)
            while self._clients or (time.monotonic() - last_busy < patience and home.exists()):
                with contextlib.suppress(TimeoutError):
                    self._clients.append(threading.Thread(target=Client(self, listener.accept()[0]).serve, daemon=True))
                    self._clients[-1].start()
                if self._clients:
                    last_busy = time.monotonic()
                    self._clients = [client for client in self._clients if client.is_alive()]
                    has_links = any(link.is_usable for link in list(self._links.values()))
                    patience = idle_seconds if has_links else 0.5
            address.unlink(missing_ok=True)
        self.disconnect(None)

    def link(self, target: bytes, caller: Caller) -> Link:
        with self._lock:
            link = self._links.get(target)
            if link is None or not link.is_usable:
                fields, state_folder = json.loads(target)
                link = self._links[target] = Link(records.build(Host, fields), Path(state_folder), self.dialer, caller)
            return link

    def cache(self, cached: CachedCluster) -> None:
        if len(self._clusters) >= _MAX_CACHED_CLUSTERS:
            self._clusters.clear()
        self._clusters[cached.context] = cached

    def warm(self, context: str, selection: str | None) -> tuple[CachedCluster, dict[int, Link]] | None:
        """Only if all the chosen hosts are connected: anything else may need the stack woken or asked about."""
        cached = self._clusters.get(context)
        if cached is None or not _is_current(cached):
            return None
        try:
            workers = select_workers(selection, len(cached.targets))
        except InputError:
            return None
        found = {worker: self._links.get(cached.targets[worker].encode()) for worker in workers}
        links = {worker: link for worker, link in found.items() if link and link.is_connected}
        return (cached, links) if len(links) == len(workers) else None

    def disconnect(self, state_folder: str | None) -> None:
        with self._lock:
            chosen = [key for key, link in self._links.items() if state_folder in (None, str(link.state_folder))]
            links = [self._links.pop(key) for key in chosen]
        for link in links:
            link.close("the connection was closed by another launch command")


class Client:
    """One command's connection. When it ends, however abruptly, its calls are cancelled."""

    def __init__(self, pool: Pool, connection: socket.socket) -> None:
        self._pool = pool
        self._connection = connection
        self._writer = FrameWriter(connection.sendall)
        self._calls: dict[int, tuple[Link, int]] = {}
        self._calls_lock = threading.RLock()
        self._caller = Caller({}, 0)

    def serve(self) -> None:
        reader = FrameReader(self._connection.recv)
        self._writer.put(Frame(Kind.BEAT, 0))
        try:
            while True:
                frame = reader.read()
                if frame.kind == Kind.CALL:
                    self._begin(frame.call, *frame.body.split(b"\n", 1))
                elif frame.kind == Kind.SHORTCUT:
                    self._take_shortcut(*map(os.fsdecode, frame.body.split(b"\0")))
                elif call := self._calls.get(frame.call):
                    call[0].forward(frame._replace(call=call[1]))
        except OSError:
            pass
        finally:
            for link, number in list(self._calls.values()):
                link.forward(Frame(Kind.CANCEL, number))
            self._writer.close()
            self._connection.close()

    def _begin(self, call: int, target: bytes, request: bytes) -> None:
        if target:
            self._pass_on(call, self._pool.link(target, self._caller), request)
        else:
            self._writer.put(Frame.of(Kind.RESULT, call, self._answer(pool_messages.decode(request))))

    def _take_shortcut(self, context: str, selection: str, *words: str) -> None:
        """The answer is empty if nothing was run. Otherwise worker K's call has the number K + 1."""
        if not (found := self._pool.warm(context, selection)):
            self._writer.put(Frame(Kind.SHORTCUT, 0))
            return
        cached, links = found
        self._writer.put(Frame(Kind.SHORTCUT, 0, f"{' '.join(map(str, links))}\n{cached.cluster}".encode()))
        for worker, link in links.items():
            command = words[0] if len(words) == 1 else list(words)
            request = request_for(commands.run, command, env=cached.variables[worker], with_input=False)
            self._pass_on(worker + 1, link, request)

    def _pass_on(self, call: int, link: Link, request: bytes) -> None:
        def reply(frame: Frame) -> None:
            if frame.kind in (Kind.RESULT, Kind.FAULT):
                with self._calls_lock:
                    self._calls.pop(call, None)
            self._writer.put(frame._replace(call=call))

        with self._calls_lock:
            self._calls[call] = (link, link.begin(request, reply))

    def _answer(self, message: pool_messages.Message) -> object:
        """Carry out a request to the pool itself, and return the reply."""
        match message:
            case pool_messages.LookUpCluster(context, selection):
                warm = self._pool.warm(context, selection)
                return warm[0].cluster if warm else None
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
    if locks.acquire(lock_path, wait=False) is None:
        return
    logging.getLogger("paramiko").addHandler(logging.NullHandler())  # its failures reach the caller anyway
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10240)), hard))
    Pool().serve(address)
    lock_path.unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)
