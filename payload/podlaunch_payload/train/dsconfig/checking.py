"""Finds what DeepSpeed would reject in a normalized configuration, and what it or Trainer would ignore."""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

from podlaunch_payload.errors import nearest
from podlaunch_payload.train.dsconfig import matching
from podlaunch_payload.train.dsconfig.reading import AUTO, GATHER, OFFLOADS, ZERO, value_at
from podlaunch_payload.train.dsconfig.table import Key, converted, table

# accelerate fills these too. It raises on any other "auto" that is left.
_FILLED_BY_ACCELERATE = (f"{ZERO}.{GATHER}", *(f"{ZERO}.{name}.nvme_path" for name in OFFLOADS))
# DeepSpeed reads these, but only for parts of itself that Trainer does not use.
_UNUSED_BY_TRAINER = {
    "activation_checkpointing": "set train.args.activation_checkpointing",
    "dataloader_drop_last": "set train.args.dataloader_drop_last",
    "steps_per_print": "set train.args.logging_steps",
    "autotuning": "",
    "data_efficiency": "",
    "pipeline": "",
}
# DeepSpeed's engine removes these parameters before it creates an Adam optimizer.
_ADAM_SWITCHES = ("torch_adam", "adam_w_mode", "fp32_optimizer_states")
# The optimizers that ZeRO accepts without `zero_allow_untested_optimizer`.
_TESTED_OPTIMIZERS = ("adam", "adamw", "adagrad", "lion", "muon")
# DeepSpeed's schedulers, each with the `lr_scheduler_type` that means the same to Trainer.
_SAME_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_SCHEDULERS_WITH_OWN_RATES = ("OneCycle", "LRRangeTest", "CyclicLR", "OneCycleLR")
_TYPO_SIMILARITY = 0.85
# Ignoring one of these keys would change what the job learns, or how it is sharded. The rest only tune speed or logs.
_ESSENTIAL = {
    *(ZERO, "stage", *OFFLOADS, "cpu_offload", "cpu_offload_param", "bfloat16", matching.GLOBAL_BATCH),
    *(word for key, (arguments, _) in matching.SHARED.items() for word in (*key.split("."), *arguments)),
}


@dataclass(frozen=True)
class Finding:
    """One problem in a configuration, of one of three kinds.

    - `rejected`: the pinned DeepSpeed fails on it.
    - `dropped`: a setting would be ignored, and training would differ from what the job says.
    - `unused`: a setting is ignored, which does no harm.
    """

    kind: Literal["rejected", "dropped", "unused"]
    text: str


def findings(config: dict[str, Any]) -> list[Finding]:
    """Return what is wrong with the configuration itself, whichever program reads it."""
    problems = list(_check_section(config, {"keys": table()["keys"], "is_strict": False}, ""))
    return [*problems, *_check_optimizer(config), *_check_scheduler(config), *_check_combinations(config)]


def findings_under_trainer(config: dict[str, Any], args: dict[str, Any]) -> list[Finding]:
    """Return `findings`, and the problems of giving the configuration to Trainer with these arguments."""
    problems = [*findings(config), *_check_auto_values(config, ""), *_check_ignored_arguments(config, args)]
    for name, advice in _UNUSED_BY_TRAINER.items():
        if config.get(name):
            text = f"{name} has no effect under Trainer"
            problems.append(Finding("unused", f"{text}; {advice}" if advice else text))
    if value_at(config, f"{ZERO}.stage") == 3 and value_at(config, f"{ZERO}.{GATHER}") is False:
        problems.append(Finding("unused", f"{ZERO}.{GATHER} is turned on, or the saved model would be empty"))
    for key in ("tensor_parallel.autotp_size", "sequence_parallel_size"):
        if value_at(config, key) not in (None, 0, 1):
            problems.append(Finding("unused", f"{key} is passed on, but the plan's memory and batch leave it out"))
    return problems


def _check_section(section: dict[str, Any], schema: Key, prefix: str) -> Iterator[Finding]:
    for name, value in section.items():
        dotted, key = prefix + name, schema["keys"].get(name)
        if key is None:
            yield from _check_unknown_key(name, schema, prefix)
        elif "keys" in key and isinstance(value, dict):
            yield from _check_section(value, key, f"{dotted}.")
        elif "keys" in key:
            yield Finding("rejected", f"{dotted}: expected a section in braces, found {json.dumps(value):.60}.")
        elif value != AUTO:
            try:
                converted(value, key)
            except pydantic.ValidationError as error:
                expected = error.errors()[0]["msg"].removeprefix("Input should be ").split(", unable")[0]
                yield Finding("rejected", f"{dotted}: expected {expected}, found {json.dumps(value):.60}.")


