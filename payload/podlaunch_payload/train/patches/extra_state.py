"""What the modules that add to a Trainer's checkpoint share."""

import functools
from typing import Any

import torch

from podlaunch_payload.startup import guard

# The added files are in a folder of their own, so that nothing takes them for a part of the model.
FOLDER = "podlaunch_state"

guarded = functools.partial(guard.bookkeeping, "transformers", "exact resume", is_collective=True)


def is_true_on_all_ranks(trainer: Any, is_true_here: bool) -> bool:
    """Return whether every rank passes True. All ranks call it.

    Ranks that disagreed on whether to use a saved file would go on to different collectives, and hang.
    """
    flags = trainer.accelerator.gather(torch.tensor([int(is_true_here)], device=trainer.args.device))
    return bool(flags.all())
