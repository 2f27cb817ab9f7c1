"""The locks that keep a host to one attempt at a time. Each lock file says who holds it."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent.layout import AttemptFolder, run_id_of_lock
from podlaunch_payload.agent.protocol import HostAssignment
from podlaunch_payload.helper import files, locks


@dataclass(frozen=True)
class Holder:
    """The attempt that has a host. Of an agent from an earlier release, only `run_id` is known."""

    run_id: str
    attempt: int = 0
    owner: str = ""  # user@machine
    folder: str = ""  # of the attempt

    def may_be(self, attempt: int) -> bool:
        return self.attempt in (0, attempt)


def holder_of(lock_name: str, content: bytes) -> Holder:
    try:
        return records.decode(Holder, content, lock_name)
    except records.RecordError:
        return Holder(run_id_of_lock(lock_name))


@contextlib.contextmanager
def deciding(order: HostAssignment) -> Iterator[None]:
    """Keep other agents waiting while this one looks at the host's locks and takes them."""
    with contextlib.ExitStack() as held:
        for lock in _locks(order):
            held.enter_context(locks.holding(lock.parent.with_name(lock.parent.name + ".door")))
        yield


def rival(order: HostAssignment) -> Holder | None:
    """Return another attempt that has this host, and remove the locks of those that have ended."""
    for own in _locks(order):
        for other in own.parent.glob("*"):
            # Two workers of one run may be on the same machine.
            if other == own or run_id_of_lock(other.name) != order.run_id:
                if holder := _read(other):
                    return holder
                files.remove(other)
    return None


def take(folder: AttemptFolder, order: HostAssignment) -> None:
    """Take those of the host's locks that are free. They are held until this process and all its forks have exited."""
    holder = Holder(order.run_id, order.attempt, order.owner, str(folder.root))
    for lock in _locks(order):
        if not locks.is_held(lock) and (descriptor := locks.acquire(lock)) is not None:
            with contextlib.suppress(OSError):  # on a full disk, the lock matters more than the name on it
                os.ftruncate(descriptor, 0)
                os.write(descriptor, records.encode(holder))


def is_held_for(order: HostAssignment) -> bool:
    """Return whether this attempt's agent lives. A later attempt of the run holds a lock of the same name."""
    holder = _read(Path(order.live_lock))
    return holder is not None and holder.may_be(order.attempt)


def _locks(order: HostAssignment) -> list[Path]:
    return [Path(lock) for lock in (order.account_lock, order.live_lock) if lock]


def _read(lock: Path) -> Holder | None:
    with contextlib.suppress(FileNotFoundError):
        if locks.is_held(lock):
            return holder_of(lock.name, lock.read_bytes())
    return None
