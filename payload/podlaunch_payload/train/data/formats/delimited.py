"""Reads CSV and TSV. The separator is the one that makes a line split into a recognised header.

`csv.Sniffer` cannot choose the separator: it fails on title rows and on tables of one column, and takes the commas of
prose for separators.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.formats import table
from podlaunch_payload.train.data.formats.base import MAX_ROW_CHARS, Options, Record, lines, open_data, too_long

_SEPARATORS = ",;\t|"
_QUOTED_CELL = re.compile(f'(^|[{_SEPARATORS}])"')
_MAX_HEADER_CHARACTERS = 50_000


def read(path: Path, options: Options) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    head = first_lines(path, options)
    separator, header_index = _find_header(head, options, "\t" if ".tsv" in path.name.lower() else ",")
    header_line = head[header_index] if head else ""
    above = [_cells_of(line, separator) for line in head[:header_index]]
    table.report_titles(above, split(header_line, separator), str(path), options)
    # Someone who types ", " between the names also types it between the cells.
    is_spaced = separator != "\t" and header_line.count(f"{separator} ") == header_line.count(separator) > 0
    with open_data(path, options) as file:
        source = itertools.islice(lines(file, path), header_index, None)
        rows = _rows(source, path, separator, is_spaced, header_index)
        for _, header in itertools.islice(rows, 1):
            yield from table.records(header, rows, allow_extra_cells=False)


def first_lines(path: Path, options: Options) -> list[str]:
    """Return the lines that may hold the header."""
    with open_data(path, options) as file:
        return [line[:_MAX_HEADER_CHARACTERS] for line in itertools.islice(lines(file, path), table.HEAD_ROWS)]


def split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _cells_of(line: str, separator: str) -> list[str]:
    return [] if line.lower().startswith("sep=") else split(line, separator)  # Excel's hint, such as `sep=;`, is no row


def _find_header(head: list[str], options: Options, default_separator: str) -> tuple[str, int]:
    """Return the separator, and the index of the header's line."""
    # The lines below an unclosed quote are the inside of a cell, where anything may look like a header.
    unclosed = (index for index, line in enumerate(head) if line.count('"') % 2 and _QUOTED_CELL.search(line))
    head, candidates = head[: next(unclosed, len(head)) + 1], []
    for separator in dict.fromkeys(default_separator + _SEPARATORS):
        rows = [_cells_of(line, separator) for line in head]
        recognised = table.find_header(rows, options)
        index = table.likeliest_header(rows) if recognised is None else recognised
        width = table.width(rows[index]) if rows else 0
        # In order of importance: recognised names, several columns, an early line, more columns.
        rank = (recognised is not None, width > 1, -index, width)
        candidates.append((rank, separator, index))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _rows(
    source: Iterator[str], path: Path, separator: str, is_spaced: bool, skipped_lines: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's place and cells. `skipped_lines` is the number of the file's lines before `source`."""
    row_lines: list[str] = []

    def recording_lines() -> Iterator[str]:
        for line in source:
            row_lines.append(line)
            yield line

    reader = csv.reader(recording_lines(), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    name, line = str(path), skipped_lines + 1
    for row in itertools.count(line):
        # An editor counts lines and a spreadsheet rows, and the two differ once a cell has a line break.
        place = f"{name}:{line}" if row == line else f"{name}:{line}: row {row}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            cells = _split_unquoted(row_lines, separator, place)
        yield place, cells
        line += len(row_lines)
        row_lines.clear()


def _split_unquoted(row_lines: list[str], separator: str, place: str) -> list[str]:
    """Return the cells of a TSV line whose quotes the csv module refuses. Raise InputError for any other such row."""
    # Programs often write TSV without quoting, and a quote is then an ordinary character.
    if len(row_lines) == 1 and separator == "\t":
        return row_lines[0].rstrip("\n").split("\t")
    raise InputError(
        f"{place}: a quoted cell is not closed, or text follows its closing quote. "
        'Put the whole cell in double quotes, and write a quote inside it as "".'
    )
