"""Stores each run's estimated and measured speed, which later plans use to correct their own estimates."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlaunch import paths
from podlaunch.engines.sharding import Sharding
from podlaunch.sizing.workload import Workload
from podlaunch_payload import records

# A run says little about steps that are longer or shorter than its own by more than this factor.
_MAX_SCALE = 4
_MAX_MEASUREMENT = 1e18


@dataclass(frozen=True)
class Estimate:
    """What a plan expected of a run. `setting` comes from `setting_of`."""

    setting: str
    peak_memory: int
    step_seconds: list[float]  # best and worst case, before any correction from earlier runs
    checkpoint_bytes: int  # 0 if none is saved


@dataclass(frozen=True)
class Measurement:
    """What rank 0 of a run measured."""

    peak_memory: int | None
    step_seconds: float | None
    tokens_per_second: float | None


@dataclass(frozen=True)
class EstimateAndActual:
    """The content of a run's `sizing.json`."""

    run: str
    estimated: Estimate | None
    measured: Measurement


def setting_of(work: Workload, sharding: Sharding) -> str:
    """Return a key that is equal for runs of one model, objective, method, sharding and hardware. It is stored."""
    specs, model = work.specs, work.model
    hardware = (specs.device, specs.hosts, specs.devices_per_host, specs.room.cores)
    job = (model.model_type, model.parameters, work.recipe.method, work.engine.name, work.width)
    layout = (sharding.zero_stage, sharding.offload_optimizer, sharding.offload_param, sharding.checkpointing)
    # A stored recipe leaves the default objective out, and so does this key.
    objective = list(work.recipe.model_dump(include={"objective"}).values())
    objective += [work.teacher.parameters] if work.teacher else []
    objective += [work.rollouts.per_step] if work.rollouts else []
    return " ".join(map(str, (*hardware, *job, *layout, *sharding.args.items(), *objective)))


def measure(metrics: Path) -> Measurement | None:
    """Return the measurements in one attempt's metrics file, or None if it has none."""
    peak = seconds = None
    counts: list[tuple[int, float]] = []  # the step and the tokens so far, of the first and the last logged loss
    with contextlib.suppress(OSError), metrics.open("rb") as file:
        for line in file:
            # A user's script may write anything to this file.
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
                record = json.loads(line)
                peak = int(_amount(record.get("peak_memory")) or 0) or peak
                seconds = _amount(record.get("step_seconds")) or seconds
                if record["loss"] is not None and (tokens := _amount(record["num_tokens"])):
                    counts = [*counts[:1], (int(_amount(record["step"]) or 0), tokens)]
    steps, tokens = (last - first for first, last in zip(*counts, strict=True)) if len(counts) == 2 else (0, 0)
    rate = round(tokens / steps / seconds, 1) if seconds and steps > 0 and tokens > 0 else None
    return Measurement(peak, seconds, rate) if peak or seconds else None


def _amount(value: Any) -> float | None:
    """Return the value if it is a plausible measurement, or else None."""
    return float(value) if isinstance(value, int | float) and 0 < value < _MAX_MEASUREMENT else None


def remember(run_id: str, past: EstimateAndActual) -> None:
    """Keep a run's speed for later plans, if it was both estimated and measured."""
    if past.estimated and past.measured.step_seconds:
        records.save(paths.home() / "speeds" / f"{run_id}.json", past, durable=False)


def measured_step(setting: str, estimated: tuple[float, float]) -> tuple[float, str] | None:
    """Return a step's seconds, scaled from the latest comparable run in this setting, and that run's name."""
    for path in sorted((paths.home() / "speeds").glob("*.json"), key=lambda path: -path.stat().st_mtime):
        with contextlib.suppress(OSError, records.RecordError, ZeroDivisionError):
            past = records.load(EstimateAndActual, path)
            if past.estimated and past.estimated.setting == setting and past.measured.step_seconds:
                scale = sum(estimated) / sum(past.estimated.step_seconds)
                if 1 / _MAX_SCALE <= scale <= _MAX_SCALE:
                    return past.measured.step_seconds * scale, past.run
    return None
