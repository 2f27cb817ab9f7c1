"""More ways in for large data. sshd lets 2 MiB be under way on a channel, which is 20 MB/s at 100 ms."""

from __future__ import annotations

import contextlib
import socket
import time

from podlaunch_payload.helper import wire
from podlaunch_payload.helper.frames import Frame, Kind, Stream

_OPENING_SECONDS = 20
_ABANDONED_SECONDS = 180
_lanes: dict[int, wire.Reader] = {}


def accept_lanes(stream: Stream, tokens: list[str]) -> bool:
    """Sends a port on loopback, to which sshd then forwards a connection for each token, opening with it."""
    deadline = time.monotonic() + _OPENING_SECONDS
    found: dict[int, wire.Reader] = {}
    with socket.create_server(("127.0.0.1", 0), backlog=len(tokens)) as listener:
        stream.send(b"%d" % listener.getsockname()[1])
        listener.settimeout(0.2)
        while len(found) < len(tokens):
            if stream.over.is_set() or time.monotonic() > deadline:
                return False
            with contextlib.suppress(OSError, ValueError):
                lane = listener.accept()[0]
                lane.settimeout(5)
                reader = wire.Reader(lane.recv)
                found[tokens.index(reader.take(len(tokens[0])).decode())] = reader
                lane.settimeout(_ABANDONED_SECONDS)
    _lanes.update(found)
    return True


def fetch(stand_in: Frame) -> Frame:
    lane, size = stand_in.value()
    return Frame(Kind.DATA, stand_in.call, _lanes[lane].take(size))
