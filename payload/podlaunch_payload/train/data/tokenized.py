"""Tokenizes one source into an Arrow file, which a host's ranks map into memory."""

import array
import atexit
import functools
import hashlib
import itertools
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlaunch_payload.agent.layout import own_attempt
from podlaunch_payload.helper import locks
from podlaunch_payload.train.data import examples, rows
from podlaunch_payload.train.data.examples import Example, Tally

_BATCH_TOKENS = 500_000


@dataclass(frozen=True)
class Tokenized:
    """A tokenized source. `path` is an Arrow file with the usable rows, in their order.

    `shown` has the first rows that the caller asked for, and the first row that is left out.
    """

    path: Path
    tally: Tally
    shown: list[Example]
    _index: list[tuple[str, int]]

    def dataset(self) -> Any:
        import datasets

        return datasets.Dataset.from_file(str(self.path))

    def digests(self) -> Iterator[int]:
        """Yield a 64-bit hash of each usable row's token ids. Equal rows have equal hashes, in any source."""
        return (digest for _, digest in self._index)

    def place(self, index: int) -> str:
        """Return where the user finds the usable row with this index."""
        return self._index[index][0]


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
    key = ascii((source, tokenizer.name_or_path, max_length, args, show))
    path = _folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.arrow"
    done = path.with_suffix(".pickle")
    with locks.holding(path.with_suffix(".lock")):
        if not done.exists():
            found = Tokenized(path, Tally(), [], [])
            stream = examples.stream(source, tokenizer, max_length, found.tally, args=args)
            _write(_usable(stream, found, show, progress), path)
            done.write_bytes(pickle.dumps((found, tokenizer.chat_template)))
        stored: tuple[Tokenized, Any] = pickle.loads(done.read_bytes())
    found, tokenizer.chat_template = stored
    return found


def _folder() -> Path:
    if attempt := own_attempt():
        attempt.rows.mkdir(exist_ok=True)
        return attempt.rows
    folder = Path(tempfile.mkdtemp(prefix="podlaunch-rows-"))
    atexit.register(functools.partial(shutil.rmtree, folder, ignore_errors=True))
    return folder


def _usable(
    stream: Iterator[Example], found: Tokenized, show: int, progress: Callable[[int], None]
) -> Iterator[Example]:
    tally = found.tally
    for example in stream:
        progress(tally.rows)
        if tally.rows <= show or (show and not example.is_usable and tally.rows - tally.usable_rows == 1):
            found.shown.append(example)
        if example.is_usable:
            ids = b"\xff\xff\xff\xff".join(array.array("i", part.input_ids).tobytes() for part in example.sequences)
            found._index.append((example.place, int.from_bytes(hashlib.blake2b(ids, digest_size=8).digest())))
            yield example


def _write(usable: Iterator[Example], path: Path) -> None:
    import pyarrow
    import pyarrow.ipc

    first = next(usable)  # the stream raises InputError if no row is usable
    schema = pyarrow.schema(
        {
            name: pyarrow.list_(pyarrow.int32()) if isinstance(value, list) else pyarrow.scalar(value).type
            for name, value in first.columns.items()
        }
    )
    batch, size = [], 0
    with pyarrow.ipc.new_stream(str(path), schema) as writer:
        for example in itertools.chain([first], usable):
            batch.append(example.columns)
            size += example.length
            if size >= _BATCH_TOKENS:
                writer.write(pyarrow.RecordBatch.from_pylist(batch, schema))
                batch, size = [], 0
        if batch:
            writer.write(pyarrow.RecordBatch.from_pylist(batch, schema))
