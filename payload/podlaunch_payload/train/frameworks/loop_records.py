"""Gathers the numbers that a script's own loop logs, often one at a time, into records of `metrics.jsonl`."""

import collections
import contextlib
import numbers
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from podlaunch_payload.train import metrics
from podlaunch_payload.train.frameworks import logs

# A script that never turns out to use a framework must not fill the memory with records that are never written.
_MAX_WAITING = 20_000


@dataclass
class _Record:
    step: int
    values: dict[str, float]
    time: float


class Records:
    """The records that have not been written yet."""

    def __init__(self) -> None:
        self._waiting: collections.deque[_Record] = collections.deque(maxlen=_MAX_WAITING)
        self._size = metrics.file_size()
        self._lock = threading.Lock()

    def add(self, step: int, values: Any, logged_step: Any) -> None:
        """Add the numbers among `values` to the step's record. A new value for the same name starts another record."""
        if not (found := dict(_numbers_in(values))):
            return
        found = dict(_numbers_in({"step": logged_step})) | found
        with self._lock:
            last = self._waiting[-1] if self._waiting else None
            if last and last.step == step and all(last.values.get(name, new) == new for name, new in found.items()):
                last.values |= found
            else:
                self._waiting.append(_Record(step, found, time.time()))

    def write(self) -> None:
        """Write the waiting records, unless the script writes to the file itself and would have its values twice."""
        if not self._waiting:
            return
        with self._lock, contextlib.suppress(OSError):
            if metrics.file_size() != self._size:
                self._waiting.clear()
            while self._waiting:
                record = self._waiting.popleft()
                logs.record(record.step, record.values, at=record.time)
                self._size = metrics.file_size()


def _numbers_in(values: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the name and value of each single number. Trackers also take images, tables and text."""
    for name, value in values.items() if isinstance(values, Mapping) else ():
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{prefix}{name}/")
        elif isinstance(number := value.item() if _is_readable_scalar(value) else value, numbers.Real):
            yield f"{prefix}{name}", number if isinstance(number, int) else float(number)


def _is_readable_scalar(value: Any) -> bool:
    """Return whether this is an array with one value, which a rank can read without the other ranks."""
    if not hasattr(value, "item") or not all(size == 1 for size in getattr(value, "shape", [0])):
        return False
    # A DTensor has `placements`. Reading an XLA tensor runs its graph, with any collectives in it.
    return not (hasattr(value, "placements") or getattr(value, "is_xla", False) or getattr(value, "is_meta", False))
