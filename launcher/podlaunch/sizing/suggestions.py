"""Searches for the smallest change to a job that makes it fit."""

import dataclasses
import itertools
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from podlaunch import engines
from podlaunch.sizing import choose_sharding
from podlaunch.sizing.needs import Needs
from podlaunch.sizing.workload import Workload
from podlaunch_payload.train import strategy
from podlaunch_payload.train.dsconfig import checking, matching
from podlaunch_payload.train.recipe import Recipe

_MIN_LENGTH = 256  # in tokens
_METHODS = {"lora": "tune with LoRA", "qlora": "tune with QLoRA"}


@dataclass(frozen=True)
class Change:
    """A suggested change: `overrides` are values for --set, and `stack` is another stack to run on."""

    description: str
    overrides: list[str]
    stack: str | None = None
    loses_quality: bool = False  # it truncates rows, or changes the optimizer or the method

    @property
    def flags(self) -> str:
        """The command-line flags that apply the change."""
        words = [word for override in self.overrides for word in ("--set", override)]
        return shlex.join(["--stack", self.stack, *words] if self.stack else words)

    def then(self, other: "Change") -> "Change":
        """Return this change and `other` as one."""
        description = f"{self.description}, and {other.description}"
        loses_quality = self.loses_quality or other.loses_quality
        return Change(description, self.overrides + other.overrides, other.stack or self.stack, loses_quality)


@dataclass(frozen=True)
class _Step:
    """One part of a change. A step without a description changes nothing."""

    description: str = ""
    fields: tuple[tuple[str, Any], ...] = ()  # of `train`, or of `train.args` if they start with `args.`
    engine: str = ""
    loses_quality: bool = False


def smallest(work: Workload) -> Change | None:
    """Return the smallest change that makes the job fit, or None if there is none."""
    return _first(work, lambda needs: not needs.shortfalls)


def roomier(work: Workload) -> Change | None:
    """Return the smallest change after which a tight fit is no longer tight."""
    return _first(work, lambda needs: not needs.shortfalls and not needs.device.is_tight)


def _first(work: Workload, is_enough: Callable[[Needs], bool]) -> Change | None:
    """Return the first combination of steps after which `is_enough` holds.

    `product` varies its last argument fastest. So steps that lose nothing are tried first, then shorter rows, and last
    another optimizer or method.
    """
    kinds = (_precision, _methods, _lengths, _unquantized, _saving, _batches, _strategies)
    for steps in itertools.product(*(kind(work) for kind in kinds)):
        taken = [step for step in steps if step.description]
        # What a step asks for overrides the values that `_strategies` keeps from a DeepSpeed file.
        fields = dict(pair for step in reversed(taken) for pair in step.fields)
        engine = next((step.engine for step in taken if step.engine), "")
        changed = _apply(work, fields, engine)
        if taken and _is_valid(changed) and is_enough(choose_sharding.choose(choose_sharding.ranked(changed)).needs):
            overrides = ([f"engine={engine}"] if engine else []) + overrides_of(fields)
            loses_quality = any(step.loses_quality for step in taken)
            return Change(", and ".join(step.description for step in taken), overrides, None, loses_quality)
    return None


def overrides_of(fields: dict[str, Any]) -> list[str]:
    """Return the values for --set that give these fields of `train`."""
    return [f"train.{key}={'null' if value is None else str(value).lower()}" for key, value in fields.items()]


def _apply(work: Workload, fields: dict[str, Any], engine: str) -> Workload:
    args = {key.removeprefix("args."): value for key, value in fields.items() if key.startswith("args.")}
    others = {key: value for key, value in fields.items() if not key.startswith("args.")}
    recipe = work.recipe.model_copy(update=others | {"args": work.recipe.args | args})
    return dataclasses.replace(work, recipe=recipe, engine=engines.find(engine) if engine else work.engine)


def _is_valid(changed: Workload) -> bool:
    """Return whether the changed job still agrees with the strategy or the DeepSpeed file that it names."""
    recipe = changed.recipe
    if not recipe.strategy:
        return True
    if recipe.method == "qlora" and strategy.stage_of(recipe.strategy.config()) == 3:
        return False
    return all(recipe.args[name] == value for name, value in changed.fixed_by_file.items())


