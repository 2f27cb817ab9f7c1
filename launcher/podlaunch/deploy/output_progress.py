"""Reports the output of a command on a host as progress, and keeps its end for an error message."""

import collections
import re
from collections.abc import Iterable

from podlaunch.progress import Event, Report
from podlaunch_payload.agent.joblog import BarThinner
from podlaunch_payload.agent.masking import Masker


class Relay:
    """Reports each line of a command's output as an event, with secrets masked.

    Lines that start with a match of `routine` are reported as transient.
    """

    def __init__(self, worker: int, report: Report, secrets: Iterable[str], routine: str | None = None) -> None:
        self._routine = routine
        self._worker = worker
        self._report = report
        self._masker = Masker(secrets)
        self._thinner = BarThinner()
        self._lines: collections.deque[str] = collections.deque(maxlen=25)
        self._all_lines: collections.deque[str] = collections.deque(maxlen=20_000)

    def __call__(self, data: bytes, _is_error: bool) -> None:
        self._pass_on(self._thinner.feed(self._masker.feed(data)))

    def tail(self) -> str:
        """Report any output that is still held back, and return the last lines, indented."""
        self._pass_on(self._thinner.feed(self._masker.flush()) + self._thinner.release())
        return "".join(f"    {line}\n" for line in self._lines)

    def output(self) -> str:
        """Report any output that is still held back, and return all of it, or the end of a very long one."""
        self.tail()
        return "".join(f"{line}\n" for line in self._all_lines)

    def _pass_on(self, data: bytes) -> None:
        for line in data.decode(errors="replace").splitlines():
            if text := line.strip():
                self._all_lines.append(line)
                is_routine = bool(self._routine and re.match(self._routine, text))
                # After the first other line, a line that looks routine may be part of an error.
                if self._lines or not is_routine:
                    self._lines.append(line)
                self._report(Event("detail", text, self._worker, is_transient=is_routine))
