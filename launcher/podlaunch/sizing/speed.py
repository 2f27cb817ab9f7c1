"""Seconds for a step, from the arithmetic and the traffic that it takes. They rank the tactics, and bound the time."""

from podlaunch.sizing import state_bytes
from podlaunch.sizing.host_specs import GB
from podlaunch.sizing.workload import Sharding, Workload

# The shares of its peak that a device reaches, at best and at worst.
_USE = {"gpu": (0.45, 0.2), "tpu": (0.5, 0.15), "cpu": (0.9, 0.25)}
_QLORA_SLOWDOWN = 1.4
# Stage 1 is a little behind stage 2 unless it saves traffic, and stage 3 hooks every module.
_STAGE_SLOWDOWN = {0: 1, 1: 1.02, 2: 1, 3: 1.1}
_HOST_LINK = 8 * GB
_ADAM_VALUES_PER_CORE = 25e6
# Links and disks may be this much quicker or slower than the catalogue has them.
_SPREAD = 1.5


def use_of_peak(work: Workload) -> tuple[float, float]:
    best, worst = _USE[work.machines.kind]
    slowdown = _QLORA_SLOWDOWN if work.recipe.method == "qlora" else 1
    return best / slowdown, worst / slowdown


def step_seconds(work: Workload, tactic: Sharding) -> tuple[float, float]:
    """At best, and at worst."""
    computing = _operations(work, tactic) / work.machines.flops * _STAGE_SLOWDOWN[tactic.zero_stage]
    moving, (best, worst) = _traffic(work, tactic) + _offloading(work, tactic), use_of_peak(work)
    return computing / best + moving / _SPREAD, computing / worst + moving * _SPREAD


def _operations(work: Workload, tactic: Sharding) -> float:
    """On one device. A pass costs two for each weight; the backward one costs two passes, or one if they are frozen."""
    model, length = work.model, work.usual_length
    passes = (2 if work.recipe.is_adapter else 3) + tactic.checkpointing
    attention = model.layers * model.query_width * length * (4 if work.is_xla else 2)
    token = passes * 2 * model.multiplied_parameters + (3 + tactic.checkpointing) * attention
    return token * length * work.batch * work.accumulation


def _traffic(work: Workload, tactic: Sharding) -> float:
    devices, gradients = work.machines.devices, work.trained * state_bytes.weight_width(work, tactic)
    if tactic.zero_stage == 3 or work.is_xla:
        sent = work.accumulation * (2 * state_bytes.loaded_bytes(work, tactic) + gradients)
    else:
        sent = gradients * (1 + (work.accumulation if tactic.zero_stage == 2 else 1))
    return sent * (devices - 1) / devices / work.machines.link


def _offloading(work: Workload, tactic: Sharding) -> float:
    machines, seconds = work.machines, 0.0
    trained, weights = work.trained / machines.hosts, state_bytes.loaded_bytes(work, tactic) / machines.hosts
    to_host = _HOST_LINK * max(1, machines.devices_per_host / 2)
    if tactic.offload_optimizer != "none":
        seconds += trained * (4 * work.accumulation + 2) / to_host
        seconds += trained / (_ADAM_VALUES_PER_CORE * max(2, machines.room.cores))
    if tactic.offload_optimizer == "nvme":
        seconds += trained * (24 + 4 * work.accumulation) / machines.disk_rate
    if tactic.offload_param != "none":
        rate = min(to_host, machines.disk_rate) / 2 if tactic.offload_param == "nvme" else to_host
        seconds += 2 * work.accumulation * weights / rate
    return seconds
