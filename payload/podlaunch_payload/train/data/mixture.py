"""Works out how many rows of each source an epoch draws. It imports no heavy library: plans use it too."""

import math
from collections.abc import Sequence
from fractions import Fraction

from podlaunch_payload.errors import InputError

# Every rank holds the order of an epoch in memory.
_MOST_DRAWN = 100_000_000


def rows_drawn(sizes: Sequence[int], weights: Sequence[float | None]) -> list[int]:
    """Return how many rows an epoch draws from each source, given the sources' numbers of training rows.

    Without weights, that is each row once. With weights, an epoch is the shortest draw that has these shares and holds
    every row: one source is drawn exactly once, and the others repeat. A missing weight is 1.
    """
    if not any(weights):
        return list(sizes)
    exact = [Fraction(str(weight or 1)) for weight in weights]
    scale, decisive = max((size / weight, index) for index, (size, weight) in enumerate(zip(sizes, exact, strict=True)))
    drawn = [math.floor(scale * weight + Fraction(1, 2)) for weight in exact]
    if sum(drawn) > max(_MOST_DRAWN, 2 * sum(sizes)):
        raise InputError(
            f"train.data[{decisive}] has so small a weight that an epoch needs over {_MOST_DRAWN:,} rows to draw all "
            f"{sizes[decisive]:,} of its rows. Raise its weight, or give it a `limit`."
        )
    return drawn


def weight_warnings(weights: Sequence[float | None]) -> list[str]:
    """Return warnings of weights that may not do what the user means."""
    if len(weights) == 1 and weights[0]:
        return ["train.data has one source, so its weight has no effect"]
    if not any(weights) or all(weights):
        return []
    total = sum(weight or 1 for weight in weights)
    return [
        f"train.data[{index}] has no weight, so it counts as 1 and gets {1 / total:.1%} of the rows drawn"
        for index, weight in enumerate(weights)
        if not weight
    ]
