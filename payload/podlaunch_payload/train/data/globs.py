"""Finds the files that a glob such as `tools/*.jsonl` names.

The launcher, the hosts and buckets all use this one matcher. `glob.glob` cannot match a bucket's listing, and follows
links in circles.
"""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.formats import folders
from podlaunch_payload.train.data.formats.files import READABLE

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_ANY_FOLDERS = "**"


class Glob(NamedTuple):
    """A `pattern` for paths relative to `root`, which is a folder or a bucket's URL."""

    root: str
    pattern: str

    def __str__(self) -> str:
        return os.path.join(self.root, self.pattern)

    def matches(self, relative: str) -> bool:
        return len(self._parts) in self._positions_after(relative)

    def may_match_below(self, relative: str) -> bool:
        return any(position < len(self._parts) for position in self._positions_after(relative))

    @property
    def _parts(self) -> tuple[str, ...]:
        return PurePosixPath(self.pattern).parts

    def _positions_after(self, relative: str) -> set[int]:
        """Return each number of the pattern's parts that can match the whole of this path."""
        parts, positions = self._parts, {0}
        for name in PurePosixPath(relative).parts:
            for position, part in enumerate(parts):  # `**` may also stand for no folder
                if part == _ANY_FOLDERS and position in positions:
                    positions.add(position + 1)
            matched = [at for at in positions if at < len(parts) and _matches_name(name, parts[at])]
            positions = {at + 1 for at in matched} | {at for at in matched if parts[at] == _ANY_FOLDERS}
        return positions


def has_wildcard(text: str) -> bool:
    return bool(_WILDCARD.search(text))


def of_path(location: str) -> Glob | None:
    """Return the glob that an absolute path stands for, or None if it is a plain path.

    The part of the path that exists is taken as it is written, so a real name may contain `[`, `*` or `?`.
    """
    path = Path(location)
    if not path.is_absolute() or not has_wildcard(location):
        return None
    root = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    pattern = str(path.relative_to(root))
    return Glob(str(root), pattern) if has_wildcard(pattern) else None


def of_url(url: str) -> Glob | None:
    """Return the glob that a bucket's URL stands for, unless something has that very name. None without wildcards."""
    parts = url.split("/")
    first = next((index for index, part in enumerate(parts) if index > 2 and has_wildcard(part)), None)
    return None if first is None else Glob("/".join(parts[:first]), "/".join(parts[first:]))


def select(glob: Glob) -> folders.Selection:
    """Choose the data files that a glob matches on this machine, sorted by name. Raise InputError if there is none."""
    selection, root = folders.Selection(), Path(glob.root)

    def is_passed_over(relative: str) -> bool:
        if not relative.endswith("/"):
            return not glob.matches(relative)
        if glob.may_match_below(relative):
            return False
        if glob.matches(relative):
            selection.skipped[root / relative] = "it is a folder, and a glob names files. Add /** to read folders too"
        return True

    for relative in folders.files_below(root, is_passed_over) if root.is_dir() else ():
        if folders.sort_out(root / relative, selection):
            selection.chosen.append(root / relative)
    if not selection.chosen:
        raise InputError(no_match(glob, [*selection.skipped, *selection.others]))
    return selection


def no_match(glob: Glob, others: list[Path]) -> str:
    """Return the message for a glob that matches no data file, but only `others`."""
    if others:
        return f"{glob} matches no data file, only others such as {others[0].name}. Have it match {READABLE} files."
    return f"{glob} matches no file. Check its spelling: `*` matches within a name, and `**/` any number of folders."


def files_of(location: str) -> list[Path]:
    """Return what a local location names: the data files of a glob, or else the path itself. Empty if it is missing."""
    try:
        return select(glob).chosen if (glob := of_path(location)) else [*filter(os.path.exists, [Path(location)])]
    except InputError:
        return []


def _matches_name(name: str, part: str) -> bool:
    # As in a shell, a wildcard does not match the dot that hides a file.
    return name == part or (fnmatchcase(name, part) and (part.startswith(".") or not name.startswith(".")))
