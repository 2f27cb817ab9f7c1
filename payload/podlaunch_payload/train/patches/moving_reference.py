"""Saves and restores the reference model that trl's `sync_ref_model` moves towards the trained model.

Each weight is flattened and cut into one slice for each rank. So all hosts share the writing and the upload, and any
number of ranks can load the files.
"""

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from podlaunch_payload.train import xla
from podlaunch_payload.train.patches import extra_state


def of(trainer: Any) -> Any:
    """Return the trainer's moving reference without DeepSpeed's wrapper, or None if it has none."""
    for callback in trainer.callback_handler.callbacks:
        if any(parent.__name__ == "SyncRefModelCallback" for parent in type(callback).__mro__):
            return getattr(callback.ref_model, "module", callback.ref_model)
    return None


def can_save(trainer: Any) -> bool:
    """Return whether the reference is whole or under ZeRO-3. Other kinds of shard are not saved."""
    return not trainer.is_fsdp_enabled and xla.MODE_VARIABLE not in os.environ


def save(trainer: Any, folder: Path) -> None:
    """Write this rank's slice of every weight. All ranks call it."""
    if (reference := of(trainer)) is None or not can_save(trainer):
        return
    rank, ranks = trainer.args.process_index, trainer.args.world_size
    slices = {}
    for name, weight in reference.named_parameters():
        with _gathered(weight, is_changed=False):
            slices[name] = weight.detach().flatten().tensor_split(ranks)[rank].to("cpu", copy=True)
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(slices, _file(folder, rank, ranks))


def restore(trainer: Any, folder: Path) -> str | None:
    """Load the reference from the slices of all ranks. Return why that was not possible, or None."""
    if (reference := of(trainer)) is None or not can_save(trainer):
        return None
    files = _saved_files(folder)
    if not extra_state.is_true_on_all_ranks(trainer, bool(files)):
        has_moved = trainer.state.global_step >= getattr(trainer.args, "ref_model_sync_steps", 0)
        return "it lacks the reference that sync_ref_model had moved, which starts over" if has_moved else None
    with contextlib.ExitStack() as stack:
        parts = [stack.enter_context(safetensors.safe_open(file, "pt")) for file in files]
        for name, weight in reference.named_parameters():
            with _gathered(weight, is_changed=True):
                if trainer.args.process_index == 0 or not _is_partitioned(weight):
                    weight.data.copy_(torch.cat([part.get_tensor(name) for part in parts]).view(weight.shape))
    return None


def _file(folder: Path, rank: int, ranks: int) -> Path:
    return folder / f"reference-{rank}-of-{ranks}.safetensors"


def _saved_files(folder: Path) -> list[Path]:
    """Return the files of all ranks that saved, in order, or none if any is missing."""
    ranks = len(list(folder.glob("reference-*-of-*.safetensors")))
    files = [_file(folder, rank, ranks) for rank in range(ranks)]
    return files if all(file.exists() for file in files) else []


def _is_partitioned(weight: Any) -> bool:
    return hasattr(weight, "ds_id")


@contextlib.contextmanager
def _gathered(weight: Any, is_changed: bool) -> Iterator[None]:
    """Make a weight whole for the block. Under ZeRO-3, rank 0's changes then go to all ranks."""
    with contextlib.ExitStack() as stack:
        if _is_partitioned(weight):
            zero = importlib.import_module("deepspeed").zero
            stack.enter_context(zero.GatheredParameters([weight], modifier_rank=0 if is_changed else None))
        yield
