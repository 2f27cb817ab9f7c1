"""Saves and restores what a Trainer has gathered for its next log, so that a resumed run logs the same figures."""

import json
import statistics
from pathlib import Path
from typing import Any

import torch
from transformers import trainer_pt_utils

_FILE = "logs.json"


def save(trainer: Any, folder: Path) -> None:
    """Write the sums and lists behind the next log. All ranks call it, and the rank that saves the model writes."""
    saved: dict[str, Any] = {}
    # Before transformers 5, the loss is a local variable of the training loop.
    if hasattr(trainer, "_tr_loss") and trainer._globalstep_last_logged < trainer.state.global_step:
        losses = trainer_pt_utils.nested_gather(trainer._tr_loss, trainer.args.parallel_mode)
        saved |= {"last_logged_step": trainer._globalstep_last_logged, "losses": losses.cpu().reshape(-1).tolist()}
    if not trainer.args.should_save:
        return
    if hasattr(trainer, "_total_train_tokens"):
        saved["tokens"] = trainer._total_train_tokens
    if metrics := _metrics_of(trainer):
        saved["metrics"] = {name: list(map(float, values)) for name, values in metrics.items() if _are_numbers(values)}
    if completions := _completions_of(trainer):
        saved["completions"] = {
            name: {key: list(values) for key, values in column.items()} if isinstance(column, dict) else list(column)
            for name, column in completions.items()
            if name != "images"
        }
    folder.mkdir(exist_ok=True)
    (folder / _FILE).write_text(json.dumps(saved, default=str, skipkeys=True))


def restore(trainer: Any, folder: Path) -> None:
    """Put back what `save` wrote. Without that file, the first log covers only the steps since the resume."""
    if not (folder / _FILE).exists():
        return
    saved = json.loads((folder / _FILE).read_bytes())
    if "losses" in saved and hasattr(trainer, "_tr_loss"):
        _restore_loss(trainer, saved["losses"], saved["last_logged_step"])
    if "tokens" in saved:
        trainer._total_train_tokens = saved["tokens"]
    if (metrics := _metrics_of(trainer)) is not None:
        metrics.update(saved.get("metrics", {}))
    completions = _completions_of(trainer)
    for name in completions.keys() & saved.get("completions", {}).keys():
        _refill(completions[name], saved["completions"][name])


def _restore_loss(trainer: Any, losses: list[float], last_logged_step: int) -> None:
    args, mean = trainer.args, statistics.fmean(losses)
    own = losses[args.process_index] if len(losses) == args.world_size else mean
    trainer._tr_loss = torch.tensor(own, device=args.device)
    trainer._globalstep_last_logged = last_logged_step
    # The final `train_loss` divides this total by the steps since the resume, so the earlier steps must cancel out.
    is_complete = trainer.state.global_step >= trainer.state.max_steps or trainer.control.should_training_stop
    trainer._total_loss_scalar = -(own if is_complete else mean)


def _metrics_of(trainer: Any) -> dict[str, Any] | None:
    """Return the lists of values that a trl trainer averages at its next log."""
    by_mode = getattr(trainer, "_metrics", None) or getattr(trainer, "_stored_metrics", None)
    if not isinstance(by_mode, dict) or not ("train" in by_mode or hasattr(trainer, "_stored_metrics")):
        return None
    return by_mode["train"] if isinstance(by_mode["train"], dict) else None


def _are_numbers(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, int | float) for value in values)


def _completions_of(trainer: Any) -> dict[str, Any]:
    """Return the table of the latest prompts, completions and rewards, which `log_completions` shows."""
    table = getattr(trainer, "_logs", None)
    return table if isinstance(table, dict) and hasattr(trainer, "_buffered_inputs") else {}


def _refill(column: Any, saved: Any) -> None:
    """Replace the contents of a column of that table, or of a group of columns. Each keeps its limit on length."""
    column.clear()
    if isinstance(column, dict):
        for name, values in saved.items():
            column[name].extend(values)
    else:
        column.extend(saved)
