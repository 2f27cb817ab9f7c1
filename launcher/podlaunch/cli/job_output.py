"""Shortens a job's output for `run`, `resume` and `attach`. `launch logs` and the API give it unchanged."""

import dataclasses
import re
import time
from collections.abc import Callable
from pathlib import Path

from podlaunch.progress import Event, Report
from podlaunch.report import step_lines

# A whole line of tqdm's, with or without a total. A warning that was printed after a bar does not match.
_PROGRESS_BAR = re.compile(
    r"(?P<label>[^|]{1,200}: )? *(?:\d+%\|[^|]*\| (?P<done>[\w.]+)/(?P<total>[\w.]+)|[\d.]+ ?\w+)"
    r" \[[\d:]+(?:<[\d:?]+)?, [^\]]*\]\s*"
)
# Notices that a user of the built-in trainer cannot act on. Other warnings, and all errors, are shown.
_LIBRARY_NOTICE = re.compile(
    r"\[[\d\-]+ [\d:,]+\] \[INFO\] "  # DeepSpeed
    r"|\[RANK \d+\] Gradient accumulation steps mismatch"  # accelerate, which then uses the job's value
    r"|Failed to load CPU gemm_4bit_forward "  # bitsandbytes as it is imported, about an optional kernel
    r"|\[rank\d+\]:\[W.{,40} reducer\.cpp:\d+\] Warning: find_unused_parameters=True "  # Trainer sets it for an adapter
)
_RECORD_WAIT_SECONDS = 3.0


class JobOutput:
    """Passes events on to `report`, with one line for each logged step, and without the libraries' progress bars."""

    def __init__(self, report: Report, metrics: Path, uses_builtin_trainer: Callable[[], bool]) -> None:
        self._report = report
        self._steps = step_lines.StepLines(metrics)
        self._uses_builtin_trainer = uses_builtin_trainer
        self._wait_seconds = _RECORD_WAIT_SECONDS

    def __call__(self, event: Event) -> None:
        if shown := self._shorten(event) if event.kind == "log" else event:
            self._report(shown)

    def _shorten(self, event: Event) -> Event | None:
        line = event.message
        if values := step_lines.printed_values(line):
            text = self._step_line(values, event.worker)
            if text is None:
                return event
            return Event("log", text) if text else None
        if bar := _PROGRESS_BAR.fullmatch(line):
            is_trainers_bar = not bar["label"] and bar["total"] == str(self._steps.max_steps)
            if is_trainers_bar or self._uses_builtin_trainer():
                text = re.sub(r"\|.*\|", "", line).strip()
                return dataclasses.replace(event, kind="detail", message=text, is_transient=True)
        if _LIBRARY_NOTICE.match(line) and self._uses_builtin_trainer():
            return None
        return event

    def _step_line(self, values: dict[str, float], worker: int | None) -> str | None:
        """Return `StepLines.replace`'s answer, after waiting for a record that arrives later than its printed line."""
        deadline = time.monotonic() + self._wait_seconds
        while (text := self._steps.replace(values, worker)) is None:
            if time.monotonic() >= deadline:
                # A script may print such lines and write no records. Halving limits the total wait.
                self._wait_seconds /= 2
                break
            time.sleep(min(0.05, self._wait_seconds))
        return text
