"""Shows that an agent is at work, so that a frozen one can be told from a quiet one.

The agent keeps changing a small file. A reader looks only at whether the content has changed, and measures the wait on
its own monotonic clock, so it does not matter what any wall clock says.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator

from podlaunch_payload.agent.layout import AttemptFolder

BEAT_SECONDS = 0.2


class Heartbeat:
    def __init__(self, folder: AttemptFolder) -> None:
        self._path = folder.heartbeat
        self._beaten_at = -math.inf

    def beat(self) -> None:
        """Change the file, unless that was done a moment ago."""
        if time.monotonic() - self._beaten_at < BEAT_SECONDS:
            return
        self._beaten_at = time.monotonic()
        # Overwritten in place, which a full disk still allows.
        with contextlib.suppress(OSError), open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(os.urandom(8).hex().encode())

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """Keep beating during work that may take hours, such as hashing the results."""
        done = threading.Event()

        def keep_beating() -> None:
            while not done.wait(BEAT_SECONDS):
                self.beat()

        threading.Thread(target=keep_beating, daemon=True).start()
        try:
            yield
        finally:
            done.set()


def read(folder: AttemptFolder) -> bytes:
    try:
        return folder.heartbeat.read_bytes()
    except OSError:
        return b""


class Silence:
    """Measures for how long a heartbeat has been seen to stand still.

    At most `longest_gap` counts between two looks. A longer gap means that the observer itself was held up, and the
    agent may have been held up with it.
    """

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._beat: bytes | None = None
        self._looked_at = 0.0
        self._seconds = 0.0

    def seconds(self, beat: bytes) -> float:
        """Take in the file's content as it is now, and return the seconds for which it has not changed."""
        now = time.monotonic()
        self._seconds = self._seconds + min(now - self._looked_at, self._longest_gap) if beat == self._beat else 0
        self._beat, self._looked_at = beat, now
        return self._seconds
