"""Works out how many rows of each source an epoch draws, and what to warn of. It imports no heavy library."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import rows
from podlaunch_payload.train.data.examples import Tally
from podlaunch_payload.train.data.unused import Unused

# Every rank holds the order of an epoch in memory, which `datasets` builds at about 80 bytes a row.
_MOST_DRAWN = 50_000_000
# A source that an epoch draws more often than this gets a warning.
_MANY_REPEATS = 10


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


def sequences_drawn(tallies: Sequence[Tally], drawn: Sequence[int]) -> Counter[str]:
    """Return how many sequences of each name an epoch has, if it draws so many rows from each source."""
    counts: Counter[str] = Counter()
    for tally, count in zip(tallies, drawn, strict=True):
        repeats = count / tally.usable_rows
        counts.update({name: max(1, round(own * repeats)) for name, own in tally.sequence_counts.items()})
    return counts


def repeat_warnings(locations: Sequence[str], sizes: Sequence[int], drawn: Sequence[int]) -> list[str]:
    """Return a warning for each source that an epoch repeats so often that the model may learn it by heart."""
    return [
        f"an epoch draws each row of {location} {count / size:,.0f} times, so the model may learn them by heart. "
        "Lower its weight, or give the larger sources a `limit`"
        for location, size, count in zip(locations, sizes, drawn, strict=True)
        if count > _MANY_REPEATS * size
    ]


def twice_read_warnings(sources: Sequence[rows.Source]) -> list[str]:
    """Return a warning for each two sources that read the same rows of a local file, as a glob may do by accident."""
    first_readers: dict[object, int] = {}
    shared: dict[tuple[int, int], Path] = {}
    for index, source in enumerate(sources):
        for path in rows.local_files(source) if rows.is_local(source.location) else ():
            first = first_readers.setdefault((path.resolve(), source.sheet, *sorted(source.columns.items())), index)
            if first != index:
                shared.setdefault((first, index), path)
    return [
        f"{path} is read by train.data[{first}] and train.data[{second}], so its rows are drawn from both"
        for (first, second), path in shared.items()
    ]


def unused_by_all(by_source: Iterable[Unused]) -> Unused:
    """Combine the records of a job's sources. A file that one source skips and another reads is not skipped."""
    combined = Unused()
    for unused in by_source:
        combined.update(unused)
    for path in combined.files:
        combined.skipped_files.pop(path, None)
    return combined