def _check_unknown_key(name: str, schema: Key, prefix: str) -> Iterator[Finding]:
    dotted, keys = f"{prefix}{name:.80}", schema["keys"]
    spellings = _spellings(keys)
    # `normalized` leaves an alias in place only if it contradicts the main spelling.
    if name in spellings:
        yield Finding("dropped", f"{dotted} and {prefix}{spellings[name]} are one setting, and they differ. Keep one.")
    elif dotted in table()["removed"]:
        yield Finding("rejected", f"{dotted}: {table()['removed'][dotted]} in {_version()}. Remove it.")
    else:
        intended, advice = name, _where_it_belongs(name)
        if not advice and (close := difflib.get_close_matches(name.lower(), spellings, 1, _TYPO_SIMILARITY)):
            intended, advice = close[0], f"Did you mean '{close[0]}'?"
        if schema["is_strict"]:
            yield Finding("rejected", f"{dotted}: {_version()} rejects this key. {advice or 'Remove it.'}")
        elif advice:
            text = f"{dotted}: DeepSpeed would ignore this key. {advice}"
            yield Finding("dropped" if intended in _ESSENTIAL else "unused", text)
        elif not name.startswith(("_", "#", "//", "$")):  # JSON has no comments, so people write them as keys
            yield Finding("unused", f"{dotted} is not a key of {_version()}, which ignores it")


def _spellings(keys: dict[str, Key]) -> dict[str, str]:
    """Map every spelling of a section's keys to the one that `normalized` gives."""
    return {
        spelling: name
        for name, key in keys.items()
        for spelling in (name, *key.get("also", ()), key.get("switch", name))
    }


def _where_it_belongs(name: str) -> str:
    """Return advice for a key that is valid in another section, or an empty string."""
    top = table()["keys"]
    if name in _spellings(top):
        return "Move it to the top level."
    for section in (ZERO, "fp16"):
        if name in _spellings(top[section]["keys"]) and name != "enabled":
            return f"Move it directly under {section}."
    for key, (arguments, _) in matching.SHARED.items():
        if name in (*arguments, key.rpartition(".")[2]) and name != "enabled":
            return f"Write it as {key}, or set train.args.{arguments[0]}."
    return ""


def _version() -> str:
    return f"DeepSpeed {table()['version']}"


def _check_optimizer(config: dict[str, Any]) -> Iterator[Finding]:
    if not isinstance(config.get("optimizer"), dict):
        return
    optimizers, name = table()["optimizers"], matching.optimizer_name(config)
    if name not in optimizers:
        yield _unknown_type(config, "optimizer", list(optimizers))
        return
    given, accepted = value_at(config, "optimizer.params") or {}, optimizers[name]
    if name in ("adam", "adamw"):
        accepted = [*(optimizers["AdamW"] if given.get("torch_adam") else accepted), *_ADAM_SWITCHES]
    for parameter in given:
        if parameter == "max_grad_norm":
            yield Finding("rejected", "optimizer.params.max_grad_norm is rejected. Write it as gradient_clipping.")
        elif accepted and parameter not in accepted:
            yield _unknown_parameter(config, "optimizer", parameter, accepted)
    is_allowed = name in _TESTED_OPTIMIZERS or config.get("zero_allow_untested_optimizer")
    if value_at(config, f"{ZERO}.stage") and not is_allowed:
        yield Finding("rejected", f'ZeRO takes the optimizer {name} only with "zero_allow_untested_optimizer": true.')


def _check_scheduler(config: dict[str, Any]) -> Iterator[Finding]:
    if not isinstance(config.get("scheduler"), dict):
        return
    name, given = str(value_at(config, "scheduler.type")), value_at(config, "scheduler.params") or {}
    if (accepted := table()["schedulers"].get(name)) is None:
        yield _unknown_type(config, "scheduler", list(table()["schedulers"]))
        return
    yield from (_unknown_parameter(config, "scheduler", key, list(accepted)) for key in given if key not in accepted)
    for parameter in (key for key, is_required in accepted.items() if is_required and key not in given):
        advice = 'Add it, as "auto".' if f"scheduler.params.{parameter}" in table()["filled"] else "Add it."
        yield Finding("rejected", f"scheduler.params.{parameter}: {name} needs this key. {advice}")


def _unknown_type(config: dict[str, Any], section: str, choices: list[str]) -> Finding:
    name = value_at(config, f"{section}.type")
    if name is None:
        return Finding("rejected", f"{section} has no type. Add one, or remove the section to use Trainer's {section}.")
    return Finding("rejected", f"{section}.type: {_version()} has no {name!r:.60}. {nearest(str(name), choices)}")


def _unknown_parameter(config: dict[str, Any], section: str, parameter: str, accepted: list[str]) -> Finding:
    owner = config[section]["type"]
    return Finding(
        "rejected", f"{section}.params.{parameter:.60}: {owner} does not take it. {nearest(parameter, accepted)}"
    )


