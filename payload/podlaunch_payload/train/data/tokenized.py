"""Tokenizes one source into an Arrow file, once. The file is cached, and a host's ranks map it into memory."""

import array
import atexit
import contextlib
import dataclasses
import errno
import functools
import gzip
import hashlib
import importlib.metadata
import inspect
import itertools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlaunch_payload import records
from podlaunch_payload.agent.layout import own_attempt
from podlaunch_payload.agent.protocol import TokenizedCache
from podlaunch_payload.errors import Code, InputError
from podlaunch_payload.helper import change_detection, files
from podlaunch_payload.train.data import chunks, examples, rows, workers
from podlaunch_payload.train.data.cache import Cache, Entry, from_json, key_of, to_json
from podlaunch_payload.train.data.examples import Example, Tally
from podlaunch_payload.train.data.formats import hub
from podlaunch_payload.train.data.unused import Unused

_ROWS, _DIGESTS, _PLACES = "rows.arrow", "digests", "places.gz"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"  # in Arrow's stream format
# About as much data as one core tokenizes while a worker starts.
_BYTES_PER_WORKER = 4_000_000
# The settings that say where a tokenizer was loaded from, and not what it does.
_LOADING_SETTINGS = ("name_or_path", "is_local", "local_files_only", "token", "revision", "_commit_hash")
# A rank needs its entries until it exits, since `datasets` opens their files again in other processes.
_trained_on: list[Entry] = []


@dataclass(frozen=True)
class Tokenized:
    """A tokenized source.

    `shown` has the first rows that the caller asked for, and the first row that is left out. `was_cached` says that
    this call did not have to tokenize the source.
    """

    tally: Tally
    shown: list[Example]
    was_cached: bool
    _entry: Entry

    @property
    def path(self) -> Path:
        """The Arrow file with the usable rows, in their order."""
        return self._entry.folder / _ROWS

    def dataset(self) -> Any:
        import datasets

        _trained_on.append(self._entry)
        # `datasets` writes what trl derives from a file beside that file, and must not do so in the cache.
        link = _own_folder() / f"{self._entry.folder.name}.arrow"
        with contextlib.suppress(FileExistsError):
            link.symlink_to(self.path)
        return datasets.Dataset.from_file(str(link))

    def digests(self) -> Iterator[int]:
        """Yield a 64-bit hash of each usable row's token ids. Equal rows have equal hashes, in any source."""
        with (self._entry.folder / _DIGESTS).open("rb") as file:
            while block := file.read(1 << 16):
                yield from array.array("Q", block)

    def place(self, index: int) -> str:
        """Return where the user finds the usable row with this index."""
        with gzip.open(self._entry.folder / _PLACES) as lines:
            places = itertools.chain.from_iterable(map(json.loads, lines))
            return str(self._entry.with_new_paths(next(itertools.islice(places, int(index), None))))


@dataclass
class _Summary:
    """What an entry holds beside its files."""

    tally: Tally
    samples: dict[int, Example]
    chat_template: Any


def of(
    source: rows.Source,
    tokenizer: Any,
    max_length: int | None,
    args: Mapping[str, Any],
    *,
    cache: Path | None = None,
    show: int = 0,
    progress: Callable[[int], None] = lambda _: None,
) -> Tokenized:
    """Return a source's tokenized rows. Afterwards, the tokenizer has the chat template that they were made with.

    `args` are the job's trainer arguments. `cache` is the launcher's folder for such files; a rank gives none.
    `progress` is called now and then with the number of rows so far.
    """
    request = _Request(source, tokenizer, max_length, args, cache)
    try:
        entry = request.cache.find_or_make(request.key, request.paths, functools.partial(request.write, progress))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        advice = "Free some space there" + (", or set LAUNCH_CACHE to another disk." if cache else ".")
        failure = InputError(f"{request.cache.root} has no room for the tokens of {source.location}. {advice}")
        failure.code = Code.DISK_FULL
        raise failure from None
    found = request.result(entry, show)
    if not cache and own_attempt() and not found.was_cached:
        print(f"Tokenized {found.tally.rows:,} rows of {Path(source.location).name}", flush=True)
    return found


