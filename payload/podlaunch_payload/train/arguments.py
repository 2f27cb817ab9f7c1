"""Checks `train.args` against the fields of the objective's trl config, without importing torch.

`python -m podlaunch_payload.train.arguments [OBJECTIVE]` prints those fields. Its output in the `cpu` environment is
saved as `objectives/OBJECTIVE_fields.json`, and a test checks that the file is current.
"""

import dataclasses
import enum
import json
import sys
import typing
from collections.abc import Mapping
from types import UnionType
from typing import Any

from podlaunch_payload.errors import closest, nearest
from podlaunch_payload.train import fields, objectives, requisites
from podlaunch_payload.train.objectives.base import Objective
from podlaunch_payload.yamlfile import Document, KeyPath

# Names that users often write, and the field that each means.
_RENAMED = {
    "max_seq_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
    # Axolotl's and LLaMA-Factory's names.
    "micro_batch_size": "per_device_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size",
    "num_epochs": "num_train_epochs",
    "sequence_len": "max_length",
    "cutoff_len": "max_length",
    "sample_packing": "packing",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
}
# Fields of older versions and of other trainers, for which a name alone is not enough advice.
_REPLACED = {
    "warmup_ratio": "Use warmup_steps, which takes a fraction below 1 as a share of the run.",
    "group_by_length": "Use `train_sampling_strategy: group_by_length`.",
    **dict.fromkeys(
        ("train_on_inputs", "train_on_prompt"),
        "Only answers are trained by default. To train prompts too, set assistant_only_loss and completion_only_loss "
        "to false.",
    ),
    **dict.fromkeys(("logging_dir", "overwrite_output_dir"), "Remove it: podlaunch chooses the folders."),
    "save_safetensors": "Remove it: models are always saved as safetensors.",
    "val_set_size": "Use train.data.eval.",
    **dict.fromkeys(("lora_r", "lora_rank", "lora_alpha", "lora_dropout", "lora_target_modules"), "Use train.lora."),
}
# Spellings that trl still takes, though it does not list them.
_OLDER_CHOICES = ("bfd-requeue",)
# Trainer reads text in these fields as JSON or as a file name. No such file is sent to the hosts, so a name can work
# only as an absolute path that already exists there.
_MAPPINGS = ("accelerator_config", "fsdp_config")
# Each of these fields has no effect unless one of the listed fields is set.
_NEEDS = {
    "packing_strategy": ("packing", "eval_packing"),
    "liger_kernel_config": ("use_liger_kernel",),
    "precompute_ref_batch_size": ("precompute_ref_log_probs",),
    **dict.fromkeys(("ref_model_mixup_alpha", "ref_model_sync_steps"), ("sync_ref_model",)),
    "greater_is_better": ("metric_for_best_model",),
    **dict.fromkeys(("hub_always_push", "hub_model_id", "hub_private_repo", "hub_revision"), ("push_to_hub",)),
    "hub_strategy": ("push_to_hub",),
    **dict.fromkeys(("project", "trackio_bucket_id", "trackio_space_id", "trackio_static_space_id"), ("report_to",)),
}
_TYPE_NAMES = {kind: kind.__name__ for kind in (bool, int, float, str, list, dict)} | {type(None): "null"}
_TYPE_DESCRIPTIONS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "list": "a list",
    "dict": "a mapping",
}
_BOOLEAN_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


def check(args: dict[str, Any], objective: Objective, document: Document, against_pinned: bool) -> dict[str, Any]:
    """Check the arguments, and return them converted to their fields' types.

    `against_pinned` is false for the user's own environment, whose version of trl may have other fields.
    """
    pinned = objective.pinned_fields()
    checked = {}
    for name, value in args.items():
        keys = ("train", "args", name)
        if name in fields.RESERVED:
            raise document.error(keys, fields.RESERVED[name])
        if not against_pinned:
            checked[name] = value
        elif name not in pinned:
            raise document.error(keys, f"not a field of {objective.config_class}. {_advice_for_unknown(name, pinned)}")
        else:
            try:
                checked[name] = _convert(value, **pinned[name])
            except ValueError as error:
                raise document.error(keys, str(error)) from None
        if name in _MAPPINGS and isinstance(value, str) and not value.startswith("/"):
            checked[name] = _parse_mapping(value, keys, document)
    refuse_for("torch", objective, checked, document)  # what this trainer refuses, every trainer refuses
    if against_pinned:
        for name, problem in requisites.conflicts(checked):
            raise document.error(("train", "args", name), problem)
    return checked


