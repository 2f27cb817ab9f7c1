"""Reads Parquet files, and the Arrow files that `datasets` saves."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.formats.base import Options, Record

_BATCH_ROWS = 64


def read(path: Path, _options: Options) -> Iterator[Record]:
    import pyarrow

    number = 0
    try:
        for batch in _batches(path):
            for fields in batch.to_pylist():
                number += 1
                yield Record(f"{path}: row {number}", fields)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        place = f"{path}, after row {number}," if number else str(path)
        raise InputError(f"{place} cannot be read: {str(error).rstrip('.')}. Copy or export it again.") from error


def _batches(path: Path) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    with pyarrow.OSFile(str(path)) as file:
        if path.suffix.lower() == ".arrow":
            yield from pyarrow.ipc.open_stream(file)
        else:
            # Without these options, a whole row group is read at once, and that may be the whole file.
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from reader.iter_batches(_BATCH_ROWS, use_threads=False)
