"""Adapts any Trainer's arguments to the run. This is loaded while transformers is being imported."""

import functools
import importlib
import math
import os
from types import ModuleType
from typing import Any

from podlaunch_payload.startup import guard
from podlaunch_payload.train import rescaling, xla
from podlaunch_payload.train.patches import joining, rehearsal
from podlaunch_payload.train.xla import arguments as xla_arguments

# The (batch size, accumulation steps) pairs that are already results of rescaling.
_rescaled: set[tuple[int, int]] = set()


def patch_arguments(training_args: ModuleType) -> None:
    """Make TrainingArguments adapt its device, batch and sharding to the run, before it validates itself."""
    arguments_class = training_args.TrainingArguments
    post_init = arguments_class.__post_init__
    is_xla = xla.MODE_VARIABLE in os.environ
    if is_xla:
        xla_arguments.save_on_worker_0_only(arguments_class)

    @functools.wraps(post_init)
    def adapt_then_post_init(self: Any, *args: Any, **kwargs: Any) -> None:
        with guard.bookkeeping("transformers", "use_cpu being set for it", is_collective=True):
            _choose_device(self)
        has_global_batch = is_xla and xla_arguments.has_global_batch(self)
        if rehearsal.is_on():
            rehearsal.shorten(self, has_global_batch)
        if not has_global_batch:
            _keep_global_batch(self)
        if is_xla:
            xla_arguments.configure_sharding(self)
        post_init(self, *args, **kwargs)

    arguments_class.__post_init__ = adapt_then_post_init


def _choose_device(arguments: Any) -> None:
    """Set `use_cpu` and join the ranks if the job runs on CPUs. Otherwise, require a GPU.

    Without a GPU, accelerate sees a world size of 1 unless `use_cpu` is set and the process group exists. Every rank
    would then train alone on all the data, and the run would look fine.
    """
    accelerator = os.environ.get("DS_ACCELERATOR")
    if accelerator == "cpu" or (arguments.use_cpu and accelerator != "cuda"):
        arguments.use_cpu = True
        if arguments.deepspeed and "RANK" in os.environ:
            importlib.import_module("deepspeed").init_distributed("gloo")
    else:
        joining.require_gpu()


def _keep_global_batch(arguments: Any) -> None:
    """Rescale the batch if the run has moved to another number of ranks.

    A checkpoint's position in the data is a count of steps, so a step must keep its number of rows.
    """
    first_ranks = int(os.environ.get(rescaling.FIRST_RANKS_VARIABLE, "0"))
    ranks = int(os.environ.get(xla.DEVICES_VARIABLE) or os.environ.get("WORLD_SIZE", "1"))
    if not first_ranks or first_ranks == ranks:
        return
    sizes = (arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps)
    # Arguments are often made again from finished ones, as SFTTrainer does.
    if sizes not in _rescaled:
        batch, accumulation = sizes
        generation = _batches_per_generation(arguments, first_ranks)
        sizes = rescaling.rescale(batch, accumulation, first_ranks, ranks, generation)
        _rescaled.add(sizes)
        arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps = sizes
        if getattr(arguments, "steps_per_generation", None):
            arguments.steps_per_generation = math.ceil(generation * sizes[1] / accumulation)


def _batches_per_generation(arguments: Any, ranks: int) -> int:
    """Return how many batches GRPO or RLOO generates at once on `ranks` ranks, or 0 if the arguments do not say."""
    rollouts = getattr(arguments, "generation_batch_size", None) or 0
    batches = getattr(arguments, "steps_per_generation", None)
    return int(batches or rollouts // (arguments.per_device_train_batch_size * ranks))
