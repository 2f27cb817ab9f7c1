"""Finds the files that a job has created or changed in its own folder, and chooses which of them to collect."""

import collections
import contextlib
import json
import os
import stat
from collections.abc import Mapping
from pathlib import Path

from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.helper import files

# For each host. A job that downloads its data into its own folder must not send all of it back by default.
MAX_BYTES = 2 * 10**9
MAX_FILES = 10_000

# Scripts that resume often go on writing beside the checkpoint that they were given.
_RESTORED = "resumed-from/"
_SKIPPED_FOLDERS = {".git", "__pycache__"}
# A folder with one of these is a Python environment, or a cache, and is not collected.
_SKIP_MARKERS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}


def record_initial_files(folder: AttemptFolder) -> None:
    """Record what the job's folder holds before the job starts: its code, and whatever `setup` has made."""
    stamps = {path: _stamp(status) for path, status in _files_of(folder).items()}
    files.write_atomically(folder.files_at_start, json.dumps(stamps).encode(), durable=False)


def written_by_job(folder: AttemptFolder) -> dict[str, int]:
    """Return the size of each file that is new or changed since the start, by its path in the job's folder."""
    try:
        before = json.loads(folder.files_at_start.read_bytes())
    except FileNotFoundError:  # the job never started
        return {}
    except ValueError:  # cut short by a power failure, so any file may be the job's
        before = {}
    current = _files_of(folder).items()
    return {path: status.st_size for path, status in current if before.get(path) != _stamp(status)}


def source_of(folder: AttemptFolder, path: str) -> Path:
    """Return the full path of a file that `written_by_job` lists."""
    restored = folder.restores / path.removeprefix(_RESTORED)
    return restored if path.startswith(_RESTORED) and restored.is_file() else folder.code / path


def within_limit(sizes: Mapping[str, int]) -> set[str]:
    """Return the files that fit the limit. Small folders go first, so that a large folder does not displace them."""
    shares = {top: _share_of_limit(group) for top, group in by_top_folder(sizes).items()}
    chosen: set[str] = set()
    room = MAX_BYTES
    for path in sorted(sizes, key=lambda path: (shares[_top_of(path)], sizes[path], path)):
        if sizes[path] <= room and len(chosen) < MAX_FILES:
            chosen.add(path)
            room -= sizes[path]
    return chosen


def by_top_folder(sizes: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """Group files by the first part of their paths, such as `final/`."""
    groups: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for path, size in sizes.items():
        groups[_top_of(path)][path] = size
    return groups


def _top_of(path: str) -> str:
    return "".join(path.partition("/")[:2])


def _share_of_limit(sizes: Mapping[str, int]) -> float:
    return max(sum(sizes.values()) / MAX_BYTES, len(sizes) / MAX_FILES)


def _stamp(status: os.stat_result) -> list[int]:
    """Return what changes when a file is written. Stamps are only compared for equality, so the clock may jump."""
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _files_of(folder: AttemptFolder) -> dict[str, os.stat_result]:
    restored = {_RESTORED + path: status for path, status in _files_in(folder.restores).items()}
    return _files_in(folder.code) | restored


def _files_in(root: Path) -> dict[str, os.stat_result]:
    """Return the regular files below `root`. Links are not followed: they lead to inputs, caches or these files."""
    statuses = {}
    for parent, folders, names in os.walk(root):
        if parent != str(root) and _SKIP_MARKERS.intersection([*folders, *names]):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name not in _SKIPPED_FOLDERS]
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    statuses[path.relative_to(root).as_posix()] = status
    return statuses
