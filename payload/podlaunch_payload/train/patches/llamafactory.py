"""Lets a reward model of LLaMA-Factory be resumed and collected. Its other Trainers need no patch."""

import os
from typing import Any

_VALUE_HEAD = "value_head.safetensors"


def patch_reward_trainer(module: Any) -> None:
    """Teach the Trainer of `stage: rm` that its saves are split into a model, or an adapter, and a value head."""
    import safetensors.torch

    trainer_class = module.PairwiseTrainer

    def load_both_parts(self: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        load, head = super(trainer_class, self)._load_from_checkpoint, os.path.join(resume_from_checkpoint, _VALUE_HEAD)
        if model is not None or not os.path.exists(head):  # FSDP passes its wrapper, and loads files of its own
            load(resume_from_checkpoint, model)
            return
        load(resume_from_checkpoint, self.model.pretrained_model)
        weights = safetensors.torch.load_file(head)
        self.model.v_head.load_state_dict({name.removeprefix("v_head."): value for name, value in weights.items()})

    trainer_class._load_from_checkpoint = load_both_parts
    # The final model is split after `save_model` too, so the parameters in memory do not say what its files hold.
    trainer_class.whole_parameters = lambda _: {}
