"""Reads a run's events and logs as they grow. Following never affects the run."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

from podlaunch.errors import InputError, LaunchError
from podlaunch.progress import Event, size_text
from podlaunch.runs import controller_process, relocation
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage import logs as mirror
from podlaunch_payload import records

_BLOCK = 1024 * 1024
_REPLAYED_BYTES = 1024 * 1024
_UNFINISHED_LINE_SECONDS = 3
_MOST_REVIVALS = 5


class Tail:
    def __init__(self, path: Path, offset: int = 0) -> None:
        self._path = path
        self._offset = offset
        self._unfinished = b""
        self._begun_at = time.monotonic()

    def move_to(self, path: Path) -> None:
        """Read on from the same place in a file that has been moved."""
        self._path = path

    def lines(self) -> Iterator[str]:
        """The lines that have been finished since the last call."""
        end = mirror.size_of(self._path)
        while self._offset < end:
            try:
                with self._path.open("rb") as file:
                    file.seek(self._offset)
                    block = file.read(_BLOCK)
            except FileNotFoundError:
                return
            if not block:
                return
            self._offset += len(block)
            if b"\n" in block or not self._unfinished:
                self._begun_at = time.monotonic()
            *finished, self._unfinished = (self._unfinished + block).split(b"\n")
            yield from (line.decode(errors="replace") for line in finished)
            if len(self._unfinished) > _BLOCK:
                yield from self.rest()

    def rest(self, after_seconds: float = 0) -> Iterator[str]:
        if self._unfinished and time.monotonic() - self._begun_at >= after_seconds:
            yield self._unfinished.decode(errors="replace")
            self._unfinished = b""


def read_logs(run: RunRecord, workers: list[int], follow: bool) -> Iterator[Event]:
    controller_process.catch_up(run)
    return _stream(run, None, {worker: Tail(run.log(worker)) for worker in workers}, follow)


def follow_attempt(run: RunRecord, timeout: float | None = None) -> Iterator[Event]:
    """The latest attempt from its beginning, or a long log from near its end, until the run ends."""
    controller_process.follow_move(run)
    attempt = run.progress().attempt
    logs = {}
    for worker in range(run.header.workers):
        start = sum(mirror.size_of(mirror.stored_log(run, number, worker)) for number in range(1, attempt.number))
        offset = max(start, mirror.size_of(run.log(worker)) - _REPLAYED_BYTES)
        if offset > start:
            yield Event("detail", f"{size_text(offset - start)} of earlier output is in `launch logs`", worker)
        logs[worker] = Tail(run.log(worker), offset)
    yield from _stream(run, Tail(run.events, attempt.events_offset), logs, True, timeout)


def until_final(run: RunRecord, timeout: float | None = None) -> Iterator[None]:
    """Ticks while the run is live, with a controller, and once more after it has ended."""
    revivals: list[float] = []
    started = time.monotonic()
    while not run.progress().is_final:
        if timeout is not None and time.monotonic() - started > timeout:
            raise TimeoutError(f"run {run.name} is still {run.progress().state} after {timeout:g} s")
        if not run.has_controller() and controller_process.lacks_secrets_for(run):
            raise InputError(run.progress().message)
        if controller_process.ensure_controller(run):
            revivals = [*revivals[1 - _MOST_REVIVALS :], time.monotonic()]
            said = run.controller_log.read_text(errors="replace").strip().rpartition("\n")[2]
            if said and len(revivals) == _MOST_REVIVALS and revivals[-1] - revivals[0] < 60:
                raise LaunchError(
                    f"the controller of run {run.name} keeps failing: {said}\nThe job itself may still be running. "
                    f"See {run.controller_log}, mend the cause, and run `launch attach {run.name}`. "
                    f"Or end the run with `launch stop {run.name} --force`."
                )
        relocation.follow(run)
        yield
        time.sleep(0.05)
    controller_process.follow_move(run)
    yield


def _stream(
    run: RunRecord, events: Tail | None, logs: dict[int, Tail], follow: bool, timeout: float | None = None
) -> Iterator[Event]:
    for _ in until_final(run, timeout) if follow else [None]:
        fresh = [event for line in (events.lines() if events else ()) if (event := event_of(line))]
        # What the controller said before the job started comes before the job's output, and the rest after.
        first_after = next((index + 1 for index, event in enumerate(fresh) if event.kind == "start"), 0)
        yield from fresh[:first_after]
        for worker, log in logs.items():
            log.move_to(run.log(worker))
            yield from (Event("log", line, worker) for line in log.lines())
            yield from (Event("log", line, worker) for line in log.rest(_UNFINISHED_LINE_SECONDS if follow else 0))
        yield from fresh[first_after:]
    for worker, log in logs.items():
        yield from (Event("log", line, worker) for line in log.rest())


def event_of(line: str) -> Event | None:
    try:
        return records.build(Event, json.loads(line))
    except (ValueError, TypeError, AttributeError):  # torn by a controller's death
        return None
