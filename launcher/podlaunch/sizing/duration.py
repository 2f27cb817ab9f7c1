"""Estimates how long a whole run takes."""

from dataclasses import dataclass

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import history, needs, speed, state_bytes
from podlaunch.sizing.host_specs import GB
from podlaunch.sizing.workload import Workload

# Each pair below is (best case, worst case). They are assumptions, which the plan prints.
# The factors on a step time that an earlier run measured.
_MEASURED_SPREAD = (0.9, 1.15)
# The time to boot, install and build, and to take the hosts down.
_RENTED_SECONDS, _OTHER_SECONDS = (300, 900), (15, 120)
_DOWNLOAD_RATES = (0.5 * GB, 0.1 * GB)


@dataclass(frozen=True)
class Duration:
    """Pairs are (best case, worst case). `hours` is None if the number of steps is not known."""

    step_seconds: tuple[float, float]
    hours: tuple[float, float] | None
    assumption: str
    measured_in: str | None  # the earlier run whose speed was used


def of(work: Workload, sharding: Sharding) -> Duration:
    """Estimate a run's duration, from an earlier run's speed if there is a comparable one."""
    specs, step = work.specs, speed.step_seconds(work, sharding)
    measured_in = None
    if measured := history.measured_step(history.setting_of(work, sharding), step):
        seconds, measured_in = measured
        step = (seconds * _MEASURED_SPREAD[0], seconds * _MEASURED_SPREAD[1])
        pace = f"the speed that run {measured_in} measured, {seconds:.3g} s a step"
    else:
        best, worst = speed.use_of_peak(work)
        peak = f"{specs.flops / 1e12:.3g} TFLOP/s"
        pace = f"{worst:.0%} to {best:.0%} of each device's {peak}, and the time that traffic and offloading take"
    fixed = _RENTED_SECONDS if specs.is_rented else _OTHER_SECONDS
    # The hosts download the base model, and the user downloads the result.
    moved = state_bytes.model_bytes(work, sharding) + needs.base_model_bytes(work)
    saving = (work.saves or 0) * state_bytes.checkpoint_bytes(work, sharding) / specs.hosts / specs.disk_rate
    overhead = [setup + moved / rate + saving for setup, rate in zip(fixed, _DOWNLOAD_RATES, strict=True)]
    steps = work.steps
    hours = ((overhead[0] + steps * step[0]) / 3600, (overhead[1] + steps * step[1]) / 3600) if steps else None
    rest = f"{overhead[0] / 60:.0f} to {overhead[1] / 60:.0f} minutes to set up, download and save"
    return Duration(step, hours, f"{pace}; {rest}; no evaluation and no restart", measured_in)
