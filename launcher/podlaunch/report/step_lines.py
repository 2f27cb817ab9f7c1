"""Turns what a trainer prints for a logged step into one short line, made from the step's record in the metrics.

Trainer prints a dictionary that lacks the step's number, and then podlaunch's callback writes the same values to
`metrics.jsonl` with the number. So the printed values only serve to find the record. A line that matches no record is
the script's own, and is left alone.
"""

import ast
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlaunch.progress import duration_text
from podlaunch.report import metric_names
from podlaunch.report.curves import STEP_RATE, TOKEN_RATE, Curves

_LONGEST_LINE = 10_000
_KERAS_LINE = re.compile(r"step \d+: (\w+ [^\s,]+(?:, \w+ [^\s,]+)*)")
# The values that every rank prints alike, and that tell one record from another.
_IDENTIFYING = re.compile(r"(train_|eval_(.+_)?)?loss|learning_rate|grad_norm|epoch")
# Timings, and trl's many finer figures, which would make the line too long to read.
_UNSHOWN_EVALUATION = re.compile(
    r".*_(runtime|per_second|time|num_tokens|entropy)"
    r"|eval_((logits|logps|completions|clip_ratio|rewards|sampling|teacher)/.*|reward_std|frac_reward_zero_std)"
)
# These two are in the live view and the report. The margin is their difference, and stands for them in a line.
_UNSHOWN_METRICS = ("rewards/chosen", "rewards/rejected")


@dataclass(frozen=True)
class _Entry:
    values: dict[str, float]
    text: str


def printed_values(line: str) -> dict[str, float]:
    """Return the identifying values of a line that a trainer may have printed for a step, or else an empty dict."""
    fields: Any = None
    if keras := _KERAS_LINE.fullmatch(line):
        fields = dict(pair.split() for pair in keras[1].split(", "))
    elif line.startswith("{'") and len(line) < _LONGEST_LINE:
        try:
            # Transformers 4 prints floats unquoted, and `nan` and `inf` are not Python literals.
            fields = ast.literal_eval(re.sub(r"(?<=: )-?(nan|inf)(?=[,}])", "None", line))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return {}
    if not isinstance(fields, dict):
        return {}
    # Transformers 5 prints its numbers in quotes. Without them, this may be a script's `print(trainer.evaluate())`.
    if "loss" not in fields and any(isinstance(value, float) for value in fields.values()):
        return {}
    return _identifying_values(fields)


class StepLines:
    """Matches the values that hosts print with the records of a growing metrics file."""

    def __init__(self, metrics: Path) -> None:
        self._curves = Curves(metrics, on_record=self._add)
        self._entries: list[_Entry] = []
        self._seen: set[tuple[int, str]] = set()
        self._next_of_worker: dict[int | None, int] = {}
        self._next_to_show = 0
        self.max_steps: int | None = None  # of the Trainer that logged last

    def replace(self, values: dict[str, float], worker: int | None) -> str | None:
        """Return the line to show in place of the printed `values`, or None if no record has them yet.

        The line is empty if there is nothing to show, as when another host has printed the same step.
        """
        self._curves.refresh()
        for index in range(self._next_of_worker.get(worker, 0), len(self._entries)):
            if _are_same(values, self._entries[index].values):
                self._next_of_worker[worker] = index + 1
                if index < self._next_to_show:
                    return ""
                self._next_to_show = index + 1
                return self._entries[index].text
        return None

    def _add(self, step: int, record: dict[str, Any]) -> None:
        # A restart rewrites the file, which is then read again from its start.
        identity = (step, f"{record.get('time')} {len(record)}")
        values = _identifying_values(record)
        if values and identity not in self._seen:
            self._seen.add(identity)
            self._entries.append(_Entry(values, self._text(step, record)))
            self.max_steps = record.get("max_steps", self.max_steps)

    def _text(self, step: int, record: dict[str, Any]) -> str:
        total = self._curves.max_steps
        position = f"step {step:>{len(str(total))}}/{total}" if total else f"step {step}"
        figures = self._training_figures(step, record) if "loss" in record else _evaluation_figures(record)
        # Trainer's closing summary has no figures, since the end of the run reports the loss.
        return "  ".join([position, *figures]) if figures else ""

    def _training_figures(self, step: int, record: dict[str, Any]) -> list[str]:
        figures = [f"loss {_number(record['loss']):#.4g}"]
        figures += (f"{label} {_number(record[name]):.3g}" for name, label in _labels().items() if name in record)
        if "learning_rate" in record:
            figures.append(f"lr {_number(record['learning_rate']):.2e}")
        if "grad_norm" in record:
            figures.append(f"grad norm {_number(record['grad_norm']):#.3g}".rstrip("."))
        if token_rate := self._curves.usual(TOKEN_RATE):
            figures.append(f"{token_rate:,.0f} tokens/s")
        step_rate, steps_left = self._curves.usual(STEP_RATE), (self._curves.max_steps or 0) - step
        if step_rate and steps_left > 0:
            figures.append(f"ETA {duration_text(steps_left / step_rate)}")
        return figures


def _labels() -> dict[str, str]:
    return {name: label for name, label in metric_names.labels().items() if name not in _UNSHOWN_METRICS}


def _evaluation_figures(record: dict[str, Any]) -> list[str]:
    labels = {metric_names.EVALUATION_PREFIX + name: f"eval {label}" for name, label in _labels().items()}
    return [
        f"{labels.get(name, name.replace('_', ' '))} {_number(value):.4g}"
        for name, value in record.items()
        if name in labels or (name.startswith("eval_") and not _UNSHOWN_EVALUATION.fullmatch(name))
    ]


def _number(value: Any) -> float:
    """Return `value` as a float, or NaN if it is not a finite number. The metrics file has `null` for those."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return number if math.isfinite(number) else math.nan


def _identifying_values(fields: dict[Any, Any]) -> dict[str, float]:
    values = {name: _number(value) for name, value in fields.items() if _IDENTIFYING.fullmatch(str(name))}
    return values if any(name.endswith("loss") for name in values) else {}


def _are_same(printed: dict[str, float], recorded: dict[str, float]) -> bool:
    """Compare values that were printed with four significant digits, or for the epoch maybe with two decimals."""
    return printed.keys() == recorded.keys() and all(
        math.isclose(value, recorded[name], rel_tol=6e-4, abs_tol=0.0051 if name == "epoch" else 0)
        or (math.isnan(value) and math.isnan(recorded[name]))
        for name, value in printed.items()
    )
