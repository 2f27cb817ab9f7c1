"""Reads JSON Lines, a JSON array, objects one after another, or an array under a key such as "data".

The standard decoder reads one row at a time from a sliding buffer. Streaming parsers are not used, because they lose
line numbers and turn `1.10` into 1.1.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.columns import part_named
from podlaunch_payload.train.data.formats.base import (
    MAX_ROW_CHARS,
    Number,
    ObjectWithNull,
    Options,
    Record,
    Unreadable,
    open_data,
    too_long,
)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and mark a key that has two different values. The decoder would keep only the last."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value != fields[key]:
                fields[key] = Unreadable("this key is given twice, with different values. Keep one.")
    return ObjectWithNull(fields) if None in fields.values() else fields


# Numbers stay text, so that the model sees them as written. NaN, which pandas writes for an empty cell, becomes None.
DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_object
)

_CHUNK = 1 << 20
# What may lie between rows. Joining files leaves byte-order marks and end-of-file characters there.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_STRING = r'"(?:[^"\\]|\\.)*+"'
# A key whose value is a scalar or a flat object.
_PLAIN_PAIR = rf"{_STRING}\s*:\s*(?:{_STRING}|[\w.+-]+|\{{[^{{}}\[\]]*\}})"
# The start of an object that wraps the rows, such as `{"version": 1, "data": `. Its groups are the other keys with
# their values, and the key of the rows.
_WRAPPER = re.compile(
    rf'\{{\s*((?:{_PLAIN_PAIR}\s*,\s*)*+)"(data|rows|records|examples|items|train)"\s*:\s*(?=\[\s*\{{)', re.IGNORECASE
)
_WRAPPER_END = re.compile(rf"(?:{_PLAIN_PAIR}[\s,]*)*+\}}")
# Advice for a syntax error, chosen by the text at the error's position. The last entry matches anything.
_ADVICE = (
    (("'",), "JSON takes double quotes: write the file with json.dumps, not str or print."),
    (("“", "”"), "Replace the curly quotes with straight ones."),
    (("//", "/*", "#"), "JSON has no comments. Remove it."),
    (("```",), "Remove the Markdown fence."),
    (("\t", "\n"), "Close the quotes, and write a line break as \\n and a tab as \\t."),
    (("}", "]"), "Remove a comma before this bracket, or add what is missing."),
    (("\\",), "Write a backslash as \\\\."),
    (("",), "Write one whole object a line, or one array."),
)


def read(path: Path, options: Options) -> Iterator[Record]:
    with open_data(path, options) as file:
        scanner = _Scanner(file, path)
        if scanner.peek() == "{" and (opening := _enter_wrapper(scanner, options)):
            _report_keys(opening[1], path, options)
            yield from _array(scanner)
            scanner.peek()  # skips the gap after the array
            closing = scanner.take(_WRAPPER_END)
            if not closing or scanner.peek():
                raise InputError(f"{scanner.place}: expected the file to end after its list of rows. Keep one list.")
            _report_keys(closing[0], path, options)
        while start := scanner.peek():
            if start == "[":
                yield from _array(scanner)
            else:
                yield Record(scanner.place, scanner.value(scanner.place))


def _enter_wrapper(scanner: "_Scanner", options: Options) -> re.Match[str] | None:
    """Advance to the array of rows and return the match, if the file is an object that wraps such an array.

    An object whose keys are recognised field names is a row, and not a wrapper.
    """
    match = _WRAPPER.match(scanner.buffer, scanner.position)
    if not match or options.is_header([match[2], *re.findall(r'"([^"]*)"\s*:', match[1])]):
        return None
    try:
        first_object = DECODER.raw_decode(scanner.buffer, scanner.position)[0]
    except (ValueError, RecursionError):  # usually a wrapper that is longer than the buffer
        first_object = {}
    return None if options.is_header(list(first_object)) else scanner.take(_WRAPPER)


def _report_keys(pairs: str, path: Path, options: Options) -> None:
    """Report the wrapper's other keys. A key such as `system` was probably meant for training, so it gets a warning."""
    for pair in re.findall(_PLAIN_PAIR, pairs):
        key = pair[1:].partition('"')[0]
        if part_named(key):
            options.warn(f"{path}: '{key}' stands beside the list of rows, and is not read. Put it in each row")
        else:
            options.note(f"'{key}' beside the rows of {path}")


def _array(scanner: "_Scanner") -> Iterator[Record]:
    scanner.advance(scanner.position + 1)
    number = 0
    while (start := scanner.peek()) != "]":
        if not start:
            raise InputError(f"{scanner.place}: the file ends after row {number} with no `]`. Was it cut short?")
        number += 1
        place = f"{scanner.place}: row {number}"
        yield Record(place, scanner.value(place))
    scanner.advance(scanner.position + 1)


class _Scanner:
    """Reads JSON values from a file through a buffer, and counts lines."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._name = file, str(path)
        self.buffer, self.position, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._name}:{self._line}"

    def advance(self, position: int) -> None:
        self._line += self.buffer.count("\n", self.position, position)
        self.position = position

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Advance past `pattern` if it matches here, and return the match."""
        if match := pattern.match(self.buffer, self.position):
            self.advance(match.end())
        return match

    def peek(self) -> str:
        """Skip any gap, and return the next character, or "" at the end of the file."""
        self.take(_GAP)
        while self.position == len(self.buffer) and self._refill():
            self.take(_GAP)
        return self.buffer[self.position : self.position + 1]

    def value(self, place: str) -> Any:
        """Decode the next value, and advance past it."""
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
            except RecursionError:
                raise InputError(f"{place}: nested too deeply to be a row. Flatten it.") from None
            except json.JSONDecodeError as error:
                # The buffer can end inside a string, an escape or a word such as `false`.
                may_be_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if may_be_cut_off and len(self.buffer) - self.position > MAX_ROW_CHARS:
                    raise too_long(place) from None
                if not (may_be_cut_off and self._refill()):
                    raise self._syntax_error(error, place) from None
            else:
                self.advance(end)
                return value

    def _refill(self) -> bool:
        """Read more of the file into the buffer. Return False at the end of the file."""
        # Doubling keeps the time linear when a row spans many chunks.
        buffered = len(self.buffer) - self.position
        more = self._file.read(max(_CHUNK, min(buffered, MAX_ROW_CHARS + 1 - buffered)))
        if more:
            self.buffer, self.position = self.buffer[self.position :] + more, 0
        return bool(more)

    def _syntax_error(self, error: json.JSONDecodeError, place: str) -> InputError:
        lines_below = self.buffer.count("\n", self.position, error.pos)
        where = f"line {self._line + lines_below}, column {error.colno}" if lines_below else f"column {error.colno}"
        advice = next(advice for starts, advice in _ADVICE if self.buffer.startswith(starts, error.pos))
        return InputError(f"{place}: not valid JSON at {where}: {error.msg.removesuffix(' at')}. {advice}")
