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
    """The attempt that holds a host. For an agent of an earlier release, only `run_id` is known."""

    run_id: str
    attempt: int = 0
    owner: str = ""  # user@machine
    folder: str = ""  # of the attempt

    def may_be(self, attempt: int) -> bool:
        return self.attempt in (0, attempt)


def holder_of(lock_name: str, content: bytes) -> Holder:
    """Return the holder that a lock file names. If its content cannot be read, use the run id in its name."""
    try:
        return records.decode(Holder, content, lock_name)
    except records.RecordError:
        return Holder(run_id_of_lock(lock_name))


@contextlib.contextmanager
def exclusively(assignment: HostAssignment) -> Iterator[None]:
    """Keep other agents waiting while this one inspects the host's locks and takes them."""
    with contextlib.ExitStack() as held:
        for lock in _locks(assignment):
            held.enter_context(locks.holding(lock.parent.with_name(lock.parent.name + ".door")))
        yield


def other_holder(assignment: HostAssignment) -> Holder | None:
    """Return another attempt that holds this host, if any, and remove the locks of attempts that have ended."""
    for own in _locks(assignment):
        for other in own.parent.glob("*"):
            # Two workers of one run may be on the same machine.
            if other == own or run_id_of_lock(other.name) != assignment.run_id:
                if holder := _read(other):
                    return holder
                files.remove(other)
    return None


def take(folder: AttemptFolder, assignment: HostAssignment) -> None:
    """Take those of the host's locks that are free. They are held until this process and all its forks have exited."""
    holder = Holder(assignment.run_id, assignment.attempt, assignment.owner, str(folder.root))
    for lock in _locks(assignment):
        if not locks.is_held(lock) and (descriptor := locks.acquire(lock)) is not None:
            with contextlib.suppress(OSError):  # on a full disk, the lock matters more than the name on it
                os.ftruncate(descriptor, 0)
                os.write(descriptor, records.encode(holder))


def is_held_for(assignment: HostAssignment) -> bool:
    """Return whether this attempt's agent is alive. A later attempt of the run holds a lock of the same name."""
    holder = _read(Path(assignment.live_lock))
    return holder is not None and holder.may_be(assignment.attempt)


def _locks(assignment: HostAssignment) -> list[Path]:
    return [Path(lock) for lock in (assignment.account_lock, assignment.live_lock) if lock]


def _read(lock: Path) -> Holder | None:
    with contextlib.suppress(FileNotFoundError):
        if locks.is_held(lock):
            return holder_of(lock.name, lock.read_bytes())
    return None
