"""Makes trl's `precompute_ref_log_probs` work on hosts that share no disk, and keeps its results in checkpoints.

trl has rank 0 write the log-probabilities to a cache file that every rank then opens. That cache is never used here:
besides being on one host, its key leaves out `max_length`, and under ZeRO-3 the weights.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.numpy
import torch

from podlaunch_payload.agent.layout import checkpoints_in, own_attempt
from podlaunch_payload.train.patches import extra_state

Columns = dict[str, Any]  # a numpy array for each column that trl adds

# The trainer's attribute that holds the columns of each of its data sets, by file name.
_KEPT = "_podlaunch_log_probs"
# These can change the log-probabilities of later rows and leave those of the first rows as they are.
_SETTINGS = ("max_length", "truncation_mode", "ld_alpha")
# Under ZeRO-3, training fails if the engine that trl makes for precomputing has made only one pass.
_FIRST_BATCHES = 2


def patch_precomputing(module: ModuleType) -> None:
    """Wrap `_precompute_ref_logps` in the module's trainer. Before trl 0.29 there is no such method, and no cache."""
    trainer_class = getattr(module, "DPOTrainer", None) or module.KTOTrainer
    precompute = vars(trainer_class).get("_precompute_ref_logps")
    if precompute is None:
        return

    @functools.wraps(precompute)
    def precompute_or_load(self: Any, dataset: Any, name: str, batch_size: int) -> Any:
        import datasets

        if not isinstance(dataset, datasets.Dataset):  # trl explains why it cannot take a stream
            return precompute(self, dataset, name, batch_size)
        if dataset._indices is not None:  # or each rank would make its own flat copy, to add the columns to
            with self.accelerator.local_main_process_first():
                dataset = dataset.flatten_indices()
        columns = _load_or_compute(self, dataset, batch_size, lambda rows: precompute(self, rows, name, batch_size))
        return datasets.concatenate_datasets([dataset, datasets.Dataset.from_dict(columns)], axis=1)

    trainer_class._precompute_ref_logps = precompute_or_load


def compute_before_resuming(trainer: Any) -> None:
    """Have a trl before 0.29 precompute now. It would do so when training starts, from the checkpoint's weights."""
    if getattr(trainer, "precompute_ref_log_probs", False) and hasattr(trainer, "_precomputed_train_ref_log_probs"):
        trainer.get_train_dataloader()


def save(trainer: Any, folder: Path) -> None:
    """Write the log-probabilities of each of the trainer's data sets."""
    if trainer.args.should_save:
        for name, columns in getattr(trainer, _KEPT, {}).items():
            folder.mkdir(exist_ok=True)
            safetensors.numpy.save_file(columns, folder / name)


def _load_or_compute(trainer: Any, dataset: Any, batch_size: int, precompute: Callable[[Any], Any]) -> Columns:
    """Return the log-probabilities from a restored checkpoint if it has those of these rows and this reference.

    The reference is recognised by its results on the first batches, which works however its weights are sharded.
    """
    random_state = torch.get_rng_state()
    first_rows = dataset.select(range(min(len(dataset), _FIRST_BATCHES * batch_size * trainer.args.world_size)))
    name = _file_name(trainer, dataset, _compute(trainer, first_rows, precompute))
    saved = next((file for folder in _restored() if (file := folder / extra_state.FOLDER / name).exists()), None)
    if len(dataset) > len(first_rows) and extra_state.is_true_on_all_ranks(trainer, saved is not None) and saved:
        columns: Columns = safetensors.numpy.load_file(saved)
        if trainer.is_world_process_zero():
            print(f"podlaunch: the reference's log-probabilities of {len(dataset)} rows come from the checkpoint")
    else:
        torch.set_rng_state(random_state)  # each pass draws a seed for its loader, and trl alone makes one pass
        columns = _compute(trainer, dataset, precompute)
    vars(trainer).setdefault(_KEPT, {})[name] = columns
    return columns


def _compute(trainer: Any, dataset: Any, precompute: Callable[[Any], Any]) -> Columns:
    with _caching_on_each_rank(trainer):
        extended = precompute(dataset)
    added = [name for name in extended.column_names if name not in dataset.column_names]
    return {name: extended.data.column(name).to_numpy() for name in added}


class _AsMainProcess:
    """An accelerator that tells every rank that it is the main process."""

    is_main_process = True

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


@contextlib.contextmanager
def _caching_on_each_rank(trainer: Any) -> Iterator[None]:
    """Make every rank write trl's cache file, under a new name in its own temporary folder. All have the values."""
    import datasets

    accelerator, was_caching = trainer.accelerator, datasets.is_caching_enabled()
    trainer.accelerator = _AsMainProcess(accelerator)
    datasets.disable_caching()
    try:
        yield
    finally:
        trainer.accelerator = accelerator
        if was_caching:
            datasets.enable_caching()


def _file_name(trainer: Any, dataset: Any, first_results: Columns) -> str:
    """Return a name that depends on the rows' contents, the settings and the reference, but on no path."""
    digest = hashlib.sha256(repr([getattr(trainer.args, name, None) for name in _SETTINGS]).encode())
    for name, values in first_results.items():
        digest.update(name.encode() + values.tobytes())
    for batch in dataset.data.to_batches():
        digest.update(batch.serialize())
    return f"log-probs-{digest.hexdigest()[:32]}.safetensors"


def _restored() -> list[Path]:
    """Return the checkpoints that this attempt was given. A trainer precomputes before it is told which is its own."""
    attempt, named = own_attempt(), os.environ.get("LAUNCH_RESUME_FROM")
    return [*(checkpoints_in(attempt.restores).values() if attempt else ()), *([Path(named)] if named else ())]