def _check_combinations(config: dict[str, Any]) -> Iterator[Finding]:
    zero = config.get(ZERO, {"stage": 0})
    if zero["stage"] < 3:
        if value_at(zero, "offload_optimizer.ratio") not in (None, 1):
            yield Finding("rejected", f"{ZERO}.offload_optimizer.ratio needs stage 3. Set that, or remove it.")
        if unused := [name for name in zero if name.startswith("stage3_") or _offloads_weights(zero, name)]:
            yield Finding("unused", f"at stage {zero['stage']}, DeepSpeed ignores {', '.join(unused)}")
    if zero["stage"] == 0 and value_at(zero, "offload_optimizer.device") == "cpu":
        yield Finding("rejected", f"{ZERO}.offload_optimizer needs stage 1 or above. Set that, or remove it.")
    if zero["stage"] in (0, 3) and zero.get("compute_grad_norm") is False:
        yield Finding("rejected", f"{ZERO}.compute_grad_norm can be false only at stage 1 or 2. Remove it.")
    for key in ("communication_data_type", "seq_parallel_communication_data_type"):
        if str(config.get(key, "fp32")).lower() not in ("fp16", "bf16", "fp32"):
            yield Finding("rejected", f"{key}: expected fp16, bf16 or fp32, found {json.dumps(config[key]):.60}.")


def _offloads_weights(zero: dict[str, Any], name: str) -> bool:
    return name == "offload_param" and value_at(zero, "offload_param.device") in ("cpu", "nvme")


def _check_auto_values(section: dict[str, Any], prefix: str) -> Iterator[Finding]:
    """Find each "auto" that neither Trainer nor accelerate replaces with a value."""
    for name, value in section.items():
        dotted = prefix + name
        if isinstance(value, dict):
            yield from _check_auto_values(value, f"{dotted}.")
        elif value == AUTO and dotted not in (*table()["filled"], *_FILLED_BY_ACCELERATE):
            yield Finding("rejected", f'{dotted}: Trainer has no value for "auto" here. Give one, or remove the key.')


def _check_ignored_arguments(config: dict[str, Any], args: dict[str, Any]) -> Iterator[Finding]:
    """Find the arguments that have no effect once DeepSpeed creates the optimizer or the scheduler."""
    optimizer, scheduler = (value_at(config, f"{section}.type") for section in ("optimizer", "scheduler"))
    overruled: dict[str, str] = {}  # each argument, with the section of the file that replaces it
    if optimizer:
        overruled["optim_args"] = "optimizer"
        if matching.optimizer_name(config) not in ("adam", "adamw") or not is_torch_adamw(args):
            overruled["optim"] = "optimizer"
    if scheduler:
        overruled["lr_scheduler_kwargs"] = "scheduler"
        if args.get("lr_scheduler_type") != _SAME_SCHEDULES.get(str(scheduler)):
            overruled["lr_scheduler_type"] = "scheduler"
    accepted = matching.parameters_taken(config)
    for key in ("optimizer.params.betas", "optimizer.params.eps", "scheduler.params.warmup_num_steps"):
        section = key.partition(".")[0]
        if section in config and key not in accepted and value_at(config, key) is None:
            overruled |= dict.fromkeys(matching.SHARED[key][0], section)
    for name, section in overruled.items():
        if args.get(name):
            problem = f"the file's {section} takes the place of Trainer's, so train.args.{name} would be ignored."
            yield Finding("dropped", f"{problem} Remove that argument, or the file's {section} section.")
    if scheduler in _SCHEDULERS_WITH_OWN_RATES and "learning_rate" in args:
        yield Finding("unused", f"the scheduler {scheduler} sets its own rates, in place of the learning rate")


def is_torch_adamw(args: dict[str, Any]) -> bool:
    return str(args.get("optim", "adamw_torch")) in ("adamw_torch", "adamw_torch_fused")


def strategy_findings(config: dict[str, Any], args: dict[str, Any]) -> Iterator[Finding]:
    """Find the arguments that conflict with the ZeRO stage or with offloading, with or without a user's file."""
    if value_at(config, f"{ZERO}.stage") == 3 and args.get("auto_find_batch_size"):
        yield Finding(
            "rejected", "train.args.auto_find_batch_size does not work with ZeRO-3. Remove it, or use stage 2."
        )
    is_offloaded = value_at(config, f"{ZERO}.offload_optimizer.device") in ("cpu", "nvme")
    is_replaced = is_offloaded and "optimizer" not in config and config.get("zero_force_ds_cpu_optimizer", True)
    optimizer = str(args.get("optim"))
    # Adagrad and the 32-bit Lion are replaced with versions of themselves.
    if is_replaced and not is_torch_adamw(args) and optimizer not in ("adagrad", "lion_32bit", "paged_lion_32bit"):
        problem = f"offloading puts DeepSpeed's 32-bit Adam in the place of train.args.optim, {optimizer}"
        if "adamw" in optimizer:
            yield Finding("unused", problem)
        else:
            yield Finding("dropped", f"{problem}. Remove that argument, or do not offload the optimizer.")
