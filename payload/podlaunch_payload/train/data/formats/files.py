"""The table of file formats. A file's extension chooses its reader."""

from collections.abc import Callable, Iterator
from pathlib import Path

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.formats import columnar, delimited, jsonfile, plain, workbook
from podlaunch_payload.train.data.formats.base import Options, Record

Reader = Callable[[Path, Options], Iterator[Record]]

_TEXT_READERS: dict[str, Reader] = {
    ".jsonl": jsonfile.read,
    ".ndjson": jsonfile.read,
    ".json": jsonfile.read,
    ".csv": delimited.read,
    ".tsv": delimited.read,
    ".txt": plain.read,
}
READERS: dict[str, Reader] = {
    **_TEXT_READERS,
    **{f"{suffix}.gz": reader for suffix, reader in _TEXT_READERS.items()},
    ".xlsx": workbook.read,
    ".xlsm": workbook.read,
    ".parquet": columnar.read,
    ".arrow": columnar.read,
}
READABLE = ".jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt"


def reader_of(name: str) -> Reader | None:
    return next((reader for suffix, reader in READERS.items() if name.lower().endswith(suffix)), None)


def is_text(name: str) -> bool:
    return reader_of(name) in _TEXT_READERS.values()


def is_workbook(name: str) -> bool:
    return reader_of(name) is workbook.read


def read(path: Path, options: Options) -> Iterator[Record]:
    if not (reader := reader_of(path.name)):
        raise InputError(f"{path}: this kind of file is not read. Save it as {READABLE}.")
    return reader(path, options)
