"""A way to divide a model's training state among devices, as plain data. Engines offer these, and sizing reads them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sharding:
    """How weights, gradients and optimizer state are divided among devices. By default every device holds all three."""

    name: str  # as a plan shows it
    # Each device holds a slice of the weights, gradients and optimizer state, and gathers a layer when it needs it.
    shards_weights: bool = False
    # The optimizer sees one-dimensional slices of the weights, and not their matrices.
    flattens_weights: bool = False
    # Frozen weights are loaded in 32 bits as well, and not in the precision that the layers compute in.
    frozen_in_fp32: bool = False
    # One process loads the model for all the devices of its host. Otherwise each device's process loads a copy.
    loads_once_per_host: bool = False
    # Every host writes its own part of a checkpoint. Otherwise one host writes all of it.
    shards_checkpoints: bool = False
    # The factor by which this sharding's own bookkeeping lengthens the arithmetic of a step.
    slowdown: float = 1
    fsdp: str | None = None  # the version of FSDP, which a plan reports
    # From stage 1 on, DeepSpeed holds the state, and sizing uses DeepSpeed's formulas for that stage.
    zero_stage: int = 0
    offload_optimizer: str = "none"  # none, cpu or nvme
    offload_param: str = "none"
    # The entries of `train.args` that select this sharding. A run writes them into its job if the plan chooses it.
    args: dict[str, Any] = field(default_factory=dict)
    # Activation checkpointing. Engines leave it off, and sizing tries each sharding with and without it.
    checkpointing: bool = False
