"""Tells without reading a file that it has not changed. Nobody can set a file's change time."""

from __future__ import annotations

import os
import time
from typing import Iterable, Tuple

Stamp = Tuple[int, ...]
_TICK_NS = 25_000_000
_COARSE_TICK_NS = 2_000_000_000  # of disks that keep whole seconds


def of(status: os.stat_result) -> Stamp:
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def at(path: str) -> Stamp:
    """Empty if nothing is there."""
    try:
        return of(os.stat(path))
    except OSError:
        return ()


def is_settled(stamp: Stamp, before_ns: int | None = None) -> bool:
    """A second change within one tick of the disk's clock would leave the same stamp."""
    changed = stamp[-1]
    return changed + (_TICK_NS if changed % 1_000_000 else _COARSE_TICK_NS) < (before_ns or time.time_ns())


def since(paths: Iterable[object], began_ns: int) -> dict[str, Stamp] | None:
    """Their stamps, unless one may have changed, come or gone after `began_ns`."""
    found = {path: at(path) for path in (os.path.abspath(str(each)) for each in paths)}
    return found if all(is_settled(stamp or _above(path), began_ns) for path, stamp in found.items()) else None


def _above(path: str) -> Stamp:
    parent = os.path.dirname(path)
    return at(parent) or _above(parent)
