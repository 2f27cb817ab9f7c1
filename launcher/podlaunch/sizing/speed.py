"""Estimates the seconds of a step from its arithmetic and its traffic."""

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import frozen, generating, state_bytes
from podlaunch.sizing.host_specs import GB
from podlaunch.sizing.model_shape import ModelShape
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
    # Each pass without gradients gathers its model's weights once more.
    read = _passes_without_gradients(work) * state_bytes.loaded_bytes(work, sharding)
    read += teacher.size if (teacher := frozen.teacher(work, sharding)) else 0
    moving = _traffic(work, sharding) + _offloading(work, sharding)
    moving += work.accumulation * _gathering(work, sharding, read)
    training, generation = _spread(work, computing, moving), generation_seconds(work, sharding)
    return training[0] + generation[0], training[1] + generation[1]


def generation_seconds(work: Workload, sharding: Sharding) -> tuple[float, float]:
    """Estimate the seconds of a step that go to generating completions of full length, as (best, worst)."""
    rollouts, generation = work.rollouts, work.cost.generation
    if not rollouts or not generation:
        return 0, 0
    computing = rollouts.sequences * _forward(work, work.model) / work.specs.flops
    # ZeRO-3 gathers the weights once, or else again for every token.
    gathers = 1 if generation.gathers_weights else generation.max_tokens
    others = _spread(work, computing, gathers * _gathering(work, sharding, state_bytes.loaded_bytes(work, sharding)))
    tokens = generating.token_seconds(work, sharding, rollouts)
    best, worst = (rollouts.per_step * (generation.max_tokens * tokens[end] + others[end]) for end in (0, 1))
    return best, worst


def precomputing_seconds(work: Workload, sharding: Sharding) -> tuple[float, float]:
    """Estimate the seconds of the passes over all rows that come before the first step, as (best, worst)."""
    if work.rollouts:
        return 0, 0
    rows = work.single_passes * (work.data.rows or 0) / work.specs.devices
    computing = rows * work.cost.sequences_per_row * _forward(work, work.model) / work.specs.flops
    batches = rows / (work.cost.single_pass_batch or work.batch)
    return _spread(work, computing, batches * _gathering(work, sharding, state_bytes.loaded_bytes(work, sharding)))


def _spread(work: Workload, computing: float, moving: float) -> tuple[float, float]:
    """Return the best and worst total of the seconds that computing and moving take at their peak speeds."""
    best, worst = utilization(work)
    return computing / best + moving / _SPREAD, computing / worst + moving * _SPREAD


def _passes_without_gradients(work: Workload) -> float:
    """Return how many such passes the model or its reference makes for each batch that is trained on."""
    generation = work.cost.generation
    return work.cost.extra_forward_passes + (work.single_passes / generation.uses if generation else 0)


def _forward(work: Workload, model: ModelShape) -> float:
    """Return the floating-point operations of a forward pass over one sequence."""
    return work.usual_length * (2 * model.multiplied_parameters + _attention(work, model))


def _attention(work: Workload, model: ModelShape) -> float:
    """Return the operations of attention for one token, in a forward pass."""
    # Attention has two matrix products of two operations a value. A fused kernel skips the masked half.
    return model.layers * model.query_width * work.usual_length * (2 if work.trainer.fuses_attention else 4)


def _gathering(work: Workload, sharding: Sharding, size: float) -> float:
    """Return the seconds that it takes to bring this many bytes of sharded or offloaded weights to every device."""
    if not sharding.shards_weights:
        return 0
    specs = work.specs
    return size * (specs.devices - 1) / specs.devices / specs.link + _fetching(work, sharding, size / specs.hosts)


def _fetching(work: Workload, sharding: Sharding, size: float) -> float:
    """Return the seconds in which a host's devices read this many bytes of weights, if they are offloaded."""
    if sharding.offload_param == "none":
        return 0
    to_host = _host_rate(work)
    return size / (min(to_host, work.specs.disk_rate) / 2 if sharding.offload_param == "nvme" else to_host)


def _host_rate(work: Workload) -> float:
    return _HOST_LINK * max(1, work.specs.devices_per_host / 2)


def _operations(work: Workload, sharding: Sharding) -> float:
    """Return the floating-point operations of one step on one device."""
    model, length = work.model, work.usual_length
    # A forward pass multiplies and adds once for each weight. The backward pass costs as much again for the inputs'
    # gradients, and again for the weights' unless they are frozen. Checkpointing repeats the forward pass.
    extra_passes = _passes_without_gradients(work) + (1 if sharding.checkpointing else 0)
    passes = (2 if work.recipe.is_adapter else 3) + extra_passes
    token = passes * 2 * model.multiplied_parameters + (3 + extra_passes) * _attention(work, model)
    teaching = _forward(work, work.teacher) if work.teacher else 0
    return (token * length + teaching) * work.sequences * work.batches_per_step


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
    if sharding.offload_optimizer != "none":
        # 32-bit gradients go to the host after every batch, and 16-bit weights come back once.
        seconds += trained * (4 * work.accumulation + 2) / _host_rate(work)
        seconds += trained / (_ADAM_VALUES_PER_CORE * max(2, specs.room.cores))
    if sharding.offload_optimizer == "nvme":
        # The master weights and two moments, 12 bytes, are read and written. Every batch writes its gradients.
        seconds += trained * (24 + 4 * work.accumulation) / specs.disk_rate
    # Every batch fetches the weights for the forward and for the backward pass.
    return seconds + _fetching(work, sharding, 2 * work.accumulation * weights)
