"""Ports on this machine's loopback that lead to a host's."""

import contextlib
import errno
import re
import socket
import threading

from podlaunch.errors import HostError, InputError, LaunchError
from podlaunch.progress import Event, Report
from podlaunch.ssh.remote import CallOptions, Remote
from podlaunch.ssh.session import ClosedError
from podlaunch_payload.helper import tunnels
from podlaunch_payload.helper.frames import CHUNK, Kind, Stream


def parse(ports: str) -> list[tuple[int | None, int]]:
    """This machine's port, if it is named, and the host's."""
    pairs = []
    for part in ports.split(","):
        found = re.fullmatch(r"\s*(?:([0-9]{1,5}):)?([0-9]{1,5})\s*", part)
        if not found or not 0 < int(found[2]) < 65536 or int(found[1] or 0) >= 65536:
            raise InputError(f"{part!r:.40} is not a port. Write 6006, or 8080:6006 for another here, or 6006,8888.")
        pairs.append((int(found[1]) if found[1] else None, int(found[2])))
    return pairs


class Forwarder(contextlib.AbstractContextManager["Forwarder"]):
    """Without a port of its own it takes the host's number, or any if that is taken."""

    def __init__(self, remote: Remote, own_port: int | None, port: int, report: Report) -> None:
        self._remote, self._port, self._report = remote, port, report
        self._problem = ""
        # A local host's server needs that very port.
        wanted = (0 if remote.cluster.is_this_machine else port) if own_port is None else own_port
        try:
            self._listener = socket.create_server(("127.0.0.1", wanted))
        except OSError as error:
            if own_port is not None or error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise InputError(f"port {wanted} cannot be opened here: {error.strerror}. Choose another.") from None
            self._listener = socket.create_server(("127.0.0.1", 0))
        self.own_port: int = self._listener.getsockname()[1]
        if remote.cluster.is_this_machine and self.own_port == port:
            self._listener.close()
            raise InputError(f"{remote.label} is on this machine, so port {port} would lead to itself. Leave one out.")
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self._listener.accept()[0],), daemon=True).start()

    def _carry(self, client: socket.socket) -> None:
        def feed(stream: Stream) -> None:
            with contextlib.suppress(OSError):
                while (data := client.recv(CHUNK)) and stream.send(data):
                    pass
            stream.tell(Kind.END_OF_DATA)

        with client, contextlib.suppress(OSError, ClosedError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                self._remote.call_with(
                    CallOptions(lambda data, _: client.sendall(data), feed), tunnels.tunnel, port=self._port
                )
                self._problem = ""
            except LaunchError as error:
                self._warn(error)
            client.shutdown(socket.SHUT_RDWR)

    def _warn(self, error: LaunchError) -> None:
        """Once, however often a browser tries."""
        is_refused = isinstance(error, HostError) and error.cause in ("ECONNREFUSED", "EADDRNOTAVAIL")
        problem = f"nothing listens on port {self._port} of {self._remote.label} yet" if is_refused else str(error)
        if problem != self._problem:
            self._problem = problem
            self._report(Event("warning", problem))
