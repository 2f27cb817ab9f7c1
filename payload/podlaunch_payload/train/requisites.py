"""Checks that each of `train.args` has the other arguments and the packages that it needs.

The pinned transformers applies the same rules, but only once the job has started and the hosts are being billed.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

_MINIMUMS = {
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"), 1),
    **dict.fromkeys(("learning_rate", "weight_decay", "warmup_steps", "dataloader_num_workers"), 0),
    "torch_empty_cache_steps": 1,
}
# For each schedule, `lr_scheduler_kwargs` must have exactly one of these.
_SCHEDULE_KEYS = {
    "cosine_with_min_lr": ("min_lr_rate", "min_lr"),
    "cosine_warmup_with_min_lr": ("min_lr_rate", "min_lr"),
    "warmup_stable_decay": ("num_decay_steps",),
}
# The package that an optimizer needs, by the start of the optimizer's name.
_OPTIMIZER_PACKAGES = {
    ("galore_",): "galore-torch",
    ("apollo_",): "apollo-torch",
    ("lomo", "adalomo"): "lomo-optim",
    ("grokadamw",): "grokadamw",
    ("adamw_torch_4bit", "adamw_torch_8bit"): "torchao",
    ("schedule_free_",): "schedulefree",
    ("stable_adamw",): "torch-optimi",
}
_TRACKER_PACKAGES = {
    "comet_ml": "comet-ml",
    **{name: name for name in ("mlflow", "trackio", "codecarbon", "clearml", "dagshub", "dvclive", "swanlab")},
}


def conflicts(args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each argument that Trainer would refuse, with the reason and the fix. Types must be checked first."""
    for name, minimum in _MINIMUMS.items():
        if args.get(name) is not None and args[name] < minimum:
            yield name, f"must be at least {minimum}."
    for name in ("logging_steps", "eval_steps", "save_steps"):
        is_used = args.get(name.replace("_steps", "_strategy"), "steps") == "steps"
        steps = args.get(name) or 0
        if is_used and steps > 1 and steps != int(steps):
            yield name, "give a whole number of steps, or a fraction of the run below 1."
    if args.get("logging_steps") == 0 and args.get("logging_strategy", "steps") == "steps":
        yield "logging_steps", 'cannot be 0. To log nothing, set `logging_strategy: "no"`.'
    for name in ("dataloader_prefetch_factor", "dataloader_persistent_workers"):
        if args.get(name) and not args.get("dataloader_num_workers"):
            yield name, "needs dataloader_num_workers above 0. Set that, or remove this."
    yield from _optimizer_conflicts(args)


def _optimizer_conflicts(args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if args.get("optim", "").startswith(("galore_", "apollo_")) and not args.get("optim_target_modules"):
        yield "optim", f"{args['optim']} needs optim_target_modules, such as [attn, mlp]."
    schedule = args.get("lr_scheduler_type", "")
    if keys := _SCHEDULE_KEYS.get(schedule):
        options = args.get("lr_scheduler_kwargs") or {}
        try:
            options = dict(json.loads(options) if isinstance(options, str) else options)
        except (ValueError, TypeError):
            options = {}
        if len(options.keys() & keys) != 1:
            yield "lr_scheduler_type", f"{schedule} needs {' or '.join(keys)} under lr_scheduler_kwargs. Give one."


def packages(args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each argument that needs a package which the bundled environments lack, with that package."""
    if args.get("use_liger_kernel"):
        yield "use_liger_kernel", "liger-kernel"
    for prefixes, package in _OPTIMIZER_PACKAGES.items():
        if str(args.get("optim")).startswith(prefixes):
            yield "optim", package
    trackers = args.get("report_to")
    for tracker, package in _TRACKER_PACKAGES.items():
        if tracker in (trackers if isinstance(trackers, list) else [trackers]):
            yield "report_to", package
