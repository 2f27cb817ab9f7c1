"""Passes a host's installer output on as progress, and keeps its end for an error message."""

import collections
from collections.abc import Iterable

from podlaunch.progress import Event, Report
from podlaunch_payload.agent.joblog import BarThinner
from podlaunch_payload.agent.masking import Masker


class Relay:
    def __init__(self, worker: int, report: Report, secrets: Iterable[str], chatter: tuple[str, ...] = ()) -> None:
        """Lines that start with any of `chatter` are dropped."""
        self._chatter = chatter
        self._worker = worker
        self._report = report
        self._masker = Masker(secrets)
        self._thinner = BarThinner()
        self._lines: collections.deque[str] = collections.deque(maxlen=25)

    def __call__(self, data: bytes, _is_error: bool) -> None:
        self._pass_on(self._thinner.feed(self._masker.feed(data)))

    def tail(self) -> str:
        self._pass_on(self._thinner.feed(self._masker.flush()) + self._thinner.release())
        return "".join(f"    {line}\n" for line in self._lines)

    def _pass_on(self, data: bytes) -> None:
        for line in data.decode(errors="replace").splitlines():
            if line.strip() and not line.strip().startswith(self._chatter):
                self._lines.append(line)
                self._report(Event("detail", line.strip(), self._worker))
