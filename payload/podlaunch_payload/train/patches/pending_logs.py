"""Saves and restores what a Trainer has gathered for its next log, so that a resumed run logs the same figures."""

import json
import statistics
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import trainer_pt_utils

_FILE = "logs.json"
# The trainer's attribute that holds `latest_step`.
_LATEST_STEP = "_podlaunch_latest_step"
# Before transformers 5.3, the sum of the losses is a local variable of the loop. These attributes of the trainer hold
# that tensor, and a value that is still to be added to it.
_LOOP_LOSS, _CARRIED_LOSS = "_podlaunch_loop_loss", "_podlaunch_carried_loss"


def latest_step(trainer: Any) -> dict[str, Any]:
    """Return the trainer's record of its latest step's `grad_norm` and `learning_rate`, which callers may change.

    Trainer has them only in local variables, and logs them at the end of an epoch too.
    """
    record: dict[str, Any] = vars(trainer).setdefault(_LATEST_STEP, {})
    return record


def note_step(trainer: Any, loss: Any, grad_norm: Any, learning_rate: Any) -> None:
    """Record what the loop passes on for the log of a step. `loss` is its sum of the losses since the last log."""
    latest_step(trainer).update(grad_norm=grad_norm, learning_rate=learning_rate)
    if not hasattr(trainer, "_tr_loss"):
        vars(trainer)[_LOOP_LOSS] = loss
        if carried := vars(trainer).pop(_CARRIED_LOSS, 0):
            loss += carried


def carry_loss(trainer: Any, loss: float) -> None:
    """Have an older loop add `loss` to its sum at the end of its next step."""
    vars(trainer)[_CARRIED_LOSS] = loss


def is_before_end_of_epoch(args: Any, state: Any) -> bool:
    """Return whether an epoch's last step is done, but not the log or the evaluation that is due after it."""
    if not state.epoch or state.epoch % 1:
        return False
    logged = {key for record in state.log_history if record.get("step") == state.global_step for key in record}
    is_evaluated = any(key.startswith("eval_") for key in logged) or state.epoch < args.eval_delay
    lacks_log = args.logging_strategy == "epoch" and "loss" not in logged
    return lacks_log or (args.eval_strategy == "epoch" and not is_evaluated)


def save(trainer: Any, folder: Path) -> None:
    """Write the sums and lists behind the next log. All ranks call it, and the rank that saves the model writes."""
    saved: dict[str, Any] = {}
    loss = getattr(trainer, "_tr_loss", vars(trainer).get(_LOOP_LOSS))
    if loss is not None and trainer._globalstep_last_logged < trainer.state.global_step:
        losses = _gather(trainer, loss)
        saved |= {"last_logged_step": trainer._globalstep_last_logged, "losses": losses.cpu().reshape(-1).tolist()}
        saved["latest_step"] = {name: float(value) for name, value in latest_step(trainer).items() if value is not None}
    if not trainer.args.should_save:
        return
    if isinstance(getattr(trainer, "_total_train_tokens", None), int):
        saved["tokens"] = trainer._total_train_tokens
    if metrics := _metrics_of(trainer):
        saved["metrics"] = {name: list(map(float, values)) for name, values in metrics.items() if _are_numbers(values)}
    if completions := _completions_of(trainer):
        saved["completions"] = completions
    if stoppers := early_stoppers(trainer):
        saved["patience_used"] = [stopper.early_stopping_patience_counter for stopper in stoppers]
    folder.mkdir(exist_ok=True)
    (folder / _FILE).write_text(json.dumps(saved, default=_as_json, skipkeys=True))


def restore(trainer: Any, folder: Path) -> None:
    """Put back what `save` wrote. Without that file, the first log covers only the steps since the resume."""
    if not (folder / _FILE).exists():
        return
    saved = json.loads((folder / _FILE).read_bytes())
    if "losses" in saved:
        _restore_loss(trainer, saved["losses"], saved["last_logged_step"])
    latest_step(trainer).update(saved.get("latest_step", {}))
    if "tokens" in saved:
        trainer._total_train_tokens = saved["tokens"]
    if (metrics := _metrics_of(trainer)) is not None:
        metrics.update(saved.get("metrics", {}))
    completions = _completions_of(trainer)
    for name in completions.keys() & saved.get("completions", {}).keys():
        _refill(completions[name], saved["completions"][name])
    for stopper, used in zip(early_stoppers(trainer), saved.get("patience_used", ()), strict=False):
        stopper.early_stopping_patience_counter = used


def early_stoppers(trainer: Any) -> list[Any]:
    """Return the trainer's callbacks that count evaluations without improvement. A resume would start them at 0."""
    callbacks = trainer.callback_handler.callbacks
    return [callback for callback in callbacks if isinstance(callback, transformers.EarlyStoppingCallback)]


def _gather(trainer: Any, loss: Any) -> Any:
    if hasattr(trainer_pt_utils, "nested_gather"):
        return trainer_pt_utils.nested_gather(loss, trainer.args.parallel_mode)
    return trainer._nested_gather(loss)  # before transformers 5.2


def _restore_loss(trainer: Any, losses: list[float], last_logged_step: int) -> None:
    args, mean = trainer.args, statistics.fmean(losses)
    own = losses[args.process_index] if len(losses) == args.world_size else mean
    trainer._globalstep_last_logged = last_logged_step
    if not hasattr(trainer, "_tr_loss"):
        carry_loss(trainer, own)
        return
    trainer._tr_loss = torch.tensor(own, device=args.device)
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
    """Return whether this is a list of numbers. An older trl keeps each as a tensor."""
    return isinstance(values, list) and all(
        isinstance(value, int | float) or (torch.is_tensor(value) and value.dim() == 0) for value in values
    )


def _completions_of(trainer: Any) -> dict[str, Any]:
    """Return the columns of the latest prompts, completions and rewards, which `log_completions` shows.

    A column is a deque. The rewards are a defaultdict of such columns.
    """
    table = getattr(trainer, "_logs", None)
    columns = table.items() if isinstance(table, dict) and hasattr(trainer, "_buffered_inputs") else ()
    return {name: column for name, column in columns if name != "images" and isinstance(column, deque | defaultdict)}


def _as_json(value: Any) -> Any:
    """Convert what JSON has no type for. Besides a column, that can be any object that a reward function logged."""
    return list(value) if isinstance(value, deque) else str(value)


def _refill(column: Any, saved: Any) -> None:
    """Replace the contents of a column, or of a group of columns. Each keeps its limit on length."""
    column.clear()
    if isinstance(column, deque):
        column.extend(saved)
    else:
        for name, values in saved.items():
            column[name] += values