def _advice_for_unknown(name: str, pinned: Mapping[str, Any]) -> str:
    if name in _REPLACED:
        return _REPLACED[name]
    if others := [other for other in objectives.OBJECTIVES.values() if name in other.pinned_fields()]:
        return f"It belongs to {objectives.listing(others)}. Remove it, or set train.objective."
    # Many fields share a word, so a loose match would offer one that means something else.
    intended = closest(_RENAMED.get(name, name), pinned.keys() - fields.RESERVED, cutoff=0.75)
    return f"Did you mean '{intended}'?" if intended else "Remove it, or look its name up in trl's manual."


def refuse_for(trainer: fields.Trainer, objective: Objective, args: Mapping[str, Any], document: Document) -> None:
    """Raise InputError for the first argument that the trainer refuses."""
    rules = objective.field_rules
    for name, reason in rules.of_kind("refused", args, trainer).items():
        supported = f" It supports {', '.join(rules.used_by(trainer))}." if reason == fields.NOT_IN_KERAS.reason else ""
        raise document.error(("train", "args", name), reason + supported)


def without_effect(objective: Objective, args: Mapping[str, Any], trainer: fields.Trainer) -> dict[str, str]:
    """Return the arguments that change nothing, each with the reason."""
    unmet = {
        name: f"it needs {' or '.join(needed)}"
        for name, needed in _NEEDS.items()
        if args.get(name) is not None and all(args.get(other) in (None, False, "none") for other in needed)
    }
    unmet |= {name: reason for name, reason in objective.unused_arguments(args).items() if name in args}
    return unmet | objective.field_rules.of_kind("no effect", args, trainer)


def _parse_mapping(value: str, keys: KeyPath, document: Document) -> Any:
    try:
        return dict(json.loads(value))
    except (ValueError, TypeError):
        problem = f"expected a mapping, found {value!r:.80}. No file is sent for it, so write its keys here."
        raise document.error(keys, problem) from None


def _convert(value: Any, types: list[str], choices: list[str]) -> Any:
    """Return a value as one of a field's types.

    Raise ValueError if it has none of them, or is not among the choices.
    """
    if isinstance(value, str) and types == ["list"]:  # one name stands for a list of one, as in DPO's `loss_type`
        return [value]
    if isinstance(value, str) and "str" not in types:
        value = _from_text(value, types)
    if isinstance(value, float) and value.is_integer() and "float" not in types:
        value = int(value)
    actual = _TYPE_NAMES[type(value)]
    if actual not in types and not (actual == "int" and "float" in types):
        expected = " or ".join(_TYPE_DESCRIPTIONS[kind] for kind in types if kind in _TYPE_DESCRIPTIONS)
        raise ValueError(f"expected {expected}, found {value!r:.80}.")
    if choices and actual == "str" and value not in (*choices, *_OLDER_CHOICES):
        raise ValueError(f"{value!r:.80} is not a choice. {nearest(value, choices)}")
    return value


def _from_text(value: str, types: list[str]) -> Any:
    """Return text as a boolean or a number if it spells one, such as `yes` or `1e-4`. Otherwise return it unchanged."""
    if "bool" in types:
        return _BOOLEAN_WORDS.get(value.lower(), value)
    try:
        return float(value)
    except ValueError:
        return value


def describe(config_class: Any) -> dict[str, dict[str, list[str]]]:
    """Return the types and choices of each field of a trl config class."""
    described = {}
    for field in dataclasses.fields(config_class):
        if not field.init:
            continue
        is_union = typing.get_origin(field.type) in (typing.Union, UnionType)
        members = typing.get_args(field.type) if is_union else (field.type,)
        enums: list[Any] = [kind for kind in members if isinstance(kind, enum.EnumMeta)]
        # A job file gives an enum as text, and any other class as a mapping.
        names = {_TYPE_NAMES.get(typing.get_origin(kind) or kind, "str" if enums else "dict") for kind in members}
        if field.default is None:
            names.add("null")
        choices = [member.value for kind in enums for member in kind] or list(field.metadata.get("choices", ()))
        described[field.name] = {"types": sorted(names), "choices": choices}
    return described


if __name__ == "__main__":
    import importlib

    _objective = objectives.OBJECTIVES[sys.argv[1] if sys.argv[1:] else objectives.DEFAULT]
    _fields = describe(getattr(importlib.import_module("trl"), _objective.config_class))
    _lines = ",\n".join(
        f"{json.dumps(name)}: {json.dumps(description)}" for name, description in sorted(_fields.items())
    )
    sys.stdout.write(f"{{\n{_lines}\n}}\n")
