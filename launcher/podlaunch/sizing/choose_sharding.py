"""Chooses the fastest tactic that fits, among those that the job leaves open."""

import itertools
from dataclasses import dataclass
from typing import Any

from podlaunch.sizing import needs, speed
from podlaunch.sizing.needs import Needs
from podlaunch.sizing.workload import Sharding, Workload
from podlaunch_payload.train import strategy
from podlaunch_payload.train.dsconfig import checking
from podlaunch_payload.train.recipe import Recipe

CHECKPOINTING = "activation_checkpointing"
# Activations are the least certain part, so they are all kept only with room to spare.
_MOST_WITHOUT_CHECKPOINTING = 0.8
_LAYOUTS = [
    *((stage, "none", "none") for stage in (2, 1, 3)),
    *((2, "cpu", "none"), (3, "cpu", "none"), (3, "cpu", "cpu")),
    *((3, "nvme", place) for place in ("none", "cpu", "nvme")),
]


@dataclass(frozen=True)
class SizedSharding:
    tactic: Sharding
    needs: Needs


def named_checkpointing(recipe: Recipe) -> bool | None:
    sharding = recipe.args.get("fsdp_config")
    given = [sharding.get("xla_fsdp_grad_ckpt")] if isinstance(sharding, dict) else []
    given += [recipe.args.get(name) for name in (CHECKPOINTING, "gradient_checkpointing")]
    return next((bool(value) for value in given if value is not None), None)


def ranked(work: Workload) -> list[SizedSharding]:
    """Fastest first."""
    named = named_checkpointing(work.recipe)
    switches = (False, True) if named is None else (named,)
    tactics = [Sharding(*layout, switch) for layout, switch in itertools.product(_layouts(work), switches)]
    tactics.sort(key=lambda tactic: sum(speed.step_seconds(work, tactic)))
    return [SizedSharding(tactic, needs.of(work, tactic)) for tactic in tactics]


def choose(options: list[SizedSharding]) -> SizedSharding:
    """Returns the fastest option with room to spare, else the fastest that fits, else the one that comes closest.

    The closest is the one that a device is least short for, and only then the host and its disk. That is the same
    rule on every stack, so their shortages can be compared.
    """

    def is_roomy(option: SizedSharding) -> bool:
        device = option.needs.device
        if not option.tactic.checkpointing:
            return device.needed <= _MOST_WITHOUT_CHECKPOINTING * (device.available or 0)
        return bool(device.available) and not device.is_tight

    fitting = [option for option in options if not option.needs.shortfalls]
    if fitting:
        return next(filter(is_roomy, fitting), fitting[0])
    return min(options, key=lambda each: (each.needs.device.short, each.needs.strain))


def _layouts(work: Workload) -> list[tuple[int, str, str]]:
    if work.engine != "deepspeed":
        return [(0, "none", "none")]
    if work.recipe.strategy:
        config = work.recipe.strategy.config()
        offloads = (strategy.offload_of(config, key) for key in ("offload_optimizer", "offload_param"))
        optimizer, param = (place if place in ("cpu", "nvme") else "none" for place in offloads)
        return [(strategy.stage_of(config), optimizer, param)]
    # Offloading puts DeepSpeed's Adam in the place of any other optimizer, and gains a processor nothing.
    may_offload = checking.is_torch_adamw(work.args) and work.machines.kind == "gpu"
    may_shard_weights = work.recipe.method != "qlora" and not work.args.get("auto_find_batch_size")
    return [
        (stage, optimizer, param)
        for stage, optimizer, param in _LAYOUTS
        if (may_offload or optimizer == "none") and (stage < 3 or may_shard_weights)
    ]


def settings_for(recipe: Recipe, tactic: Sharding) -> dict[str, Any]:
    """The part of a tactic that the job leaves open."""
    settings: dict[str, Any] = {}
    if tactic.zero_stage and not recipe.strategy:
        settings["strategy"] = {name: value for name, value in vars(tactic).items() if name != "checkpointing"}
    if named_checkpointing(recipe) is None:
        settings["checkpointing"] = tactic.checkpointing
    return settings
