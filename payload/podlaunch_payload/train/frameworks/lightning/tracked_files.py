"""Lets a ModelCheckpoint go on tracking its best and last files after a restart.

Its state names them by absolute paths. Each attempt runs in another folder, and a logger starts a new `version_N`, so
by itself it would forget its best score, and name a best file that does not exist.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from podlaunch_payload.agent import hardlinks, put_back, save_paths
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.helper import files
from podlaunch_payload.train.frameworks.lightning import hosts

_PATH_KEYS = ("best_model_path", "kth_best_model_path", "last_model_path")


def callbacks_of(trainer: Any) -> list[Any]:
    """Return the Trainer's ModelCheckpoint callbacks."""
    return [callback for callback in trainer.checkpoint_callbacks if hasattr(callback, "best_k_models")]


def move_states_of_own_file(trainer: Any, path: Any, checkpoint: dict[str, Any]) -> None:
    """Rewrite the states in a file from a callback's own folder, as `test(ckpt_path="best")` loads one.

    They have the paths of the host and the attempt that saved the file, which Lightning would take over.
    """
    callbacks = [callback for callback in callbacks_of(trainer) if hosts.is_on_disk(callback.dirpath)]
    if any(Path(path).resolve().is_relative_to(Path(callback.dirpath).resolve()) for callback in callbacks):
        for callback in callbacks:
            if state := checkpoint["callbacks"].get(callback.state_key):
                move_state(callback, state, [], None)


def move_state(callback: Any, state: dict[str, Any], restored: Sequence[Path], folder: AttemptFolder | None) -> None:
    """Rewrite a callback's saved state for its present folder.

    `restored` has the paths that were put back, newest first. If `folder` is given, link those that the state names
    into the present folder. One rank of each host has to do that.
    """
    earlier = state["dirpath"]

    def moved(path: str) -> str:
        if not path:
            return path
        below = Path(os.path.relpath(path, earlier))
        target = os.path.join(callback.dirpath, below)
        source = next((other for other in restored if other.parts[-len(below.parts) :] == below.parts), None)
        if folder and source and not os.path.lexists(target):
            _link_own_files(folder, source, Path(target))
        return target

    state.update({key: moved(state[key]) for key in _PATH_KEYS}, dirpath=callback.dirpath)
    state["best_k_models"] = {moved(path): score for path, score in state["best_k_models"].items()}
    # The link is made after the save, so the first save's state lacks it. Lightning would go on with `last-v1.ckpt`.
    last = os.path.join(callback.dirpath, callback.CHECKPOINT_NAME_LAST + callback.FILE_EXTENSION)
    if not state["last_model_path"] and os.path.islink(last):
        state["last_model_path"] = last


def _link_own_files(folder: AttemptFolder, source: Path, target: Path) -> None:
    """Link the files that this host wrote. It gets the other hosts' files when it needs them."""
    of_other_hosts = set(put_back.files_put_back(folder).of_other_hosts)
    for name in hosts.files_at(source):
        if save_paths.stored_path(folder, source / name) not in of_other_hosts:
            files.link_or_copy(source / name, target / name)


def forget_if_missing(trainer: Any, callback: Any, states: dict[str, Any], folder: AttemptFolder) -> None:
    """Drop the state of a callback whose best file was not restored, so that it chooses among the files to come."""
    best = states[callback.state_key]["best_model_path"]
    if callback.monitor and trainer.strategy.broadcast(bool(best) and not os.path.exists(best)):
        del states[callback.state_key]
        if trainer.is_global_zero:
            problem = f"{Path(best).name}, the best checkpoint by {callback.monitor}, could not be restored"
            hardlinks.warn(folder, f"{problem}, so the best is chosen among the later ones")
