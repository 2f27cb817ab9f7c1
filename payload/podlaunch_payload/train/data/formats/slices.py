"""Applies the slice notation of `datasets`, such as `train[:10%]+test`, to a stream of rows."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from podlaunch_payload.train.data.formats.base import Record

_BOUND = r"(-?\d[\d_]*%?)?"
_PART = re.compile(rf"(\w+(?:\.\w+)*)(?:\[{_BOUND}:{_BOUND}\])?")


@dataclass(frozen=True)
class Slice:
    """A split and the bounds of a range of its rows, as written. An omitted bound is empty."""

    split: str
    start: str
    end: str

    def __str__(self) -> str:
        return f"{self.split}[{self.start}:{self.end}]" if self.start or self.end else self.split

    @property
    def has_fixed_start(self) -> bool:
        """Whether the first row is known without counting the split. A percent sign on either bound applies to both."""
        return not self.start.strip("0%") or not ("-" in self.start or "%" in str(self))

    @property
    def has_fixed_end(self) -> bool:
        return bool(self.end) and not ("-" in self.end or "%" in str(self))

    def cut(self, read: Callable[[], Iterator[Record]]) -> Iterator[Record]:
        """Yield the slice's rows, reading no more than necessary.

        Each call of `read` starts from the split's first row.
        """
        if not self.has_fixed_start:
            yield from itertools.islice(read(), *self._bounds(sum(1 for _ in read())))
            return
        start = int(self.start.rstrip("%") or 0)
        if self.has_fixed_end or not self.end:
            yield from itertools.islice(read(), start, int(self.end) if self.end else None)
            return
        # The end depends on the split's length, and never falls as that length grows. So a second reader counts rows
        # only until it is certain that the next row lies before the end.
        ends, end = (self._bounds(total)[1] for total, _ in enumerate(read(), 1)), 0
        for index, record in enumerate(read()):
            while index >= end:
                end = next(ends, -1)
                if end < 0:
                    return
            if index >= start:
                yield record

    def _bounds(self, total: int) -> tuple[int, int]:
        import datasets

        (bounds,) = datasets.ReadInstruction.from_spec(str(self)).to_absolute({self.split: total})
        return bounds.from_, bounds.to


def parse(notation: str) -> list[Slice]:
    """Return the slices that are joined with `+`.

    The list is empty for notation that only `datasets` handles: `all`, a rounding mode, or a mistake.
    """
    matches = [_PART.fullmatch(part.strip()) for part in notation.split("+")]
    parts = [Slice(*match.groups("")) for match in matches if match and match[1] != "all"]
    return parts if len(parts) == len(matches) else []
