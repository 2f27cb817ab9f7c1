"""Builds the Trainer for distillation. Only hosts import this module."""

from typing import Any

import trl

from podlaunch_payload.train import devices, trl_training
from podlaunch_payload.train.objectives import generating_trainer


def build(inputs: trl_training.TrainerInputs) -> Any:
    """Return trl's DistillationTrainer. The teacher's weights have the precision that the job computes in."""
    config = inputs.config
    dtype = "bfloat16" if config.bf16 else "float16" if config.fp16 else "float32"
    # Without a device map of None, trl would put what does not fit on the CPU.
    loading = {"dtype": dtype, "device_map": None} | devices.without_hub_kernels()
    config.teacher_model_init_kwargs = loading | (config.teacher_model_init_kwargs or {})
    return generating_trainer.build(trl.DistillationTrainer, inputs, teacher_model=inputs.recipe.teacher)
