"""Moves trees of files to and from a host.

Only what differs is sent, a broken transfer resumes, and hashes are checked.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from podlaunch.errors import HostError, UnreachableError
from podlaunch.progress import Meter, Report, ignore
from podlaunch.ssh.remote import LoginRefusedError, Remote
from podlaunch_payload.helper import files, filesystem, receiving
from podlaunch_payload.helper.files import Entry
from podlaunch_payload.helper.frames import CHUNK, Kind

_TRIES = 4
_CACHED_BATCHES = 64


class Sources:
    """The local files of a set of entries. Shared by several hosts' uploads, it reads small files once for them all."""

    def __init__(self, paths: Mapping[Entry, Path | str]) -> None:
        self.entries = list(paths)
        self._paths = {entry.path: path for entry, path in paths.items()}
        self._reading = threading.Lock()
        self._batch = functools.lru_cache(_CACHED_BATCHES)(self._read)

    def blocks(self, entries: list[Entry], offsets: dict[str, int]) -> Iterator[bytes]:
        """Yield the entries' bytes past their offsets, with small files packed into shared blocks."""
        batch: list[tuple[str, int]] = []
        size = 0
        for entry in entries:
            if size and size + entry.size > CHUNK:
                yield self._read_shared(batch)
                batch, size = [], 0
            if entry.size > CHUNK:
                yield from files.read_range(self._paths[entry.path], offsets[entry.path], entry.size)
            else:
                batch.append((entry.path, entry.size))
                size += entry.size
        if size:
            yield self._read_shared(batch)

    def _read_shared(self, batch: list[tuple[str, int]]) -> bytes:
        with self._reading:
            return self._batch(tuple(batch))

    def _read(self, batch: tuple[tuple[str, int], ...]) -> bytes:
        return b"".join(block for path, size in batch for block in files.read_range(self._paths[path], 0, size))


def upload(
    remote: Remote, sources: Sources | Mapping[Entry, Path], root: Path | str, what: str = "", report: Report = ignore
) -> int:
    """Make `root` on the host hold these entries, and return how many bytes it was missing."""
    shared = sources if isinstance(sources, Sources) else Sources(sources)

    def resume_offsets() -> dict[str, int]:
        return remote.call(filesystem.resume_offsets, str(root), [entry.fields() for entry in shared.entries])

    def move(entries: list[Entry], offsets: dict[str, int], meter: Meter) -> None:
        call = remote.begin(filesystem.receive, str(root), [entry.fields() for entry in entries], offsets)
        try:
            for block in shared.blocks(entries, offsets):
                if not call.stream.send(block):
                    break
                meter.add(len(block))
        finally:
            call.stream.send_control(Kind.END_OF_DATA)
        remote.finish(call)

    meter_for = functools.partial(Meter, report, what, worker=remote.worker)
    return _transfer_with_retries(shared.entries, resume_offsets, move, meter_for)


def list_files(remote: Remote, root: Path | str) -> list[Entry]:
    """Return the entries of the tree at `root` on the host, as `download` takes them."""
    return [Entry(**fields) for fields in remote.call(filesystem.describe, path=str(root))["entries"]]


def download(
    remote: Remote,
    root: Path | str,
    entries: list[Entry],
    target: Path,
    what: str = "",
    report: Report = ignore,
    source_paths: Mapping[str, str] | None = None,
    durable: bool = False,
) -> int:
    """Make `target` hold these entries from `root` on the host, and return how many bytes it was missing.

    `source_paths` maps an entry's path to its path on the host, where the two differ.
    """

    def move(missing: list[Entry], offsets: dict[str, int], meter: Meter) -> None:
        renamed = source_paths or {}
        ranges = [(renamed.get(entry.path, entry.path), offsets[entry.path], entry.size) for entry in missing]
        stream = remote.begin(filesystem.send, str(root), ranges).stream

        def blocks() -> Iterator[bytes]:
            while (frame := stream.receive()).kind == Kind.DATA:
                meter.add(len(frame.body))
                yield frame.body
            remote.result_of(frame)

        try:
            receiving.receive_all(target, missing, offsets, blocks(), durable)
        finally:
            stream.send_control(Kind.CANCEL)

    meter_for = functools.partial(Meter, report, what, worker=remote.worker)
    return _transfer_with_retries(entries, lambda: receiving.resume_offsets(target, entries), move, meter_for)


def _transfer_with_retries(
    entries: list[Entry],
    resume_offsets: Callable[[], dict[str, int]],
    move: Callable[[list[Entry], dict[str, int], Meter], None],
    meter_for: Callable[[int], Meter],
) -> int:
    """Move what is missing, and retry after a broken connection for as long as the tries make progress."""
    remaining: list[int] = []  # the bytes still to move, at the start of each try
    offsets: dict[str, int] = {}
    failures = 0
    while True:
        try:
            offsets = resume_offsets()
            missing = [entry for entry in entries if entry.path in offsets]
            total = sum(entry.size - offsets[entry.path] for entry in missing)
            if not remaining or total < remaining[-1]:
                failures = 0
            remaining.append(total)
            if missing:
                move(missing, offsets, meter_for(total))
            return remaining[0]
        except UnreachableError as error:
            failures += 1
            if not remaining or failures >= _TRIES or isinstance(error, LoginRefusedError):
                raise
            time.sleep(failures - 1)
        except (HostError, files.MismatchError) as error:
            failures += 1
            # A mismatch after resuming may come from a stale partial file. That file is gone now, so try again.
            if getattr(error, "cause", "mismatch") != "mismatch" or not any(offsets.values()) or failures >= _TRIES:
                raise
