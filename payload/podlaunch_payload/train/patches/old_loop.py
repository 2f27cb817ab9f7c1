"""Corrects the resume of transformers before 5.3, whose Trainer has its whole loop in one method.

That method cannot be entered in the middle, so each correction goes through something that it calls.
"""

import functools
import inspect
import logging
import time
from types import ModuleType
from typing import Any

import torch
import transformers

from podlaunch_payload.train import releases
from podlaunch_payload.train.patches import extra_state, pending_logs, random_state

MISCOUNT = (
    "transformers before 4.57 loses its place in the data when gradient_accumulation_steps does not divide an epoch's "
    "batches"
)
_NO_ROWS_WARNING = "not a single sample in your epoch_iterator"


def is_used() -> bool:
    return releases.is_transformers_before("5.3")


def patch_trainer(module: ModuleType) -> None:
    """Make an older Trainer resume with the rows and the random numbers of an unbroken run."""
    if not is_used():
        return
    trainer_class = module.Trainer
    skip, load_random_state = module.skip_first_batches, trainer_class._load_rng_state

    @functools.wraps(skip)
    def skip_in_same_epoch(loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Keep the loader's epoch. accelerate's new loader starts at epoch 0, and would shuffle as for that epoch."""
        skipping = skip(loader, *args, **kwargs)
        if hasattr(loader, "iteration") and hasattr(skipping, "iteration"):
            skipping.iteration = loader.iteration
        return skipping

    @functools.wraps(load_random_state)
    def load_with_numpy_arrays(self: Any, checkpoint: Any) -> None:
        with random_state.allowing_numpy_arrays():
            load_random_state(self, checkpoint)

    vars(module)["skip_first_batches"] = skip_in_same_epoch
    if not hasattr(module, "safe_globals"):
        trainer_class._load_rng_state = load_with_numpy_arrays


def miscounts_batches(trainer: Any, loader: Any) -> bool:
    """Return whether a resume can lose its place because an epoch's batches are not a whole number of steps.

    Before 4.52, Trainer finds its place as if the batches left over were never trained. Until 4.57, a resumed epoch
    lacks the short step that should end it.
    """
    if not releases.is_transformers_before("4.57") or not transformers.trainer_utils.has_length(loader):
        return False
    whole_steps, left_over = divmod(len(loader), trainer.args.gradient_accumulation_steps)
    return bool(left_over) and trainer.state.max_steps > whole_steps


class FirstEpoch(transformers.TrainerCallback):  # type: ignore[misc]
    """The callback that finishes the checkpoint's epoch if need be, and trains nothing more if training is complete."""

    def __init__(self, trainer: Any, checkpoint: str, ignored_keys: Any) -> None:
        self._trainer, self._checkpoint, self._ignored_keys = trainer, checkpoint, ignored_keys
        self._has_begun = False

    def on_epoch_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        is_unfinished = False
        with extra_state.guarded():
            is_unfinished = pending_logs.is_before_end_of_epoch(args, state)
        if is_unfinished:  # unguarded, since it runs the script's evaluation
            self._finish_epoch()
        with extra_state.guarded():
            if state.global_step >= state.max_steps or control.should_training_stop:
                _skip_epoch(self._trainer, train_dataloader)

    def _finish_epoch(self) -> None:
        """Log and evaluate for the end of the checkpoint's epoch, with the random numbers of an unbroken run."""
        trainer = self._trainer
        trainer._load_rng_state(self._checkpoint)
        trainer.model_wrapped.train()  # trl logs its training metrics only in this mode
        trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        loss, latest = torch.tensor(0.0, device=trainer.args.device), pending_logs.latest_step(trainer)
        context = [trainer.model_wrapped, None, int(trainer.state.epoch) - 1, self._ignored_keys]
        later_options = {"start_time": time.time(), "learning_rate": latest.get("learning_rate")}
        taken = inspect.signature(transformers.Trainer._maybe_log_save_evaluate).parameters
        options = {name: value for name, value in later_options.items() if name in taken}
        trainer._maybe_log_save_evaluate(loss, latest.get("grad_norm"), *context, **options)
        pending_logs.carry_loss(trainer, loss.item())
        # The loop is about to load the checkpoint's random state again.
        trainer._load_rng_state = lambda _: delattr(trainer, "_load_rng_state")


def _skip_epoch(trainer: Any, loader: Any) -> None:
    """Leave the epoch that has begun without batches. Trainer takes one step before it checks whether it is done."""
    loader_type, dataset, handler = type(loader), loader.dataset, trainer.callback_handler
    iterate, logger = loader_type.__iter__, logging.getLogger("transformers.trainer")

    def iterate_others(self: Any) -> Any:
        # To skip batches, Trainer makes a second loader of the same type and data set.
        return iter(()) if self.dataset is dataset else iterate(self)

    def is_shown(record: logging.LogRecord) -> bool:
        return _NO_ROWS_WARNING not in str(record.msg)

    def undo_in_place_of_epoch_end(args: Any, state: Any, control: Any, **_: Any) -> Any:
        loader_type.__iter__ = iterate
        logger.removeFilter(is_shown)
        del handler.on_epoch_end
        return control

    loader_type.__iter__ = iterate_others
    logger.addFilter(is_shown)
    handler.on_epoch_end = undo_in_place_of_epoch_end
    trainer.control.should_training_stop = True
