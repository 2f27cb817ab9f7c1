"""What runs were estimated to take and what they took, from which later plans take their speed."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlaunch import paths
from podlaunch.engines.sharding import Sharding
from podlaunch.sizing.workload import Workload
from podlaunch_payload import records

# A run tells little about steps that are more than this much larger or smaller.
_COMPARABLE = 4
_LARGEST = 1e18


@dataclass(frozen=True)
class Estimate:
    """`setting` is equal for runs of one model, method and sharding on the same hardware."""

    setting: str
    peak_memory: int
    step_seconds: list[float]  # at best and at worst, by the arithmetic alone
    checkpoint_bytes: int  # 0 if none is saved


@dataclass(frozen=True)
class Measurement:
    """Of the first rank."""

    peak_memory: int | None
    step_seconds: float | None
    tokens_per_second: float | None


@dataclass(frozen=True)
class EstimateAndActual:
    run: str
    estimated: Estimate | None
    measured: Measurement


def setting_of(work: Workload, sharding: Sharding) -> str:
    machines, model = work.machines, work.model
    hardware = (machines.device, machines.hosts, machines.devices_per_host, machines.room.cores)
    job = (model.model_type, model.parameters, work.recipe.method, work.engine.name, work.width)
    layout = (sharding.zero_stage, sharding.offload_optimizer, sharding.offload_param, sharding.checkpointing)
    return " ".join(map(str, (*hardware, *job, *layout, *sharding.args.items())))


def measure(metrics: Path) -> Measurement | None:
    """From the metrics of one attempt."""
    peak = seconds = None
    counts: list[tuple[int, float]] = []
    with contextlib.suppress(OSError), metrics.open("rb") as file:
        for line in file:
            # A script may write anything.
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
    """Returns the value if it is a number that a measurement could be."""
    return float(value) if isinstance(value, int | float) and 0 < value < _LARGEST else None


def remember(run_id: str, account: EstimateAndActual) -> None:
    if account.estimated and account.measured.step_seconds:
        records.save(paths.home() / "speeds" / f"{run_id}.json", account, durable=False)


def measured_step(setting: str, estimated: tuple[float, float]) -> tuple[float, str] | None:
    """The seconds of a step going by the latest run in this setting, and that run's name."""
    for path in sorted((paths.home() / "speeds").glob("*.json"), key=lambda path: -path.stat().st_mtime):
        with contextlib.suppress(OSError, records.RecordError, ZeroDivisionError):
            account = records.load(EstimateAndActual, path)
            if account.estimated and account.estimated.setting == setting and account.measured.step_seconds:
                scale = sum(estimated) / sum(account.estimated.step_seconds)
                if 1 / _COMPARABLE <= scale <= _COMPARABLE:
                    return account.measured.step_seconds * scale, account.run
    return None
