"""Rows of cells under a header, whether they come from delimited text or a sheet."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.columns import fold
from podlaunch_payload.train.data.formats.base import Options, Record, Unreadable

Cells = Sequence[str | Unreadable]
# How far down a header may be.
HEAD_ROWS = 50


def names(cells: Cells) -> list[str]:
    return [cell.strip() if isinstance(cell, str) else "" for cell in cells]


def width(cells: Cells) -> int:
    return sum(map(bool, names(cells)))


def find_header(head: Sequence[Cells], options: Options) -> int | None:
    found, widest = [], 0
    for index, cells in enumerate(head):
        if options.is_header(names(cells)):
            # One cell that reads "text" may well be data, unless only titles are above it.
            by_one_name = any(options.is_header([name]) for name in names(cells))
            if not by_one_name or widest < max(2, width(cells)):
                found.append(index)
        widest = max(widest, width(cells))
    # A lone word such as "Text" may be the title above a wider header.
    return next((index for index in found if width(head[index]) > 1), found[0] if found else None)


def likeliest_header(head: Sequence[Cells]) -> int:
    """For a table without known names, so that the error lists what the user took for its header."""
    return max(range(len(head)), key=lambda index: (min(2, width(head[index])), -index), default=0)


def report_titles(above: Sequence[Cells], header: Cells, place: str, options: Options) -> None:
    """Tells of the rows above a header. One that is as wide as the header may be data."""
    filled = [cells for cells in above if width(cells)]
    rows = f"{len(filled)} row{'s' * (len(filled) > 1)} above the header"
    if any(width(cells) >= max(2, width(header)) for cells in filled):
        options.warn(f"{place}: {rows} {'are' if len(filled) > 1 else 'is'} skipped. Move any data below the header")
    elif filled:
        options.note(f"{rows} of {place}")


def records(header: Cells, rows: Iterable[tuple[str, Cells]], margin_notes: bool) -> Iterator[Record]:
    """`margin_notes` allows cells to the right of the header, which in delimited text mean a stray separator."""
    titles = names(header)
    while titles and not titles[-1]:
        titles.pop()
    folded = [fold(title) for title in titles]
    counts = Counter(folded)
    doubled = {
        title: Unreadable(f"{counts[fold(title)]} columns have this name. Rename all but one.")
        for title in titles
        if title and counts[fold(title)] > 1
    }
    for place, cells in rows:
        if all(map(_is_blank, cells)) or _repeats(cells, folded):
            continue
        if not margin_notes and not all(map(_is_blank, cells[len(titles) :])):
            raise InputError(
                f"{place}: has {len(cells)} cells under a header of {len(titles)}. "
                "Put double quotes around text that holds the separator, or name the extra column."
            )
        fields = {
            title or f"unnamed column {number}": cell
            for number, (cell, title) in enumerate(
                zip(cells, itertools.chain(titles, itertools.repeat("")), strict=False), 1
            )
            if not _is_blank(cell)
        }
        yield Record(place, dict.fromkeys(filter(None, titles)) | fields | doubled)


def _is_blank(cell: str | Unreadable) -> bool:
    return isinstance(cell, str) and (not cell or cell.isspace())


def _repeats(cells: Cells, folded: list[str]) -> bool:
    """Joining files repeats the header. In a table of one column, the same word is more likely a row."""
    pairs = zip(cells, folded, strict=False)
    return len(cells) >= len(folded) > 1 and all(
        isinstance(cell, str) and len(cell) < 200 and fold(cell) == title for cell, title in pairs
    )
