"""Builds the Trainer for GRPO. Only hosts import this module."""

from typing import Any

import trl

from podlaunch_payload.train import devices, trl_training
from podlaunch_payload.train.objectives import generating_trainer
from podlaunch_payload.train.rewards import loading


def build(inputs: trl_training.TrainerInputs) -> Any:
    """Return trl's GRPOTrainer, with the job's reward functions."""
    # On a CPU, continuous batching claims half of the memory on every rank, and takes minutes even for a tiny model.
    if not devices.has_gpu():
        inputs.config.use_transformers_continuous_batching = False
    return generating_trainer.build(trl.GRPOTrainer, inputs, reward_funcs=loading.load_all(inputs.recipe.rewards))
