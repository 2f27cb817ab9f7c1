"""Builds the Trainer for supervised fine-tuning. Only hosts import this module."""

from typing import Any

import torch
import transformers
import trl

from podlaunch_payload.train import trl_training


def build(inputs: trl_training.TrainerInputs) -> Any:
    """Return trl's SFTTrainer or, on XLA, a Trainer whose batches all have one shape."""
    if trl_training.is_xla():
        from podlaunch_payload.train.xla import trainer as xla_trainer

        model = trl_training.load_xla_model(inputs.recipe, inputs.config)
        trainer = xla_trainer.build(
            inputs.recipe, model, inputs.config, inputs.tokenizer, inputs.training, inputs.evaluation
        )
    else:
        trainer = trl_training.build_trl_trainer(trl.SFTTrainer, inputs)
    # First, so that the callbacks that record metrics see the perplexity.
    trainer.callback_handler.callbacks.insert(0, Perplexity())
    return trainer


class Perplexity(transformers.TrainerCallback):  # type: ignore[misc]
    """Adds `eval_perplexity` to the metrics of each evaluation."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "eval_loss" in logs:
            logs["eval_perplexity"] = torch.tensor(logs["eval_loss"], dtype=torch.float64).exp().item()
