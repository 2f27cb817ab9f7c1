"""Keeps the global batch size when a run moves to another number of ranks. The launcher uses it too."""

from podlaunch_payload.errors import InputError

FIRST_RANKS_VARIABLE = "LAUNCH_FIRST_RANKS"


def rescale(per_device: int, accumulation: int, ranks_before: int, ranks: int) -> tuple[int, int]:
    """Return the batch size per device and the accumulation steps that keep the global batch on `ranks` ranks.

    The batch size per device never grows, so the job still fits in memory.
    """
    global_batch = per_device * accumulation * ranks_before
    if global_batch % ranks:
        raise InputError(
            f"the run's global batch of {global_batch}, set for {ranks_before} ranks, cannot be shared among {ranks}. "
            "Resume it on a number of ranks that divides the batch."
        )
    per_rank = global_batch // ranks
    batch = next(size for size in range(min(per_device, per_rank), 0, -1) if per_rank % size == 0)
    return batch, per_rank // batch
