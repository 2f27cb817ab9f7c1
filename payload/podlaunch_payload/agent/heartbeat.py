"""Shows that an agent is running, so that a frozen agent can be told from one with nothing to report.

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
        self._written_at = -math.inf

    def beat(self) -> None:
        """Change the file, unless that was done a moment ago."""
        if time.monotonic() - self._written_at < BEAT_SECONDS:
            return
        self._written_at = time.monotonic()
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
    """Measures for how long a heartbeat has not changed.

    At most `longest_gap` seconds count between two checks. A longer gap means that the observer itself was suspended,
    and the agent may have been suspended with it.
    """

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._beat: bytes | None = None
        self._checked_at = 0.0
        self._seconds = 0.0

    def seconds(self, beat: bytes) -> float:
        """Return the seconds for which the heartbeat has not changed, given the file's current content."""
        now = time.monotonic()
        self._seconds = self._seconds + min(now - self._checked_at, self._longest_gap) if beat == self._beat else 0
        self._beat, self._checked_at = beat, now
        return self._seconds
