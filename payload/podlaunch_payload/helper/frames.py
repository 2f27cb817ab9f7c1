"""The protocol that is spoken from a command to the pool, and from the pool to a helper.

Many calls share a connection. Each has its own flow-control window, so a reader that stalls delays no other call.
"""

from __future__ import annotations

import contextlib
import json
import queue
import threading
import time
from typing import Any, Callable, NamedTuple, TypedDict

from podlaunch_payload.helper import wire
from podlaunch_payload.helper.wire import CHUNK, WINDOW, Kind

__all__ = ["CHUNK", "Fault", "Frame", "FrameReader", "FrameWriter", "Kind", "LockedKeyFault", "Stream"]

HEARTBEAT_SECONDS = 1.0
_LARGE_BYTES = 64 * 1024
# A window that is used up this quickly is doubled. So it grows to fill a fast connection with a long round trip,
# and a slow connection never queues much.
_GROWTH_SECONDS = 0.3
_MAX_WINDOW = 32 * 1024 * 1024


class Fault(TypedDict):
    """The body of a FAULT frame: why a call has no result."""

    # From the helper: an errno name, "mismatch" or "failed". From the pool: "unreachable", "refused" or "locked".
    cause: str
    message: str


class LockedKeyFault(Fault):
    """A fault with the cause "locked"."""

    key: str  # the path of the private key that needs its passphrase


class Frame(NamedTuple):
    """One message of a call. `kind` is one of `Kind`, and `call` is the call's number on its connection."""

    kind: int
    call: int
    body: bytes = b""

    @classmethod
    def of(cls, kind: int, call: int, value: Any) -> Frame:
        """Make a frame whose body is `value` as JSON."""
        return cls(kind, call, json.dumps(value).encode())

    def value(self) -> Any:
        return json.loads(self.body)

    def encode(self) -> bytes:
        return wire.encode(*self)


class FrameReader(wire.Reader):
    def read(self) -> Frame:
        return Frame(*self.next())


class FrameWriter:
    """Sends frames without blocking the caller, and heartbeats when there is nothing to send.

    `divert` may send a large frame's body another way, and returns a frame that refers to it.
    """

    def __init__(self, send: Callable[[bytes], object], divert: Callable[[Frame], Frame] | None = None) -> None:
        self._send, self._divert = send, divert
        self._outbox: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()
        threading.Thread(target=self._drain, daemon=True).start()

    def put(self, frame: Frame) -> None:
        self._outbox.put(frame)

    def close(self) -> None:
        self._outbox.put(None)

    def _drain(self) -> None:
        # The reading side reports a broken connection, so this side only has to stop.
        with contextlib.suppress(Exception):
            while True:
                try:
                    frame = self._outbox.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    frame = Frame(Kind.HEARTBEAT, 0)
                if frame is None:
                    return
                if self._divert and frame.kind == Kind.DATA and len(frame.body) >= _LARGE_BYTES:
                    frame = self._divert(frame)
                self._send(frame.encode())


class Stream:
    """One end of one call."""

    def __init__(self, call: int, writer: FrameWriter) -> None:
        self.call = call
        self.ended = threading.Event()
        self._writer = writer
        self._inbox: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self._credit = WINDOW
        self._credit_changed = threading.Condition()
        self._window = WINDOW
        self._credit_owed = self._round_bytes = 0
        self._round_began = time.monotonic()

    def deliver(self, frame: Frame) -> None:
        """Take a frame that has arrived for this call."""
        if frame.kind not in (Kind.CREDIT, Kind.RESULT, Kind.FAULT, Kind.CANCEL):
            self._inbox.put(frame)
            return
        with self._credit_changed:
            if frame.kind == Kind.CREDIT:
                self._credit += frame.value()
            else:
                self.ended.set()
                self._inbox.put(frame)
            self._credit_changed.notify_all()

    def receive(self, timeout: float | None = None) -> Frame:
        """Return the next frame, or raise queue.Empty when `timeout` passes."""
        frame = self._inbox.get(timeout=timeout)
        if frame.kind in (Kind.DATA, Kind.ERROR_DATA):
            self._give_credit(len(frame.body))
        return frame

    def _give_credit(self, size: int) -> None:
        """Let the other end send as much as has been read here, and grow the window if it was used up quickly."""
        self._credit_owed += size
        self._round_bytes += size
        if self._round_bytes >= self._window:
            now = time.monotonic()
            if now - self._round_began < _GROWTH_SECONDS and self._window < _MAX_WINDOW:
                self._credit_owed += self._window
                self._window *= 2
            self._round_bytes, self._round_began = 0, now
        if self._credit_owed >= WINDOW // 4:
            self.send_control(Kind.CREDIT, self._credit_owed)
            self._credit_owed = 0

    def send(self, data: bytes, kind: int = Kind.DATA) -> bool:
        """Wait for room in the window and send. Return False if the other end has finished with the call."""
        for start in range(0, len(data), CHUNK):
            piece = data[start : start + CHUNK]
            with self._credit_changed:
                self._credit_changed.wait_for(lambda: self._credit > 0 or self.ended.is_set())
                if self.ended.is_set():
                    return False
                self._credit -= len(piece)
            self._writer.put(Frame(kind, self.call, piece))
        return True

    def send_input(self, read: Callable[[int], bytes]) -> None:
        """Send what `read` returns until it ends or fails, or the call ends, and then mark the end of the data."""
        with contextlib.suppress(OSError):
            while (data := read(CHUNK)) and self.send(data):
                pass
        self.send_control(Kind.END_OF_DATA)

    def send_control(self, kind: int, value: Any = None) -> None:
        """Send a frame with a JSON body, without waiting for room in the window."""
        self._writer.put(Frame.of(kind, self.call, value))
