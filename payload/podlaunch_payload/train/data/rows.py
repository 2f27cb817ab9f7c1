"""Streams the parsed rows of a file, a folder or a Hub data set, each with the place where the user finds it."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from podlaunch_payload import text
from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.helper import change_detection
from podlaunch_payload.locations import is_url
from podlaunch_payload.train import objectives
from podlaunch_payload.train.data import globs, turns
from podlaunch_payload.train.data.cache import Cache, from_json, key_of, to_json
from podlaunch_payload.train.data.columns import Columns
from podlaunch_payload.train.data.formats import files, folders, hub
from podlaunch_payload.train.data.formats.base import Options, Record
from podlaunch_payload.train.data.unused import IgnoreList, Unused
from podlaunch_payload.train.objectives.base import Objective, ParseContext

HUB_ROWS_CHECKED = 1000
# Less data than this is parsed in about the time that the cache takes.
_CHECKS_CACHED_FROM_BYTES = 1_000_000
# Hashing this much of a file takes about as long as reading one row.
_BYTES_HASHED_PER_ROW = 50_000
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


class Parser:
    """Parses a source's records in order, and keeps what has to be known of the rows so far."""

    def __init__(self, source: Source, unused: Unused | None = None) -> None:
        self._source = source
        self.unused = Unused() if unused is None else unused
        self._context = ParseContext(source.columns, IgnoreList(source.ignore), source.strict, self.unused)
        # Any row may omit an optional field, so a misspelt name under `columns` is certain only after the last row.
        self._unseen = dict(source.columns)
        self._last_names: list[str] | None = None
        # For each part and field, the first row that used the field so.
        self._first_uses: dict[tuple[str, str], str] = {}

    def parse(self, record: Record) -> LocatedRow:
        (place, fields), context = record, self._context
        try:
            if not isinstance(fields, dict):
                raise InputError(f'a row must be a JSON object, found {fields!r:.60}. Write it as {{"text": ...}}.')
            row, layout = objectives.parse_row(self._source.objective, place, context.ignore.without(fields), context)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        for sequence in self._source.objective.sequences(row):
            self.unused.note_needs(turns.needs_of(sequence), self.unused.rows)
        self.unused.rows += 1
        self._last_names = list(fields)
        if layout != context.previous_layout:
            context.previous_layout = layout
            self._first_uses = dict.fromkeys(layout.items(), place) | self._first_uses
            if problem := _inconsistent_use(self._first_uses):
                raise InputError(problem)
        if unseen := self._unseen:
            self._unseen = {part: name for part, name in unseen.items() if part not in layout and name not in fields}
        return LocatedRow(place, row, layout)

    def following(self) -> "Parser":
        """Return a parser for the next rows, which knows of the rows so far but counts only its own."""
        parser = Parser(self._source)
        parser._context.previous_layout, parser._first_uses = self._context.previous_layout, self._first_uses
        return parser

    def agrees_with(self, later: "Parser") -> bool:
        """Return whether this parser would also have accepted the rows that another one has parsed."""
        return not _inconsistent_use(later._first_uses | self._first_uses)

    def update(self, later: "Parser") -> None:
        """Take in the next rows, which another parser has parsed."""
        self.unused.update(later.unused)
        self._context.ignore.update(later._context.ignore)
        self._context.previous_layout, self._last_names = later._context.previous_layout, later._last_names
        self._first_uses = later._first_uses | self._first_uses
        self._unseen = {part: name for part, name in self._unseen.items() if part in later._unseen}

    def finish(self) -> None:
        """Raise or record what is certain only after the last row."""
        location = self._source.location
        if self._last_names is None:
            raise InputError(f"{location} has no rows. Add some; a table needs a header row above them.")
        for part, name in self._unseen.items():
            advice = nearest(name, self._last_names)
            raise InputError(f"{location}: no row has a field '{name}' for columns.{part}. {advice}")
        if not self._source.is_evaluation:
            for name in self._context.ignore.unmatched():
                self.unused.note(f"'{name}' under train.data.ignore, which matches no unread value")


def read(
    source: Source, token: str | None = None, may_stop_early: bool = False, unused: Unused | None = None
) -> Iterator[LocatedRow]:
    """Yield the rows, and record in `unused` everything else that the data holds.

    `may_stop_early` says that the caller may not read to the end, so a Hub data set is streamed and not downloaded.
    """
    parser = Parser(source, unused)
    parser.unused.update(with_file_reports(source, Unused()))
    yield from map(parser.parse, records(source, parser.unused, token, may_stop_early))
    parser.finish()


def records(source: Source, unused: Unused, token: str | None = None, may_stop_early: bool = False) -> Iterator[Record]:
    """Return the rows as they are stored, up to the limit, and record in `unused` what their files also hold."""
    return itertools.islice(_records(source, token, may_stop_early, unused), source.limit)


def with_file_reports(source: Source, of_content: Unused) -> Unused:
    """Return what is unused of a source: its other files, and then what `of_content` has for the files that are read.

    The first part depends on where the data lies and on what lies beside it, so it is never cached.
    """
    unused = Unused()
    if is_local(source.location):
        _report_files(source, _selection(source), unused)
    unused.update(of_content)
    return unused


def count(source: Source) -> int:
    return sum(1 for _ in read(source))


