"""A run's limits of time and cost, which all its attempts share."""

from podlaunch.errors import RefusedError
from podlaunch.runs.record import Progress
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job


class LimitError(RefusedError):
    """The run has no time or money left for another attempt."""

    def __init__(self) -> None:
        super().__init__("the run has used up its limits.max_hours or max_cost. Raise them with `launch resume --set`.")


def allowed_seconds(job: Job, cluster: Cluster, spent_seconds: float = 0, spent: float = 0) -> float | None:
    """Return how long the job may still run on this cluster, or None if no limit applies.

    `spent` is in dollars. It is given apart from `spent_seconds` because earlier attempts may have had another price.
    """
    limits, price = job.limits, cluster.price_per_hour
    allowed = [limits.max_hours * 3600 - spent_seconds] if limits.max_hours else []
    allowed += [(limits.max_cost - spent) / price * 3600] if limits.max_cost and price else []
    return min(allowed, default=None)


def seconds_left(job: Job, cluster: Cluster, progress: Progress) -> float | None:
    """Return how long the next attempt may run, or None if no limit applies. Raise LimitError if nothing is left."""
    left = allowed_seconds(job, cluster, progress.seconds, progress.cost)
    if left is not None and left <= 0:
        raise LimitError
    return left
