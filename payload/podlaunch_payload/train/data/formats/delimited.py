"""CSV and TSV. The separator is the one under which a header appears."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.formats import table
from podlaunch_payload.train.data.formats.base import LONGEST_ROW, Options, Record, lines, open_data, too_long

_SEPARATORS = ",;\t|"
_QUOTED_CELL = re.compile(f'(^|[{_SEPARATORS}])"')
_LONGEST_HEADER = 50_000


def read(path: Path, options: Options) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    head = first_lines(path, options)
    separator, at = _find_header(head, options, "\t" if ".tsv" in path.name.lower() else ",")
    if at:
        above = [split(line, separator) for line in head[:at] if not line.lower().startswith("sep=")]
        table.report_titles(above, split(head[at], separator), str(path), options)
    with open_data(path, options) as file:
        source = itertools.islice(lines(file, path), at, None)
        # Whoever types ", " between the names types it between the cells too.
        spaced = separator != "\t" and bool(head) and head[at].count(f"{separator} ") == head[at].count(separator) > 0
        rows = _rows(source, path, separator, spaced, at)
        for _, header in itertools.islice(rows, 1):
            yield from table.records(header, rows, margin_notes=False)


def first_lines(path: Path, options: Options) -> list[str]:
    with open_data(path, options) as file:
        return [line[:_LONGEST_HEADER] for line in itertools.islice(lines(file, path), table.HEAD_ROWS)]


def split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(head: list[str], options: Options, usual: str) -> tuple[str, int]:
    # Below a line that leaves a quote open comes the inside of a cell, where anything may look like a header.
    opened = (at for at, line in enumerate(head) if line.count('"') % 2 and _QUOTED_CELL.search(line))
    head, choices = head[: next(opened, len(head)) + 1], []
    for separator in dict.fromkeys(usual + _SEPARATORS):
        rows = [[] if line.lower().startswith("sep=") else split(line, separator) for line in head]
        found = table.find_header(rows, options)
        at = table.likeliest_header(rows) if found is None else found
        width = table.width(rows[at]) if rows else 0
        choices.append(((found is not None, width > 1, -at, width), separator, at))
    return max(choices, key=lambda choice: choice[0])[1:]


def _rows(
    source: Iterator[str], path: Path, separator: str, spaced: bool, skipped: int
) -> Iterator[tuple[str, list[str]]]:
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in source:
            taken.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=spaced, strict=True)
    name, line = str(path), skipped + 1
    for row in itertools.count(line):
        # An editor counts lines and a spreadsheet rows, and a line break in a cell parts the two.
        place = f"{name}:{line}" if row == line else f"{name}:{line}: row {row}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            cells = _despite_quotes(taken, separator, place)
        yield place, cells
        line += len(taken)
        taken.clear()


def _despite_quotes(taken: list[str], separator: str, place: str) -> list[str]:
    # Programs often write TSV with no quoting, where a quote is a character like any other.
    if len(taken) == 1 and separator == "\t":
        return taken[0].rstrip("\n").split("\t")
    raise InputError(
        f"{place}: a quoted cell is not closed, or text follows its closing quote. "
        'Put the whole cell in double quotes, and write a quote inside it as "".'
    )
