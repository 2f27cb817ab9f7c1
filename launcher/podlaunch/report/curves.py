"""Reads `metrics.jsonl` as it grows. Steps are counted through all stages of the run."""

import collections
import math
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from podlaunch.report import metric_lines, metric_names

Points = list[tuple[int, float]]

TOKEN_RATE, STEP_RATE = "tokens_per_second", "steps_per_second"
_RECENT = 20


class Curves:
    """The charted metrics and the throughput of each stage. `on_record` gets each step and its record."""

    def __init__(self, path: Path, on_record: Callable[[int, dict[str, Any]], None] = lambda *_: None) -> None:
        self._path = path
        self._on_record = on_record
        self._reset(0)

    def _reset(self, inode: int) -> None:
        self.stages: dict[int, dict[str, Points]] = collections.defaultdict(lambda: collections.defaultdict(list))
        self.stage = 1  # the latest that has logged a loss
        self.max_steps: int | None = None
        self.loss: float | None = None  # the newest, which is NaN once the run has diverged
        self._inode, self._offset = inode, 0
        self._last: dict[str, float] = {}

    @property
    def series(self) -> dict[str, Points]:
        """Return the latest stage's points, by the name of the metric."""
        return self.stages[self.stage]

    def refresh(self) -> "Curves":
        """Read the new records. If a later attempt has replaced the file, read it from the start."""
        try:
            with self._path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_ino != self._inode or status.st_size < self._offset:
                    self._reset(status.st_ino)
                file.seek(self._offset)
                for line in file:
                    if line.endswith(b"\n"):
                        self._offset += len(line)
                        record = metric_lines.parse(line)
                        if (step := metric_lines.step_of(record)) is not None:
                            self._add(step, record)
                            self._on_record(step, record)
        except OSError:
            pass
        return self

    def usual(self, name: str) -> float | None:
        """Return the median of a metric's latest values, which a pause for a save or an evaluation does not move."""
        recent = [value for _, value in self.series[name][-_RECENT:]]
        return statistics.median(recent) if recent else None

    def _add(self, step: int, fields: dict[str, Any]) -> None:
        record, stage = _numbers_in(fields), metric_lines.stage_of(fields)
        if "loss" in record and stage != self.stage:
            self.stage, self.max_steps, self._last = stage, None, {}
        if record.get("max_steps"):
            # The record's own `step` and `max_steps` count from the start of its stage.
            self.max_steps = int(record["max_steps"] + step - record.get("step", step))
        record["step"] = step
        self.loss = record.get("loss", self.loss)
        for name in filter(metric_names.is_charted, record):
            if math.isfinite(record[name]):
                self.stages[stage][name].append((step, record[name]))
        if not record.keys() >= {"loss", "time"}:
            return
        change = {name: record[name] - self._last[name] for name in record.keys() & self._last.keys()}
        if change.get("time", 0) > 0 and change["step"] > 0:
            self.series[STEP_RATE].append((step, change["step"] / change["time"]))
            if (tokens := change.get("num_tokens") or change.get("num_input_tokens_seen", 0)) > 0:
                self.series[TOKEN_RATE].append((step, tokens / change["time"]))
        self._last = record


def _numbers_in(fields: dict[str, Any]) -> dict[str, float]:
    """Return the record's numeric fields. A loss that is not a number becomes NaN."""
    usable = (name for name, value in fields.items() if type(value) in (int, float) and abs(value) < 1e100)
    return ({"loss": math.nan} if "loss" in fields else {}) | {name: float(fields[name]) for name in usable}


def thinned(points: Points, limit: int) -> Points:
    """Return at most `limit` points, each the mean of a group of neighbouring points."""
    size = math.ceil(len(points) / limit) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], statistics.fmean(value for _, value in group)) for group in groups]
