"""Saves and restores the state of trl's trainers that generate: their rollouts, and their place among the prompts.

GRPO, RLOO and distillation generate the rollouts for several batches at once, and keep them in `_buffered_inputs`.
`_step` counts batches, and says which rollouts come next and when to generate again.
"""

import importlib
from pathlib import Path
from typing import Any

import torch

from podlaunch_payload.train.patches import extra_state


def generates(trainer: Any) -> bool:
    return hasattr(trainer, "_buffered_inputs") and hasattr(trainer, "_step")


def save(trainer: Any, folder: Path) -> None:
    """Write this rank's count of batches, and its rollouts if a later step will use them."""
    if not generates(trainer):
        return
    is_needed = trainer._step % _batches_per_generation(trainer) != 0
    rollouts = trainer._buffered_inputs if is_needed and _is_plain_data(trainer._buffered_inputs) else None
    folder.mkdir(exist_ok=True)
    torch.save({"sizes": _sizes(trainer), "batches": trainer._step, "rollouts": rollouts}, _own_file(trainer, folder))


def restore(trainer: Any, folder: Path, loader: Any) -> str | None:
    """Put back the rollouts and the order of the prompts. Return why that was not possible, or None."""
    if not generates(trainer):
        return None
    _skip_finished_epochs(loader, int(trainer.state.epoch or 0))
    if trainer.args.ignore_data_skip:  # the epoch starts again, with other prompts than those of the rollouts
        return None
    file = _own_file(trainer, folder)
    saved = torch.load(file, map_location="cpu", weights_only=True) if file.exists() else {}
    fits = extra_state.is_true_on_all_ranks(trainer, saved.get("sizes") == _sizes(trainer))
    batches = saved["batches"] if fits else _batches_trained(trainer, loader)
    if batches % _batches_per_generation(trainer) == 0:
        # New rollouts come next. If the buffer were None, trl would estimate the count, wrongly after a short step.
        trainer._step, trainer._buffered_inputs = batches, [None] * _batches_per_pass(trainer)
        return None
    if fits and extra_state.is_true_on_all_ranks(trainer, saved["rollouts"] is not None):
        send_to_device = importlib.import_module("accelerate.utils").send_to_device
        trainer._step, trainer._buffered_inputs = batches, send_to_device(saved["rollouts"], trainer.args.device)
        return None
    trainer._step, trainer._buffered_inputs = batches, None
    if fits:
        return "its rollouts held objects that cannot be loaded safely, so they are generated again"
    if any(folder.glob("rollouts-*")):
        return "its rollouts were made for other batch sizes or ranks, so they are generated again"
    return "it lacks the rollouts that were in use, so they are generated again"


def _own_file(trainer: Any, folder: Path) -> Path:
    return folder / f"rollouts-{trainer.args.process_index}.pt"


def _batches_per_pass(trainer: Any) -> int:
    return int(getattr(trainer.args, "steps_per_generation", None) or trainer.args.gradient_accumulation_steps)


def _batches_per_generation(trainer: Any) -> int:
    return _batches_per_pass(trainer) * int(getattr(trainer, "num_iterations", 1))


def _sizes(trainer: Any) -> list[int]:
    """Return the settings that decide how the rollouts are divided among ranks and batches."""
    args = trainer.args
    batch = [args.world_size, args.per_device_train_batch_size, args.gradient_accumulation_steps]
    return [*batch, _batches_per_pass(trainer), _batches_per_generation(trainer)]


def _batches_trained(trainer: Any, loader: Any) -> int:
    """Work out the count of batches from the Trainer's own state. An epoch's last step may have fewer than others."""
    try:
        return round(float(trainer.state.epoch) * len(loader))
    except TypeError:  # a stream has no length
        return int(trainer.state.global_step * trainer.args.gradient_accumulation_steps)


def _is_plain_data(value: Any) -> bool:
    """Return whether `torch.load` can read the value with `weights_only`. A subclass may buffer any object."""
    if type(value) is dict:
        return _is_plain_data(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    return type(value) in (torch.Tensor, int, float, bool, str, type(None))


def _skip_finished_epochs(loader: Any, epochs: int) -> None:
    """Bring trl's sampler to the order of the current epoch.

    It draws each epoch's order from one generator and has no `set_epoch`, so a resume would repeat the first order.
    """
    batches = loader
    while getattr(batches, "batch_sampler", None) is not None:
        batches = batches.batch_sampler
    sampler: Any = getattr(batches, "sampler", None)
    if hasattr(sampler, "mini_repeat_count") and not hasattr(sampler, "set_epoch"):
        for _ in range(epochs):
            next(iter(sampler), None)
