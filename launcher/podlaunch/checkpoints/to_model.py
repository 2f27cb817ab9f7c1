"""Makes an ordinary, checked model out of a committed checkpoint."""

import fnmatch
from pathlib import Path

from podlaunch.checkpoints import restore
from podlaunch.errors import InputError, RefusedError
from podlaunch_payload.agent import modelcheck
from podlaunch_payload.agent.results import MODEL_FILES
from podlaunch_payload.helper import files
from podlaunch_payload.store import commits
from podlaunch_payload.store.base import FolderStore, Store
from podlaunch_payload.train import shards


def is_of_model(path: str) -> bool:
    """Return whether a checkpoint's file is part of the model, and not of the training state."""
    return "/" not in path and any(fnmatch.fnmatch(path, pattern) for pattern in MODEL_FILES)


def model_of_step(origin: Store, store: FolderStore, step: int, workspace: Path) -> Path:
    """Build the model of a checkpoint below `workspace`, and return its folder.

    `origin` is the run's store. `store` is that too, or has a copy of the model's files.
    """
    committed = {commit.id.step: commit for commit in commits.committed(origin)}
    if step not in committed:
        choices = f"Choose from {', '.join(map(str, committed))}." if committed else "The run has none."
        raise InputError(f"--step {step}: no such checkpoint is committed. {choices}")
    commit = commits.read_commit(store, committed[step].id)
    if commit is None:
        raise RefusedError(f"checkpoint {step} has just been pruned. Choose another --step.")
    if damaged := commits.first_damaged_file(store, commit):
        raise RefusedError(f"{store.path(damaged)} does not match its hash. Choose another --step.")
    model, parts = workspace / "model", workspace / "shards"
    model.mkdir()
    for entry, part in restore.keys_for(commit, 0).items():
        if is_of_model(entry.path):
            files.link_or_copy(
                store.path(f"{part}/{entry.path}"), (parts if shards.is_shard(entry.path) else model) / entry.path
            )
    if parts.exists():
        shards.consolidate(parts, model)
    try:
        modelcheck.check_model(model, {})
        modelcheck.check_index(model)
    except modelcheck.ModelError as error:
        raise RefusedError(f"checkpoint {step} does not give a valid model: {error}. Choose another --step.") from None
    return model
