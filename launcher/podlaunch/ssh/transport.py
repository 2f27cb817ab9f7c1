"""Sets paramiko's transport up for speed."""

import contextlib
import queue
import socket
from typing import Any

import paramiko
from paramiko.buffered_pipe import BufferedPipe, PipeTimeout

# These encrypt and authenticate in one pass over the data, where the others take two.
_FASTEST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")
# Every key exchange stalls the connection for a few round trips. This is the top of OpenSSH's own range.
_REKEY_BYTES = 4 * 2**30
_WAKE_SECONDS = 2


class _ReadAhead:
    """A socket that reads in large blocks.

    Without it, paramiko makes two system calls for every packet, and releases the GIL each time.
    """

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._block = b""
        self._at = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def recv(self, size: int) -> bytes:
        if self._at >= len(self._block):
            self._block, self._at = self._socket.recv(1 << 18), 0
        self._at += size
        return self._block[self._at - size : self._at]

    def settimeout(self, _: float) -> None:
        """Use a longer timeout than paramiko asks for.

        Waking ten times a second is too often for hundreds of idle connections, and `close` wakes the reader at once.
        """
        self._socket.settimeout(_WAKE_SECONDS)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class Packets(BufferedPipe):  # type: ignore[type-arg]
    """A channel's input buffer for one reader. paramiko's own buffer moves all that it holds after every read."""

    def __init__(self) -> None:
        super().__init__()
        self._packets: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def feed(self, data: bytes) -> None:
        if data:
            self._packets.put(data)

    def close(self) -> None:
        self._packets.put(b"")

    def read(self, nbytes: int, timeout: float | None = None) -> bytes:
        """Return whole packets, which may add up to more than `nbytes`."""
        try:
            parts = [self._packets.get(timeout=timeout)]
        except queue.Empty:
            raise PipeTimeout from None
        size = len(parts[0])
        while parts[-1] and size < nbytes and not self._packets.empty():
            parts.append(self._packets.get())
            size += len(parts[-1])
        if not parts[-1]:
            self.close()  # so that the next read sees the end too
        return b"".join(parts)


def make_transport(carrier: Any, **options: Any) -> paramiko.Transport:
    wrapped: Any = _ReadAhead(carrier) if isinstance(carrier, socket.socket) else carrier
    transport = paramiko.Transport(wrapped, **options)
    security = transport.get_security_options()
    security.ciphers = sorted(security.ciphers, key=lambda name: name not in _FASTEST_CIPHERS)
    transport.packetizer.REKEY_BYTES = _REKEY_BYTES
    return transport
