"""Estimates the seconds of a step from its arithmetic and its traffic."""

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import state_bytes
from podlaunch.sizing.host_specs import GB
from podlaunch.sizing.workload import Workload

# The shares of its peak that a device reaches, at best and at worst.
_USE = {"gpu": (0.45, 0.2), "tpu": (0.5, 0.15), "cpu": (0.9, 0.25)}
_QLORA_SLOWDOWN = 1.4
_HOST_LINK = 8 * GB
_ADAM_VALUES_PER_CORE = 25e6
# Links and disks may be this much quicker or slower than the catalogue has them.
_SPREAD = 1.5


def use_of_peak(work: Workload) -> tuple[float, float]:
    best, worst = _USE[work.machines.kind]
    slowdown = _QLORA_SLOWDOWN if work.recipe.method == "qlora" else 1
    return best / slowdown, worst / slowdown


def step_seconds(work: Workload, sharding: Sharding) -> tuple[float, float]:
    """At best, and at worst."""
    computing = _operations(work, sharding) / work.machines.flops * sharding.slowdown
    moving, (best, worst) = _traffic(work, sharding) + _offloading(work, sharding), use_of_peak(work)
    return computing / best + moving / _SPREAD, computing / worst + moving * _SPREAD


def _operations(work: Workload, sharding: Sharding) -> float:
    """On one device. A pass costs two for each weight; the backward one costs two passes, or one if they are frozen."""
    model, length = work.model, work.usual_length
    extra_passes = work.cost.extra_forward_passes + (1 if sharding.checkpointing else 0)
    passes = (2 if work.recipe.is_adapter else 3) + extra_passes
    attention = model.layers * model.query_width * length * (2 if work.trainer.fuses_attention else 4)
    token = passes * 2 * model.multiplied_parameters + (3 + extra_passes) * attention
    return token * length * work.sequences * work.accumulation


def _traffic(work: Workload, sharding: Sharding) -> float:
    devices, gradients = work.machines.devices, work.trained * state_bytes.weight_width(work, sharding)
    if sharding.shards_weights:
        sent = work.accumulation * (2 * state_bytes.loaded_bytes(work, sharding) + gradients)
    else:
        sent = gradients * (1 + (work.accumulation if sharding.zero_stage == 2 else 1))
    return sent * (devices - 1) / devices / work.machines.link


def _offloading(work: Workload, sharding: Sharding) -> float:
    machines, seconds = work.machines, 0.0
    trained, weights = work.trained / machines.hosts, state_bytes.loaded_bytes(work, sharding) / machines.hosts
    to_host = _HOST_LINK * max(1, machines.devices_per_host / 2)
    if sharding.offload_optimizer != "none":
        seconds += trained * (4 * work.accumulation + 2) / to_host
        seconds += trained / (_ADAM_VALUES_PER_CORE * max(2, machines.room.cores))
    if sharding.offload_optimizer == "nvme":
        seconds += trained * (24 + 4 * work.accumulation) / machines.disk_rate
    if sharding.offload_param != "none":
        rate = min(to_host, machines.disk_rate) / 2 if sharding.offload_param == "nvme" else to_host
        seconds += 2 * work.accumulation * weights / rate
    return seconds
