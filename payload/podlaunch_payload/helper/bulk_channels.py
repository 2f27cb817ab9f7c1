"""Extra channels for large uploads. sshd allows 2 MiB in flight on a channel, which is 20 MB/s at 100 ms."""

from __future__ import annotations

import contextlib
import socket
import time

from podlaunch_payload.helper import wire
from podlaunch_payload.helper.frames import Frame, Kind, Stream

_ACCEPT_SECONDS = 20
_ABANDONED_SECONDS = 180
_readers: dict[int, wire.Reader] = {}


def accept_channels(stream: Stream, tokens: list[str]) -> bool:
    """Listen on loopback, send the port, and return whether a connection arrived for every token.

    The pool has sshd forward these connections, and sends a token first on each.
    """
    deadline = time.monotonic() + _ACCEPT_SECONDS
    accepted: dict[int, wire.Reader] = {}
    with socket.create_server(("127.0.0.1", 0), backlog=len(tokens)) as listener:
        stream.send(b"%d" % listener.getsockname()[1])
        listener.settimeout(0.2)
        while len(accepted) < len(tokens):
            if stream.ended.is_set() or time.monotonic() > deadline:
                return False
            with contextlib.suppress(OSError, ValueError):
                connection = listener.accept()[0]
                connection.settimeout(5)
                reader = wire.Reader(connection.recv)
                accepted[tokens.index(reader.take(len(tokens[0])).decode())] = reader
                connection.settimeout(_ABANDONED_SECONDS)
    _readers.update(accepted)
    return True


def fetch(reference: Frame) -> Frame:
    """Read the data that a BULK_DATA frame refers to, and return it as a DATA frame."""
    index, size = reference.value()
    return Frame(Kind.DATA, reference.call, _readers[index].take(size))
