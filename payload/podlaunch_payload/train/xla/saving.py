"""Saves and restores a Trainer's model and optimizer on hosts that share no disk.

Under FSDP v1 a checkpoint is a shard from each rank. Any other save is an ordinary model, written by one host.
Every rank takes part in every save, since reading a sharded tensor is a collective.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.utils._pytree import tree_map_only

from podlaunch_payload.errors import InputError
from podlaunch_payload.train import shards
from podlaunch_payload.train.modelfolder import ADAPTER_WEIGHTS
from podlaunch_payload.train.xla import SPMD_MARK, hosts, sharding, workarounds

_OPTIMIZER, _SCHEDULER, _SPLITS = "optimizer.pt", "scheduler.pt", "spmd_splits"
_ADAPTER_PART = re.compile(r"lora_|modules_to_save|(embed_tokens|lm_head)\.base_layer")
_WHOLE_WEIGHT = ".modules_to_save.default.weight"  # the end of the name of a weight in `modules_to_save`
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def save_model(trainer: Any, folder: Path, is_checkpoint: bool) -> None:
    """Save the weights, the config and the tokenizer, and wait for all ranks."""
    torch_xla.sync()
    writes, tensors = trainer.args.should_save, _saved_tensors(trainer.model)
    if writes or is_checkpoint:
        folder.mkdir(parents=True, exist_ok=True)
    is_sharded, is_adapter = isinstance(trainer.model, sharding.V1), _is_adapter(trainer.model)
    if is_sharded and is_checkpoint:
        _save_shard(trainer, {_stored_name(name, is_adapter): value for name, value in tensors.items()}, folder)
    elif is_sharded and not is_adapter:
        _stream_whole(tensors, folder if writes else None)
    else:
        whole = {name: value for name, value in _gathered(tensors) if writes}
        if writes:
            _save_unsharded(trainer.model, whole, folder, is_checkpoint)
    if writes:
        _save_config_and_tokenizer(trainer, folder, with_config=is_sharded and (is_checkpoint or not is_adapter))
    if xr.is_spmd():
        hosts.wait_for_all("a save")
    else:
        xm.rendezvous("podlaunch.saved")


def _is_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _saved_tensors(model: Any) -> dict[str, Any]:
    """Return the tensors to save. For an adapter, these include the embeddings if peft will ask for them."""
    tensors = sharding.state(model)
    if not _is_adapter(model):
        return tensors
    tensors |= _tied_copies(model, tensors)
    return {name: value for name, value in tensors.items() if value.requires_grad or _ADAPTER_PART.search(name)}


def _tied_copies(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Return a trained embedding under the name of each head that is tied to it. An adapter's file has both names."""
    heads = getattr(model.active_peft_config, "modules_to_tie", None) or ()
    if not heads:
        return {}
    embedding = model.get_input_embeddings()
    name = next(sharding.plain_name(name) for name, module in model.named_modules() if module is embedding)
    return {f"base_model.model.{head}{_WHOLE_WEIGHT}": tensors[name + _WHOLE_WEIGHT] for head in heads}


def _stored_name(name: str, is_adapter: bool) -> str:
    """Return a tensor's name in a file. peft leaves out the adapter's name, which is "default"."""
    return re.sub(r"\.(modules_to_save\.)?default\b", "", name) if is_adapter else name


