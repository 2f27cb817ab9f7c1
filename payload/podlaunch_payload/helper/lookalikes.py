"""Finds the files that a running job has written and that look like checkpoints. It reads only names and sizes."""

from __future__ import annotations

import contextlib
import glob
import heapq
import itertools
import os
import re
from typing import Iterator, TypedDict

from podlaunch_payload.helper.frames import Stream

# The most that one search reads below each root, so that a data set of a million files costs no more than a small one.
MAX_FOLDERS, MAX_ENTRIES, MAX_ENTRIES_IN_FOLDER, MAX_FILES = 1000, 100_000, 10_000, 500

CHECKPOINT_WORDS = re.compile(
    r"checkpoint|ckpt|snapshot|train(ing|er)?[-_]?state|optimizer|(?<![a-z])(last|latest|best)(?![a-z])"
    r"|(?<![a-z])(steps?|epochs?|iters?|iteration|update|model|weights|params|state)[-_=]?\d+(?!\d*-of-)(?![a-z\d])",
    re.IGNORECASE,
)
_WEIGHT_FILE = re.compile(
    r"\.(pt|pth|pth\.tar|ckpt|chkpt|safetensors|bin|distcp|msgpack|npz|pkl|pickle|h5|hdf5|keras|eqx|pdparams)$",
    re.IGNORECASE,
)
_SKIPPED_FOLDER = re.compile(r"\..*|__pycache__|models--.*|datasets--.*|site-packages|wandb")
# A folder with one of these is a Python environment or a cache, or was downloaded from the Hub or cloned.
_SKIP_MARKERS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".cache", ".git"}


class Found(TypedDict):
    root: str  # the key of the folder that was searched
    path: str
    size: int
    modified: int


class Search(TypedDict):
    has_signs: bool
    files: list[Found]


def search(_: Stream, roots: dict[str, str], skipped: list[str], since: str, signs: list[str]) -> Search:
    """Return the likely checkpoint files below `roots` that are newer than the file `since`.

    If a path matches one of the globs `signs`, say only that.
    """
    if any(map(glob.glob, signs)):
        return Search(has_signs=True, files=[])
    began = os.stat(since).st_mtime_ns
    found: list[Found] = []
    for key, root in roots.items():
        in_root = (
            Found(root=key, path=os.path.relpath(entry.path, root), size=status.st_size, modified=status.st_mtime_ns)
            for entry, status in _weight_files(root, {*skipped, *roots.values()})
            if status.st_size and status.st_mtime_ns >= began and status.st_uid == os.getuid()
        )
        found += itertools.islice(in_root, MAX_FILES)
    return Search(has_signs=False, files=found)


def _weight_files(root: str, skipped: set[str]) -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
    """Yield the files that may hold weights. Folders with many siblings, as in a data set, are read last."""
    waiting, entries_left = [(1, root)], MAX_ENTRIES
    for _ in range(MAX_FOLDERS):
        if not waiting or entries_left <= 0:
            return
        crowding, folder = heapq.heappop(waiting)
        entries = _first_entries(folder)
        entries_left -= len(entries)
        if folder != root and _SKIP_MARKERS.intersection(entry.name for entry in entries):
            continue
        folders = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
        for entry in folders:
            if entry.path not in skipped and not _SKIPPED_FOLDER.fullmatch(entry.name):
                siblings = 1 if CHECKPOINT_WORDS.search(entry.name) else len(folders)
                heapq.heappush(waiting, (crowding * siblings, entry.path))
        for entry in entries:
            if _may_hold_weights(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(OSError):  # the job has deleted it
                    yield entry, entry.stat(follow_symlinks=False)


def _first_entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            return list(itertools.islice(listing, MAX_ENTRIES_IN_FOLDER))
    except OSError:
        return []


def _may_hold_weights(name: str) -> bool:
    if "." not in name:
        return bool(CHECKPOINT_WORDS.search(name))
    return not name.startswith(".") and bool(_WEIGHT_FILE.search(name))
