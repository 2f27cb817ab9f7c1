"""Turns rows of cells into records, by their header. Both delimited text and workbooks use it."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.columns import fold
from podlaunch_payload.train.data.formats.base import Options, Record, Unreadable

Cells = Sequence[str | Unreadable]
# The header must be among this many first rows.
HEAD_ROWS = 50


def names(cells: Cells) -> list[str]:
    return [cell.strip() if isinstance(cell, str) else "" for cell in cells]


def width(cells: Cells) -> int:
    """Return the number of cells that hold text."""
    return sum(map(bool, names(cells)))


def find_header(head: Sequence[Cells], options: Options) -> int | None:
    """Return the index of the row that has recognised field names, or None if no row does."""
    candidates, widest_above = [], 0
    for index, cells in enumerate(head):
        if options.is_header(names(cells)):
            # A cell that reads "text" may well be data. So where one name alone makes the row a header, the rows above
            # it must be narrower, as titles are.
            has_one_name = any(options.is_header([name]) for name in names(cells))
            if not has_one_name or widest_above < max(2, width(cells)):
                candidates.append(index)
        widest_above = max(widest_above, width(cells))
    # A lone word such as "Text" may be the title above a wider header.
    return min(candidates, key=lambda index: width(head[index]) <= 1, default=None)


def likeliest_header(head: Sequence[Cells]) -> int:
    """Return the index of the first row with several cells, or else of the first row with one.

    This is for a table without recognised names, so that the error can list the names that the user meant.
    """
    return max(range(len(head)), key=lambda index: min(2, width(head[index])), default=0)


def report_titles(above: Sequence[Cells], header: Cells, place: str, options: Options) -> None:
    """Report the rows above a header. A row that is as wide as the header may be data, so it gets a warning."""
    filled = [cells for cells in above if width(cells)]
    rows, verb = ("1 row", "is") if len(filled) == 1 else (f"{len(filled)} rows", "are")
    if any(width(cells) >= max(2, width(header)) for cells in filled):
        options.warn(f"{place}: {rows} above the header {verb} skipped. Move any data below the header")
    elif filled:
        options.note(f"{rows} above the header of {place}")


def records(header: Cells, rows: Iterable[tuple[str, Cells]], allow_extra_cells: bool) -> Iterator[Record]:
    """Yield a record for each row, except for blank rows and repeats of the header.

    `allow_extra_cells` allows cells to the right of the header. In a sheet those are notes, but in delimited text they
    mean that a cell holds a separator without quotes.
    """
    headings = names(header)
    while headings and not headings[-1]:
        headings.pop()
    folded = [fold(heading) for heading in headings]
    counts = Counter(folded)
    duplicates = {
        heading: Unreadable(f"{counts[fold(heading)]} columns have this name. Rename all but one.")
        for heading in headings
        if heading and counts[fold(heading)] > 1
    }
    for place, cells in rows:
        if all(map(_is_blank, cells)) or _repeats_header(cells, folded):
            continue
        if not allow_extra_cells and not all(map(_is_blank, cells[len(headings) :])):
            raise InputError(
                f"{place}: has {len(cells)} cells under a header of {len(headings)}. "
                "Put double quotes around text that holds the separator, or name the extra column."
            )
        named = enumerate(zip(cells, itertools.chain(headings, itertools.repeat("")), strict=False), 1)
        fields = {
            heading or f"unnamed column {number}": cell for number, (cell, heading) in named if not _is_blank(cell)
        }
        # Blank cells become None, so that every row has all of the header's fields.
        yield Record(place, dict.fromkeys(filter(None, headings)) | fields | duplicates)


def _is_blank(cell: str | Unreadable) -> bool:
    return isinstance(cell, str) and (not cell or cell.isspace())


def _repeats_header(cells: Cells, folded: list[str]) -> bool:
    """Return whether a row repeats the header, as happens when files are joined.

    In a table of one column, a cell that equals the header is more likely to be data.
    """
    pairs = zip(cells, folded, strict=False)
    return len(cells) >= len(folded) > 1 and all(
        isinstance(cell, str) and len(cell) < 200 and fold(cell) == heading for cell, heading in pairs
    )
