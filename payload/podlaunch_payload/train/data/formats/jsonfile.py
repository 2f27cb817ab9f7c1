"""JSON Lines, a JSON array, objects one after another, or an array under a key such as "data".

Rows are cut from a sliding buffer by the standard decoder, since streaming parsers lose line numbers and `1.10`.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.columns import part_named
from podlaunch_payload.train.data.formats.base import LONGEST_ROW, Options, Record, Unreadable, open_data, too_long


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object. Of a key that is given twice, the standard decoder would keep the last value alone."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value != fields[key]:
                fields[key] = Unreadable("this key is given twice, with different values. Keep one.")
    return fields


# Numbers are text to the model. NaN is how pandas writes an empty cell.
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_object)

_CHUNK = 1 << 20
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_STRING = r'"(?:[^"\\]|\\.)*+"'
_PLAIN_PAIR = rf"{_STRING}\s*:\s*(?:{_STRING}|[\w.+-]+|\{{[^{{}}\[\]]*\}})"
_WRAPPER = re.compile(
    rf'\{{\s*((?:{_PLAIN_PAIR}\s*,\s*)*+)"(data|rows|records|examples|items|train)"\s*:\s*(?=\[\s*\{{)', re.IGNORECASE
)
_WRAPPER_END = re.compile(rf"(?:{_PLAIN_PAIR}[\s,]*)*+\}}")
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
        if scanner.peek() == "{" and (opening := _enters_wrapper(scanner, options)):
            _report_keys(opening[1], path, options)
            yield from _array(scanner)
            if not (scanner.peek() and (closing := scanner.take(_WRAPPER_END))) or scanner.peek():
                raise InputError(f"{scanner.place}: expected the file to end after its list of rows. Keep one list.")
            _report_keys(closing[0], path, options)
        while start := scanner.peek():
            if start == "[":
                yield from _array(scanner)
            else:
                yield Record(scanner.place, scanner.value(scanner.place))


def _enters_wrapper(scanner: "_Scanner", options: Options) -> re.Match[str] | None:
    found = _WRAPPER.match(scanner.buffer, scanner.position)
    if not found or options.is_header([found[2], *re.findall(r'"([^"]*)"\s*:', found[1])]):
        return None
    try:
        whole = DECODER.raw_decode(scanner.buffer, scanner.position)[0]
    except (ValueError, RecursionError):
        whole = {}
    return None if options.is_header(list(whole)) else scanner.take(_WRAPPER)


def _report_keys(pairs: str, path: Path, options: Options) -> None:
    """Tells of the keys that stand beside a file's list of rows."""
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
        if found := pattern.match(self.buffer, self.position):
            self.advance(found.end())
        return found

    def peek(self) -> str:
        """The first character of what comes next, or nothing at the end of the file."""
        self.take(_GAP)
        while self.position == len(self.buffer) and self._refill():
            self.take(_GAP)
        return self.buffer[self.position : self.position + 1]

    def value(self, place: str) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
            except RecursionError:
                raise InputError(f"{place}: nested too deeply to be a row. Flatten it.") from None
            except json.JSONDecodeError as error:
                # The buffer can end inside a string, an escape or a word such as `false`.
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if may_go_on and len(self.buffer) - self.position > LONGEST_ROW:
                    raise too_long(place) from None
                if not (may_go_on and self._refill()):
                    raise self._explain(error, place) from None
            else:
                self.advance(end)
                return value

    def _refill(self) -> bool:
        # Doubling keeps the time linear when a row spans many chunks.
        held = len(self.buffer) - self.position
        more = self._file.read(max(_CHUNK, min(held, LONGEST_ROW + 1 - held)))
        if more:
            self.buffer, self.position = self.buffer[self.position :] + more, 0
        return bool(more)

    def _explain(self, error: json.JSONDecodeError, place: str) -> InputError:
        below = self.buffer.count("\n", self.position, error.pos)
        where = f"line {self._line + below}, column {error.colno}" if below else f"column {error.colno}"
        advice = next(advice for signs, advice in _ADVICE if self.buffer.startswith(signs, error.pos))
        return InputError(f"{place}: not valid JSON at {where}: {error.msg.removesuffix(' at')}. {advice}")
