"""Fits any Trainer's arguments to the run. Loaded while transformers is being imported."""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

from podlaunch_payload.train import rescaling, xla
from podlaunch_payload.train.patches import joining, rehearsal
from podlaunch_payload.train.xla import arguments as xla_arguments

_rescaled: set[tuple[int, int]] = set()


def patch_arguments(training_args: ModuleType) -> None:
    arguments_class = training_args.TrainingArguments
    finish = arguments_class.__post_init__
    if is_xla := xla.MODE_VARIABLE in os.environ:
        xla_arguments.patch(arguments_class)

    @functools.wraps(finish)
    def join_then_finish(self: Any) -> None:
        _choose_device(self)
        if rehearsal.is_on():
            rehearsal.shorten(self, has_global_batch=is_xla and xla_arguments.has_global_batch(self))
        if not (is_xla and xla_arguments.has_global_batch(self)):
            _keep_global_batch(self)
        if is_xla:
            xla_arguments.configure_sharding(self)
        finish(self)

    arguments_class.__post_init__ = join_then_finish


def _choose_device(arguments: Any) -> None:
    """Without a GPU, accelerate sees a world of one unless `use_cpu` is set and the group exists.

    Every rank would then train alone on all the data, and the run would look fine. So would one whose GPU is missing.
    """
    accelerator = os.environ.get("DS_ACCELERATOR")
    if accelerator == "cpu" or (arguments.use_cpu and accelerator != "cuda"):
        arguments.use_cpu = True
        if arguments.deepspeed and "RANK" in os.environ:
            importlib.import_module("deepspeed").init_distributed("gloo")
    else:
        joining.require_gpu()


def _keep_global_batch(arguments: Any) -> None:
    """A checkpoint's place in the data is a count of steps, so a step must stay as large on other ranks."""
    before = int(os.environ.get(rescaling.FIRST_RANKS_VARIABLE, "0"))
    now = int(os.environ.get(xla.DEVICES_VARIABLE) or os.environ.get("WORLD_SIZE", "1"))
    sizes = (arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps)
    # Arguments are often made again from finished ones, as SFTTrainer does.
    if before and before != now and sizes not in _rescaled:
        _rescaled.add(sizes := rescaling.rescale(*sizes, before, now))
        arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps = sizes
