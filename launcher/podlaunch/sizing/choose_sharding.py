"""Chooses the fastest sharding that fits, among those that the engine offers for the job."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import needs, speed
from podlaunch.sizing.needs import Needs
from podlaunch.sizing.workload import Workload
from podlaunch_payload.train.recipe import Recipe

CHECKPOINTING = "activation_checkpointing"
# The setting that holds the `args` of the chosen sharding.
SHARDING = "sharding"
# The share of a device that a job may fill without checkpointing. Activations are the least certain estimate.
_MAX_SHARE_WITHOUT_CHECKPOINTING = 0.8


@dataclass(frozen=True)
class SizedSharding:
    """A sharding, and the memory and disk that it needs."""

    sharding: Sharding
    needs: Needs


def named_checkpointing(recipe: Recipe) -> bool | None:
    """Return whether the job turns activation checkpointing on or off, or None if it does not say."""
    fsdp = recipe.args.get("fsdp_config")
    given = [fsdp.get("xla_fsdp_grad_ckpt")] if isinstance(fsdp, dict) else []
    given += [recipe.args.get(name) for name in (CHECKPOINTING, "gradient_checkpointing")]
    return next((bool(value) for value in given if value is not None), None)


def ranked(work: Workload) -> list[SizedSharding]:
    """Return the engine's shardings, fastest first. Unless the job says, each comes with and without checkpointing."""
    named = named_checkpointing(work.recipe)
    switches = (False, True) if named is None else (named,)
    offered = work.engine.shardings(work.recipe, work.specs.accelerator)
    shardings = [dataclasses.replace(base, checkpointing=on) for base, on in itertools.product(offered, switches)]
    shardings.sort(key=lambda sharding: sum(speed.step_seconds(work, sharding)))
    return [SizedSharding(sharding, needs.of(work, sharding)) for sharding in shardings]


def choose(options: list[SizedSharding]) -> SizedSharding:
    """Return the fastest option with room to spare, or else the fastest that fits, or else the closest to fitting.

    The closest has the smallest shortage of device memory. Host memory and disk only break ties. The rule is the same
    on every stack, so that their shortages can be compared.
    """

    def is_roomy(option: SizedSharding) -> bool:
        device = option.needs.device
        if not option.sharding.checkpointing:
            return device.needed <= _MAX_SHARE_WITHOUT_CHECKPOINTING * (device.available or 0)
        return bool(device.available) and not device.is_tight

    fitting = [option for option in options if not option.needs.shortfalls]
    if fitting:
        return next(filter(is_roomy, fitting), fitting[0])
    return min(options, key=lambda option: (option.needs.device.short, option.needs.relative_shortage))


def settings_for(recipe: Recipe, sharding: Sharding) -> dict[str, Any]:
    """Return the settings that select a sharding, except those that the job makes itself. The run stores them."""
    settings: dict[str, Any] = {}
    if sharding.zero_stage and not recipe.strategy:
        settings["strategy"] = {
            name: getattr(sharding, name) for name in ("zero_stage", "offload_optimizer", "offload_param")
        }
    if args := {name: value for name, value in sharding.args.items() if name not in recipe.args}:
        settings[SHARDING] = args
    if named_checkpointing(recipe) is None:
        settings["checkpointing"] = sharding.checkpointing
    return settings
