"""Streams the parsed rows of a file, a folder or a Hub data set, each with the place where the user finds it."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.locations import is_url
from podlaunch_payload.train import objectives
from podlaunch_payload.train.data import globs
from podlaunch_payload.train.data.columns import Columns
from podlaunch_payload.train.data.formats import files, folders, hub
from podlaunch_payload.train.data.formats.base import Options, Record
from podlaunch_payload.train.data.unused import IgnoreList, Unused
from podlaunch_payload.train.objectives.base import Objective, ParseContext

HUB_ROWS_CHECKED = 1000
# The results of `check`, by the source and the versions of its files.
_checked: dict[str, Unused] = {}


@dataclass(frozen=True)
class Source:
    """One set of rows, and how to read it. Most fields are the keys of `train.data`.

    `location` is an absolute path or glob, or a Hub id. `also_read` is the other split or path that the same job reads,
    so that it is not reported as skipped.
    """

    location: str
    columns: Columns = field(default_factory=dict)
    limit: int | None = None
    split: str = "train"
    subset: str | None = None
    revision: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    ignore: tuple[str, ...] = ()
    strict: bool = True
    also_read: str | None = None
    is_evaluation: bool = False
    objective: Objective = objectives.OBJECTIVES[objectives.DEFAULT]


class LocatedRow(NamedTuple):
    place: str
    row: Any  # as the objective has parsed it
    layout: Columns


def is_local(location: str) -> bool:
    """Return whether a location is a path on this machine. In a validated job, every such path is absolute."""
    return location.startswith("/")


def read(
    source: Source, token: str | None = None, may_stop_early: bool = False, unused: Unused | None = None
) -> Iterator[LocatedRow]:
    """Yield the rows, and record in `unused` everything else that the data holds.

    `may_stop_early` says that the caller may not read to the end, so a Hub data set is streamed and not downloaded.
    """
    unused = Unused() if unused is None else unused
    context = ParseContext(source.columns, IgnoreList(source.ignore), source.strict, unused)
    # Any row may omit an optional field, so a misspelt name under `columns` is certain only after the last row.
    unseen, fields = dict(source.columns), None
    first_uses: dict[tuple[str, str], str] = {}
    for place, fields in itertools.islice(_records(source, token, may_stop_early, unused), source.limit):
        try:
            if not isinstance(fields, dict):
                raise InputError(f'a row must be a JSON object, found {fields!r:.60}. Write it as {{"text": ...}}.')
            row, layout = objectives.parse_row(source.objective, place, context.ignore.without(fields), context)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        unused.rows += 1
        context.previous_layout = layout
        _check_consistent_use(layout, place, first_uses)
        if unseen:
            unseen = {part: name for part, name in unseen.items() if part not in layout and name not in fields}
        yield LocatedRow(place, row, layout)
    if fields is None:
        raise InputError(f"{source.location} has no rows. Add some; a table needs a header row above them.")
    for part, name in unseen.items():
        raise InputError(f"{source.location}: no row has a field '{name}' for columns.{part}. {nearest(name, fields)}")
    if not source.is_evaluation:
        for name in context.ignore.unmatched():
            unused.note(f"'{name}' under train.data.ignore, which matches no unread value")


def count(source: Source) -> int:
    return sum(1 for _ in read(source))


def check(source: Source, token: str | None = None) -> Unused:
    """Parse all local rows, or the first rows of a Hub data set, and return what is unused. Nothing is tokenized.

    Loading a job and checking it before a run both call this, so the result is cached while the files are unchanged.
    """
    unused = Unused()
    if not is_local(source.location):
        collections.deque(itertools.islice(read(source, token, True, unused), HUB_ROWS_CHECKED), maxlen=0)
        return unused
    selection = _selection(source)
    key = repr((source, selection, [_version_of(path) for path in selection.chosen]))
    if key not in _checked:
        collections.deque(read(source, unused=unused), maxlen=0)
        _checked[key] = unused
    return _checked[key]


def held_out(share: float, total: int) -> int:
    """Return how many of `total` rows `train.data.eval` holds out. `share` is a fraction, or else a number of rows."""
    return max(1, round(share * total)) if share < 1 else int(share)


def local_files(source: Source) -> list[Path]:
    return _selection(source).chosen


def _version_of(path: Path) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError):  # reading the file gives the better error
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _selection(source: Source) -> folders.Selection:
    if glob := globs.of_path(source.location):
        return globs.select(glob)
    path = Path(source.location)
    return folders.select(path / (source.subset or ""), source.split) if path.is_dir() else folders.Selection([path])


def _check_consistent_use(layout: Columns, place: str, first_uses: dict[tuple[str, str], str]) -> None:
    """Raise InputError if one field is the prompt in some rows and the context in others.

    `input` is read as the prompt of a row that has no other. Without this check, that would hide an Alpaca row whose
    instruction is missing. `first_uses` maps each part and field to the first row that used the field so.
    """
    for part, name in layout.items():
        first_uses.setdefault((part, name), place)
        as_prompt, as_context = first_uses.get(("prompt", name)), first_uses.get(("context", name))
        if as_prompt and as_context:
            raise InputError(
                f"{as_prompt}: has '{name}' but no instruction, unlike {as_context}. "
                "Add the instruction, or remove the row."
            )


def _records(source: Source, token: str | None, may_stop_early: bool, unused: Unused) -> Iterator[Record]:
    is_header = functools.partial(source.objective.is_header, columns=source.columns)
    options = Options(is_header, unused.note, unused.warn, source.encoding, source.sheet)
    if not is_local(source.location):
        hub_set = hub.HubSet(
            source.location, source.split, source.subset, source.revision, token, source.also_read or ""
        )
        yield from hub.read(hub_set, options, may_stop_early or source.limit is not None, is_check=may_stop_early)
        return
    selection = _selection(source)
    _report_files(source, selection, unused)
    for path in selection.chosen:
        unused.files.append(str(path))
        records = files.read(path, options)
        if first := next(records, None):
            yield first
            yield from records
        else:
            unused.warn(f"{path} has no rows. Add some; a table needs a header row above them")


def _report_files(source: Source, selection: folders.Selection, unused: Unused) -> None:
    """Record the files that neither training nor evaluation reads, and warn of those that both read."""
    if source.is_evaluation and source.also_read:
        return  # the same folder has been reported for training
    evaluated = _evaluated_files(source)
    # On a host, the evaluation files are stored outside the folder that they came from, so paths cannot be compared.
    evaluated_ids = {_name_and_size(path) for path in evaluated}
    for path, reason in selection.skipped.items():
        if not evaluated_ids or _name_and_size(path) not in evaluated_ids:
            unused.skipped_files[str(path)] = reason
    for path in selection.others:
        unused.note(str(path).removeprefix(f"{source.location}/"))
    for path in sorted(set(evaluated).intersection(selection.chosen)):
        unused.warn(f"{path} is read for both training and evaluation. Give train.data.eval rows of its own")
    if source.sheet and not any(files.is_workbook(path.name) for path in selection.chosen):
        unused.warn(f"train.data.sheet has no effect, since no workbook of {source.location} is read. Remove it")
    has_text = any(files.is_text(path.name) for path in selection.chosen + evaluated)
    if source.encoding and not has_text and not source.is_evaluation:
        unused.warn(f"train.data.encoding has no effect, since no text file of {source.location} is read. Remove it")


def _evaluated_files(source: Source) -> list[Path]:
    if not source.also_read or is_url(source.also_read):
        return []
    is_path = is_local(source.also_read)
    return local_files(Source(source.also_read) if is_path else dataclasses.replace(source, split=source.also_read))


def _name_and_size(path: Path) -> tuple[str, int]:
    return path.name, path.stat().st_size
