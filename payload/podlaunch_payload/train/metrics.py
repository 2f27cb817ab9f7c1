"""Writes a job's metrics, and tells the agent its step and its memory."""

import json
import math
import os
import time
from collections.abc import Mapping
from typing import Any

from podlaunch_payload.agent.layout import own_attempt
from podlaunch_payload.train import step_stats


def append(step: int, values: Mapping[str, object]) -> None:
    if path := os.environ.get("LAUNCH_METRICS"):
        record = {"step": step, **{name: _plain(value) for name, value in values.items()}}
        with open(path, "a") as file:
            file.write(json.dumps({**record, "time": round(time.time(), 3)}, default=str) + "\n")


def note_step(step: int) -> None:
    """The file's time also tells the agent that a long, silent evaluation is not a stall."""
    if folder := own_attempt():
        folder.step.write_text(str(step))
        if stats := step_stats.device_stats():
            folder.device_memory.write_text(f"{stats.get('bytes_in_use')} {stats.get('bytes_limit')}")


def name_wandb_run(stage: int = 1) -> None:
    """Name the stage's run in Weights & Biases, the same in every attempt. The job's own variables stand."""
    if "LAUNCH_RUN_ID" not in os.environ:
        return
    for name, ours in (("WANDB_RUN_ID", os.environ["LAUNCH_RUN_ID"]), ("WANDB_NAME", os.environ["LAUNCH_RUN"])):
        if os.environ.get(name, ours).partition("-stage-")[0] == ours.partition("-stage-")[0]:
            os.environ[name] = ours if stage == 1 else f"{ours}-stage-{stage}"
    os.environ.setdefault("WANDB_RESUME", "allow")


def _plain(value: Any) -> Any:
    """JSON has no NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
