"""Moves trees of files to and from a host: only what differs, resumed after a cut, and verified by hash."""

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
_BATCHES_KEPT = 64


class Sources:
    """Where entries' bytes are. Given to several hosts' uploads, it reads small files once for them all."""

    def __init__(self, places: Mapping[Entry, Path | str]) -> None:
        self.entries = list(places)
        self._places = {entry.path: place for entry, place in places.items()}
        self._reading = threading.Lock()
        self._batch = functools.lru_cache(_BATCHES_KEPT)(self._read)

    def blocks(self, entries: list[Entry], offsets: dict[str, int]) -> Iterator[bytes]:
        batch: list[tuple[str, int]] = []
        size = 0
        for entry in entries:
            if size and size + entry.size > CHUNK:
                yield self._together(batch)
                batch, size = [], 0
            if entry.size > CHUNK:
                yield from files.read_range(self._places[entry.path], offsets[entry.path], entry.size)
            else:
                batch.append((entry.path, entry.size))
                size += entry.size
        if size:
            yield self._together(batch)

    def _together(self, batch: list[tuple[str, int]]) -> bytes:
        with self._reading:
            return self._batch(tuple(batch))

    def _read(self, batch: tuple[tuple[str, int], ...]) -> bytes:
        return b"".join(block for path, size in batch for block in files.read_range(self._places[path], 0, size))


def upload(
    remote: Remote, sources: Sources | Mapping[Entry, Path], root: Path | str, what: str = "", report: Report = ignore
) -> int:
    """Make `root` on the host hold these entries. Returns the bytes that it lacked."""
    given = sources if isinstance(sources, Sources) else Sources(sources)

    def lacking() -> dict[str, int]:
        return remote.call(filesystem.resume_offsets, str(root), [entry.fields() for entry in given.entries])

    def move(entries: list[Entry], offsets: dict[str, int], meter: Meter) -> None:
        call = remote.begin(filesystem.receive, str(root), [entry.fields() for entry in entries], offsets)
        try:
            for block in given.blocks(entries, offsets):
                if not call.stream.send(block):
                    break
                meter.add(len(block))
        finally:
            call.stream.tell(Kind.END_OF_DATA)
        remote.finish(call)

    return _until_whole(given.entries, lacking, move, lambda total: Meter(report, what, total, remote.worker))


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
    """Make `target` hold these entries from `root` on the host. `source_paths` has their names there, if other."""

    def move(wanted: list[Entry], offsets: dict[str, int], meter: Meter) -> None:
        named = source_paths or {}
        ranges = [(named.get(entry.path, entry.path), offsets[entry.path], entry.size) for entry in wanted]
        stream = remote.begin(filesystem.send, str(root), ranges).stream

        def blocks() -> Iterator[bytes]:
            while (frame := stream.receive()).kind == Kind.DATA:
                meter.add(len(frame.body))
                yield frame.body
            remote.result_of(frame)

        try:
            receiving.receive_all(target, wanted, offsets, blocks(), durable)
        finally:
            stream.tell(Kind.CANCEL)

    return _until_whole(
        entries,
        lambda: receiving.lacking(target, entries),
        move,
        lambda total: Meter(report, what, total, remote.worker),
    )


def _until_whole(
    entries: list[Entry],
    lacking: Callable[[], dict[str, int]],
    move: Callable[[list[Entry], dict[str, int], Meter], None],
    meter_for: Callable[[int], Meter],
) -> int:
    """Goes on after a broken link for as long as each try gets further."""
    remaining: list[int] = []
    offsets: dict[str, int] = {}
    fruitless = 0
    while True:
        try:
            offsets = lacking()
            wanted = [entry for entry in entries if entry.path in offsets]
            total = sum(entry.size - offsets[entry.path] for entry in wanted)
            fruitless = 0 if not remaining or total < remaining[-1] else fruitless
            remaining.append(total)
            if wanted:
                move(wanted, offsets, meter_for(total))
            return remaining[0]
        except UnreachableError as error:
            fruitless += 1
            if not remaining or fruitless >= _TRIES or isinstance(error, LoginRefusedError):
                raise
            time.sleep(fruitless - 1)
        except (HostError, files.MismatchError) as error:
            fruitless += 1
            # A partial file that was built on may have been stale, and is gone now.
            if getattr(error, "cause", "mismatch") != "mismatch" or not any(offsets.values()) or fruitless >= _TRIES:
                raise
