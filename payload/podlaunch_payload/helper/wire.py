"""Encodes frames as bytes. The fast path of `ssh-all` imports this module, so it imports as little as possible."""

from __future__ import annotations

import itertools
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

CHUNK = 256 * 1024
WINDOW = 4 * 1024 * 1024  # the bytes that a call may send before it has been given credit
_MAGIC = b"\xf0PL\x01"
_HEADER = struct.Struct("!4sBII8s")
_marks = itertools.count(int.from_bytes(os.urandom(7), "big"))


class Kind:
    CALL = 1
    DATA = 2  # standard input one way, standard output the other
    ERROR_DATA = 3
    END_OF_DATA = 4
    RESULT = 5
    FAULT = 6
    CANCEL = 7
    CREDIT = 8  # how many more bytes the other end may send
    RESIZE = 9  # of a terminal
    HEARTBEAT = 10
    BULK_DATA = 11  # refers to data that was sent on a bulk channel
    RUN_ON_STACK = 12  # run one command on a cluster that the pool has cached


def encode(kind: int, call: int, body: bytes) -> bytes:
    """Return a frame as bytes.

    The same mark is in the header and after the body. If another process on the host writes into the middle of the
    frame, the second mark is out of place, and the reader notices.
    """
    mark = next(_marks).to_bytes(8, "little")
    return b"".join((_HEADER.pack(_MAGIC, kind, call, len(body), mark), body, mark))


class Reader:
    """Reads frames, and skips whatever a start-up file's background job prints between them."""

    def __init__(self, receive: Callable[[int], bytes]) -> None:
        self._receive = receive
        self._block = b""
        self._at = 0

    def next(self, with_heartbeats: bool = False) -> tuple[int, int, bytes]:
        """Return the kind, call number and body of the next frame. Raise OSError when the connection ends."""
        while True:
            head = self.take(_HEADER.size)
            while not head.startswith(_MAGIC):
                start = head.find(_MAGIC[:1], 1)
                kept = head[start:] if start > 0 else b""
                head = kept + self.take(_HEADER.size - len(kept))
            _, kind, call, length, mark = _HEADER.unpack(head)
            body = self.take(length)
            if self.take(len(mark)) != mark:
                raise ConnectionError("something else on the host wrote into the connection")
            if with_heartbeats or kind != Kind.HEARTBEAT:
                return kind, call, body

    def take(self, size: int) -> bytes:
        """Return exactly `size` bytes."""
        parts = []
        while size:
            if self._at == len(self._block):
                # A long body is asked for exactly, which saves cutting it out of a block. More may be given.
                self._block, self._at = self._receive(max(size, 16384)), 0
                if not self._block:
                    raise ConnectionError("the connection was closed")
            parts.append(self._block[self._at : self._at + size])
            self._at += len(parts[-1])
            size -= len(parts[-1])
        return b"".join(parts)
