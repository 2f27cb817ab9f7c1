"""Chooses which files of the job's folder go to the hosts."""

import collections
import subprocess
from collections.abc import Collection
from pathlib import Path

import pathspec

from podlaunch.errors import InputError
from podlaunch.paths import RESULTS_MARK
from podlaunch.progress import size_text
from podlaunch_payload import text
from podlaunch_payload.helper import files

MAX_BYTES = 200_000_000
MAX_FILES = 20_000
IGNORE_FILES = (".gitignore", ".launchignore")

_NEVER = pathspec.GitIgnoreSpec.from_lines([".git", ".env", ".env.*", "__pycache__/", "/runs/"])


class Ignores:
    """Tells whether a path is left out, by git's rules.

    A deeper ignore file wins over a higher one, and .launchignore wins over the .gitignore beside it.
    """

    def __init__(self, root: Path, left_out: Collection[Path]) -> None:
        self._root = root
        self._left_out = {path.resolve() for path in left_out}
        self._top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
        self._specs: dict[Path, pathspec.GitIgnoreSpec] = {}
        # A job folder that the repository ignores as a whole, such as scratch/, is not part of it.
        if any(self._matches(folder, True) for folder in (root, *root.parents) if self._top in folder.parents):
            self._top = root

    def __call__(self, relative: str) -> bool:
        path, is_folder = self._root / relative, relative.endswith("/")
        real = path.resolve()
        if _NEVER.match_file(relative) or real in self._left_out or _NEVER.match_file(real.name):
            return True
        if is_folder and ((path / "pyvenv.cfg").exists() or (path / RESULTS_MARK).exists()):
            return True
        return self._matches(path, is_folder)

    def _matches(self, path: Path, is_folder: bool) -> bool:
        for folder in path.parents:
            relative = path.relative_to(folder).as_posix()
            is_ignored = self._spec(folder).check_file(f"{relative}/" if is_folder else relative).include
            if is_ignored is not None or folder == self._top:
                return bool(is_ignored)
        return False

    def _spec(self, folder: Path) -> pathspec.GitIgnoreSpec:
        if folder not in self._specs:
            present = [folder / name for name in IGNORE_FILES if (folder / name).is_file()]
            lines = [line for path in present for line in _ignore_lines(path)]
            self._specs[folder] = pathspec.GitIgnoreSpec.from_lines(lines)
        return self._specs[folder]


def select(root: Path, left_out: Collection[Path] = ()) -> list[str]:
    """Return the relative paths to send. Raise InputError if they are too large or too many."""
    sizes: dict[str, int] = {}
    for relative in files.walk(root, Ignores(root, left_out)):
        sizes[relative] = 0 if relative.endswith("/") else (root / relative).stat().st_size
        if len(sizes) > 5 * MAX_FILES:
            break  # enough to say what is big
    if sum(sizes.values()) > MAX_BYTES or len(sizes) > MAX_FILES:
        raise InputError(_too_big(root, sizes))
    return list(sizes)


def _ignore_lines(path: Path) -> list[str]:
    try:
        lines = text.read_small(path).splitlines()
    except InputError:  # git accepts any encoding
        lines = path.read_text(errors="replace").splitlines()
    return [line for line in lines if _is_pattern(line)]


def _is_pattern(line: str) -> bool:
    """Return whether a line is a valid pattern. git skips a malformed line, but pathspec would raise."""
    try:
        pathspec.GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _too_big(root: Path, sizes: dict[str, int]) -> str:
    groups: dict[str, list[int]] = collections.defaultdict(list)
    for relative, size in sizes.items():
        top, slash, _ = relative.partition("/")
        groups[relative if size > MAX_BYTES / 4 else top + slash].append(size)
    biggest = sorted(groups.items(), key=lambda group: -max(sum(group[1]) / MAX_BYTES, len(group[1]) / MAX_FILES))
    listing = "".join(
        f"    {name}  {size_text(sum(members))}{f', {len(members):,} files' if name.endswith('/') else ''}\n"
        for name, members in biggest[:5]
    )
    return (
        f"{root} is too big to send as code: {size_text(sum(sizes.values()))} in {len(sizes):,} files, where the "
        f"limit is {size_text(MAX_BYTES)} and {MAX_FILES:,} files. The largest parts:\n{listing}"
        "List them in .launchignore, or under the job's `inputs` if the script needs them."
    )


def commit_of(folder: Path) -> str:
    """Return the folder's git commit, with a note if it has changes. The text is empty outside a repository."""
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return ""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no", "."]
    try:
        lines = subprocess.run(command, cwd=folder, capture_output=True, timeout=10).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        return ""
    commit = next((line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid ")), "")
    if not commit.isalnum():  # git prints "(initial)" before the first commit
        return ""
    return commit if all(line.startswith(b"#") for line in lines) else f"{commit}, with changes"
