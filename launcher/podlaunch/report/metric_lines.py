"""Parses the lines of a metrics file. A script may write anything there."""

import json
from typing import Any

_LONGEST_LINE = 1 << 20
_LARGEST_STEP = 2**53


def parse(line: bytes) -> dict[str, Any]:
    """Return the line's record, which is empty unless the line is a JSON object of a sane size."""
    try:
        record = json.loads(line) if len(line) <= _LONGEST_LINE else None
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def as_strict_json(line: bytes) -> bytes:
    """Return a record's line with `null` for NaN and infinity, which Python writes although JSON has neither."""
    if b"NaN" not in line and b"Infinity" not in line:
        return line
    return json.dumps(json.loads(line, parse_constant=lambda _: None)).encode()


def step_of(record: dict[str, Any]) -> int | None:
    """Return the record's step, counted through all stages of the run. None if it has no usable step."""
    step = record.get("run_step", record.get("step"))
    return int(step) if isinstance(step, int | float) and step is not True and 0 <= step <= _LARGEST_STEP else None


def stage_of(record: dict[str, Any]) -> int:
    """Return the stage that wrote the record. Without `run_step`, a key named `stage` is the script's own."""
    stage = record.get("stage")
    return stage if "run_step" in record and type(stage) is int and stage > 0 else 1
