"""The settings that a DeepSpeed configuration shares with Trainer's arguments.

Trainer refuses to start when the two differ, even where its own value is only a default. So a value in the file is
moved into the arguments, and the file gets "auto" in its place. The arguments are then the one place that a plan, a
rehearsal and a resume on other ranks need to read or change.
"""

import copy
import json
import math
from collections.abc import Iterator
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.dsconfig.reading import AUTO, set_value, value_at
from podlaunch_payload.train.dsconfig.table import table

BATCH, ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
# These two depend on the number of ranks or of rows, and are compared once that is known.
GLOBAL_BATCH, TOTAL_STEPS = "train_batch_size", "scheduler.params.total_num_steps"
# Each key of the file, with the arguments that it holds and their type.
SHARED: dict[str, tuple[tuple[str, ...], type]] = {
    "train_micro_batch_size_per_gpu": ((BATCH,), int),
    "gradient_accumulation_steps": ((ACCUMULATION,), int),
    "gradient_clipping": (("max_grad_norm",), float),
    "optimizer.params.lr": (("learning_rate",), float),
    "optimizer.params.betas": (("adam_beta1", "adam_beta2"), float),
    "optimizer.params.eps": (("adam_epsilon",), float),
    "optimizer.params.weight_decay": (("weight_decay",), float),
    "scheduler.params.warmup_max_lr": (("learning_rate",), float),
    "scheduler.params.warmup_num_steps": (("warmup_steps",), int),
    TOTAL_STEPS: (("max_steps",), int),
    "bf16.enabled": (("bf16",), bool),
    "fp16.enabled": (("fp16",), bool),
}
_ADVICE = 'Remove that argument, or write "auto" in the DeepSpeed file.'


class RanksError(InputError):
    """The file does not work with this number of ranks, though it may with another."""


def error(problem: str, kind: type[InputError] = InputError) -> InputError:
    return kind(f"train.strategy.deepspeed: {problem}")


