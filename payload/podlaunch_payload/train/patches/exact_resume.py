"""Adds to a Trainer's checkpoints the state that they lack, restores it, and says when a resume is not exact.

trl's trainers are recognised by their attributes. So subclasses and other releases are covered, and a trainer that
lacks an attribute is left alone.
"""

import contextlib
import functools
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import transformers

from podlaunch_payload.startup import guard
from podlaunch_payload.train.patches import (
    extra_state,
    moving_reference,
    old_loop,
    pending_logs,
    reference_log_probs,
    rollouts,
)


def patch_trainer(module: ModuleType) -> None:
    """Make Trainer save the extra state with each checkpoint, and restore it in `train`."""
    trainer_class = module.Trainer
    save_random_state, train = trainer_class._save_rng_state, trainer_class.train
    end_step = trainer_class._maybe_log_save_evaluate

    @functools.wraps(end_step)
    def note_and_end_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        with extra_state.guarded():
            given = dict(zip(("tr_loss", "grad_norm"), args, strict=False)) | kwargs
            pending_logs.note_step(self, given["tr_loss"], given["grad_norm"], given.get("learning_rate"))
        return end_step(self, *args, **kwargs)

    # Every rank calls this method, unless `save_only_model` is set, before the checkpoint's trainer_state.json exists.
    @functools.wraps(save_random_state)
    def save_all_state(self: Any, output_dir: str, *args: Any, **kwargs: Any) -> None:
        save_random_state(self, output_dir, *args, **kwargs)
        # Each part waits for the other ranks before it does a rank's own work, so all ranks get to the next part.
        for part in (pending_logs, rollouts, moving_reference, reference_log_probs):
            with extra_state.guarded():
                part.save(self, Path(output_dir, extra_state.FOLDER))

    @functools.wraps(train)
    def train_with_all_state(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with extra_state.guarded():
                checkpoint = resume_from_checkpoint
                if checkpoint is True:
                    checkpoint = transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)
                options = dict(zip(("trial", "ignore_keys_for_eval"), args, strict=False)) | kwargs
                for callback in _prepare(self, checkpoint, options.get("ignore_keys_for_eval")):
                    self.add_callback(callback)
                    stack.callback(self.remove_callback, callback)
            return train(self, resume_from_checkpoint, *args, **kwargs)

    trainer_class._maybe_log_save_evaluate = note_and_end_step
    trainer_class._save_rng_state = save_all_state
    trainer_class.train = train_with_all_state


def _prepare(trainer: Any, checkpoint: str | None, ignored_keys: Any) -> list[Any]:
    """Prepare a call of `train`, which may start from a checkpoint. Return the callbacks that it needs."""
    pending_logs.carry_loss(trainer, 0)  # an earlier call that trained nothing may have left some
    if not checkpoint:
        return [Starting(trainer)]
    reference_log_probs.compute_before_resuming(trainer)
    restoring = Restoring(trainer, Path(checkpoint))
    if old_loop.is_used():
        return [restoring, old_loop.FirstEpoch(trainer, checkpoint, ignored_keys)]
    _finish_interrupted_epoch(trainer)
    return [restoring]


class Starting(transformers.TrainerCallback):  # type: ignore[misc]
    """The callback that says, when training first starts, why a later resume would differ."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @extra_state.guarded()
    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if (problems := _inexact_settings(self._trainer, train_dataloader)) and state.is_world_process_zero:
            print(f"podlaunch: a resume may not equal an unbroken run: {'; '.join(problems)}", file=sys.stderr)


class Restoring(transformers.TrainerCallback):  # type: ignore[misc]
    """The callback that restores the extra state, once Trainer has loaded its own and reset its sums."""

    def __init__(self, trainer: Any, checkpoint: Path) -> None:
        self._trainer, self._folder = trainer, checkpoint / extra_state.FOLDER

    @extra_state.guarded()
    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        trainer, folder = self._trainer, self._folder
        pending_logs.restore(trainer, folder)
        lost = [rollouts.restore(trainer, folder, train_dataloader), moving_reference.restore(trainer, folder)]
        problems = [*filter(None, lost), *_inexact_settings(trainer, train_dataloader)]
        if problems and state.is_world_process_zero and state.global_step < state.max_steps:
            guard.warn(f"the resume from {folder.parent.name} is not exact: {'; '.join(problems)}")


def _inexact_settings(trainer: Any, loader: Any) -> list[str]:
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
        old_loop.MISCOUNT: old_loop.miscounts_batches(trainer, loader),
    }
    return [problem for problem, applies in problems.items() if applies]


def _finish_interrupted_epoch(trainer: Any) -> None:
    """Have the Trainer first log and evaluate for the end of an epoch, if the checkpoint was saved just before that.

    Trainer would go straight to the next epoch. Evaluating draws random numbers, so all later steps would differ.
    """
    run_epoch = trainer._run_epoch

    def finish_then_run(*args: Any, **loop: Any) -> Any:
        trainer._run_epoch = run_epoch
        context = None
        with extra_state.guarded():
            if pending_logs.is_before_end_of_epoch(trainer.args, trainer.state):
                context = [loop["model"], loop["trial"], loop["epoch"] - 1]
                context += [loop["ignore_keys_for_eval"], loop["start_time"]]
        if context:
            trainer._load_rng_state(loop["resume_from_checkpoint"])
            loop["resume_from_checkpoint"] = None  # or the random state would be loaded again
            loop["model"].train()  # trl logs its training metrics only in this mode
            trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            grad_norm, rate = map(pending_logs.latest_step(trainer).get, ("grad_norm", "learning_rate"))
            trainer._maybe_log_save_evaluate(trainer._tr_loss, grad_norm, *context, learning_rate=rate)
        return run_epoch(*args, **loop)

    trainer._run_epoch = finish_then_run
