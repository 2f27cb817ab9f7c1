"""Prints hosts' output as lines of plain text."""

import functools
import os
import re
import sys
import threading

# Escape sequences, then any other control character except tab and newline.
_CONTROLS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]P^_X][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)
_UNFINISHED_LINE_SECONDS = 1.0
_LONGEST_LINE = 16 * 1024 * 1024


def plain(text: str) -> str:
    """Return `text` without escape sequences and control characters, which could take over the user's terminal."""
    return _CONTROLS.sub("", text)


def prefix(worker: int) -> str:
    return f"[{worker}] "


class LiveLines:
    """Prints output in whole lines, so that two hosts never share a line.

    A terminal also gets a line that stays unfinished for a second, such as a progress bar.
    """

    def __init__(self) -> None:
        self._unfinished: dict[tuple[int, bool], bytearray] = {}
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None

    def __call__(self, worker: int, data: bytes, is_error: bool) -> None:
        with self._lock:
            held = self._unfinished.setdefault((worker, is_error), bytearray())
            finished, newline, rest = data.rpartition(b"\n")
            if newline:
                self._print(worker, is_error, bytes(held) + finished)
                held.clear()
            held += rest
            if len(held) > _LONGEST_LINE:
                self.finish()
            elif held and _is_terminal(is_error) and not (self._timer and self._timer.is_alive()):
                self._timer = threading.Timer(_UNFINISHED_LINE_SECONDS, self.finish, [True])
                self._timer.start()

    def finish(self, terminals_only: bool = False) -> None:
        """Print the unfinished lines."""
        with self._lock:
            for (worker, is_error), held in self._unfinished.items():
                if held and (not terminals_only or _is_terminal(is_error)):
                    self._print(worker, is_error, bytes(held))
                    held.clear()

    @staticmethod
    def _print(worker: int, is_error: bool, lines: bytes) -> None:
        if _is_terminal(is_error):
            redrawn = (line.rstrip("\r").rpartition("\r")[2] for line in lines.decode(errors="replace").split("\n"))
            lines = plain("\n".join(redrawn)).encode()
        start = prefix(worker).encode()
        stream = sys.stderr if is_error else sys.stdout
        stream.buffer.write(start + lines.replace(b"\n", b"\n" + start) + b"\n")
        stream.buffer.flush()


@functools.cache
def _is_terminal(is_error: bool) -> bool:
    return os.isatty(2 if is_error else 1)
