"""What the pinned transformers, accelerate and torch_xla get wrong on XLA, each with its mend.

For each, a test shows the fault in the stock libraries, and so fails once the mend can go.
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

BUILDING = threading.RLock()


def fix_trainer(trainer_class: Any) -> None:
    create_optimizer_after_wrapping(trainer_class)
    keep_shard_gradients_apart(trainer_class)
    shard_resumed_batches(trainer_class)
    checkpoint_through_fsdp(trainer_class)
    name_one_host_first(trainer_class)
    build_masks_without_looking()
    trainer_class._move_model_to_device = _in_turn(trainer_class._move_model_to_device)  # it ties weights again


def leave_hub_kernels_out() -> None:
    """transformers swaps in the Hub's kernels by default, and fails at the first step for a device that has none."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")


def create_optimizer_after_wrapping(trainer_class: Any) -> None:
    """Under XLA's FSDP, Trainer puts off making the optimizer and never does.

    It would also pick the weights to decay by their shards' names, which hide what is a norm.
    """
    wrap_model = trainer_class._wrap_model

    @functools.wraps(wrap_model)
    def wrap_then_create(self: Any, model: Any, training: bool = True, *args: Any, **kwargs: Any) -> Any:
        if not (training and self.is_fsdp_xla_enabled) or isinstance(model, sharding.V1 | sharding.V2):
            return model if self.is_fsdp_xla_enabled else wrap_model(self, model, training, *args, **kwargs)
        if hasattr(config := getattr(model, "config", None), "get_text_config"):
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
    """Trainer's default optimizer has no kernel for XLA."""
    if arguments.optim == "adamw_torch_fused":
        arguments.optim = type(arguments.optim)("adamw_torch")


def turn_cache_off(config: Any) -> None:
    """Trainer misses a multimodal model's text part. With a cache, packed rows would attend to each other."""
    config.use_cache = config.get_text_config().use_cache = False


def keep_shard_gradients_apart(trainer_class: Any) -> None:
    """accelerate averages gradients over the ranks, though under FSDP v1 each rank's are of other weights.

    It also clips each rank's by their own norm. On one device neither shows.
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
    """The loader that skips into an epoch forgets its sharding, so every device would get the whole batch."""
    resumed_loader = getattr(trainer_class, "get_resumed_dataloader", None)

    def with_sharding(self: Any, loader: Any, batches: int) -> Any:
        resumed = resumed_loader(self, loader, batches)  # type: ignore[misc]
        resumed._parallel_loader_kwargs = loader._parallel_loader_kwargs
        return resumed

    trainer_class.get_resumed_dataloader = with_sharding


def checkpoint_through_fsdp(trainer_class: Any) -> None:
    """torch's activation checkpointing, which trl turns on by default, fails on XLA. FSDP's own is used instead."""
    train = trainer_class.train

    @functools.wraps(train)
    def train_with_xlas_own(self: Any, *args: Any, **kwargs: Any) -> Any:
        for name in ("activation_checkpointing", "gradient_checkpointing"):
            if self.is_fsdp_xla_enabled and getattr(self.args, name, False):
                setattr(self.args, name, False)
                self.args.fsdp_config["xla_fsdp_grad_ckpt"] = True
        return train(self, *args, **kwargs)

    trainer_class.train = train_with_xlas_own


def name_one_host_first(trainer_class: Any) -> None:
    """Under SPMD every host is rank 0 of 1, so each would log, report and push."""
    if xr.is_spmd() and os.environ["LAUNCH_WORKER"] != "0":
        trainer_class.is_world_process_zero = lambda self: False


def build_masks_without_looking() -> None:
    """transformers reads a batch to see whether it can skip the mask. Each look splits a step's program."""
    from transformers import masking_utils

    is_tracing = masking_utils.is_tracing
    masking_utils.is_tracing = lambda tensor=None: getattr(tensor, "is_xla", False) or is_tracing(tensor)


def keeping_ties(shard: Callable[..., Any]) -> Callable[..., Any]:
    """FSDPv2 moves tied weights to the device as two, which are then trained apart and loaded as one."""

    def shard_and_tie(model: Any, args: Any, over_spmd: bool) -> Any:
        places = defaultdict(list)
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                places[id(parameter)].append((module, name))
        wrapped = shard(model, args, over_spmd)
        for first, *others in places.values() if over_spmd else ():
            for module, name in others:
                setattr(module, name, getattr(*first))
        return wrapped

    return shard_and_tie


def fetch(tensor: Any) -> Any:
    """Reading a sharded tensor compiles a program each time. Gathering it first uses one that is kept."""
    tensor = tensor.detach()
    if tensor.is_xla and tensor.dim() and xr.is_spmd():
        tensor = torch.stack([tensor])[0]  # a clone would be the same tensor to XLA, and could not be marked anew
        sharding.split(tensor, None)
        torch_xla.sync()
    return tensor.cpu()


def seed_step(seed: int, step: int, rank: int) -> None:
    """XLA's seed moves on at every sync, so restoring it does not restore dropout. Nor does Trainer ever set it."""
    torch_xla.manual_seed(int.from_bytes(hashlib.sha256(f"{seed} {step} {rank}".encode()).digest()[:4]))


def spawn_in_place(pjrt: Any) -> None:
    """Make xmp.spawn and torch_xla.launch call their function directly, since the job runs on every device already."""

    def call(function: Callable[..., Any], _nprocs: object = None, _start_method: str = "", args: Any = ()) -> None:
        function(xr.global_ordinal(), *args)

    pjrt.spawn = call


def build_models_in_turn(modeling_utils: Any) -> None:
    """While it builds a model, transformers changes torch for the whole process, under any other device's thread."""
    for name in ("from_pretrained", "_from_config"):
        build = getattr(modeling_utils.PreTrainedModel, name).__func__
        setattr(modeling_utils.PreTrainedModel, name, classmethod(_in_turn(build)))


def _in_turn(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def in_turn(*args: Any, **kwargs: Any) -> Any:
        with BUILDING:
            return build(*args, **kwargs)

    return in_turn


def recompute_in_each_thread(checkpoint: Any) -> None:
    """torch_xla has one flag for a process to say that a layer is being recomputed, which the other thread obeys."""
    own = threading.local()
    checkpoint.CheckpointStatus.in_chkpt_bwd = property(
        lambda _: getattr(own, "is_set", False), lambda _, is_set: setattr(own, "is_set", is_set)
    )


def start_from_the_same_weights(trainer: Any) -> None:
    """Two devices' threads draw from one generator, so new weights differ, and only gradients are ever averaged."""
    if trainer.args.world_size > 1 and not trainer.is_fsdp_xla_enabled:
        xm.broadcast_master_param(trainer.model)
