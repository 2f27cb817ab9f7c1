"""Checks a resume of a job whose loss compares the rows of one batch, as KTO's does.

For other jobs, a smaller batch with more accumulation gives the same loss. For these it does not.
"""

from typing import NamedTuple

from podlaunch.errors import RefusedError
from podlaunch.progress import Event, Report
from podlaunch.runs.job_files import ACCUMULATION, BATCH, BATCH_DEFAULTS
from podlaunch.spec.job import Job
from podlaunch_payload.train import rescaling


class Batch(NamedTuple):
    """The rows that are scored together, before any accumulation."""

    rows_per_rank: int
    ranks: int


def batch_of(job: Job, first_ranks: int, ranks: int) -> Batch:
    """Return a job's batch on `ranks` ranks. Its `train.args` were set for `first_ranks`."""
    if not job.train:  # a script's batch is not known
        return Batch(0, ranks)
    args = BATCH_DEFAULTS | job.train.args
    return Batch(rescaling.rescale(args[BATCH], args[ACCUMULATION], first_ranks, ranks)[0], ranks)


def check_change(job: Job, before: Batch, after: Batch, report: Report) -> None:
    """Warn if the job's loss changes with its batch. Raise RefusedError if the new batch is too small for that loss."""
    if not job.train or before == after:
        return
    cost = job.train.objective_entry.cost(job.train.trainer_args, job.train.is_adapter)
    if after.rows_per_rank < cost.min_batch:
        raise RefusedError(
            f"the checkpoint was saved on {before.ranks} ranks. On {after.ranks}, its global batch leaves each "
            f"{after.rows_per_rank} row, and its loss needs {cost.min_batch}. Resume it on fewer ranks."
        )
    if cost.depends_on_batch:
        change = " to ".join(f"{batch.ranks} ranks with {batch.rows_per_rank} rows each" for batch in (before, after))
        reason = "This job's loss compares the rows of a batch, so it changes too, although the global batch is kept"
        report(Event("warning", f"the batch changes from {change}. {reason}"))
