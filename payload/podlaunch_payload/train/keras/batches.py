"""Which rows a step takes, and this host's share of them as one array over all devices."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.tokens import IGNORED
from podlaunch_payload.train.keras.gemma import BATCH

# Labels below 0 have no loss. This label also marks positions that are not counted as tokens.
PADDING = IGNORED - 1


@dataclass(frozen=True)
class Order:
    """The order of the rows. It depends only on the seed and the step, and so is the same on any number of hosts."""

    rows: int
    batch: int
    seed: int
    drops_last: bool

    @property
    def epoch_steps(self) -> int:
        if self.drops_last and self.rows < self.batch:
            raise InputError(
                f"train.args.dataloader_drop_last: {self.rows} rows do not fill a batch of {self.batch}. Remove it."
            )
        return (math.floor if self.drops_last else math.ceil)(self.rows / self.batch)

    def position(self, steps_done: int) -> tuple[int, int]:
        """Return the epoch, and how many of its rows are done."""
        epoch, steps = divmod(steps_done, self.epoch_steps)
        return epoch, steps * self.batch

    def rows_after(self, steps_done: int) -> list[int]:
        """Return the indexes of the next step's rows."""
        epoch, start = self.position(steps_done)
        return list(_shuffled(self.rows, self.seed, epoch)[start : start + self.batch].tolist())


@functools.lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int, epoch: int) -> Any:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def feed(dataset: Any, chosen: Sequence[int], size: int, length: int, mesh: Any) -> Iterator[tuple[Any, Any]]:
    """Yield tokens and next-token labels, `size` rows at a time. A host reads only its own devices' rows."""
    by_rows = jax.NamedSharding(mesh, jax.P(BATCH))
    local_slices = by_rows.addressable_devices_indices_map((size, length)).values()
    local_rows = sorted({row for rows, _ in local_slices for row in range(size)[rows]})
    shape = (len(local_rows), length)
    for start in range(0, len(chosen), size):
        ids, labels = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
        for index, row in enumerate(local_rows):
            if start + row < len(chosen):
                example = dataset[chosen[start + row]]
                kept = min(length, len(example["input_ids"]))
                ids[index, :kept], labels[index, : kept - 1] = example["input_ids"][:kept], example["labels"][1:kept]
                labels[index, kept:] = PADDING
            else:
                labels[index] = PADDING
        yield tuple(jax.make_array_from_process_local_data(by_rows, array) for array in (ids, labels))
