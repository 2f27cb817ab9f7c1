"""A run's hours as a range, with what that assumes."""

from dataclasses import dataclass

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import history, speed, state_bytes
from podlaunch.sizing.host_specs import GB
from podlaunch.sizing.workload import Workload

_MEASURED_SPREAD = (0.9, 1.15)
# To boot, install and build, and to take the hosts down.
_RENTED_SECONDS, _OTHER_SECONDS = (300, 900), (15, 120)
_DOWNLOAD_RATES = (0.5 * GB, 0.1 * GB)


@dataclass(frozen=True)
class Duration:
    step_seconds: tuple[float, float]
    hours: tuple[float, float] | None
    assumption: str
    measured_in: str | None  # the name of a run


def of(work: Workload, sharding: Sharding) -> Duration:
    machines, step = work.machines, speed.step_seconds(work, sharding)
    if measured := history.measured_step(history.setting_of(work, sharding), step):
        step = (measured[0] * _MEASURED_SPREAD[0], measured[0] * _MEASURED_SPREAD[1])
        pace = f"the speed that run {measured[1]} measured, {measured[0]:.3g} s a step"
    else:
        best, worst = speed.use_of_peak(work)
        peak = f"{machines.flops / 1e12:.3g} TFLOP/s"
        pace = f"{worst:.0%} to {best:.0%} of each device's {peak}, and the time that traffic and offloading take"
    fixed = _RENTED_SECONDS if machines.is_rented else _OTHER_SECONDS
    moved = state_bytes.model_bytes(work, sharding) + 2 * work.model.parameters * (work.recipe.method != "scratch")
    saving = (work.saves or 0) * state_bytes.checkpoint_bytes(work, sharding) / machines.hosts / machines.disk_rate
    around = [seconds + moved / rate + saving for seconds, rate in zip(fixed, _DOWNLOAD_RATES, strict=True)]
    steps = work.steps
    hours = ((around[0] + steps * step[0]) / 3600, (around[1] + steps * step[1]) / 3600) if steps else None
    rest = f"{around[0] / 60:.0f} to {around[1] / 60:.0f} minutes to set up, download and save"
    return Duration(step, hours, f"{pace}; {rest}; no evaluation and no restart", measured and measured[1])
