"""Brings a model to the other hosts: a stage's saved model, and the best checkpoint that is loaded at the end.

Trainer saves a model only on the host of rank 0, and the hosts share no disk.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from podlaunch_payload import records
from podlaunch_payload.agent import hardlinks
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.protocol import HostAssignment
from podlaunch_payload.train import xla
from podlaunch_payload.train.patches import extra_state

# The files of a DeepSpeed checkpoint that only rank 0 writes, and that every rank reads.
_DEEPSPEED_FILES = ("latest", "*/mp_rank_*_model_states.pt")
# Each rank reads only its own of these, but DeepSpeed first checks that all exist.
_DEEPSPEED_SHARDS = "*/*zero_pp_rank_*optim_states.pt"
_CHUNK_BYTES = 2**26


def save_on_this_host(trainer: Any, destination: Path, folder: AttemptFolder) -> None:
    """Save this rank's own weights, which equal rank 0's.

    This uses no collective. It does nothing for a sharded model, for a destination outside the attempt's folder, or
    for a job that is not a shell script.
    """
    is_own_disk = destination.resolve().is_relative_to(folder.root.resolve())
    if not is_own_disk or _is_sharded(trainer) or records.load(HostAssignment, folder.order).program[0] != "bash":
        return
    before = hardlinks.stamps_of(destination)
    args, attributes = trainer.args, vars(trainer.model)
    saved_on_each_node = args.save_on_each_node
    # save_pretrained makes its own check for rank 0, whatever Trainer tells it.
    args.save_on_each_node, attributes["should_save_on_this_rank"] = True, lambda *_, **__: True
    try:
        trainer._save(str(destination))
    finally:
        args.save_on_each_node = saved_on_each_node
        del attributes["should_save_on_this_rank"]
    written = {path: stamp for path, stamp in hardlinks.stamps_of(destination).items() if before.get(path) != stamp}
    hardlinks.remember_copies(folder, destination, written)


def share_weights_of_rank_0(trainer: Any) -> None:
    """Give every rank the best weights, which Trainer loads only where their file is. All ranks call it."""
    if trainer.args.world_size > 1 and not (trainer.is_deepspeed_enabled or _is_sharded(trainer)):
        # Training also changes the statistics of batch normalization.
        statistics = [value for name, value in trainer.model.named_buffers() if ".running_" in name]
        for weight in (*(weight for weight in trainer.model.parameters() if weight.requires_grad), *statistics):
            torch.distributed.broadcast(weight.data, src=0)


@contextlib.contextmanager
def with_best_files_of_rank_0(trainer: Any) -> Iterator[None]:
    """Give every host, for the block, what DeepSpeed needs to load the best checkpoint. All ranks call it."""
    if trainer.args.world_size == 1 or not trainer.is_deepspeed_enabled:
        yield
        return
    best = Path(trainer.state.best_model_checkpoint)
    names = _from_rank_0([path.relative_to(best) for pattern in _DEEPSPEED_FILES for path in best.glob(pattern)])
    copies = []
    for path in (best / name for name in names):
        is_here = path.exists()
        if not extra_state.is_true_on_all_ranks(trainer, is_here):
            is_receiver = trainer.is_local_process_zero() and not is_here
            _broadcast_file(path, trainer.args.process_index == 0, is_receiver)
            copies += [path] if is_receiver else []
    shards_by_rank: list[Any] = [None] * trainer.args.world_size
    torch.distributed.all_gather_object(
        shards_by_rank, [path.relative_to(best) for path in best.glob(_DEEPSPEED_SHARDS)]
    )
    for path in {best / name for shards in shards_by_rank for name in shards}:
        if trainer.is_local_process_zero() and not path.exists():
            path.touch()
            copies.append(path)
    torch.distributed.barrier()
    yield
    torch.distributed.barrier()
    for path in copies:  # or they would be collected, as files that the job added to a checkpoint
        path.unlink(missing_ok=True)


def _broadcast_file(path: Path, is_sender: bool, is_receiver: bool) -> None:
    with open(path if is_sender or is_receiver else os.devnull, "rb" if is_sender else "wb") as file:
        while chunk := _from_rank_0(file.read(_CHUNK_BYTES) if is_sender else b""):
            if is_receiver:
                file.write(chunk)


def _from_rank_0(value: Any) -> Any:
    values = [value]
    torch.distributed.broadcast_object_list(values, src=0)
    return values[0]


def _is_sharded(trainer: Any) -> bool:
    """Return whether the weights are split among the ranks. Only rank 0 gathers such a model."""
    weights = trainer.model.parameters()
    # ZeRO-3 gives a weight `ds_shape`, and a DTensor has `placements`.
    has_shards = any(hasattr(weight, "ds_shape") or hasattr(weight, "placements") for weight in weights)
    return has_shards or trainer.is_fsdp_enabled or xla.MODE_VARIABLE in os.environ
