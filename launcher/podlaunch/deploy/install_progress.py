"""Bytes and rate for an installer that tells neither, going by the free space on its disk."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from podlaunch.errors import LaunchError
from podlaunch.progress import Event, Report, size_text
from podlaunch.ssh.remote import Remote
from podlaunch.ssh.session import ClosedError

_EVERY_SECONDS = 3
_NOTICEABLE_BYTES = 10**6


@contextlib.contextmanager
def reported(remote: Remote, folder: Path, what: str, report: Report) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        with contextlib.suppress(LaunchError, ClosedError):
            first = least = remote.free_bytes(folder)
            since = time.monotonic()
            while not done.wait(_EVERY_SECONDS):
                if (gained := least - remote.free_bytes(folder)) > _NOTICEABLE_BYTES and not done.is_set():
                    least, rate, since = least - gained, gained / (time.monotonic() - since), time.monotonic()
                    said = f"{what}: {size_text(first - least)} written, {size_text(rate)}/s"
                    report(Event("detail", said, remote.worker, is_transient=True))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
