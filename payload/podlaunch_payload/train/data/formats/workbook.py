"""Reads Excel workbooks. A cell is read as Excel displays it, or refused if that depends on the user's locale."""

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

# Its groups are the thousands separator, the digits, the decimals and the percent sign.
_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
# Excel displays any other date format according to the user's locale.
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
        with _open(path, results=False) as book:
            sheet, header_index = _choose_sheet(book, path, options)
            _report_other_sheets(book, sheet, path, options)
            rows = enumerate(_rows(sheet, path), 1)
            located = ((f"{path}: sheet {sheet.title}, row {number}", cells) for number, cells in rows)
            above = [cells for _, cells in itertools.islice(located, header_index)]
            for _, header in itertools.islice(located, 1):
                table.report_titles(above, header, f"{path}, sheet {sheet.title}", options)
                yield from table.records(header, located, allow_extra_cells=True)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever zip and XML parsers raise
        raise InputError(
            f"{path} cannot be read as a workbook: {error}. Save it again as .xlsx, without a password."
        ) from error


@contextlib.contextmanager
def _open(path: Path, results: bool) -> Iterator[Any]:
    """Open a workbook. With `results`, a formula's cell holds its saved result in place of the formula."""
    import openpyxl

    # openpyxl warns about styles and extensions that would be lost on saving.
    warnings.filterwarnings("ignore", module=r"openpyxl\.")
    with path.open("rb") as file:
        yield openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)


def _choose_sheet(book: Any, path: Path, options: Options) -> tuple[Any, int]:
    """Return the sheet to read, and the index of its header row."""
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if options.sheet is not None:
        sheets = [sheet for sheet in book.worksheets if sheet.title.strip().lower() == options.sheet.strip().lower()]
        if not sheets:
            raise InputError(f"{path} has no sheet '{options.sheet}'. {nearest(options.sheet, book.sheetnames)}")
    heads = {sheet: list(itertools.islice(_rows(sheet, path), table.HEAD_ROWS)) for sheet in sheets}
    with_header = [
        (sheet, header_index)
        for sheet, head in heads.items()
        if (header_index := table.find_header(head, options)) is not None
    ]
    if len(with_header) > 1:
        titles = ", ".join(sheet.title for sheet, _ in with_header)
        raise InputError(f"{path}: several sheets hold rows: {titles}. Choose one with train.data.sheet.")
    fullest = max(sheets, key=lambda sheet: len(heads[sheet]))
    return with_header[0] if with_header else (fullest, table.likeliest_header(heads[fullest]))


def _report_other_sheets(book: Any, chosen: Any, path: Path, options: Options) -> None:
    """Report every other sheet that is not empty.

    A sheet that looks like a table gets a warning, unless the job names a sheet and so skips the others on purpose.
    """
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
                result_sheet = stack.enter_context(_open(path, results=True))[sheet.title]
                result_sheet.reset_dimensions()
                results = itertools.islice(result_sheet.iter_rows(), index, None)
            yield [_displayed_text(*pair) for pair in zip(row, next(results) if results else row, strict=True)]


def _displayed_text(source_cell: Any, cell: Any) -> str | Unreadable:
    """Return a cell's text. If `source_cell` holds a formula, `cell` holds its result. Otherwise the two are equal."""
    value = cell.value
    if value is None:
        if source_cell.data_type == "f" and cell.data_type not in ("s", "str"):
            return Unreadable(f"a formula with no saved result. Save the file in Excel, or if it is text: {_RETYPE}")
        return ""
    if cell.data_type == "e":
        return Unreadable(f"holds Excel's error {value}. Fix the formula, or if it is text: {_RETYPE}")
    if isinstance(value, str):
        return re.sub(r"(?:_x000D_|\r)\n?", "\n", value)  # _x000D_ is how a workbook escapes a carriage return
    if isinstance(value, bool):
        return str(value).upper()
    style = cell.number_format.replace("\\", "").removesuffix(";@").removesuffix("_ ").lower()
    if isinstance(value, int | float):
        return _format_number(value, style)
    if isinstance(value, datetime.date | datetime.time) and style in _DATE_FORMATS:
        return value.strftime(_DATE_FORMATS[style])
    return Unreadable(
        f"Excel made a date or time of this cell ({value}), so the text that was typed is lost. {_RETYPE}"
    )


def _format_number(value: float, style: str) -> str | Unreadable:
    if abs(value) >= 1e15:
        return Unreadable(f"Excel made a number of this cell ({value}), and keeps only 15 digits. {_RETYPE}")
    number = decimal.Decimal(f"{value:.15g}")
    if style in ("general", "@"):
        return f"{number:f}"
    if not (parts := _NUMBER_FORMAT.fullmatch(style)):
        return Unreadable(f"the number {number:f} is shown as `{style}`, so its text is not certain. {_RETYPE}")
    grouped, digits, decimals, percent = parts.groups("")
    sign, point = "-" if number < 0 else "", "." if decimals else ""
    width = len(sign + digits + point + decimals)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        return f"{number * (100 if percent else 1):0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
