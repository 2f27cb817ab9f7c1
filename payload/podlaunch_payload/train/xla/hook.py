"""Makes any transformers Trainer work under the XLA engines. `patches.trainer` then wraps these methods in its turn."""

import functools
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch_xla
import torch_xla.debug.metrics as xla_metrics
import torch_xla.runtime as xr
import transformers

from podlaunch_payload.train import shards
from podlaunch_payload.train.xla import saving, sharding, workarounds


def patch_trainer(module: ModuleType) -> None:
    """Replace how Trainer shards, saves and loads a model, and apply the workarounds."""
    trainer_class = module.Trainer
    construct, load_weights = trainer_class.__init__, trainer_class._load_from_checkpoint

    @functools.wraps(construct)
    def construct_for_xla(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        workarounds.unfuse_adamw(self.args)
        workarounds.start_from_the_same_weights(self)
        self.callback_handler.callbacks.insert(0, Steps())

    def save_model(self: Any, output_dir: Any = None, _internal_call: bool = False) -> None:
        is_checkpoint = _internal_call and output_dir is not None  # push_to_hub names no folder
        saving.save_model(self, Path(output_dir or self.args.output_dir), is_checkpoint)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    # Trainer loads the weights before FSDP wraps the model, and the optimizer afterwards. Shards fit only afterwards.
    def load_before_wrapping(self: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        if not _has_shards(resume_from_checkpoint):
            load_weights(self, resume_from_checkpoint, model)

    def load_after_wrapping(self: Any, checkpoint: str) -> None:
        if _has_shards(checkpoint):
            saving.load_shard(self, Path(checkpoint))
        saving.load_optimizer(self, Path(checkpoint))

    vars(module)["wrap_model_xla_fsdp"] = workarounds.keep_tied_weights(sharding.shard)
    trainer_class.__init__ = construct_for_xla
    trainer_class.save_model = save_model
    trainer_class._load_from_checkpoint = load_before_wrapping
    trainer_class._load_optimizer_and_scheduler = load_after_wrapping
    trainer_class._save_optimizer_and_scheduler = lambda self, folder: saving.save_optimizer(self, Path(folder))
    trainer_class.whole_parameters = lambda self: {
        name: (sharding.whole_shape(value), value.requires_grad)
        for name, value in sharding.parameters(self.model).items()
    }
    workarounds.fix_trainer(trainer_class)
    workarounds.recompute_with_xla(transformers.modeling_utils)


def _has_shards(checkpoint: str) -> bool:
    return any(map(shards.is_shard, os.listdir(checkpoint)))


class Steps(transformers.TrainerCallback):  # type: ignore[misc]
    """The callback that makes every step run the same XLA program, and logs the count of programs."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if state.is_world_process_zero:
            print(f"Training on {xr.global_runtime_device_count()} {xr.device_type()} devices; global batch: {batch}")

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        workarounds.seed_step(args.seed, state.global_step, args.process_index)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        torch_xla.sync()  # or all of a step's batches would be one program, and in memory together

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        torch_xla.sync()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            logs["compilations"] = _compilations()


def _compilations() -> int:
    return int((xla_metrics.metric_data("CompileTime") or [0])[0])
