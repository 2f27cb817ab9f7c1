"""Adds to a Trainer's checkpoints the state that they lack, restores it, and says when a resume is not exact.

trl's trainers are recognised by their attributes. So subclasses and other releases are covered, and a trainer that
lacks an attribute is left alone.
"""

import functools
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import transformers

from podlaunch_payload.agent import hardlinks
from podlaunch_payload.agent.layout import own_attempt
from podlaunch_payload.train.patches import extra_state, moving_reference, pending_logs, reference_log_probs, rollouts


def patch_trainer(module: ModuleType) -> None:
    """Make Trainer save the extra state with each checkpoint, and restore it in `train`."""
    trainer_class = module.Trainer
    save_random_state, train = trainer_class._save_rng_state, trainer_class.train
    end_step = trainer_class._maybe_log_save_evaluate

    @functools.wraps(end_step)
    def note_and_end_step(self: Any, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        pending_logs.latest_step(self).update(grad_norm=grad_norm, learning_rate=kwargs.get("learning_rate"))
        return end_step(self, tr_loss, grad_norm, *args, **kwargs)

    # Every rank calls this method, unless `save_only_model` is set, before the checkpoint's trainer_state.json exists.
    @functools.wraps(save_random_state)
    def save_all_state(self: Any, output_dir: str) -> None:
        save_random_state(self, output_dir)
        for part in (pending_logs, rollouts, moving_reference, reference_log_probs):
            part.save(self, Path(output_dir, extra_state.FOLDER))

    @functools.wraps(train)
    def train_with_all_state(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = module.get_last_checkpoint(self.args.output_dir)
        if not checkpoint:
            if (problems := _inexact_settings(self)) and self.is_world_process_zero():
                print(f"podlaunch: a resume may not equal an unbroken run: {'; '.join(problems)}", file=sys.stderr)
            return train(self, resume_from_checkpoint, *args, **kwargs)
        reference_log_probs.compute_before_resuming(self)
        _finish_interrupted_epoch(self)
        self.add_callback(restoring := Restoring(self, Path(checkpoint)))
        try:
            return train(self, resume_from_checkpoint, *args, **kwargs)
        finally:
            self.remove_callback(restoring)

    trainer_class._maybe_log_save_evaluate = note_and_end_step
    trainer_class._save_rng_state = save_all_state
    trainer_class.train = train_with_all_state


class Restoring(transformers.TrainerCallback):  # type: ignore[misc]
    """The callback that restores the extra state, once Trainer has loaded its own and reset its sums."""

    def __init__(self, trainer: Any, checkpoint: Path) -> None:
        self._trainer, self._folder = trainer, checkpoint / extra_state.FOLDER

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        trainer, folder = self._trainer, self._folder
        pending_logs.restore(trainer, folder)
        lost = [rollouts.restore(trainer, folder, train_dataloader), moving_reference.restore(trainer, folder)]
        problems = [*filter(None, lost), *_inexact_settings(trainer)]
        if problems and state.is_world_process_zero and state.global_step < state.max_steps:
            _warn(f"the resume from {folder.parent.name} is not exact: {'; '.join(problems)}")


def _inexact_settings(trainer: Any) -> list[str]:
    """Return the trainer's settings under which some state is in no checkpoint."""
    args, generates = trainer.args, rollouts.generates(trainer)
    has_unsaved_reference = moving_reference.of(trainer) is not None and not moving_reference.can_save(trainer)
    batches_continuously = getattr(trainer, "use_transformers_continuous_batching", False)
    holders = [*trainer.callback_handler.callbacks, *([trainer] if hasattr(trainer, "_buffered_inputs") else [])]
    is_experimental = any(type(holder).__module__.startswith("trl.experimental.") for holder in holders)
    problems = {
        "vLLM's random state is not saved": generates and getattr(args, "use_vllm", False),
        "continuous batching forms its batches in a separate thread": generates and batches_continuously,
        "under FSDP and XLA, the reference of sync_ref_model is not saved": has_unsaved_reference,
        "trl.experimental may keep state that is not saved": is_experimental,
        "ignore_data_skip starts the epoch again": args.ignore_data_skip,
        # A loader draws a seed only when it starts its workers, and trl's evaluation then also keeps its sampler.
        "dataloader_persistent_workers changes the random numbers": generates and args.dataloader_persistent_workers,
    }
    return [problem for problem, applies in problems.items() if applies]


def _warn(message: str) -> None:
    if attempt := own_attempt():
        hardlinks.warn(attempt, message)
    else:
        print(f"podlaunch: {message}", file=sys.stderr)


def _finish_interrupted_epoch(trainer: Any) -> None:
    """Have the Trainer first log and evaluate for the end of an epoch, if the checkpoint was saved just before that.

    Trainer would go straight to the next epoch. Evaluating draws random numbers, so all later steps would differ.
    """
    run_epoch = getattr(trainer, "_run_epoch", None)
    if run_epoch is None:  # an older transformers has no such method
        return

    def finish_then_run(**loop: Any) -> None:
        trainer._run_epoch = run_epoch
        if _is_before_end_of_epoch(trainer.args, trainer.state):
            trainer._load_rng_state(loop["resume_from_checkpoint"])
            loop["resume_from_checkpoint"] = None  # or the random state would be loaded again
            loop["model"].train()  # trl logs its training metrics only in this mode
            trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            context = [loop["model"], loop["trial"], loop["epoch"] - 1]
            context += [loop["ignore_keys_for_eval"], loop["start_time"]]
            grad_norm, rate = map(pending_logs.latest_step(trainer).get, ("grad_norm", "learning_rate"))
            trainer._maybe_log_save_evaluate(trainer._tr_loss, grad_norm, *context, learning_rate=rate)
        run_epoch(**loop)

    trainer._run_epoch = finish_then_run


def _is_before_end_of_epoch(args: Any, state: Any) -> bool:
    """Return whether an epoch's last step is done, but not the log or the evaluation that is due after it."""
    if not state.epoch or state.epoch % 1:
        return False
    logged = {key for record in state.log_history if record.get("step") == state.global_step for key in record}
    is_evaluated = any(key.startswith("eval_") for key in logged) or state.epoch < args.eval_delay
    lacks_log = args.logging_strategy == "epoch" and "loss" not in logged
    return lacks_log or (args.eval_strategy == "epoch" and not is_evaluated)
