"""The helper's operations on files."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import sys
from pathlib import Path
from typing import Iterator, Literal, TypedDict

from podlaunch_payload.helper import change_detection, files, locks, receiving
from podlaunch_payload.helper.files import Entry, EntryFields
from podlaunch_payload.helper.frames import Kind, Stream

_SET_PIPE_SIZE = 1031  # Linux's


class Listing(TypedDict):
    root: str  # the folder that the entries' paths start from
    is_folder: bool
    entries: list[EntryFields]


class Peeked(TypedDict):
    held: bool
    lengths: list[int]  # how many bytes were sent of each file


class Space(TypedDict):
    free: int
    needed: int


class Hashes:
    """Remembers the hashes of files for as long as they stay unchanged. What travels is always hashed anew."""

    _MOST = 100_000

    def __init__(self) -> None:
        self._known: dict[change_detection.Stamp, str] = {}

    def __call__(self, path: Path | str, status: os.stat_result) -> str:
        stamp = change_detection.of(status)
        known = self._known.get(stamp)
        if known:
            return known
        is_settled, digest = change_detection.is_settled(stamp), files.sha256_of(path)
        if len(self._known) >= self._MOST:
            self._known.clear()
        if is_settled:
            self._known[stamp] = digest
        return digest


_hashes = Hashes()


def on_host(path: str) -> Path:
    """Relative paths start at the home folder, which is the helper's working folder."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def kind_of(_: Stream, path: str) -> Literal["folder", "file"] | None:
    found = on_host(path)
    return "folder" if found.is_dir() else "file" if found.exists() else None


def describe(_: Stream, path: str) -> Listing:
    found = on_host(path)
    if found.is_dir():
        root, entries = found, files.describe(found, _hashes)
    else:
        root, entries = found.parent, [files.describe_file(found, found.name, _hashes)]
    return {
        "root": str(root),
        "is_folder": root == found,
        "entries": [entry.fields() for entry in entries],
    }


def resume_offsets(_: Stream, root: str, entries: list[EntryFields]) -> dict[str, int]:
    return receiving.lacking(on_host(root), (Entry(**fields) for fields in entries), _hashes)


def receive(stream: Stream, root: str, entries: list[EntryFields], offsets: dict[str, int]) -> None:
    def blocks() -> Iterator[bytes]:
        while True:
            frame = stream.receive()
            if frame.kind != Kind.DATA:
                return
            yield frame.body

    on_host(root).mkdir(parents=True, exist_ok=True)
    receiving.receive_all(on_host(root), [Entry(**fields) for fields in entries], offsets, blocks())


def send(stream: Stream, root: str, ranges: list[tuple[str, int, int]]) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a wide pipe wakes sshd less often
            fcntl.fcntl(1, _SET_PIPE_SIZE, 1 << 20)
    top = on_host(root)
    blocks = (block for path, start, end in ranges for block in files.read_range(files.joined(top, path), start, end))
    for block in files.packed(blocks):
        if not stream.send(block):
            return


def peek(stream: Stream, lock: str | None, offsets: list[tuple[str, int]], limit: int) -> Peeked:
    """Whether `lock` is held, then what each file holds past its offset, in that order and one round trip."""
    held = lock is not None and locks.is_held(on_host(lock))
    lengths = []
    for path, offset in offsets:
        content = b""
        # A job may have put a folder or a pipe where its metrics belong, and opening a pipe waits for a writer.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG(on_host(path).stat().st_mode):
                with on_host(path).open("rb") as file:
                    file.seek(offset)
                    content = file.read(limit)
        lengths.append(len(content))
        stream.send(content)
    return {"held": held, "lengths": lengths}


def space(_: Stream, root: str, sizes: dict[str, int]) -> Space:
    """The bytes that are free, and those that the files below `root` have yet to take."""
    needed = sum(size for path, size in sizes.items() if not on_host(path).exists())
    return {"free": files.free_bytes(on_host(root)), "needed": needed}


def held_locks(_: Stream, folder: str) -> list[str]:
    return sorted(path.name for path in on_host(folder).glob("*") if locks.is_held(path))


def glob(_: Stream, folder: str, pattern: str) -> list[str]:
    return sorted(str(path.relative_to(on_host(folder))) for path in on_host(folder).glob(pattern))


def write(_: Stream, contents: dict[str, str]) -> None:
    for path, text in contents.items():
        files.write_atomically(on_host(path), text.encode(), durable=False)


def remove(_: Stream, folder: str, patterns: list[str]) -> None:
    for pattern in patterns:
        for path in list(on_host(folder).glob(pattern)):
            files.remove(path)


def make_private_folder(_: Stream, path: str) -> None:
    on_host(path).mkdir(mode=0o700, parents=True, exist_ok=True)


def assemble(_: Stream, blobs: str, target: str, entries: list[EntryFields]) -> None:
    """Build a tree from files named by their hashes. They are copied, since a job may edit its own."""
    source, final = on_host(blobs), on_host(target)
    if final.exists():
        return
    draft = files.temporary_beside(final)
    try:
        draft.mkdir(parents=True)
        for entry in (Entry(**fields) for fields in entries):
            path = files.joined(draft, entry.path)
            if entry.is_folder:
                os.makedirs(path, exist_ok=True)
            else:
                files.write_new(path, files.read_range(f"{source}/{entry.sha256}", 0, entry.size), entry.mode)
        draft.rename(final)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not final.exists():  # else a host that shares this disk was quicker
            raise
