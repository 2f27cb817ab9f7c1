"""A folder of results that are named by the content they were made from. Any number of processes may share it.

An entry is a folder with some files, and a record that lists their hashes. It is made under another name and then
renamed. One that does not match its record is made again.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from podlaunch_payload.helper import change_detection, files, locks

T = TypeVar("T")

_RECORD, _IN_USE = "entry.json", ".in-use"
_KEY = re.compile(r"[0-9a-f]{32}")
_MAX_BYTES = 50 * 10**9
_SHARE_OF_ROOM = 0.25
_MAX_UNUSED_SECONDS = 30 * 24 * 3600
_hashed: dict[change_detection.Stamp, str] = {}


class Entry:
    """An entry that is in use. It is not evicted for as long as this object exists."""

    def __init__(self, folder: Path, record: dict[str, Any], paths: Sequence[Path]) -> None:
        self.folder = folder
        self._renamed = {old: str(new) for old, new in zip(record["paths"], paths, strict=True) if old != str(new)}
        self._old_paths = re.compile("|".join(map(re.escape, sorted(record["paths"], key=len, reverse=True))))
        self.content = self.with_new_paths(record["content"])
        descriptor = os.open(folder / _IN_USE, os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(folder)

    def with_new_paths(self, value: Any) -> Any:
        """Return a JSON value with the paths that the data has now, in place of those it had when it was read."""
        if not self._renamed:
            return value
        if isinstance(value, str):
            return self._old_paths.sub(lambda old: self._renamed.get(old[0], old[0]), value)
        if isinstance(value, dict):
            return {self.with_new_paths(key): self.with_new_paths(item) for key, item in value.items()}
        return list(map(self.with_new_paths, value)) if isinstance(value, list) else value


class Cache:
    """The entries in one folder. In its methods, `paths` are the files that an entry is made from."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._hashes = root / "hashes"

    def hash_of(self, path: Path) -> str:
        """Return a file's hash. This process hashes an unchanged file only once."""
        status = path.stat()
        stamp = change_detection.of(status)
        is_reliable = change_detection.is_reliable(stamp)
        digest = _hashed.get(stamp) or change_detection.remembered_hash(path, status, self._hashes)
        if is_reliable:
            _hashed[stamp] = digest
        return digest

    def find(self, key: str, paths: Sequence[Path]) -> Entry | None:
        """Return an entry, or None if it is missing or damaged."""
        if not (self.root / key).exists():
            return None
        with locks.holding(self._lock(key)):
            return self._load(key, paths)

    def find_or_make(self, key: str, paths: Sequence[Path], make: Callable[[Path], Any]) -> Entry:
        """Return an entry. Of the processes that find it missing, one makes it and the others wait.

        `make` writes the files into the folder that it is given, and returns the entry's content as a JSON value.
        """
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locks.holding(self._lock(key)):
            if entry := self._load(key, paths):
                return entry
            folder, draft = self.root / key, self.root / f"{key}.draft"
            files.remove(folder)
            files.remove(draft)
            self.evict()
            try:
                draft.mkdir()
                record = {"content": make(draft), "paths": list(map(str, paths))}
                record["hashes"] = {path.name: self.hash_of(path) for path in sorted(draft.iterdir())}
                text = json.dumps(record)
                (draft / _RECORD).write_text(f"{key_of(text)}\n{text}")
                draft.rename(folder)
            finally:
                files.remove(draft)
            entry = Entry(folder, json.loads(text), paths)
        self.evict()
        return entry

    def evict(self) -> None:
        """Delete what killed processes left, and the entries that were used longest ago, until the rest fit."""
        found = []
        for folder in self.root.iterdir():
            if folder.name.endswith(files.PARTIAL_SUFFIX):  # an entry that was being deleted
                shutil.rmtree(folder, ignore_errors=True)
            elif is_key(folder.name.removesuffix(".draft")):
                with contextlib.suppress(OSError):  # another process may be deleting it
                    used = 0 if folder.suffix else folder.stat().st_mtime
                    found.append((used, sum(path.stat().st_size for path in folder.iterdir()), folder))
        total, oldest = sum(size for _, size, _ in found), time.time() - _MAX_UNUSED_SECONDS
        limit = min(_MAX_BYTES, _SHARE_OF_ROOM * (total + files.free_bytes(self.root)))
        for used, size, folder in sorted(found):
            if (total > limit or used < oldest) and self._remove_if_idle(folder):
                total -= size
        for path in self._hashes.glob("*"):
            with contextlib.suppress(OSError):
                if path.stat().st_mtime < oldest:
                    path.unlink()

    def _remove_if_idle(self, folder: Path) -> bool:
        with contextlib.ExitStack() as held, contextlib.suppress(OSError):
            for lock in (self._lock(folder.name), folder / _IN_USE):
                if (descriptor := locks.acquire(lock, wait=False)) is None:
                    return False
                held.callback(os.close, descriptor)
            files.remove(folder)
            return True
        return False

    def _load(self, key: str, paths: Sequence[Path]) -> Entry | None:
        folder = self.root / key
        try:
            checksum, _, text = (folder / _RECORD).read_text().partition("\n")
            record = json.loads(text)
            is_whole = checksum == key_of(text) and all(
                self.hash_of(folder / name) == digest for name, digest in record["hashes"].items()
            )
        except (OSError, ValueError):
            return None
        return Entry(folder, record, paths) if is_whole else None

    def _lock(self, key: str) -> Path:
        """Return the lock for making, opening or deleting an entry.

        Deleting a lock's file would let two processes hold it, so keys share a fixed set of files.
        """
        return self.root / "locks" / key[:2]


def to_json(value: Any) -> Any:
    """Return a dataclass as the content of an entry."""
    return _adapter(type(value)).dump_python(value)


def from_json(kind: type[T], content: Any) -> T:
    value: T = _adapter(kind).validate_python(content)
    return value


_adapter: Callable[[Any], Any] = functools.cache(pydantic.TypeAdapter)


def is_key(name: str) -> bool:
    return bool(_KEY.fullmatch(name))


def key_of(*parts: object) -> str:
    """Return the key for these values. Their `repr` must be the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
