"""Excel workbooks. A cell is read as Excel shows it, or refused where that depends on the user's locale."""

import contextlib
import datetime
import decimal
import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.data.formats import table
from podlaunch_payload.train.data.formats.base import Options, Record, Unreadable

_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_DATE_FORMATS = {
    "yyyy-mm-dd": "%Y-%m-%d",
    "yyyy-mm-dd hh:mm": "%Y-%m-%d %H:%M",
    "yyyy-mm-dd hh:mm:ss": "%Y-%m-%d %H:%M:%S",
    "hh:mm": "%H:%M",
    "hh:mm:ss": "%H:%M:%S",
}
_RETYPE = "Format the column as Text, and type the cell again."


def read(path: Path, options: Options) -> Iterator[Record]:
    try:
        with _opened(path, results=False) as book:
            sheet, at = _choose(book, path, options)
            _report_others(book, sheet, path, options)
            rows = enumerate(_rows(sheet, path), 1)
            placed = ((f"{path}: sheet {sheet.title}, row {number}", cells) for number, cells in rows)
            above = [cells for _, cells in itertools.islice(placed, at)]
            for _, header in itertools.islice(placed, 1):
                table.report_titles(above, header, f"{path}, sheet {sheet.title}", options)
                yield from table.records(header, placed, margin_notes=True)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever zip and XML parsers raise
        raise InputError(
            f"{path} cannot be read as a workbook: {error}. Save it again as .xlsx, without a password."
        ) from error


@contextlib.contextmanager
def _opened(path: Path, results: bool) -> Iterator[Any]:
    import openpyxl

    # These are about styles and extensions that would be lost on saving.
    warnings.filterwarnings("ignore", module=r"openpyxl\.")
    with path.open("rb") as file:
        yield openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)


def _choose(book: Any, path: Path, options: Options) -> tuple[Any, int]:
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if options.sheet is not None:
        sheets = [sheet for sheet in book.worksheets if sheet.title.strip().lower() == options.sheet.strip().lower()]
        if not sheets:
            raise InputError(f"{path} has no sheet '{options.sheet}'. {nearest(options.sheet, book.sheetnames)}")
    heads = {sheet: list(itertools.islice(_rows(sheet, path), table.HEAD_ROWS)) for sheet in sheets}
    found = [(sheet, at) for sheet, head in heads.items() if (at := table.find_header(head, options)) is not None]
    if len(found) > 1:
        titles = ", ".join(sheet.title for sheet, _ in found)
        raise InputError(f"{path}: several sheets hold rows: {titles}. Choose one with train.data.sheet.")
    fullest = max(sheets, key=lambda sheet: len(heads[sheet]))
    return found[0] if found else (fullest, table.likeliest_header(heads[fullest]))


def _report_others(book: Any, chosen: Any, path: Path, options: Options) -> None:
    """Tells of every other sheet that has anything on it. Whoever named a sheet knows that the others are not read."""
    for sheet in book.worksheets:
        if sheet is chosen:
            continue
        head = list(itertools.islice(_rows(sheet, path), table.HEAD_ROWS))
        if options.sheet is None and sum(table.width(cells) > 1 for cells in head) > 1:
            options.warn(
                f"{path}: the sheet {sheet.title} is skipped, and only {chosen.title} is read. "
                "Move its rows there, or choose a sheet with train.data.sheet"
            )
        elif any(map(table.width, head)):
            options.note(f"the sheet {sheet.title} of {path}")


def _rows(sheet: Any, path: Path) -> Iterator[table.Cells]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
    with contextlib.ExitStack() as stack:
        results = None
        for index, row in enumerate(sheet.iter_rows()):
            # openpyxl gives formulas or their results, never both, and a missing result looks like an empty cell.
            if results is None and any(cell.data_type == "f" for cell in row):
                twin = stack.enter_context(_opened(path, results=True))[sheet.title]
                twin.reset_dimensions()
                results = itertools.islice(twin.iter_rows(), index, None)
            yield [_shown(*pair) for pair in zip(row, next(results) if results else row, strict=True)]


def _shown(written: Any, cell: Any) -> str | Unreadable:
    value = cell.value
    if value is None:
        if written.data_type == "f" and cell.data_type not in ("s", "str"):
            return Unreadable(f"a formula with no saved result. Save the file in Excel, or if it is text: {_RETYPE}")
        return ""
    if cell.data_type == "e":
        return Unreadable(f"holds Excel's error {value}. Mend the formula, or if it is text: {_RETYPE}")
    if isinstance(value, str):
        return re.sub(r"(?:_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    style = cell.number_format.replace("\\", "").removesuffix(";@").removesuffix("_ ").lower()
    if isinstance(value, int | float):
        return _number(value, style)
    if isinstance(value, datetime.date | datetime.time) and style in _DATE_FORMATS:
        return value.strftime(_DATE_FORMATS[style])
    return Unreadable(f"Excel made a date or time of it ({value}), so the text that was typed is lost. {_RETYPE}")


def _number(value: float, style: str) -> str | Unreadable:
    if abs(value) >= 1e15:
        return Unreadable(f"Excel made a number of it ({value}), and keeps only 15 digits of those. {_RETYPE}")
    number = decimal.Decimal(f"{value:.15g}")
    if style in ("general", "@"):
        return f"{number:f}"
    if not (parts := _NUMBER_FORMAT.fullmatch(style)):
        return Unreadable(f"the number {number:f} is shown as `{style}`, so its text is not certain. {_RETYPE}")
    grouped, digits, decimals, percent = parts.groups("")
    width = (number < 0) + len(digits) + bool(decimals) + len(decimals)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        return f"{number * (100 if percent else 1):0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
