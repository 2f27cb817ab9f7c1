"""Loads an earlier run's adapter so that it is trained further."""

import functools
from pathlib import Path
from typing import Any

import peft
import torch
from transformers.integrations import is_deepspeed_zero3_enabled
from trl.trainer.utils import create_model_from_path

from podlaunch_payload.train.recipe import Lora, Recipe

_TRAINED = "default"


def load(recipe: Recipe, adapter: Path, config: Any, options: dict[str, Any]) -> Any:
    """Return the base model with the adapter on it. `options` are from_pretrained's, and `config` is trl's.

    A trainer that needs a reference model copies the adapter as `ref`, so the reference is the earlier run's model.
    """
    base = create_model_from_path(recipe.model, **{"trust_remote_code": recipe.trusts_code} | options)
    settings = peft.LoraConfig.from_pretrained(str(adapter))
    settings.lora_dropout = (recipe.lora or Lora()).dropout
    # The precisions are those that trl gives a new adapter. ZeRO-3 cannot gather weights of two precisions together.
    model = peft.PeftModel.from_pretrained(
        base,
        str(adapter),
        config=settings,
        is_trainable=True,
        torch_device="cpu",  # or every rank of a host would read the file onto its first GPU
        autocast_adapter_dtype=not is_deepspeed_zero3_enabled(),
    )
    if recipe.method == "qlora" and config.bf16:
        # trl rounds the trained adapter only after it has made the copy, which would leave the two unequal.
        for name, weight in model.named_parameters():
            if weight.requires_grad and "lora_magnitude_vector" not in name:
                weight.data = weight.data.to(torch.bfloat16)
    # Every attempt makes the copy again from the same bytes, so neither checkpoints nor the result need to hold it.
    model.save_pretrained = functools.partial(model.save_pretrained, selected_adapters=[_TRAINED])
    return model
