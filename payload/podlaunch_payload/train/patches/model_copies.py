"""Saves a stage's model on every host, where a shell script's next command may load it.

Trainer saves a model only on the host of rank 0, and the hosts share no disk.
"""

import os
from pathlib import Path
from typing import Any

import torch

from podlaunch_payload import records
from podlaunch_payload.agent import hardlinks
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.protocol import HostAssignment
from podlaunch_payload.train import xla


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
        for weight in trainer.model.parameters():
            if weight.requires_grad:
                torch.distributed.broadcast(weight.data, src=0)


def _is_sharded(trainer: Any) -> bool:
    """Return whether the weights are split among the ranks. Only rank 0 gathers such a model."""
    weights = trainer.model.parameters()
    # ZeRO-3 gives a weight `ds_shape`, and a DTensor has `placements`.
    has_shards = any(hasattr(weight, "ds_shape") or hasattr(weight, "placements") for weight in weights)
    return has_shards or trainer.is_fsdp_enabled or xla.MODE_VARIABLE in os.environ