def cached(
    source: rows.Source, tokenizer: Any, max_length: int | None, args: Mapping[str, Any], cache: Path, token: str | None
) -> Tokenized | None:
    """Return what `of` would, or None if the source would have to be tokenized. `token` is the Hub's token."""
    request = _Request(source, tokenizer, max_length, args, cache, token)
    entry = request.cache.find(request.key, request.paths)
    return request.result(entry, show=0) if entry else None


class _Request:
    """One source, with everything that decides its tokens."""

    def __init__(
        self,
        source: rows.Source,
        tokenizer: Any,
        max_length: int | None,
        args: Mapping[str, Any],
        cache: Path | None,
        token: str | None = None,
    ) -> None:
        attempt = None if cache else own_attempt()
        setup = records.load_if_present(TokenizedCache, attempt.tokenized_cache) if attempt else None
        self.cache = Cache(_if_writable(Path(setup.folder) if setup else cache) or _own_folder())
        self._attempt, self._tokenizer, self._max_length, self._was_cached = attempt, tokenizer, max_length, True
        # The encoder gets no argument that the key lacks. The template's file has become a part of the tokenizer.
        names = sorted({*source.objective.token_arguments} - {"chat_template_path"})
        self._args = {name: args[name] for name in names if name in args}
        is_local = rows.is_local(source.location)
        self.paths = rows.local_files(source) if is_local else []
        self._stamps = [change_detection.at(str(path)) for path in self.paths]
        if is_local:
            self._content = rows.content_key(source, self.cache)
        else:
            pinned = setup.commits.get(hub.name_at(source.location, source.revision)) if setup else None
            commit = pinned or hub.commit_of(source.location, source.revision, token)
            source = dataclasses.replace(source, revision=commit or source.revision)
            self._content = commit and key_of(source, rows.code_version(source.objective), _version("datasets"))
        self._source = source
        # Data of unknown content is shared only among the ranks of one attempt.
        content = self._content or (source, attempt or uuid.uuid4())
        self.key = key_of(content, _fingerprint(tokenizer), max_length, self._args)

    def write(self, progress: Callable[[int], None], folder: Path) -> Any:
        """Tokenize the source into the files of an entry, and return the entry's content."""
        self._was_cached = False
        summary = _Summary(Tally(), {}, self._tokenizer.chat_template)
        first_template, schema, tally = summary.chat_template, b"", summary.tally
        with contextlib.ExitStack() as stack:
            arrow, digests, places = (stack.enter_context((folder / n).open("wb")) for n in (_ROWS, _DIGESTS, _PLACES))
            for part in stack.enter_context(contextlib.closing(self._parts(folder / "work", tally.unused))):
                if part.schema and not schema:
                    arrow.write(schema := part.schema)
                assert part.schema in (schema, b""), "an objective's columns must have one type in all rows"
                arrow.write(part.batch)
                digests.write(part.digests)
                places.write(part.places)
                for index, example in part.samples.items():
                    if index < chunks.SAMPLE_ROWS or tally.rows == tally.usable_rows:
                        summary.samples[index] = example
                if part.chat_template != first_template:
                    summary.chat_template = part.chat_template
                tally.update(part.tally)
                progress(tally.rows)
            arrow.write(_END_OF_STREAM)
        examples.check_any_usable(self._source, tally, self._max_length)
        for path, stamp in zip(self.paths, self._stamps, strict=True):
            # A new hard link changes the stamp but not the content.
            if change_detection.at(str(path)) != stamp and rows.content_key(self._source, self.cache) != self._content:
                raise InputError(f"{path} changed while it was being read. Wait until it is written, and try again.")
        return to_json(summary)

    def _parts(self, folder: Path, unused: Unused) -> Generator[chunks.Part, None, None]:
        """Yield the tokenized chunks in order, and raise the error that reading row by row would meet first."""
        source, parser = self._source, rows.Parser(self._source)
        tokenizer = chunks.ChunkTokenizer(source, self._tokenizer, self._max_length, self._args)
        with workers.Pool(tokenizer, folder, workers.spare_cores()) as pool:
            if not source.limit:
                pool.start(sum(stamp[2] for stamp in self._stamps if stamp) // _BYTES_PER_WORKER)
            for chunk, alone in pool.map(chunks.split(rows.records(source, unused))):
                if chunk.records:
                    parser.following().parse(chunk.records[0])  # the row before it may be what shows it to be damaged
                    fits = alone and parser.agrees_with(alone.parser)
                    part = alone if fits else tokenizer.tokenize(chunk, parser.following())
                    parser.update(part.parser)
                    yield part
                if chunk.error:
                    raise chunk.error
        parser.finish()
        unused.update(parser.unused)

    def result(self, entry: Entry, show: int) -> Tokenized:
        summary, source = from_json(_Summary, entry.content), self._source
        self._tokenizer.chat_template = summary.chat_template
        if self._attempt and self._content:
            files.write_atomically(self._attempt.tokenized_used / self.key, b"", durable=False)
        elif self.paths and self._content:
            rows.remember_check(source, self.cache, self._content, summary.tally.unused)
        summary.tally.unused = rows.with_file_reports(source, summary.tally.unused)
        samples = summary.samples
        if show > chunks.SAMPLE_ROWS:
            stream = examples.stream(source, self._tokenizer, self._max_length, Tally(), args=self._args)
            samples |= enumerate(itertools.islice(stream, show))
        left_out = min((index for index, example in samples.items() if not example.is_usable), default=None)
        shown = [samples[index] for index in sorted(samples) if index < show or (show and index == left_out)]
        return Tokenized(summary.tally, shown, self._was_cached, entry)


def _if_writable(folder: Path | None) -> Path | None:
    if folder:
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder if folder and os.access(folder, os.W_OK) else None


def _own_folder() -> Path:
    """Return a folder that is deleted when the attempt ends, or outside a run when this process does."""
    if attempt := own_attempt():
        attempt.rows.mkdir(exist_ok=True)
        return attempt.rows
    return _temporary_folder()


@functools.cache
def _temporary_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="podlaunch-rows-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _fingerprint(tokenizer: Any) -> str:
    """Return a hash of all that decides a tokenizer's output. It does not depend on where the tokenizer came from."""
    tokenizer("")  # any call turns off the backend's saved truncation, and a cached run must save the same tokenizer
    code = [
        files.sha256_of(inspect.getfile(kind))
        for kind in type(tokenizer).__mro__
        if kind.__module__.startswith("transformers_modules")  # the model's own code
    ]
    settings = {
        name: value
        for name, value in sorted(tokenizer.init_kwargs.items())
        if isinstance(value, bool | int | str) and name not in _LOADING_SETTINGS and not name.endswith("_file")
    }
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        vocabulary = [hashlib.sha256(backend.to_str().encode()).hexdigest()]
    else:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_vocabulary(folder)
            vocabulary = [entry.sha256 for entry in files.describe(Path(folder))]
    return key_of(
        type(tokenizer).__name__,
        code,
        settings if code or not backend else (tokenizer.split_special_tokens, tokenizer.clean_up_tokenization_spaces),
        vocabulary,
        sorted(tokenizer.added_tokens_decoder.items()),
        sorted(tokenizer.special_tokens_map.items()),
        sorted(templates.items()) if isinstance(templates := tokenizer.chat_template, dict) else templates,
        [_version(name) for name in ("transformers", "tokenizers", "jinja2")],
    )


_version = functools.cache(importlib.metadata.version)
