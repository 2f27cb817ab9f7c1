"""Records the saves of one fit as named saves, so that they are committed."""

import contextlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from podlaunch_payload.agent import hardlinks, rank_saves, save_paths
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.helper import files
from podlaunch_payload.store.stages import Origin
from podlaunch_payload.train.frameworks.lightning import hosts, tracked_files
from podlaunch_payload.train.patches.stages import Place

FRAMEWORK = "Lightning"


class Saves:
    """The saves of one stage. Every rank makes one, and calls its methods together with the others.

    Each checkpoint ends with a file that has the optimizer's state, and the run resumes from that. A best file that
    cannot be a checkpoint by itself, such as one with only weights, joins the next checkpoint.
    """

    def __init__(self, trainer: Any, folder: AttemptFolder, place: Place) -> None:
        self._trainer, self._folder, self._place = trainer, folder, place
        self.newest: tuple[int, str] | None = None  # the run's step and the path of the latest full save
        self._steps: dict[str, int] = {}  # the checkpoint that holds each stored path
        self._removed: list[str] = []

    def note_restored(self, step: int, path: str, best_step: int | None) -> None:
        self.newest = (step, path)
        if best_step is not None and (best := self._best_paths()):
            self._steps[self._stored(best[0])] = best_step

    def note_removal(self, path: str) -> None:
        """Have this host remove its files of a checkpoint, which Lightning does only on the host of rank 0."""
        if self._trainer.local_rank == 0 and not self._trainer.is_global_zero and hosts.is_on_disk(path):
            self._removed.append(path)

    def note_unrecorded(self, path: str) -> None:
        self._steps.pop(self._stored(self._trainer.strategy.broadcast(path)), None)

    def is_up_to_date(self, step: int) -> bool:
        """Return whether the newest checkpoint is of this step, and every best file is in a checkpoint."""
        has_every_best = all(self._stored(path) in self._steps for path in self._best_paths()[:1])
        return bool(self.newest and self.newest[0] == step and has_every_best)

    def begin(self, step: int, own_path: str) -> rank_saves.Saving:
        """Record that a full save begins, as a part of the checkpoint of the run's `step`."""
        strategy = self._trainer.strategy
        # A name can hold a metric that differs among the ranks.
        path, best_paths = strategy.broadcast(own_path), self._best_paths()
        joining = [best for best in best_paths if self._stored(best) not in (*self._steps, self._stored(path))]
        steps = self._steps | {self._stored(each): step for each in (*joining, path)}
        origin = self._origin(steps[self._stored(best_paths[0])] if best_paths else None)
        for best in joining:
            rank_saves.begin(step, best, FRAMEWORK, origin, is_written=True).finish()
        save = rank_saves.begin(step, path, FRAMEWORK, origin)
        # As after a long validation, the agent may have taken the step's checkpoint already.
        if strategy.reduce_boolean_decision(step in hardlinks.saved_steps(self._folder), all=False):
            self._steps.pop(self._stored(path), None)
        else:
            self._steps = steps
        self.newest = (step, path)
        return save

    def clear_path(self, own_path: str) -> None:
        """Prepare for any save, once the ranks have agreed on its path."""
        # Rank 0 has removed these by now, which matters on a disk that the hosts share.
        while self._removed:
            files.remove(Path(self._removed.pop()))
        prepare_path(self._folder, self._trainer.strategy.broadcast(own_path))

    def _origin(self, best: int | None) -> Origin:
        trainer = self._trainer
        stops = bool(trainer.should_stop and trainer.fit_loop._can_stop_early)
        return Origin(self._place.stages, best, loads_best=best is not None, stops_early=stops)

    def _best_paths(self) -> list[str]:
        """Return rank 0's best file for each callback that monitors a metric. The first is the stage's best."""
        trainer = self._trainer
        with hosts.own_paths(trainer.strategy, self._folder):
            monitoring = (callback for callback in tracked_files.callbacks_of(trainer) if callback.monitor)
            paths = [trainer.strategy.broadcast(callback.best_model_path) for callback in monitoring]
        return [path for path in paths if hosts.is_on_disk(path)]

    def _stored(self, path: str) -> str:
        return save_paths.stored_path(self._folder, path)


def prepare_path(folder: AttemptFolder, path: Any) -> None:
    """Clear a path for a save. Lightning may write over a file in place, which would also change its other links."""
    hosts.drop_copies(folder, path)
    with contextlib.suppress(FileNotFoundError):  # another rank has removed it
        for name in hosts.files_at(root := Path(path)):
            with contextlib.suppress(FileNotFoundError):
                if os.lstat(root / name).st_nlink > 1:
                    (root / name).unlink()


def wait_for_background_saves(strategy: Any) -> None:
    if writer := _background_writer(strategy):
        writer._executor.submit(lambda: None).result()


def finish_once_written(strategy: Any, save: rank_saves.Saving) -> None:
    if not (writer := _background_writer(strategy)):
        save.finish()
        return
    # Its one thread takes the tasks in order.
    settled = writer._executor.submit(lambda: save.fail() if writer._error else save.finish())
    # Older releases write the live tensors, which the next step would change in the middle of the save.
    if not hasattr(_async_plugin_of(writer), "_clone_tensor"):
        settled.result()


def _background_writer(strategy: Any) -> Any:
    """Return the strategy's AsyncCheckpointIO, if it has one whose thread is in use."""
    writer = strategy.checkpoint_io
    while writer and not _async_plugin_of(writer):
        writer = getattr(writer, "checkpoint_io", None)
    return writer if writer and writer._executor else None


def _async_plugin_of(writer: Any) -> ModuleType | None:
    """Return the module of AsyncCheckpointIO, if the writer is one."""
    names = (kind.__module__ for kind in type(writer).__mro__ if kind.__name__ == "AsyncCheckpointIO")
    return next((sys.modules[name] for name in names), None)
