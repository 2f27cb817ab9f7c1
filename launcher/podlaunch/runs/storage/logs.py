"""Keeps copies of the hosts' logs and metrics in the mirror, and joins them across attempts in `runs/NAME/`."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from podlaunch.report import metric_lines
from podlaunch.runs.record import RunRecord
from podlaunch_payload.helper import files
from podlaunch_payload.store import commits
from podlaunch_payload.store.commits import Claim

_TIMING = re.compile(r"time|.*_(runtime|per_second|time)")


def size_of(path: Path) -> int:
    """Return a file's size, or 0 if it does not exist."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def stored_log(run: RunRecord, attempt: int, worker: int) -> Path:
    return run.mirror.path(commits.log_key(attempt, worker))


def stored_metrics(run: RunRecord, attempt: int, worker: int) -> Path:
    return run.mirror.path(commits.metrics_key(attempt, worker))


def append(path: Path, data: bytes) -> None:
    """Append to a file, making it and its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def update_log(run: RunRecord, last_attempt: int, worker: int) -> None:
    """Append to the worker's log whatever it lacks of the attempts' logs, laid end to end."""
    append(run.log(worker), b"")
    skip = size_of(run.log(worker))
    for attempt in range(1, last_attempt + 1):
        part = stored_log(run, attempt, worker)
        if skip < size_of(part):
            with part.open("rb") as source, run.log(worker).open("ab") as target:
                source.seek(skip)
                shutil.copyfileobj(source, target)
        skip = max(0, skip - size_of(part))


class Metrics:
    """Keeps metrics.jsonl with each step of each stage once. A step that is trained again gets the later record."""

    def __init__(self, run: RunRecord, attempt: int) -> None:
        self._run = run
        self._attempt = attempt
        self._path = run.metrics
        self._source: Path | None = None
        self._offset = 0
        self._history = _History()
        self.last_step = 0

    def update(self) -> None:
        """Append the attempt's new records to metrics.jsonl. The first call rebuilds it from earlier attempts."""
        source = self._written_by(self._attempt)
        if source != self._source or not self._path.exists():
            self._history = self._earlier_attempts()
            files.write_atomically(self._path, b"".join(self._history.lines))
            self._source, self._offset = source, 0
        if size_of(source) > self._offset:
            with source.open("rb") as file:
                file.seek(self._offset)
                lines, newline, _ = file.read().rpartition(b"\n")
            new = list(self._history.new_among(lines + newline))
            append(self._path, b"".join(new))
            self._offset += len(lines + newline)
            self.last_step = max([self.last_step, *(_position(metric_lines.parse(line))[1] for line in new)])

    def _written_by(self, attempt: int) -> Path:
        """Return the attempt's metrics file. Rank 0 writes it, and may be on any worker."""
        paths = [stored_metrics(self._run, attempt, worker) for worker in range(self._run.header.workers)]
        return next((path for path in paths if size_of(path)), paths[0])

    def _earlier_attempts(self) -> "_History":
        history = _History()
        for claim in commits.claims(self._run.mirror):
            if claim.attempt <= self._attempt:
                history.go_back_to(claim)
            if claim.attempt < self._attempt and size_of(source := self._written_by(claim.attempt)):
                history.lines += history.new_among(source.read_bytes())
        return history


class _History:
    """The lines that an attempt inherits from the attempts before it."""

    def __init__(self) -> None:
        self.lines: list[bytes] = []
        self._resumed_at = (0, 0)
        self._seen: set[str] = set()

    def go_back_to(self, claim: Claim) -> None:
        """Drop the lines of the steps that the claim's attempt trains again."""
        self._resumed_at = (claim.resumed_stage, claim.resumed_from.step) if claim.resumed_from else (0, 0)
        parsed = ((line, metric_lines.parse(line)) for line in self.lines)
        kept = [(line, record) for line, record in parsed if _position(record) <= self._resumed_at]
        self.lines = [line for line, _ in kept]
        self._seen = {identity for _, record in kept if (identity := self._identity(record))}

    def new_among(self, text: bytes) -> Iterator[bytes]:
        """Yield the whole lines that are records, except those that a resumed script logs again on its way back."""
        for line in text.split(b"\n")[:-1]:
            if (record := metric_lines.parse(line)) and self._identity(record) not in self._seen:
                yield metric_lines.as_strict_json(line) + b"\n"

    def _identity(self, record: dict[str, Any]) -> str | None:
        """Return what a repetition of the record would share with it, or None if it is not expected again."""
        position = _position(record)
        # A finished stage is replayed with no steps, so Trainer's summary of it has other values.
        if position[0] < self._resumed_at[0] or (position == self._resumed_at and "train_runtime" in record):
            return f"{position} {'summary' if 'train_runtime' in record else sorted(record)}"
        if position <= self._resumed_at:
            return json.dumps({key: value for key, value in record.items() if not _TIMING.fullmatch(key)})
        return None


def _position(record: dict[str, Any]) -> tuple[int, int]:
    return metric_lines.stage_of(record), metric_lines.step_of(record) or 0
