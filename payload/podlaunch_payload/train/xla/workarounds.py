"""Fixes for what the pinned transformers, accelerate and torch_xla get wrong on XLA.

tests/xla/test_stock.py shows each fault in the unpatched libraries, and so fails once a fix can be removed.
"""

import functools
import hashlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from podlaunch_payload.train.xla import sharding

# Held while a model is built, where two devices are threads of one process.
BUILD_LOCK = threading.RLock()


def fix_trainer(trainer_class: Any) -> None:
    create_optimizer_after_wrapping(trainer_class)
    keep_shard_gradients_apart(trainer_class)
    shard_resumed_batches(trainer_class)
    checkpoint_through_fsdp(trainer_class)
    report_from_worker_0_only(trainer_class)
    build_masks_without_reading()
    # Moving a model ties its weights again, which needs the lock as building it does.
    trainer_class._move_model_to_device = _with_building_lock(trainer_class._move_model_to_device)


def disable_hub_kernels() -> None:
    """Turn off the Hub's kernels. transformers uses them by default, and fails on a device that has none."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")


def create_optimizer_after_wrapping(trainer_class: Any) -> None:
    """Create the optimizer once FSDP has wrapped the model. Under XLA's FSDP, Trainer puts that off and never does it.

    Trainer would also choose the weights to decay by their shards' names, which hide which weights are norms.
    """
    wrap_model = trainer_class._wrap_model

    @functools.wraps(wrap_model)
    def wrap_then_create(self: Any, model: Any, training: bool = True, *args: Any, **kwargs: Any) -> Any:
        if not (training and self.is_fsdp_xla_enabled) or isinstance(model, sharding.V1 | sharding.V2):
            return model if self.is_fsdp_xla_enabled else wrap_model(self, model, training, *args, **kwargs)
        config = getattr(model, "config", None)
        if hasattr(config, "get_text_config"):
            turn_cache_off(config)
        decayed = set(self.get_decay_parameter_names(model))
        wrapped = wrap_model(self, model, training, *args, **kwargs)
        self.get_decay_parameter_names = lambda sharded: [
            name for name, _ in sharded.named_parameters() if sharding.plain_name(name) in decayed
        ]
        self.create_optimizer(wrapped)
        return wrapped

    trainer_class._wrap_model = wrap_then_create


def unfuse_adamw(arguments: Any) -> None:
    """Replace Trainer's default optimizer, fused AdamW, which has no kernel for XLA."""
    if arguments.optim == "adamw_torch_fused":
        arguments.optim = type(arguments.optim)("adamw_torch")


def turn_cache_off(config: Any) -> None:
    """Turn off the key-value cache, with which packed rows would attend to each other.

    Trainer does this too, but misses the text part of a multimodal model.
    """
    config.use_cache = config.get_text_config().use_cache = False


def keep_shard_gradients_apart(trainer_class: Any) -> None:
    """Under FSDP v1, stop accelerate from averaging gradients, and clip them by the norm over all shards.

    Each rank holds the gradients of different weights. accelerate averages them all the same, and clips each rank's
    gradients by their own norm. Neither fault shows on one device.
    """

    def over_all_shards(stock: Callable[..., Any], limit_of: Callable[[Any], float]) -> Callable[..., Any]:
        def norm(self: Any, model: Any, grad_norm: Any = None) -> Any:
            if not self.is_fsdp_xla_v1_enabled:
                return stock(self, model) if grad_norm is None else grad_norm
            self.accelerator.gradient_state.is_xla_gradients_synced = True
            return model.clip_grad_norm_(limit_of(self)) if grad_norm is None else grad_norm

        return norm

    trainer_class._clip_grad_norm = over_all_shards(trainer_class._clip_grad_norm, lambda self: self.args.max_grad_norm)
    trainer_class._get_grad_norm = over_all_shards(trainer_class._get_grad_norm, lambda _: float("inf"))


def shard_resumed_batches(trainer_class: Any) -> None:
    """Keep the sharding of a loader that resumes within an epoch, or every device would get the whole batch."""
    resumed_loader = getattr(trainer_class, "get_resumed_dataloader", None)

    def with_sharding(self: Any, loader: Any, batches: int) -> Any:
        resumed = resumed_loader(self, loader, batches)  # type: ignore[misc]
        resumed._parallel_loader_kwargs = loader._parallel_loader_kwargs
        return resumed

    trainer_class.get_resumed_dataloader = with_sharding


