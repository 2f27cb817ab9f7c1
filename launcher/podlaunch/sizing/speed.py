"""Estimates the seconds of a step from its arithmetic and its traffic."""

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import state_bytes
from podlaunch.sizing.host_specs import GB
from podlaunch.sizing.workload import Workload

# These constants are assumptions, and not measurements.
# The shares of its peak speed that a device reaches, at best and at worst.
_UTILIZATION = {"gpu": (0.45, 0.2), "tpu": (0.5, 0.15), "cpu": (0.9, 0.25)}
_QLORA_SLOWDOWN = 1.4  # every pass has to dequantize the weights
_HOST_LINK = 8 * GB  # bytes a second between host memory and each pair of devices
_ADAM_VALUES_PER_CORE = 25e6  # a second, for an offloaded optimizer
# Links and disks may be this many times faster or slower than the catalogue says.
_SPREAD = 1.5


def utilization(work: Workload) -> tuple[float, float]:
    """Return the share of its peak speed that a device is assumed to reach, as (best, worst)."""
    best, worst = _UTILIZATION[work.specs.accelerator]
    slowdown = _QLORA_SLOWDOWN if work.recipe.method == "qlora" else 1
    return best / slowdown, worst / slowdown


def step_seconds(work: Workload, sharding: Sharding) -> tuple[float, float]:
    """Estimate one step's seconds, as (best, worst)."""
    computing = _operations(work, sharding) / work.specs.flops * sharding.slowdown
    moving = _traffic(work, sharding) + _offloading(work, sharding)
    best, worst = utilization(work)
    return computing / best + moving / _SPREAD, computing / worst + moving * _SPREAD


def _operations(work: Workload, sharding: Sharding) -> float:
    """Return the floating-point operations of one step on one device."""
    model, length = work.model, work.usual_length
    # A forward pass multiplies and adds once for each weight. The backward pass costs as much again for the inputs'
    # gradients, and again for the weights' unless they are frozen. Checkpointing repeats the forward pass.
    extra_passes = work.cost.extra_forward_passes + (1 if sharding.checkpointing else 0)
    passes = (2 if work.recipe.is_adapter else 3) + extra_passes
    # Attention has two matrix products of two operations a value. A fused kernel skips the masked half.
    attention = model.layers * model.query_width * length * (2 if work.trainer.fuses_attention else 4)
    token = passes * 2 * model.multiplied_parameters + (3 + extra_passes) * attention
    return token * length * work.sequences * work.accumulation


def _traffic(work: Workload, sharding: Sharding) -> float:
    """Return the seconds of a step that go to traffic between devices."""
    devices, gradients = work.specs.devices, work.trained * state_bytes.weight_width(work, sharding)
    if sharding.shards_weights:
        # Every batch gathers the weights for the forward and for the backward pass, and scatters the gradients.
        sent = work.accumulation * (2 * state_bytes.loaded_bytes(work, sharding) + gradients)
    else:
        # One reduce-scatter and one all-gather. ZeRO-2 keeps no whole gradients, so it scatters after every batch.
        sent = gradients * (1 + (work.accumulation if sharding.zero_stage == 2 else 1))
    return sent * (devices - 1) / devices / work.specs.link  # a device already has its own slice


def _offloading(work: Workload, sharding: Sharding) -> float:
    """Return the seconds of a step that go to offloading."""
    specs, seconds = work.specs, 0.0
    trained, weights = work.trained / specs.hosts, state_bytes.loaded_bytes(work, sharding) / specs.hosts
    to_host = _HOST_LINK * max(1, specs.devices_per_host / 2)
    if sharding.offload_optimizer != "none":
        # 32-bit gradients go to the host after every batch, and 16-bit weights come back once.
        seconds += trained * (4 * work.accumulation + 2) / to_host
        seconds += trained / (_ADAM_VALUES_PER_CORE * max(2, specs.room.cores))
    if sharding.offload_optimizer == "nvme":
        # The master weights and two moments, 12 bytes, are read and written. Every batch writes its gradients.
        seconds += trained * (24 + 4 * work.accumulation) / specs.disk_rate
    if sharding.offload_param != "none":
        # Every batch fetches the weights for the forward and for the backward pass.
        rate = min(to_host, specs.disk_rate) / 2 if sharding.offload_param == "nvme" else to_host
        seconds += 2 * work.accumulation * weights / rate
    return seconds
