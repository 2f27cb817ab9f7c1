"""Lets a cloud host's watchdog know that `launch` is at work here. Other hosts have no folder for it."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Sized


def notes() -> str:
    return os.environ.get("PODLAUNCH_ROOT", "") + "/var/lib/podlaunch/notes"


def ping(_: object) -> None:
    pass


def write_note(_: object, name: str, text: str) -> None:
    from pathlib import Path  # not at the top, since every helper loads this module as it starts

    from podlaunch_payload.helper import files

    if os.path.isdir(notes()):
        files.write_atomically(Path(notes(), f"{os.getuid()}.{name}"), text.encode(), durable=False)


def touch() -> None:
    with contextlib.suppress(OSError), open(f"{notes()}/{os.getuid()}.active", "a") as note:
        os.utime(note.fileno())


def keep_touching(calls: Sized) -> None:
    while True:
        time.sleep(0.5)
        if len(calls):
            touch()
