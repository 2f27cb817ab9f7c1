"""Makes a resumed fit go on with the next batch, and with the random numbers of an unbroken fit.

Lightning saves neither. After a save within an epoch it counts on, but reads the data from the epoch's start.
"""

import contextlib
import json
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

# The state of each generator of random numbers, in a form that JSON can hold.
RandomState = dict[str, Any]

KEY = "podlaunch_state"  # in the checkpoint. Its value is text, which torch loads with `weights_only`.
_AT_ITERATION = "_podlaunch_random_state"  # an attribute of a CombinedLoader


class Position:
    """Saves and restores where one fit is in its data."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._at_first_batch: RandomState | None = None  # of the current epoch
        self._restored: dict[str, RandomState | None] | None = None
        self._has_data_module_state = False

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Add every rank's random state to a checkpoint. All ranks call this."""
        own = {"now": random_state(), "iteration": self._at_iteration(), "first_batch": self._at_first_batch}
        states: list[Any] = [own] * self._trainer.world_size
        if len(states) > 1:
            if not torch.distributed.is_initialized():
                return
            torch.distributed.all_gather_object(states, own)
        checkpoint[KEY] = json.dumps(states)

    def load(self, checkpoint: dict[str, Any]) -> None:
        states, trainer = json.loads(checkpoint.get(KEY, "[]")), self._trainer
        self._restored = states[trainer.global_rank] if len(states) == trainer.world_size else {}
        self._has_data_module_state = type(trainer.datamodule).__qualname__ in checkpoint

    def correct_progress(self) -> None:
        """Correct the counts of a resumed fit where they would have Lightning train on a batch too many."""
        if self._restored is None or self._keeps_own_position():
            return
        loop = self._trainer.fit_loop
        epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
        # With `max_steps`, it would go back into an epoch that has ended.
        if epochs.total.processed == epochs.total.ready:
            epochs.total.completed, epochs.current.completed = epochs.total.processed, epochs.current.processed
            loop._restarting = loop.epoch_loop.restarting = False
        # Before 2.5, it would repeat the batch at whose end the checkpoint was saved.
        elif not _knows_where_it_saved(loop) and batches.total.completed < batches.total.processed:
            batches.increment_completed()
            loop.epoch_loop._batches_that_stepped += 1

    def restore_random_state(self) -> None:
        """Set the generators to their state at the save, unless the fit has trained since."""
        if self._restored:
            set_random_state(self._restored["now"])

    def begin_epoch(self, fetcher: Any, earlier_iterator: Any, on_batch: Callable[[], None]) -> None:
        """Move the loader to the next batch, if this is the first epoch after a resume.

        Call this after Lightning has begun the epoch, with the iterator that the fetcher had before.
        """
        restored, self._restored = self._restored, None
        loop = self._trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        if restored is not None and not self._keeps_own_position():
            if progress.current.ready >= self._trainer.num_training_batches:
                fetcher.done = True
            elif not progress.current.ready or (progress.is_last_batch and _knows_where_it_saved(loop)):
                # Lightning may have made the iterator before it told the sampler the epoch.
                if fetcher.combined_loader._iterator is earlier_iterator:
                    iter(fetcher)
            else:
                self._skip(fetcher, progress.current.ready, restored, on_batch)
                return
        self._at_first_batch = random_state()

    def _skip(
        self, fetcher: Any, batches: int, restored: dict[str, RandomState | None], on_batch: Callable[[], None]
    ) -> None:
        """Read the epoch's first batches again, in the order that they had, without training on them."""
        if self._trainer.is_global_zero:
            print(f"podlaunch: skipping the {batches:,} batches of this epoch that were trained", file=sys.stderr)
        now = restored.get("now") or random_state()
        set_random_state(restored.get("iteration"))
        iter(fetcher)
        set_random_state(restored.get("first_batch"))
        self._at_first_batch = random_state()
        with contextlib.suppress(StopIteration):
            for _ in range(batches):
                # Only a fetcher for a `training_step` that takes a `dataloader_iter` has the wrapper.
                next(getattr(fetcher, "iterator_wrapper", fetcher))
                on_batch()
        set_random_state(now)

    def _keeps_own_position(self) -> bool:
        """Return whether the data has a state of its own. Skipping batches as well would leave rows untrained."""
        trainer = self._trainer
        loaders = trainer.fit_loop._combined_loader.flattened
        parts = [getattr(loader, name, None) for loader in loaders for name in ("dataset", "sampler", "batch_sampler")]
        # Lightning may have wrapped the script's sampler in a distributed one.
        parts += [getattr(getattr(part, "dataset", None), "_sampler", None) for part in parts]
        return self._has_data_module_state or any(hasattr(part, "load_state_dict") for part in (*loaders, *parts))

    def _at_iteration(self) -> RandomState | None:
        return getattr(self._trainer.fit_loop._combined_loader, _AT_ITERATION, None)


def _knows_where_it_saved(fit_loop: Any) -> bool:
    """Return whether this release goes on from the hook that saved, as Lightning does from 2.5."""
    return hasattr(fit_loop, "update_restart_stage")


def note_iteration(loader: Any) -> None:
    """Keep the random state from which a loader is about to draw its workers' seeds, and perhaps its order."""
    setattr(loader, _AT_ITERATION, random_state())


def random_state() -> RandomState:
    state: RandomState = {"python": random.getstate(), "torch": bytes(torch.get_rng_state().tolist()).hex()}
    if numpy := sys.modules.get("numpy"):
        name, keys, *rest = numpy.random.get_state()
        state["numpy"] = [name, keys.tolist(), *rest]
    if torch.cuda.is_initialized():
        state["cuda"] = bytes(torch.cuda.get_rng_state().tolist()).hex()
    return state


def set_random_state(state: RandomState | None) -> None:
    if not state:
        return
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    torch.set_rng_state(_tensor_of(state["torch"]))
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(tuple(state["numpy"]))
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(_tensor_of(state["cuda"]))


def _tensor_of(digits: str) -> torch.Tensor:
    return torch.tensor(list(bytes.fromhex(digits)), dtype=torch.uint8)
