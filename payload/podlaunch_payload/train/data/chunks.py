"""Splits a source's records into chunks, and tokenizes each one by itself, so that any process can do any chunk."""

import array
import functools
import gzip
import hashlib
import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import examples, rows
from podlaunch_payload.train.data.examples import Example, Tally
from podlaunch_payload.train.data.formats.base import Record

CHUNK_BYTES = 400_000
# How many of a source's first rows are kept whole, for `launch data` to show.
SAMPLE_ROWS = 5


@dataclass
class Chunk:
    """Consecutive records. Another process gets only `pickled`, which lacks any record that cannot be pickled."""

    first_row: int
    records: list[Record] = field(default_factory=list)
    pickled: list[bytes] = field(default_factory=list)
    size: int = 0
    # The error that reading met after these records. It is raised once they have shown no earlier one.
    error: Exception | None = None

    def __getstate__(self) -> tuple[int, list[bytes]]:
        return self.first_row, self.pickled if len(self.pickled) == len(self.records) else []

    def __setstate__(self, state: tuple[int, list[bytes]]) -> None:
        self.first_row, self.records = state[0], [Record(*pickle.loads(record)) for record in state[1]]


@dataclass
class Part:
    """A tokenized chunk. Its usable rows are in `batch`, `digests` and `places`, which join by concatenation."""

    parser: rows.Parser
    tally: Tally
    samples: dict[int, Example]  # by the row's index in the source: the first rows, and the first that is left out
    chat_template: Any
    schema: bytes  # this and `batch` are messages of Arrow's stream format
    batch: bytes
    digests: bytes
    places: bytes  # a line of JSON, compressed with gzip


def split(records: Iterator[Record]) -> Iterator[Chunk]:
    """Yield chunks of about equal size. They depend on the records alone, so every host makes the same ones."""
    chunk = Chunk(0)
    try:
        for record in records:
            chunk.records.append(record)
            try:
                chunk.pickled.append(pickle.dumps(tuple(record)))
                chunk.size += len(chunk.pickled[-1])
            except Exception:  # a value that is nested too deeply, or an object from a Hub set
                chunk.size += CHUNK_BYTES // 100
            if chunk.size >= CHUNK_BYTES:
                yield chunk
                chunk = Chunk(chunk.first_row + len(chunk.records))
    except (InputError, ConnectionError) as error:
        chunk.error = error
    yield chunk


class ChunkTokenizer:
    """Tokenizes the chunks of one source. It is pickled for each worker."""

    def __init__(self, source: rows.Source, tokenizer: Any, max_length: int | None, args: Mapping[str, Any]) -> None:
        self._source, self._tokenizer, self._max_length, self._args = source, tokenizer, max_length, args

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_maker"}

    def __call__(self, chunk: Chunk) -> Part | None:
        """Tokenize a chunk as if no rows came before it. Return None if that fails, since those rows may explain it."""
        try:
            return self.tokenize(chunk, rows.Parser(self._source)) if chunk.records else None
        except InputError:
            return None

    def tokenize(self, chunk: Chunk, parser: rows.Parser) -> Part:
        """Tokenize a chunk. Raise InputError at the first row that is refused."""
        tally, samples, usable = Tally(max_tokens_warnings=None), {}, []
        for index, record in enumerate(chunk.records, chunk.first_row):
            example = self._maker.example(parser.parse(record), tally)
            if is_usable := example.is_usable:
                usable.append(example)
            if index < SAMPLE_ROWS or (not is_usable and tally.rows - tally.usable_rows == 1):
                samples[index] = Example(example.place, example.sequences, {}, example.needs_answer)
        places = json.dumps([example.place for example in usable]).encode() + b"\n"
        return Part(
            parser,
            tally,
            samples,
            self._tokenizer.chat_template,
            *_arrow_messages(usable),
            digests=b"".join(map(_digest, usable)),
            places=gzip.compress(places, compresslevel=1, mtime=0),
        )

    @functools.cached_property
    def _maker(self) -> examples.Maker:
        return examples.Maker(self._source, self._tokenizer, self._max_length, self._args)


def _digest(example: Example) -> bytes:
    ids = b"\xff\xff\xff\xff".join(array.array("I", sequence.input_ids).tobytes() for sequence in example.sequences)
    return hashlib.blake2b(ids, digest_size=8).digest()


def _arrow_messages(usable: Sequence[Example]) -> tuple[bytes, bytes]:
    """Return the schema and the record batch of some rows."""
    import pyarrow

    if not usable:
        return b"", b""
    columns = {name: _column([example.columns[name] for example in usable]) for name in usable[0].columns}
    batch = pyarrow.RecordBatch.from_arrays(list(columns.values()), list(columns))
    return batch.schema.serialize().to_pybytes(), batch.serialize().to_pybytes()


def _column(values: list[Any]) -> Any:
    import pyarrow

    if not isinstance(values[0], list):
        return pyarrow.array(values)
    # `pyarrow.array` is slower at this, and imports pandas.
    numbers, offsets = array.array("i"), array.array("i", [0])
    for value in values:
        numbers.fromlist(value)
        offsets.append(len(numbers))
    flat = pyarrow.Array.from_buffers(pyarrow.int32(), len(numbers), [None, pyarrow.py_buffer(numbers)])
    buffers = [None, pyarrow.py_buffer(offsets)]
    return pyarrow.Array.from_buffers(pyarrow.list_(pyarrow.int32()), len(values), buffers, children=[flat])
