"""Writes a job's metrics, and reports its step and its device's memory to the agent."""

import json
import math
import os
import time
from collections.abc import Mapping
from typing import Any

from podlaunch_payload.agent.layout import own_attempt
from podlaunch_payload.train import step_stats


def append(step: int, values: Mapping[str, object], at: float | None = None) -> None:
    """Append a record to the attempt's metrics file, if there is one. `at` is its time, if that is not now."""
    if path := os.environ.get("LAUNCH_METRICS"):
        record = {"step": step, **{name: _for_json(value) for name, value in values.items()}}
        with open(path, "a") as file:
            file.write(json.dumps({**record, "time": round(at or time.time(), 3)}, default=str) + "\n")


def file_size() -> int:
    """Return the size of the attempt's metrics file. A hook tells by it whether the script writes to the file too."""
    try:
        return os.path.getsize(os.environ.get("LAUNCH_METRICS", ""))
    except OSError:
        return 0


def report_step(step: int) -> None:
    """Write the current step and the device's memory for the agent.

    The file's modification time also tells the agent that a long, silent evaluation is not a stall.
    """
    if folder := own_attempt():
        folder.step.write_text(str(step))
        if stats := step_stats.device_stats():
            folder.device_memory.write_text(f"{stats.get('bytes_in_use')} {stats.get('bytes_limit')}")


def name_wandb_run(stage: int = 1) -> None:
    """Give the stage's Weights & Biases run the same name in every attempt, unless the job names the run itself."""
    if "LAUNCH_RUN_ID" not in os.environ:
        return
    for name, default in (("WANDB_RUN_ID", os.environ["LAUNCH_RUN_ID"]), ("WANDB_NAME", os.environ["LAUNCH_RUN"])):
        if os.environ.get(name, default).partition("-stage-")[0] == default.partition("-stage-")[0]:
            os.environ[name] = default if stage == 1 else f"{default}-stage-{stage}"
    os.environ.setdefault("WANDB_RESUME", "allow")


def _for_json(value: Any) -> Any:
    """Convert an array to a list, and NaN or infinity, which JSON cannot hold, to None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