def check(source: Source, token: str | None = None, cache: Path | None = None) -> Unused:
    """Parse all local rows, or the first rows of a Hub data set, and return what is unused. Nothing is tokenized.

    Loading a job and checking it before a run both call this, so the result is kept while the files are unchanged.
    With `cache`, the launcher's folder for tokenized data, it is also kept for other processes.
    """
    if not is_local(source.location):
        unused = Unused()
        collections.deque(itertools.islice(read(source, token, True, unused), HUB_ROWS_CHECKED), maxlen=0)
        return unused
    paths = local_files(source)
    key = repr((source, paths, [change_detection.at(str(path)) for path in paths]))
    if key not in _checked:
        _checked[key] = _cached_check(source, Cache(cache)) if cache and _is_large(paths) else _check(source)
    return with_file_reports(source, _checked[key])


def remember_check(source: Source, cache: Cache, content: str, of_content: Unused) -> None:
    """Keep for `check` what tokenizing has found, since that has parsed every row. `content` is the `content_key`."""
    if _is_large(paths := local_files(source)):
        with contextlib.suppress(OSError):
            cache.find_or_make(content, paths, lambda _: to_json(of_content))


def content_key(source: Source, cache: Cache) -> str | None:
    """Return a hash of all that decides a local source's rows, wherever it lies. None if it cannot be read."""
    paths = local_files(source)
    settings = dataclasses.replace(source, location="", split="", subset=None, also_read=None)
    try:
        if source.limit and _size_of(paths) > source.limit * _BYTES_HASHED_PER_ROW:
            hashes = [_hash_of_records(source)]
        else:
            hashes = list(map(cache.hash_of, paths))
    except (OSError, InputError, RecursionError):  # parsing the rows gives the better error
        return None
    return key_of(settings, code_version(source.objective), [path.suffixes for path in paths], hashes)


def code_version(objective: Objective) -> str:
    """Return a hash of podlaunch's code that reads and tokenizes rows."""
    return _hash_of_code(inspect.getfile(type(objective)))


def held_out(share: float, total: int) -> int:
    """Return how many of `total` rows `train.data.eval` holds out. `share` is a fraction, or else a number of rows."""
    return max(1, round(share * total)) if share < 1 else int(share)


def local_files(source: Source) -> list[Path]:
    return _selection(source).chosen


@functools.cache
def _hash_of_code(objective_file: str) -> str:
    packages = (Path(__file__).parent, Path(objectives.__file__).parent)
    paths = [path for package in packages for path in sorted(package.rglob("*.py"))]
    digest = hashlib.sha256()
    for path in (*paths, Path(text.__file__), Path(objective_file)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _hash_of_records(source: Source) -> str:
    """Return a hash of the records within a source's limit, and of what reading them reports."""
    digest, unused = hashlib.sha256(), Unused()
    for place, fields in records(source, unused):
        digest.update(ascii((len(unused.files), place.removeprefix(unused.files[-1]), fields)).encode())
    reports = "\n".join(unused.warnings())
    for path in sorted(unused.files, key=len, reverse=True):
        reports = reports.replace(path, "")
    return key_of(digest.hexdigest(), reports)


def _check(source: Source) -> Unused:
    parser = Parser(source)
    collections.deque(map(parser.parse, records(source, parser.unused)), maxlen=0)
    parser.finish()
    return parser.unused


def _cached_check(source: Source, cache: Cache) -> Unused:
    if not (content := content_key(source, cache)):
        return _check(source)
    with contextlib.suppress(OSError):
        if entry := cache.find(content, local_files(source)):
            return from_json(Unused, entry.content)
    unused = _check(source)
    if content_key(source, cache) == content:  # else a file changed while it was read
        remember_check(source, cache, content, unused)
    return unused


def _is_large(paths: list[Path]) -> bool:
    return _size_of(paths) >= _CHECKS_CACHED_FROM_BYTES


def _size_of(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())


def _selection(source: Source) -> folders.Selection:
    if glob := globs.of_path(source.location):
        return globs.select(glob)
    path = Path(source.location)
    return folders.select(path / (source.subset or ""), source.split) if path.is_dir() else folders.Selection([path])


def _inconsistent_use(first_uses: dict[tuple[str, str], str]) -> str | None:
    """Return an error's message if other rows show that a row has lost its prompt.

    `input` is read as the prompt of a row that has no other, and a pair without a prompt as two whole texts. Without
    this check, that would hide an Alpaca row whose instruction is missing, or a pair whose prompt is.
    """
    for (part, name), as_prompt in first_uses.items():
        if part == "prompt" and (as_context := first_uses.get(("context", name))):
            return (
                f"{as_prompt}: has '{name}' but no instruction, unlike {as_context}. "
                "Add the instruction, or remove the row."
            )
        for (other_part, other_name), as_whole in first_uses.items() if part == "prompt" else ():
            if other_part == "text" and ("chosen", other_name) in first_uses:
                return f"{as_whole}: no field holds the prompt, unlike in {as_prompt}. Add '{name}', or remove the row."
    return None


def _records(source: Source, token: str | None, may_stop_early: bool, unused: Unused) -> Iterator[Record]:
    is_header = functools.partial(source.objective.is_header, columns=source.columns)
    options = Options(is_header, unused.note, unused.warn, source.encoding, source.sheet)
    if not is_local(source.location):
        hub_set = hub.HubSet(
            source.location, source.split, source.subset, source.revision, token, source.also_read or ""
        )
        yield from hub.read(hub_set, options, may_stop_early or source.limit is not None, is_check=may_stop_early)
        return
    for path in local_files(source):
        unused.files.append(str(path))
        in_file = files.read(path, options)
        if first := next(in_file, None):
            yield first
            yield from in_file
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
