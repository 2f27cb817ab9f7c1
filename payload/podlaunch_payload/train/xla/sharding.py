"""Wraps a model in FSDP v1 or v2, and gives a wrapped model's tensors under their original names."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch_xla.distributed.spmd as xs
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel, checkpoint_module, wrap
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train import architecture

V1, V2 = XlaFullyShardedDataParallel, SpmdFullyShardedDataParallel
AXIS = "fsdp"  # Trainer's name for it
_WRAPPERS = re.compile(r"_orig_module\.|_fsdp_wrapped_module\.|_fpw_module\.|_fsdp_shard\.")


def shard(model: Any, args: Any, over_spmd: bool) -> Any:
    """Wrap the model in FSDP. transformers' own function knows only listed layer classes and one class of output."""
    # FSDPv2 hooks every module's backward pass, also where torch finds nothing to hook.
    warnings.filterwarnings("ignore", "For backward hooks to be called|Full backward hook is firing")
    wrapper = V2 if over_spmd else V1
    # Flattening changes no result, and would hide the names under which shards are saved.
    settings = {"shard_output": _shard_output} if over_spmd else args.xla_fsdp_config | {"flatten_parameters": False}

    def recomputed(layer: Any, **inherited: Any) -> Any:
        return wrapper(checkpoint_module(layer), **inherited)

    wrap_layer = recomputed if args.fsdp_config["xla_fsdp_grad_ckpt"] else None
    return wrapper(
        model, auto_wrap_policy=_policy(model, args.fsdp_config), auto_wrapper_callable=wrap_layer, **settings
    )


def _policy(model: Any, config: dict[str, Any]) -> Any:
    """Return the rule for which modules FSDP wraps: by size, by the classes in `config`, or the model's layers."""
    if config["min_num_params"] > 0:
        return functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=config["min_num_params"])
    present = {type(module).__name__: type(module) for module in model.modules()}
    named = config.get("transformer_layer_cls_to_wrap") or []
    for name in set(named) - present.keys():
        raise InputError(f"transformer_layer_cls_to_wrap: the model has no {name}. {nearest(name, present)}")
    classes = {present[name] for name in named} or architecture.layer_classes(model)
    return functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls=classes)


def _shard_output(output: Any, mesh: Any) -> None:
    """Split a layer's output by the batch, which makes the compiler move weights and not activations."""
    if isinstance(output, dict):
        output = tuple(output.values())
    parts = output if isinstance(output, tuple) else (output,)
    first = next((part for part in parts if torch.is_tensor(part) and part.dim()), None)
    if first is not None:
        split(first, 0, mesh)


def split(tensor: Any, dimension: int | None, mesh: Any = None) -> None:
    """Split a tensor among the devices along `dimension`. With None, every device has the whole tensor."""
    spec = tuple(AXIS if index == dimension else None for index in range(tensor.dim()))
    xs.mark_sharding(tensor, mesh or xs.get_global_mesh(), spec)


def plain_name(name: str) -> str:
    """Return the name that a tensor had before FSDP wrapped the model."""
    return _WRAPPERS.sub("", name.replace("_FSDP_SHARD_SEPARATOR_", "."))


def whole_shape(tensor: Any) -> list[int]:
    return list(getattr(tensor, "_orig_size", tensor.shape))


def parameters(model: Any) -> dict[str, Any]:
    """Return the parameters by their original names. Under FSDP v1, they are this rank's shards."""
    return {plain_name(name): parameter for name, parameter in model.named_parameters()}


def state(model: Any) -> dict[str, Any]:
    """Return the parameters and the persistent buffers. A tied parameter appears once."""
    buffers = {name for name, _ in model.named_buffers()}
    kept = {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items() if name in buffers}
    return parameters(model) | kept


@contextlib.contextmanager
def unwrapped(model: Any) -> Iterator[Any]:
    """Take the FSDP wrappers out of the model for the block, so that a library can walk its modules by name."""
    children = [(parent, name, child) for parent in model.modules() for name, child in parent.named_children()]
    wrapped = [(parent, name, child) for parent, name, child in children if isinstance(child, V1 | V2)]
    for parent, name, child in wrapped:
        setattr(parent, name, _inside(child))
    try:
        yield _inside(model)
    finally:
        for parent, name, child in wrapped:
            setattr(parent, name, child)


def _inside(module: Any) -> Any:
    if isinstance(module, V1):
        return module.module.module  # v1 has a second wrapper, for flattening
    return module.module if isinstance(module, V2) else module