def checkpoint_through_fsdp(trainer_class: Any) -> None:
    """Use FSDP's activation checkpointing in place of torch's, which trl turns on by default and fails on XLA."""
    train = trainer_class.train

    @functools.wraps(train)
    def train_with_fsdp_checkpointing(self: Any, *args: Any, **kwargs: Any) -> Any:
        for name in ("activation_checkpointing", "gradient_checkpointing"):
            if self.is_fsdp_xla_enabled and getattr(self.args, name, False):
                setattr(self.args, name, False)
                self.args.fsdp_config["xla_fsdp_grad_ckpt"] = True
        return train(self, *args, **kwargs)

    trainer_class.train = train_with_fsdp_checkpointing


def report_from_worker_0_only(trainer_class: Any) -> None:
    """Keep the other hosts from logging, reporting and pushing under SPMD, where every host is rank 0 of 1."""
    if xr.is_spmd() and os.environ["LAUNCH_WORKER"] != "0":
        trainer_class.is_world_process_zero = lambda self: False


def build_masks_without_reading() -> None:
    """Stop transformers from reading a batch to see if it can skip the mask. Each read splits a step's program."""
    from transformers import masking_utils

    is_tracing = masking_utils.is_tracing
    masking_utils.is_tracing = lambda tensor=None: getattr(tensor, "is_xla", False) or is_tracing(tensor)


def keep_tied_weights(shard: Callable[..., Any]) -> Callable[..., Any]:
    """Return a version of `shard` that ties weights again afterwards.

    FSDPv2 moves a tied weight to the device as two weights, which would be trained separately and loaded as one.
    """

    def shard_and_tie(model: Any, args: Any, over_spmd: bool) -> Any:
        places = defaultdict(list)
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                places[id(parameter)].append((module, name))
        wrapped = shard(model, args, over_spmd)
        if over_spmd:
            for first, *others in places.values():
                for module, name in others:
                    setattr(module, name, getattr(*first))
        return wrapped

    return shard_and_tie


def copy_to_cpu(tensor: Any) -> Any:
    """Return a tensor's copy on the CPU.

    Reading a sharded tensor compiles a new program each time. Gathering the tensor first uses a cached program.
    """
    tensor = tensor.detach()
    if tensor.is_xla and tensor.dim() and xr.is_spmd():
        tensor = torch.stack([tensor])[0]  # a clone would be the same tensor to XLA, and could not be sharded anew
        sharding.split(tensor, None)
        torch_xla.sync()
    return tensor.cpu()


def seed_step(seed: int, step: int, rank: int) -> None:
    """Seed XLA from the step and the rank, so that dropout is the same after a resume.

    Trainer never sets XLA's seed. The seed also changes at every sync, so restoring a saved seed would not be enough.
    """
    torch_xla.manual_seed(int.from_bytes(hashlib.sha256(f"{seed} {step} {rank}".encode()).digest()[:4]))


def spawn_in_place(pjrt: Any) -> None:
    """Make xmp.spawn and torch_xla.launch call their function directly, since the job runs on every device already."""

    def call(function: Callable[..., Any], _nprocs: object = None, _start_method: str = "", args: Any = ()) -> None:
        function(xr.global_ordinal(), *args)

    pjrt.spawn = call


def build_models_one_at_a_time(modeling_utils: Any) -> None:
    """Let one thread build a model at a time, since transformers changes torch's global settings meanwhile."""
    for name in ("from_pretrained", "_from_config"):
        build = getattr(modeling_utils.PreTrainedModel, name).__func__
        setattr(modeling_utils.PreTrainedModel, name, classmethod(_with_building_lock(build)))


def _with_building_lock(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def locked(*args: Any, **kwargs: Any) -> Any:
        with BUILD_LOCK:
            return build(*args, **kwargs)

    return locked


def recompute_with_xla(modeling_utils: Any) -> None:
    """Give transformers torch_xla's activation checkpointing, which trl turns on by default. torch's fails on XLA."""
    from torch_xla.utils.checkpoint import checkpoint

    def recompute(function: Callable[..., Any], *args: Any, **_: Any) -> Any:
        # torch_xla's passes no gradient to a layer's weights unless one of the layer's inputs needs a gradient too.
        can_recompute = any(getattr(argument, "requires_grad", False) for argument in args)
        return checkpoint(function, *args) if can_recompute else function(*args)

    modeling_utils.checkpoint = recompute


def recompute_in_each_thread(checkpoint: Any) -> None:
    """Give each thread its own flag that a layer is being recomputed. torch_xla has one for the whole process."""
    per_thread = threading.local()
    checkpoint.CheckpointStatus.in_chkpt_bwd = property(
        lambda _: getattr(per_thread, "is_set", False), lambda _, is_set: setattr(per_thread, "is_set", is_set)
    )


def start_from_the_same_weights(trainer: Any) -> None:
    """Give every rank the weights of rank 0.

    Two devices' threads draw from one generator, so their new weights differ, and training averages only gradients.
    """
    if trainer.args.world_size > 1 and not trainer.is_fsdp_xla_enabled:
        xm.broadcast_master_param(trainer.model)