def _gathered(tensors: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each unsharded tensor on the CPU, one at a time, so that no device ever holds the whole model."""
    for name, value in tensors.items():
        if not hasattr(value, "_orig_size"):  # only a shard of FSDP v1 has it
            yield name, workarounds.copy_to_cpu(value).contiguous()
            continue
        joined = xm.all_gather(value.detach()) if xr.world_size() > 1 else value.detach()
        torch_xla.sync()
        yield name, joined.cpu().flatten()[: value._orig_size.numel()].view(value._orig_size)


def _stream_whole(tensors: dict[str, Any], folder: Path | None) -> None:
    """Gather the model and write it to `folder`. A rank with no folder only takes part in the gathering."""
    infos = [
        shards.TensorInfo(name, _DTYPES[value.dtype], sharding.whole_shape(value)) for name, value in tensors.items()
    ]
    contents = ([memoryview(value.flatten().view(torch.uint8).numpy())] for _, value in _gathered(tensors))
    if folder:
        shards.write_model(folder, infos, contents, is_adapter=False)
    else:
        for _ in contents:
            pass


def _save_shard(trainer: Any, tensors: dict[str, Any], folder: Path) -> None:
    metadata = shards.metadata({name: sharding.whole_shape(value) for name, value in tensors.items()})
    on_host = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    safetensors.torch.save_file(on_host, folder / _own_shard(trainer), metadata)


def _own_shard(trainer: Any) -> str:
    return shards.file_name(trainer.args.process_index, trainer.args.world_size)


def _save_unsharded(model: Any, whole: dict[str, Any], folder: Path, is_checkpoint: bool) -> None:
    with sharding.unwrapped(model) as inner:
        if not hasattr(inner, "save_pretrained"):
            safetensors.torch.save_file(whole, folder / "model.safetensors", {"format": "pt"})
        else:
            # Trainer loads a checkpoint by the live names, which older formats of an architecture do not have.
            inner.save_pretrained(folder, state_dict=whole, save_original_format=not is_checkpoint)
    copies = {_stored_name(name, True): value for name, value in whole.items() if ".modules_to_save." in name}
    if copies and isinstance(model, sharding.V1):
        # peft asks each copied module for the names of its weights, and finds none, since FSDP v1 has taken them out.
        file = folder / ADAPTER_WEIGHTS
        safetensors.torch.save_file(safetensors.torch.load(file.read_bytes()) | copies, file, {"format": "pt"})


def _save_config_and_tokenizer(trainer: Any, folder: Path, with_config: bool) -> None:
    with sharding.unwrapped(trainer.model) as inner:
        if with_config and _is_adapter(inner):
            inner.active_peft_config.save_pretrained(folder)
        elif with_config and hasattr(inner, "save_pretrained"):
            inner.config.architectures, inner.config.dtype = [type(inner).__name__], torch.float32
            inner.config.save_pretrained(folder)
            if inner.can_generate():
                inner.generation_config.save_pretrained(folder)
    if trainer.processing_class is not None:
        trainer.processing_class.save_pretrained(folder)


def load_shard(trainer: Any, folder: Path) -> None:
    """Load this rank's shard of an FSDP v1 checkpoint into the wrapped model."""
    is_adapter, path = _is_adapter(trainer.model), folder / _own_shard(trainer)
    if not path.exists():
        raise InputError(f"{path} is missing. Resume the checkpoint on as many devices as saved it.")
    with safetensors.safe_open(path, "pt") as stored, torch.no_grad():
        names = set(stored.keys())
        for name, value in _saved_tensors(trainer.model).items():
            key = _stored_name(name, is_adapter)
            if key not in names or (saved := stored.get_tensor(key)).shape != value.shape:
                raise InputError(
                    f"{path} has no {key} of shape {list(value.shape)}. Resume with the model that saved it."
                )
            value.copy_(saved.to(value.device))
    torch_xla.sync()


def _optimizer_path(trainer: Any, folder: Path) -> Path:
    args = trainer.args
    owner = f"rank{args.process_index}-of-{args.world_size}-" if trainer.is_fsdp_xla_v1_enabled else ""
    return folder / f"{owner}{_OPTIMIZER}"


def save_optimizer(trainer: Any, folder: Path) -> None:
    torch_xla.sync()
    is_sharded, live = trainer.is_fsdp_xla_v1_enabled, trainer.optimizer.state_dict()
    writes = is_sharded or trainer.args.should_save
    if not writes and not xr.is_spmd():  # under SPMD, every host must run the programs that read the state
        return

    def fetch(tensor: Any) -> Any:
        on_host = workarounds.copy_to_cpu(tensor)
        return on_host if writes else None

    saved = tree_map_only(torch.Tensor, fetch, live)
    if xr.is_spmd():
        saved[_SPLITS] = {
            index: {key: _split_dimension(value) for key, value in state.items()}
            for index, state in live["state"].items()
        }
    if writes:
        torch.save({"optimizer": saved} if is_sharded else saved, _optimizer_path(trainer, folder))
    if trainer.args.should_save:
        torch.save(trainer.lr_scheduler.state_dict(), folder / _SCHEDULER)
        if xr.is_spmd():
            (folder / SPMD_MARK.format(xr.global_runtime_device_count())).touch()


def _split_dimension(value: Any) -> int | None:
    """Return the dimension along which a tensor is split among the devices, or None if it is not split."""
    spec = torch_xla._XLAC._get_xla_sharding_spec(value) if torch.is_tensor(value) and value.is_xla else ""
    match = re.search(r"devices=\[([\d,]+)\]", spec)
    counts = match[1].split(",")[: value.dim()] if match else []
    return next((dimension for dimension, count in enumerate(counts) if count != "1"), None)


def load_optimizer(trainer: Any, folder: Path) -> None:
    """Restore the optimizer and the scheduler.

    torch's own loading would round the state to the weights' precision, and put all of it on every device.
    """
    path = _optimizer_path(trainer, folder)
    if not path.exists() and trainer.args.save_only_model:
        return
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    saved = saved["optimizer"] if trainer.is_fsdp_xla_v1_enabled else saved
    trainer.optimizer.load_state_dict({"state": {}, "param_groups": saved["param_groups"]})
    parameters = [parameter for group in trainer.optimizer.param_groups for parameter in group["params"]]
    for index, state in saved["state"].items():
        restored = trainer.optimizer.state[parameters[index]]
        for key, value in state.items():
            is_on_device = torch.is_tensor(value) and key != "step"
            restored[key] = value.to(parameters[index].device) if is_on_device else value
            dimension = saved.get(_SPLITS, {}).get(index, {}).get(key)
            if xr.is_spmd() and dimension is not None:
                sharding.split(restored[key], dimension)
    trainer.lr_scheduler.load_state_dict(torch.load(folder / _SCHEDULER, weights_only=True))
    torch_xla.sync()