def _precision(work: Workload) -> Iterator[_Step]:
    """Yield the step to fp16 if the device has no bf16. Unlike the other steps, it cannot be left out then."""
    yield _Step("compute in fp16", (("args.bf16", False), ("args.fp16", True))) if work.lacks_bf16 else _Step()


def _strategies(work: Workload) -> Iterator[_Step]:
    """Yield the steps that turn checkpointing on, or leave the strategy to podlaunch."""
    recipe, choosing = work.recipe, "let podlaunch choose the strategy"
    off = [name for name in (choose_sharding.CHECKPOINTING, "gradient_checkpointing") if recipe.args.get(name) is False]
    on = tuple((f"args.{name}", True) for name in off)
    checkpointing = ", and checkpoint the activations" if on else ""
    yield _Step()
    if on:
        yield _Step("checkpoint the activations", on)
    if recipe.strategy:
        what, fields = without_strategy(recipe, work.fixed_by_file)
        yield _Step(f"{choosing}{what}{checkpointing}", (*fields.items(), *on))
    elif work.engine.larger_models_engine:
        engine, title = work.engine.larger_models_engine
        yield _Step(f"use {title}, and {choosing}{checkpointing}", on, engine)


def without_strategy(recipe: Recipe, fixed_by_file: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return a phrase for what is lost without the job's strategy, and the fields that remove the strategy.

    The fields keep the batch sizes and other values that came from the job's DeepSpeed file.
    """
    own = recipe.strategy.own_config() if recipe.strategy else None
    if own is None:
        return "", {"strategy": None}
    batch = [matching.BATCH, matching.ACCUMULATION] if matching.global_batch(own) else []
    kept = {f"args.{name}": recipe.args[name] for name in (*fixed_by_file, *batch) if name in recipe.args}
    lost = " and ".join(section for section in ("optimizer", "scheduler") if section in own)
    return " in place of the DeepSpeed file" + (f" and its {lost}" if lost else ""), {"strategy": None} | kept


def _batches(work: Workload) -> Iterator[_Step]:
    """Yield smaller batches with more accumulation: up to eight of the smallest sizes, the largest first."""
    yield _Step()
    whole = work.batch * work.accumulation
    for batch in [size for size in range(min(work.batch - 1, 1024), 0, -1) if whole % size == 0][-8:]:
        fields = (("args.per_device_train_batch_size", batch), ("args.gradient_accumulation_steps", whole // batch))
        yield _Step(f"take {batch} at a time on a device, with the same global batch", fields)


def _saving(work: Workload) -> Iterator[_Step]:
    yield _Step()
    if work.steps and (work.saves or 0) > 2 and work.args.get("save_strategy", "steps") == "steps":
        yield _Step("save only twice", (("args.save_steps", (work.steps + 1) // 2),))


def _unquantized(work: Workload) -> Iterator[_Step]:
    """Yield the step from QLoRA to LoRA, which can need less: every device holds all of a 4-bit model."""
    yield _Step()
    if work.recipe.method == "qlora":
        reason = f"; {work.unquantized_experts}" if work.unquantized_experts else ""
        yield _Step(f"tune with plain LoRA (ZeRO-3 cannot shard 4-bit weights{reason})", (("method", "lora"),))


def _lengths(work: Workload) -> Iterator[_Step]:
    """Yield the two largest powers of two below the present length."""
    yield _Step()
    below = 2 ** ((work.length - 1).bit_length() - 1) if work.length > 1 else 0
    for length in (below, below // 2):
        if length >= _MIN_LENGTH:
            yield _Step(f"cut rows at {length:,} tokens", (("args.max_length", length),), loses_quality=True)


def _methods(work: Workload) -> Iterator[_Step]:
    yield _Step()
    if work.specs.accelerator == "gpu" and not work.recipe.strategy and not checking.is_torch_adamw(work.args):
        yield _Step("use AdamW, which can be offloaded", (("args.optim", "adamw_torch"),), loses_quality=True)
    lighter = {"full": ["lora", "qlora"], "lora": ["qlora"]}.get(work.recipe.method, [])
    for method in lighter:
        if method != "qlora" or work.trainer.has_qlora:
            yield _Step(_METHODS[method], (("method", method),), loses_quality=True)