def fixed_arguments(config: dict[str, Any], args: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments to which the file gives a value. Raise if `args` or another key contradicts one."""
    fixed: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, name, value in _fixed_values(config, args):
        if fixed.setdefault(name, value) != value:
            raise error(
                f"{sources[name]} is {_json(fixed[name])} and {key} is {_json(value)}, but Trainer has one {name} "
                'for both. Write "auto" for one of them.'
            )
        sources[name] = key
        if args.get(name) is not None and not _agree(name, args[name], value):
            raise error(
                f"{key} is {_json(value_at(config, key))}, but train.args.{name} is {_json(args[name])}. {_ADVICE}"
            )
    _check_precision(fixed, args)
    return fixed


def _fixed_values(config: dict[str, Any], args: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield the key, the argument's name and the value for each shared setting that is not "auto" in the file."""
    for key, (names, kind) in SHARED.items():
        value = value_at(config, key)
        if value in (None, AUTO) or (key == TOTAL_STEPS and _counts_epochs(args)):
            continue
        if len(names) > 1 and not (isinstance(value, list) and len(value) == len(names)):
            raise error(f'{key}: expected a list of {len(names)} numbers or "auto", found {_json(value)}.')
        for name, item in zip(names, value if len(names) > 1 else [value], strict=True):
            yield key, name, _checked_value(key, item, kind)


def _counts_epochs(args: dict[str, Any]) -> bool:
    return "num_train_epochs" in args and args.get("max_steps", -1) == -1


def _checked_value(key: str, value: Any, kind: type) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
    if kind is bool:
        expected, is_valid = "true, false", isinstance(value, bool)
    elif kind is int:
        minimum = 0 if key.endswith("warmup_num_steps") else 1
        expected, is_valid = f"a whole number from {minimum} up", is_number and value == int(value) and value >= minimum
    else:
        expected, is_valid = "a number from 0 up", is_number
    if not is_valid:
        raise error(f'{key}: expected {expected} or "auto", found {_json(value)}.')
    return int(value) if kind is int else value


def _agree(name: str, argument: Any, value: Any) -> bool:
    if name == "warmup_steps" and argument == 0:  # Trainer gives DeepSpeed at least one step
        return value in (0, 1)
    return bool(argument == value) or (name, argument) == ("max_steps", -1)


def _check_precision(fixed: dict[str, Any], args: dict[str, Any]) -> None:
    if fixed.get("bf16") and fixed.get("fp16"):
        raise error("bf16.enabled and fp16.enabled are both true. Keep one.")
    for name, other in (("bf16", "fp16"), ("fp16", "bf16")):
        # Trainer enables a precision in DeepSpeed also for `bf16_full_eval` or `fp16_full_eval`.
        conflicting = (other, f"{other}_full_eval") if fixed.get(name) else (f"{name}_full_eval",)
        for argument in conflicting:
            if name in fixed and args.get(argument):
                raise error(f"{name}.enabled is {_json(fixed[name])}, but train.args.{argument} is true. {_ADVICE}")


def move_to_arguments(config: dict[str, Any], args: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the configuration and the arguments, with the file's values moved into the arguments."""
    fixed = fixed_arguments(config, args)
    config, args = copy.deepcopy(config), args | fixed
    for key, (names, _) in SHARED.items():
        if value_at(config, key) is not None:
            is_left_to_trainer = names[0] in fixed
        else:  # without the key, DeepSpeed's optimizer or scheduler would take its own default over the argument
            is_given = any(name in args for name in names) and key != TOTAL_STEPS
            is_left_to_trainer = is_given and key in parameters_taken(config)
        if is_left_to_trainer:
            set_value(config, key, AUTO)
    return config, args


def optimizer_name(config: dict[str, Any]) -> str:
    """Return the optimizer's name as the table spells it. DeepSpeed's own names are case-insensitive."""
    name = str(value_at(config, "optimizer.type"))
    return name.lower() if name.lower() in table()["optimizers"] else name


def parameters_taken(config: dict[str, Any]) -> set[str]:
    """Return the dotted keys that the file's optimizer and scheduler are known to accept."""
    optimizer = table()["optimizers"].get(optimizer_name(config), [])
    scheduler = table()["schedulers"].get(str(value_at(config, "scheduler.type")), {})
    return {f"optimizer.params.{name}" for name in optimizer} | {f"scheduler.params.{name}" for name in scheduler}


def global_batch(config: dict[str, Any]) -> int | None:
    """Return the file's `train_batch_size`, or None if it is missing or left to Trainer."""
    value = config.get(GLOBAL_BATCH, AUTO)
    return None if value == AUTO else int(_checked_value(GLOBAL_BATCH, value, int))


def batch_arguments(config: dict[str, Any], args: dict[str, Any], ranks: int) -> dict[str, int]:
    """Return the arguments that follow from the file's `train_batch_size` on this many ranks, by DeepSpeed's rules."""
    total = global_batch(config)
    if total is None:
        return {}
    given = {name: args[name] for name in (BATCH, ACCUMULATION) if name in args}
    unit = ranks * math.prod(given.values())
    if unit <= 0 or total % unit or (len(given) == 2 and total != unit):
        factors = ["1 rank" if ranks == 1 else f"{ranks} ranks", *(f"{name} {value}" for name, value in given.items())]
        relation = "the product" if len(given) == 2 else "a multiple"
        raise error(
            f'{GLOBAL_BATCH} is {total}, which is not {relation} of {" x ".join(factors)}. Write "auto" for it in '
            f"the DeepSpeed file, or {unit}.",
            RanksError,
        )
    if BATCH in given and ACCUMULATION in given:
        return {}
    if BATCH in given:
        return {ACCUMULATION: total // unit}
    if ACCUMULATION in given:
        return {BATCH: total // unit}
    return {BATCH: total // unit, ACCUMULATION: 1}


def check_steps(config: dict[str, Any], steps: int | None) -> None:
    """Reject a schedule of fixed length in a job that counts epochs, unless the run has exactly that many steps."""
    total = value_at(config, TOTAL_STEPS)
    if total not in (None, AUTO, steps):
        count = f"{steps:,} steps" if steps else "a number of steps that is not known before the run"
        raise error(
            f"{TOTAL_STEPS} is {_json(total)}, but train.args.num_train_epochs makes {count}. {_ADVICE}",
            RanksError,
        )


def for_any_size(config: dict[str, Any]) -> dict[str, Any]:
    """Return the configuration without its fixed global batch and number of steps, for a shortened run."""
    config = copy.deepcopy(config)
    for key in (GLOBAL_BATCH, TOTAL_STEPS):
        if value_at(config, key) is not None:
            set_value(config, key, AUTO)
    return config


def _json(value: Any) -> str:
    return f"{json.dumps(value):.80}"
