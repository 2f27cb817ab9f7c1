"""Streams the rows of a file, a folder or a Hub set, each with the place where the user will find it."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.data import shapes, turns
from podlaunch_payload.train.data.formats import files, hub
from podlaunch_payload.train.data.formats.base import Options, Record
from podlaunch_payload.train.data.shapes import Columns
from podlaunch_payload.train.data.turns import Row


@dataclass(frozen=True)
class Source:
    """`location` is an absolute path or a Hub id."""

    location: str
    columns: Columns = field(default_factory=dict)
    limit: int | None = None
    split: str = "train"
    subset: str | None = None
    revision: str | None = None
    sheet: str | None = None
    encoding: str | None = None


class Found(NamedTuple):
    place: str
    row: Row
    layout: Columns
    fields: dict[str, Any]


def is_local(location: str) -> bool:
    """Once a job is settled, a local path is absolute, and anything else names something on the Hub."""
    return location.startswith("/")


def read(source: Source, token: str | None = None, only_the_start: bool = False) -> Iterator[Found]:
    """`only_the_start` says that the caller may stop early, so that a Hub set is streamed and not downloaded."""
    # Rows may leave an optional field out, so a misspelt name shows only at the end.
    unseen, fields = dict(source.columns), None
    layout: Columns = {}
    first_uses: dict[tuple[str, str], str] = {}
    for place, fields in itertools.islice(_records(source, token, only_the_start), source.limit):
        try:
            if not isinstance(fields, dict):
                raise InputError(f'a row must be a JSON object, found {fields!r:.60}. Write it as {{"text": ...}}.')
            layout = shapes.recognise(fields, source.columns, layout)
            row = turns.row_of(fields, layout)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        _check_one_use(layout, place, first_uses)
        if unseen:
            unseen = {part: name for part, name in unseen.items() if part not in layout and name not in fields}
        yield Found(place, row, layout, fields)
    if fields is None:
        raise InputError(f"{source.location} has no rows. Add some; a table needs a header row above them.")
    for part, name in unseen.items():
        raise InputError(f"{source.location}: no row has a field '{name}' for columns.{part}. {nearest(name, fields)}")


def count(source: Source) -> int:
    return sum(1 for _ in read(source))


def held_out(share: float, total: int) -> int:
    """How many rows `eval` sets aside: a fraction of them, or that many."""
    return max(1, round(share * total)) if share < 1 else int(share)


def local_files(source: Source) -> list[Path]:
    path = Path(source.location)
    return files.of_split(path / (source.subset or ""), source.split) if path.is_dir() else [path]


def _check_one_use(layout: Columns, place: str, first_uses: dict[tuple[str, str], str]) -> None:
    """`input` is the prompt of a row with no other, which must not hide that an Alpaca row lacks its instruction."""
    for part, name in layout.items():
        first_uses.setdefault((part, name), place)
        if (lacking := first_uses.get(("prompt", name))) and (whole := first_uses.get(("context", name))):
            raise InputError(
                f"{lacking}: has '{name}' but no instruction, unlike {whole}. Add the instruction, or remove the row."
            )


def _records(source: Source, token: str | None, only_the_start: bool) -> Iterator[Record]:
    options = Options(functools.partial(shapes.is_header, columns=source.columns), source.encoding, source.sheet)
    if is_local(source.location):
        for path in local_files(source):
            yield from files.read(path, options)
    else:
        name = hub.HubSet(source.location, source.split, source.subset, source.revision, token)
        yield from hub.read(name, options, only_the_start or source.limit is not None, is_a_check=only_the_start)
