"""Forwards ports on this machine's loopback to ports on a host."""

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


def parse(ports: str) -> list[tuple[int | None, int]]:
    """Parse a list such as `8080:6006,8888` into pairs of a local port (None if left out) and a host's port."""
    pairs = []
    for part in ports.split(","):
        match = re.fullmatch(r"\s*(?:([0-9]{1,5}):)?([0-9]{1,5})\s*", part)
        if not match or not 0 < int(match[2]) < 65536 or int(match[1] or 0) >= 65536:
            raise InputError(f"{part!r:.40} is not a port. Write 6006, or 8080:6006 for another here, or 6006,8888.")
        pairs.append((int(match[1]) if match[1] else None, int(match[2])))
    return pairs


class Forwarder(contextlib.AbstractContextManager["Forwarder"]):
    """Forwards one port. Without `own_port` it listens on the same number as the host, or on any if that is taken."""

    def __init__(self, remote: Remote, own_port: int | None, port: int, report: Report) -> None:
        self._remote, self._port, self._report = remote, port, report
        self._last_warning = ""
        # On a local host the server itself needs the port, so the default there is any free port.
        default_port = 0 if remote.cluster.is_this_machine else port
        local_port = default_port if own_port is None else own_port
        try:
            self._listener = socket.create_server(("127.0.0.1", local_port))
        except OSError as error:
            if own_port is not None or error.errno not in (errno.EADDRINUSE, errno.EACCES):
                message = f"port {local_port} cannot be opened here: {error.strerror}. Choose another."
                raise InputError(message) from None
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
                threading.Thread(target=self._forward, args=(self._listener.accept()[0],), daemon=True).start()

    def _forward(self, client: socket.socket) -> None:
        options = CallOptions(lambda data, _: client.sendall(data), lambda stream: stream.send_input(client.recv))
        with client, contextlib.suppress(OSError, ClosedError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                self._remote.call_with(options, tunnels.tunnel, port=self._port)
                self._last_warning = ""
            except LaunchError as error:
                self._warn(error)
            client.shutdown(socket.SHUT_RDWR)

    def _warn(self, error: LaunchError) -> None:
        """Report a failure once, however often a browser retries."""
        is_refused = isinstance(error, HostError) and error.cause in ("ECONNREFUSED", "EADDRNOTAVAIL")
        problem = f"nothing listens on port {self._port} of {self._remote.label} yet" if is_refused else str(error)
        if problem != self._last_warning:
            self._last_warning = problem
            self._report(Event("warning", problem))
