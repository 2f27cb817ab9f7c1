"""The types and helpers that the readers of all formats share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from podlaunch_payload import text
from podlaunch_payload.errors import InputError

# Limits the memory that is used when a quote or a bracket is never closed.
MAX_ROW_CHARS = 20_000_000
_ENCODING_ADVICE = (
    "Save it as UTF-8 (in Excel: CSV UTF-8), or name its encoding with train.data.encoding: "
    "cp949 for Korean Windows, cp932 for Japanese, cp1252 for Western."
)


class Record(NamedTuple):
    """A row as it is stored. `place` says where the user finds it, such as `data.csv:12`."""

    place: str
    fields: Any


@dataclass(frozen=True)
class Unreadable:
    """Replaces a value that is ambiguous or damaged. It is an error only if training uses its field."""

    problem: str


class Number(str):
    """A number of a JSON file. It is text, so that the model sees it as it was written."""

    __slots__ = ()

    def __repr__(self) -> str:
        """Return it without quotes. The cache's key for a file's first rows must tell 7 from "7"."""
        return str(self)


class ObjectWithNull(dict[str, Any]):
    """A JSON object in which a null was written. In an Arrow struct, a null may mean only a missing key."""


def typed(value: Any, name: str) -> Any:
    """Return a value with its numbers, at any depth, as `int` and `float`. `name` is its field, for errors."""
    if isinstance(value, Unreadable):
        raise InputError(f"{name}: {value.problem}")
    if isinstance(value, Number):
        return float(value) if any(mark in value for mark in ".eE") else int(value)
    if isinstance(value, dict):
        return {key: typed(inner, name) for key, inner in value.items()}
    return [typed(inner, name) for inner in value] if isinstance(value, list) else value


@dataclass(frozen=True)
class Options:
    """What a reader needs from its caller.

    `is_header` returns whether some names are the field names of a row. That is how a header is told from a title.

    A reader reports everything that it skips. It calls `note` with the name of something harmless, and `warn` with a
    sentence about something that may have been meant for training.
    """

    is_header: Callable[[Sequence[str]], bool]
    note: Callable[[str], None]
    warn: Callable[[str], None]
    encoding: str | None = None
    sheet: str | None = None


def open_data(path: Path, options: Options) -> contextlib.AbstractContextManager[TextIO]:
    return text.open_text(path, options.encoding, _ENCODING_ADVICE)


def lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield a file's lines. Raise InputError for a line that is too long or holds a NUL character."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise too_long(f"{path}:{number}")
        if "\0" in line:
            raise InputError(f"{path}:{number}: holds a NUL, so it is damaged or not text. Save it again as UTF-8.")
        # Joining files leaves byte-order marks (`cat`) or an end-of-file character (Windows' `copy`) inside them.
        yield line.lstrip("\ufeff").rstrip("\x1a")


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}: this row is over {MAX_ROW_CHARS:,} characters long. Close its quotes and brackets, or split it."
    )
