"""Orders the plans of one job on several stacks, the best first."""

import math

from podlaunch.sizing.plan import SLOW_PROCESSORS, Plan

# What an hour of waiting counts for, in dollars. Without it, a free stack would lead however slow it is.
HOUR_OF_WAITING = 5
# Where the number of steps is not known, stacks are compared on this many rows.
_USUAL_ROWS = 10_000


def by_cost_and_time(plan: Plan) -> tuple[float, ...]:
    """Return a sort key that counts the hours of waiting as a cost too."""
    return _key(plan, HOUR_OF_WAITING)


def by_cost(plan: Plan) -> tuple[float, ...]:
    """Return a sort key that uses the run's hours only to break ties."""
    return _key(plan, 0)


def _key(plan: Plan, hour_of_waiting: float) -> tuple[float, ...]:
    """Return a key that puts plans that fit first. Among those, slow, tight and unpriced plans come last."""
    price = plan.price_per_hour
    if not plan.fits:
        return 1, plan.fits is False, math.inf if price is None else price
    drawbacks = (SLOW_PROCESSORS in plan.caveats, plan.tight, price is None)
    return 0, *drawbacks, _hours(plan) * ((price or 0) + hour_of_waiting), _hours(plan)


def _hours(plan: Plan) -> float:
    if plan.hours:
        return sum(plan.hours) / 2
    return sum(plan.step_seconds or ()) / 2 * _USUAL_ROWS / (plan.global_batch or 1) / 3600
