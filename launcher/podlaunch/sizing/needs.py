"""What a sharding needs of a device, of a host's memory and of its scratch disk, beside what each has."""

from dataclasses import dataclass

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import activations, state_bytes
from podlaunch.sizing.host_specs import GB, GIB
from podlaunch.sizing.workload import Workload

SAVES_ON_A_HOST = 4
# Python and its libraries; CUDA's context, its workspaces and NCCL; XLA's program.
_RUNTIME = {"cpu": 0.85 * GIB, "gpu": 1.0 * GIB, "tpu": 0.75 * GIB}
# The share of an accelerator that a plan leaves free, since its allocator cannot use every gap between tensors.
_MARGIN = 0.05
# On processors, estimates have been up to 11% too low, so a fit above this share is called tight.
_TIGHT = 0.9
_REUSE_DISTANCE = 1e9  # DeepSpeed's default
_RANK_ON_HOST = 2.5 * GIB
_ENVIRONMENT = {"cpu": 2 * GB, "gpu": 8 * GB, "tpu": 8 * GB}


@dataclass(frozen=True)
class Need:
    """In bytes. `needed` is the peak, which is less than the sum of `parts` where they are not all held at once.

    `margin` is the part of `available` that has to stay free.
    """

    needed: int
    available: int | None
    parts: dict[str, int]
    margin: int = 0

    @property
    def short(self) -> int:
        return max(0, self.needed + self.margin - self.available) if self.available else 0

    @property
    def is_tight(self) -> bool:
        """Whether it fits with less room than the estimate may be wrong by."""
        return bool(self.available and not self.short and self.needed > _TIGHT * self.available)

    def __str__(self) -> str:
        margin = f", less a margin of {gib(self.margin)}" if self.margin else ""
        return f"{gib(self.needed)} GiB of {gib(self.available)}{margin}"


@dataclass(frozen=True)
class Needs:
    device: Need
    host: Need
    scratch: Need

    @property
    def shortfalls(self) -> list[str]:
        named = (("a device's memory", self.device), ("a host's memory", self.host), ("a scratch disk", self.scratch))
        return [f"{name} is short by {gib(need.short)} GiB: it would need {need}" for name, need in named if need.short]

    @property
    def strain(self) -> float:
        """How many times over the three are used, where they are short."""
        return sum(need.short / (need.available or 1) for need in (self.device, self.host, self.scratch))


def gib(size: float | None) -> str:
    amount = (size or 0) / GIB
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.1f}" if amount >= 1 else f"{amount:.2f}"


def of(work: Workload, sharding: Sharding) -> Needs:
    held = state_bytes.of(work, sharding)
    device = _device(work, sharding, held)
    return Needs(device, _host(work, sharding, held, device), _scratch(work, sharding, held))


def _need(parts: dict[str, float], available: int, peak: float | None = None, margin: float = 0) -> Need:
    needed = sum(parts.values()) if peak is None else peak
    return Need(round(needed), available or None, {name: round(size) for name, size in parts.items()}, round(margin))


def _device(work: Workload, sharding: Sharding, held: state_bytes.States) -> Need:
    kept, layer = activations.kept(work, sharding), activations.in_one_layer(work, sharding)
    logits, runtime = activations.logits(work), _RUNTIME[work.machines.kind]
    is_on_cpu = work.machines.kind == "cpu"
    # Unless they are accumulated or ZeRO-3 keeps a buffer for them, gradients come as the activations go.
    come_later = work.accumulation == 1 and not sharding.shards_weights
    # Under ZeRO in 16 bits that is not measured, and DeepSpeed's own figure stands.
    later = (held.gradients * (work.width == 4) if sharding.zero_stage else 4 * work.trained) * come_later
    gathered = _still_gathered(work, sharding)
    # A tied embedding gets its gradient twice, and the two are added.
    last = 2 * work.width * work.model.head_size * (work.model.is_tied and not work.recipe.is_adapter)
    passing = max(kept + gathered + max(logits, layer) - later, last)
    optimizer = held.optimizer
    if is_on_cpu and sharding.offload_optimizer == "cpu":
        optimizer += 16 * work.trained / work.machines.devices
    parts = {"weights": held.weights, "gradients": held.gradients, "optimizer": optimizer}
    peak = sum(parts.values()) + passing + runtime
    parts["weights"] += gathered
    parts |= {"activations": kept + layer, "logits": logits, "runtime": runtime}
    available = work.machines.room.device
    return _need(parts, available, min(peak, sum(parts.values())), 0 if is_on_cpu else _MARGIN * available)


def _still_gathered(work: Workload, sharding: Sharding) -> float:
    """ZeRO-3 keeps the last layers whole for the backward pass, which its own estimator leaves out."""
    if sharding.zero_stage < 3:
        return 0
    own = work.recipe.strategy.config()["zero_optimization"] if work.recipe.strategy else {}
    distance = own.get("stage3_max_reuse_distance")
    # The distance is counted forwards and back again.
    kept = (distance if isinstance(distance, int | float) else _REUSE_DISTANCE) / 2
    return work.width * min(work.model.parameters - work.model.largest_module, kept)


def _host(work: Workload, sharding: Sharding, held: state_bytes.States, device: Need) -> Need:
    machines = work.machines
    ranks = machines.devices if machines.is_one_machine else machines.devices_per_host
    if machines.kind == "cpu":
        return _need({"ranks": ranks * device.needed}, machines.room.memory)
    # At a save, ZeRO-3 gathers the whole model on the first host.
    saving = state_bytes.loaded_bytes(work, sharding) * (sharding.zero_stage == 3)
    parts = {"model states": held.host, "saving": saving, "runtime": ranks * _RANK_ON_HOST}
    # DeepSpeed's figure has a margin, which the rest may use.
    bare = state_bytes.unbuffered(held.host) if sharding.zero_stage and not work.recipe.is_adapter else held.host
    return _need(parts, machines.room.memory, max(held.host, bare + saving + parts["runtime"]))


def _scratch(work: Workload, sharding: Sharding, held: state_bytes.States) -> Need:
    machines = work.machines
    sharing = machines.hosts if machines.is_one_machine else 1
    saves = SAVES_ON_A_HOST if work.saves is None else min(work.saves, SAVES_ON_A_HOST)
    # Without sharding, one host writes all of a checkpoint.
    writers = machines.hosts / sharing if sharding.shards_checkpoints else 1
    parts = {
        "environment": _ENVIRONMENT[machines.kind] * machines.is_rented,
        "base model": 2 * work.model.parameters * (work.recipe.method != "scratch"),
        "swap": held.swap * sharing,
        "checkpoints": saves * state_bytes.checkpoint_bytes(work, sharding) / writers,
        "result": state_bytes.model_bytes(work, sharding),
    }
    return _need(parts, machines.room.scratch)
