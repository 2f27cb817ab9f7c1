"""Bytes of weights, gradients and optimizer state, wherever a sharding puts them.

Under ZeRO in 16 bits these are the figures of DeepSpeed's own estimator, which a test holds them to.
"""

from dataclasses import dataclass, replace

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing.workload import Workload
from podlaunch_payload.train.strategy import GROUP_SIZE, PARAMETER_BUFFERS

# Four bits, and the scales that double quantization leaves.
_NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)
# DeepSpeed's allowance for buffers in host memory.
_HOST_MARGIN = 1.5
_SWAP_BUFFERS = 8


@dataclass(frozen=True)
class States:
    """The first three are on a device, and the others on a host."""

    weights: float
    gradients: float
    optimizer: float
    host: float = 0
    swap: float = 0


def moments(work: Workload, sharding: Sharding) -> float:
    """The optimizer's bytes for each trained value."""
    name = str(work.args.get("optim", "adamw")) if sharding.offload_optimizer == "none" else "adamw"
    if name == "adafactor":
        return 4 if sharding.flattens_weights else 0  # it factors only what has two dimensions
    count = 0 if name == "sgd" else 1 if any(word in name for word in ("lion", "rmsprop", "adagrad")) else 2
    return count * (1 if "8bit" in name or "bnb" in name else 0.5 if "4bit" in name else 4)


def weight_width(work: Workload, sharding: Sharding) -> int:
    """Without DeepSpeed's master copy, weights that are trained keep 32 bits."""
    is_narrow = sharding.zero_stage or (work.recipe.is_adapter and not sharding.frozen_in_fp32)
    return work.width if is_narrow else 4


def loaded_bytes(work: Workload, sharding: Sharding) -> float:
    """Of the whole model, with its adapters."""
    model, width = work.model, weight_width(work, sharding)
    narrowed = model.quantizable_parameters if work.recipe.method == "qlora" else 0
    adapters = work.adapted.parameters * (width if sharding.zero_stage else 4)
    return narrowed * _NF4_BYTES + (model.parameters - narrowed) * width + adapters


def of(work: Workload, sharding: Sharding) -> States:
    """Return the bytes of the trained model's states, with the weights of the objective's frozen copies added."""
    states = _of_trained_model(work, sharding)
    frozen = (work.cost.model_copies - 1) * loaded_bytes(work, sharding)
    if sharding.zero_stage == 3 or sharding.shards_weights:
        frozen /= work.machines.devices
    return replace(states, weights=states.weights + frozen)


def _of_trained_model(work: Workload, sharding: Sharding) -> States:
    if sharding.zero_stage:
        return (_zero_three if sharding.zero_stage == 3 else _zero_one_or_two)(work, sharding)
    if sharding.shards_weights:
        return _fully_sharded(work, sharding)
    loaded, trained = loaded_bytes(work, sharding), work.trained
    cast = trained * work.width * (work.width < 4)  # autocast's copies
    buckets = 4 * trained * (work.machines.devices > 1)
    return States(loaded + cast, 4 * trained + buckets, moments(work, sharding) * trained, _loading(work, sharding))


def _loading(work: Workload, sharding: Sharding) -> float:
    """Each rank builds the model in host memory first, but for a quantized one, which goes a weight at a time."""
    each = 4 * work.model.largest_module if work.recipe.method == "qlora" else loaded_bytes(work, sharding)
    return each * work.machines.devices_per_host


def _fully_sharded(work: Workload, sharding: Sharding) -> States:
    model, devices, loaded = work.model, work.machines.devices, loaded_bytes(work, sharding)
    layer = (model.text_parameters - model.outside_layers) / model.layers
    gathered = (model.outside_layers + 2 * layer) * (devices > 1)
    whole_gradients = 0 if work.recipe.is_adapter else work.width * gathered
    return States(
        loaded / devices + work.width * gathered,
        4 * work.trained / devices + whole_gradients,
        moments(work, sharding) * work.trained / devices,
        loaded * (1 if sharding.loads_once_per_host else work.machines.devices_per_host),
    )


def _zero_one_or_two(work: Workload, sharding: Sharding) -> States:
    machines, trained, loaded = work.machines, work.trained, loaded_bytes(work, sharding)
    share = trained / machines.devices
    unsharded = work.width * trained if sharding.zero_stage == 1 else 0
    copies = _HOST_MARGIN * 4 * trained * machines.devices_per_host
    if sharding.offload_optimizer != "none":
        host = _HOST_MARGIN * trained * max(4 * machines.devices, 16)
        return States(loaded, unsharded, 0, max(host, _loading(work, sharding)))
    # In 32 bits, the optimizer takes the gradients as they are.
    gradients = (unsharded or work.width * share) + 4 * share * (work.width < 4)
    return States(loaded, gradients, (4 + moments(work, sharding)) * share, max(copies, _loading(work, sharding)))


def _zero_three(work: Workload, sharding: Sharding) -> States:
    machines, trained, loaded = work.machines, work.trained, loaded_bytes(work, sharding)
    share, largest = trained / machines.devices, work.width * work.model.largest_module
    is_here = sharding.offload_optimizer == "none"
    offloaded = {"cpu": 0.0, "nvme": 0.0, "none": 0.0}
    offloaded[sharding.offload_optimizer] += 16 * trained / machines.hosts
    offloaded[sharding.offload_param] += loaded / machines.hosts
    buffers = _SWAP_BUFFERS * 4 * min(GROUP_SIZE, share) * (sharding.offload_optimizer == "nvme")
    buffers += PARAMETER_BUFFERS * largest / machines.devices * (sharding.offload_param == "nvme")
    building = 2 * largest * machines.devices_per_host
    return States(
        weights=largest + loaded / machines.devices * (sharding.offload_param == "none"),
        gradients=largest + 4 * share * is_here,
        optimizer=(4 + moments(work, sharding)) * share * is_here,
        host=_HOST_MARGIN * (offloaded["cpu"] or building) + buffers * machines.devices_per_host,
        swap=offloaded["nvme"],
    )


def unbuffered(host_bytes: float) -> float:
    return host_bytes / _HOST_MARGIN


def checkpoint_bytes(work: Workload, sharding: Sharding) -> int:
    """Of all hosts together."""
    trained, state, loaded = work.trained, moments(work, sharding), loaded_bytes(work, sharding)
    if not sharding.zero_stage:
        return round((4 + state) * trained)
    # Beside the master weights, DeepSpeed stores the module: for an adapter, without what is frozen.
    module = work.width * trained if work.recipe.is_adapter else loaded
    swapped_gradients = 4 * trained * (sharding.offload_optimizer == "nvme")
    return round((4 + state) * trained + swapped_gradients + module * (1 if sharding.zero_stage == 3 else 2))


def model_bytes(work: Workload, sharding: Sharding) -> int:
    return round(4 * work.trained if work.recipe.is_adapter else loaded_bytes(work, sharding))
