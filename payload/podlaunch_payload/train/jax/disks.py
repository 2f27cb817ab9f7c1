"""What the hosts' JAX processes do together about folders that they do not share.

Every host calls these functions at the same point of the program.
"""

import base64
import contextlib
import functools
import itertools
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from podlaunch_payload.helper import files

# A host may be busy for long before it answers. The agent detects stalls.
_TIMEOUT_MILLISECONDS = 7 * 24 * 3600 * 1000
# A block passes through the devices' memory, most of which the model has.
_BLOCK_BYTES = 16 << 20
_channel_numbers = itertools.count()


class Channel:
    """Passes small values between the hosts through JAX's coordinator.

    All hosts make their channels in the same order. It uses no device, so any thread may use a channel afterwards.
    """

    def __init__(self) -> None:
        name = f"podlaunch/{next(_channel_numbers)}"
        self._keys = (f"{name}-{number}" for number in itertools.count())

    def gather(self, value: Any) -> list[Any]:
        """Return every host's `value`, which must suit JSON, in the order of the processes."""
        client: Any = distributed.global_state.client
        key = next(self._keys)
        keys = [f"{key}/{process}" for process in range(jax.process_count())]
        own_key = keys[jax.process_index()]
        client.key_value_set(own_key, base64.b64encode(zlib.compress(json.dumps(value).encode())).decode())
        texts = [client.blocking_key_value_get(each, _TIMEOUT_MILLISECONDS) for each in keys]
        self.wait_for_all()
        with contextlib.suppress(TypeError):  # jaxlib 0.4.24 cannot return this call's result
            client.key_value_delete(own_key)
        return [json.loads(zlib.decompress(base64.b64decode(text))) for text in texts]

    def wait_for_all(self) -> None:
        client: Any = distributed.global_state.client
        client.wait_at_barrier(next(self._keys), _TIMEOUT_MILLISECONDS)


@dataclass(frozen=True)
class Disk:
    """The disk that a folder is on, as this host sees it."""

    users: tuple[int, ...]  # the processes that see the same folder

    @property
    def is_shared(self) -> bool:
        return bool(len(self.users) == jax.process_count())

    @property
    def is_ours(self) -> bool:
        """Whether this process is the one that acts for all users of the disk."""
        return bool(self.users[0] == jax.process_index())

    def stands_in_for(self, primary: int | None) -> bool:
        """Return whether this process must do for its disk what the process `primary` does for its own."""
        return self.is_ours and primary not in self.users


probed: dict[Path, Disk] = {}


def local_path(location: object) -> Path | None:
    """Return the absolute path of a location, or None if it is a URL."""
    return None if "://" in str(location) else Path(os.path.abspath(str(location)))


def are_hosts_joined() -> bool:
    return jax.process_count() > 1 and distributed.global_state.client is not None


def probe(folder: Path) -> Disk:
    """Create a folder on every host, and find out which hosts share it."""
    folder.mkdir(parents=True, exist_ok=True)
    if folder not in probed:
        channel, name = Channel(), f".podlaunch-{os.urandom(8).hex()}"
        (folder / name).touch()
        users = tuple(process for process, mark in enumerate(channel.gather(name)) if (folder / mark).exists())
        channel.wait_for_all()
        (folder / name).unlink()
        channel.wait_for_all()
        probed[folder] = Disk(users)
    return probed[folder]


def complete(folder: Path) -> list[str]:
    """Give every host the files of a folder that only other hosts have, and return the paths that this host got."""
    channel = Channel()
    own = _sizes(folder)
    if len(set(channel.gather(zlib.crc32(json.dumps(sorted(own)).encode())))) == 1:
        return []
    disk = probe(folder.parent)
    if disk.is_shared:
        return []
    listings: list[dict[str, int]] = channel.gather(own)
    handled = set.intersection(*map(set, listings))
    received: list[str] = []
    for sender, listing in enumerate(listings):
        sent = {path: size for path, size in listing.items() if path not in handled}
        handled.update(sent)
        wanted = {path: size for path, size in sent.items() if disk.is_ours and path not in own}
        files.check_room(folder.parent, sum(wanted.values()), f"the other hosts' files of {folder}")
        _broadcast_files(folder, sent, sender, set(wanted))
        received += wanted
    channel.wait_for_all()
    return received


def _sizes(folder: Path) -> dict[str, int]:
    paths = files.walk(folder) if folder.is_dir() else ()
    return {path: (folder / path).stat().st_size for path in paths if not path.endswith("/")}


class Piece(NamedTuple):
    path: str
    start: int
    end: int


def blocks_of(sizes: dict[str, int], block_bytes: int) -> Iterator[list[Piece]]:
    """Divide files into blocks of at most `block_bytes`. An empty file has one empty piece."""
    block: list[Piece] = []
    room = block_bytes
    for path, size in sizes.items():
        start = 0
        while size - start > room:
            yield [*block, Piece(path, start, start + room)]
            block, start, room = [], start + room, block_bytes
        block.append(Piece(path, start, size))
        room -= size - start
    if block:
        yield block


def _broadcast_files(folder: Path, sizes: dict[str, int], sender: int, wanted: set[str]) -> None:
    """Send files from one host to all, over the devices' links, and write those that are `wanted`."""
    is_sender = sender == jax.process_index()
    words = min(sum(sizes.values()), _BLOCK_BYTES) // 4 + 1
    draft_of = functools.cache(lambda path: files.temporary_beside(folder / path))
    for block in blocks_of(sizes, 4 * words):
        parts = (files.read_range(folder / path, start, end) for path, start, end in block if is_sender)
        sent = np.frombuffer(b"".join(itertools.chain.from_iterable(parts)).ljust(4 * words, b"\0"), np.uint32)
        with jax.transfer_guard("allow"):
            content = memoryview(np.asarray(multihost_utils.broadcast_one_to_all(sent, is_sender)).tobytes())
        for path, start, end in block:
            if path in wanted:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with draft_of(path).open("ab") as draft:
                    draft.write(content[: end - start])
                if end == sizes[path]:
                    draft_of(path).rename(folder / path)
            content = content[end - start :]
