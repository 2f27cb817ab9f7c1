"""What the readers share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from podlaunch_payload import text
from podlaunch_payload.errors import InputError

# Bounds memory when a quote or a bracket is never closed.
LONGEST_ROW = 20_000_000
_ENCODING_ADVICE = (
    "Save it as UTF-8 (in Excel: CSV UTF-8), or name its encoding with train.data.encoding: "
    "cp949 for Korean Windows, cp932 for Japanese, cp1252 for Western."
)


class Record(NamedTuple):
    place: str
    fields: Any


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that cannot be told for sure. It is an error only in a field that is used."""

    problem: str


@dataclass(frozen=True)
class Options:
    """`is_header` says whether these are the field names of a row, which is how titles are told from headers.

    A reader tells of all that it passes over: `note` takes the name of something harmless, and `warn` a sentence
    about something that may have been meant for training.
    """

    is_header: Callable[[Sequence[str]], bool]
    note: Callable[[str], None]
    warn: Callable[[str], None]
    encoding: str | None = None
    sheet: str | None = None


def open_data(path: Path, options: Options) -> contextlib.AbstractContextManager[TextIO]:
    return text.open_text(path, options.encoding, _ENCODING_ADVICE)


def lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"{path}:{number}")
        if "\0" in line:
            raise InputError(f"{path}:{number}: holds a NUL, so it is damaged or not text. Save it again as UTF-8.")
        yield line.lstrip("\ufeff").rstrip("\x1a")  # left by joining files with `cat` or `copy`


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}: this row is over {LONGEST_ROW:,} characters long. Close its quotes and brackets, or split it."
    )
