"""Checks `train.args` against the fields of the objective's trl config, without importing torch.

`python -m podlaunch_payload.train.arguments [OBJECTIVE]` prints those fields. Its output in the `cpu` environment is
saved as `objectives/OBJECTIVE_fields.json`, and a test checks that the file is current.
"""

import dataclasses
import difflib
import enum
import json
import sys
import typing
from collections.abc import Mapping
from typing import Any

from podlaunch_payload.errors import nearest
from podlaunch_payload.train import fields, objectives, requisites
from podlaunch_payload.train.objectives.base import Objective
from podlaunch_payload.yamlfile import Document, KeyPath

RESERVED = fields.RESERVED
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
# Given text, Trainer reads these as JSON or as a file's name. No file is sent, so only a path on the hosts can work.
_MAPPINGS = ("accelerator_config", "fsdp_config")
# Fields that do nothing unless one of some others is set.
_NEEDS = {
    "packing_strategy": ("packing", "eval_packing"),
    "liger_kernel_config": ("use_liger_kernel",),
    "greater_is_better": ("metric_for_best_model",),
    **dict.fromkeys(("hub_always_push", "hub_model_id", "hub_private_repo", "hub_revision"), ("push_to_hub",)),
    "hub_strategy": ("push_to_hub",),
    **dict.fromkeys(("project", "trackio_bucket_id", "trackio_space_id", "trackio_static_space_id"), ("report_to",)),
}
_TYPES = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    list: "list",
    dict: "dict",
    type(None): "null",
}
_WORDS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "list": "a list",
    "dict": "a mapping",
}
_SWITCHES = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


def check(args: dict[str, Any], objective: Objective, document: Document, against_pinned: bool) -> dict[str, Any]:
    """Returns the arguments with their proper types. An environment of the user's may have other fields."""
    pinned = objective.pinned_fields()
    checked = {}
    for name, value in args.items():
        keys = ("train", "args", name)
        if name in RESERVED:
            raise document.error(keys, RESERVED[name])
        if not against_pinned:
            checked[name] = value
        elif name not in pinned:
            raise document.error(keys, f"not a field of {objective.config_class}. {_instead_of(name, pinned)}")
        else:
            try:
                checked[name] = _typed(value, **pinned[name])
            except ValueError as error:
                raise document.error(keys, str(error)) from None
        if name in _MAPPINGS and isinstance(value, str) and not value.startswith("/"):
            checked[name] = _mapping(value, keys, document)
    refuse_for("torch", checked, document)  # what it refuses, every trainer does
    for name, problem in requisites.conflicts(checked) if against_pinned else ():
        raise document.error(("train", "args", name), problem)
    return checked


def _instead_of(name: str, pinned: Mapping[str, Any]) -> str:
    if name in _REPLACED:
        return _REPLACED[name]
    # Many fields share a word, so a loose match would offer one that means something else.
    close = difflib.get_close_matches(_RENAMED.get(name, name).lower(), pinned.keys() - RESERVED, n=1, cutoff=0.75)
    return f"Did you mean '{close[0]}'?" if close else "Remove it, or look its name up in trl's manual."


def refuse_for(trainer: fields.Trainer, args: Mapping[str, Any], document: Document) -> None:
    """Raises InputError for the first argument that the trainer refuses."""
    for name, reason in fields.of_kind("refused", args, trainer).items():
        offer = f" It follows {', '.join(fields.used_by(trainer))}." if reason == fields.NOT_IN_KERAS.reason else ""
        raise document.error(("train", "args", name), reason + offer)


def without_effect(args: Mapping[str, Any], trainer: fields.Trainer) -> dict[str, str]:
    """Returns the arguments that change nothing, each with the reason."""
    lacking = {
        name: f"it needs {' or '.join(needed)}"
        for name, needed in _NEEDS.items()
        if args.get(name) is not None and all(args.get(each) in (None, False, "none") for each in needed)
    }
    return lacking | fields.of_kind("no effect", args, trainer)


def _mapping(value: str, keys: KeyPath, document: Document) -> Any:
    try:
        return dict(json.loads(value))
    except (ValueError, TypeError):
        problem = f"expected a mapping, found {value!r:.80}. No file is sent for it, so write its keys here."
        raise document.error(keys, problem) from None


def _typed(value: Any, types: list[str], choices: list[str]) -> Any:
    if isinstance(value, str) and "str" not in types:
        value = _from_text(value, types)
    if isinstance(value, float) and value.is_integer() and "float" not in types:
        value = int(value)
    found = _TYPES[type(value)]
    if found not in types and not (found == "int" and "float" in types):
        wanted = " or ".join(_WORDS[kind] for kind in types if kind in _WORDS)
        raise ValueError(f"expected {wanted}, found {value!r:.80}.")
    if choices and found == "str" and value not in (*choices, *_OLDER_CHOICES):
        raise ValueError(f"{value!r:.80} is not a choice. {nearest(value, choices)}")
    return value


def _from_text(value: str, types: list[str]) -> Any:
    if "bool" in types:
        return _SWITCHES.get(value.lower(), value)
    try:
        return float(value)
    except ValueError:
        return value


def describe(config_class: Any) -> dict[str, dict[str, list[str]]]:
    described = {}
    for field in dataclasses.fields(config_class):
        if field.init:
            is_union = " | " in str(field.type) and typing.get_origin(field.type) not in (list, dict)
            is_union = is_union or typing.get_origin(field.type) is typing.Union
            members = typing.get_args(field.type) if is_union else (field.type,)
            enums = [kind for kind in members if isinstance(kind, enum.EnumMeta)]
            types = {_TYPES.get(typing.get_origin(kind) or kind, "str" if enums else "dict") for kind in members}
            described[field.name] = {
                "types": sorted(types | ({"null"} if field.default is None else set())),
                "choices": [member.value for kind in enums for member in typing.cast(Any, kind)]
                or list(field.metadata.get("choices", ())),
            }
    return described


if __name__ == "__main__":
    import importlib

    _objective = objectives.OBJECTIVES[sys.argv[1] if sys.argv[1:] else objectives.DEFAULT]
    _fields = describe(getattr(importlib.import_module("trl"), _objective.config_class))
    _lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(about)}" for name, about in sorted(_fields.items()))
    sys.stdout.write(f"{{\n{_lines}\n}}\n")
