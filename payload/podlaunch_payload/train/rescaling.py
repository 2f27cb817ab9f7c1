"""Keeps the global batch size when a run moves to another number of ranks. The launcher uses it too."""

import math

from podlaunch_payload.errors import InputError

FIRST_RANKS_VARIABLE = "LAUNCH_FIRST_RANKS"


def rescale(per_device: int, accumulation: int, ranks_before: int, ranks: int, generation: int = 0) -> tuple[int, int]:
    """Return the batch size per device and the accumulation steps that keep the global batch on `ranks` ranks.

    The batch size per device never grows, so the job still fits in memory. `generation` is the number of batches whose
    rollouts were generated at once, if any. Where it can, the new batch size also divides those rollouts.
    """
    global_batch = per_device * accumulation * ranks_before
    if global_batch % ranks:
        raise InputError(
            f"the run's global batch of {global_batch}, set for {ranks_before} ranks, cannot be shared among {ranks}. "
            "Resume it on a number of ranks that divides the batch."
        )
    per_rank = global_batch // ranks
    rollouts, remainder = divmod(per_device * generation * ranks_before, ranks)
    to_divide = per_rank if remainder else math.gcd(per_rank, rollouts)
    batch = next(size for size in range(min(per_device, to_divide), 0, -1) if to_divide % size == 0)
    return batch, per_rank // batch
