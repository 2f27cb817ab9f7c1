"""Finds the saves on this host that match the job's pattern, and copies one if its files are all of the same save.

It only looks at files and processes, so the script may be in any language, and the host needs no inotify. The files are
copied and not linked, since nothing tells the agent that the script is about to write over them.
"""

import contextlib
import os
import shutil
import stat
import time
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from podlaunch_payload.agent import processes, put_back, save_paths
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.patterns import RANK, Key, Match, SavePattern
from podlaunch_payload.helper import files
from podlaunch_payload.helper.wire import CHUNK
from podlaunch_payload.store.stages import without_numbers

_ZIP_START = b"PK\x03\x04"
_MAX_HELD = 100  # a process may have only so many open files


class Version(NamedTuple):
    """What changes when a file is written or replaced, but not when it is renamed."""

    inode: int
    size: int
    changed_at: int


Versions = dict[Path, Version]


class NotWholeError(Exception):
    """A save cannot be shown to be whole. The message completes "it was not committed, because"."""


@dataclass(frozen=True)
class Marked:
    """A save that has its done file on this host, or one for each rank. Those files may be half written themselves."""

    key: Key
    done: Versions
    done_at: int  # by the disk's clock, in nanoseconds

    @property
    def versions(self) -> frozenset[Version]:
        return frozenset(self.done.values())

    @property
    def order(self) -> tuple[int, list[tuple[int, str]]]:
        """What sorts saves by age. Files that are written within a few milliseconds get the same time."""
        return max(done.changed_at for done in self.versions), _natural(self.key)


@dataclass
class Part:
    """This host's files of one save."""

    paths: list[Path] = field(default_factory=list)
    files: Versions = field(default_factory=dict)
    links: dict[Path, Path] = field(default_factory=dict)  # symbolic links to one of `paths`, such as `latest`
    folders: Versions = field(default_factory=dict)


class PatternFiles:
    """The files on this host that match the pattern. Create this before the job starts, and after `put_back`."""

    def __init__(self, folder: AttemptFolder, pattern: SavePattern, ranks: int) -> None:
        self.written: set[int] = set()  # the places in `pattern.paths` of those that a save has had on this host
        self._folder, self._pattern = folder, pattern
        self._ranks = ranks
        self._done_times: dict[Version, int] = {}
        self._matches: list[list[Match]] = []
        self._done: list[Match] = []
        self.look()
        everything = [match.path for matches in [*self._matches, self._done] for match in matches]
        self._at_start = {version for path in everything for version in _versions_below(path).values()}
        self._at_start |= set(_versions(match.path for match in self._done).values())
        record = put_back.files_put_back(folder)
        own = record.stamps.keys() - set(record.of_other_hosts)
        self._own_put_back = {save_paths.on_host(folder, stored) for stored in own}

    def look(self) -> None:
        """Match the patterns again."""
        self._matches = self._pattern.matches(self._folder)
        self._done = self._pattern.done_files(self._folder, self._matches[0])

    def new_saves(self) -> dict[Key, Path]:
        """Return a path of each save that the job has begun, with or without its done file."""
        return {
            key: paths[0]
            for key, paths in self._saves().items()
            if any(set(_versions_below(path).values()) - self._at_start for path in paths)
        }

    def marked(self) -> list[Marked]:
        """Return the saves for which the job has written done files, oldest first."""
        groups: dict[Key, Versions] = {}
        for match in self._done:
            if (version := _versions([match.path]).get(match.path)) and version not in self._at_start:
                groups.setdefault(match.key, {})[match.path] = version
        saves, marked = self._saves(), []
        is_in_rank_folder = (
            RANK in self._pattern.paths[0]
            and "/" not in self._pattern.done
            and any(match.path.is_dir() for match in self._matches[0])
        )
        needed = 1
        if self._pattern.has_done_for_each_rank or is_in_rank_folder:
            needed = self._ranks = max([self._ranks, *map(len, groups.values())])  # a process may hold several ranks
        for key, done in groups.items():
            with contextlib.suppress(FileNotFoundError):
                done_at = max(self._done_time(path, version) for path, version in done.items())
                whole_key = key if len(key) == self._pattern.key_length else _newest_by(done_at, key, saves)
                if whole_key is not None and whole_key in saves and len(done) >= needed:
                    marked.append(Marked(whole_key, done, done_at))
        return sorted(marked, key=lambda save: save.order)

    def part(self, key: Key, done: Versions | None) -> Part:
        """Return the files that the job has written for a save.

        Without `done`, another host's done file marks the save. A done file on this host is then left out, because
        nothing shows that it is whole.
        """
        part = Part()
        paths = [match.path for matches in self._matches for match in matches if match.belongs_to(key)]
        paths = list(dict.fromkeys([*paths, *(done or ())]))
        targets = {path.resolve(): path for path in paths if not path.is_symlink()}
        left_out = {match.path for match in self._done} if done is None else set()
        for path in paths:
            if path.is_symlink() and (target := targets.get(Path(os.path.realpath(path)))):
                part.links[path] = target
                continue
            below = {file: version for file, version in _versions_below(path).items() if file not in left_out}
            if new := {file: version for file, version in below.items() if version not in self._at_start}:
                if not any(map(path.is_relative_to, part.paths)):
                    part.paths.append(path)
                part.files |= new
                part.folders |= _versions({up for file in new for up in file.parents if up.is_relative_to(path)})
            if done is not None:
                part.files |= self._still_needed(below, new)
        return part

    def copy(self, key: Key, done: Versions | None, done_at: int) -> tuple[Part, Path]:
        """Copy a save beside the sealed steps, and return its files and the copy. `done` is as in `part`.

        No file may be open for writing, be newer than `done_at`, or change before the copy is complete. So the copy is
        what was on the disk when the done file was written.
        """
        part = self.part(key, done)
        self._check(part, key, done, done_at)
        target = files.temporary_beside(self._folder.sealed_step(0))
        target.mkdir(parents=True)
        try:
            size = sum(version.size for version in part.files.values())
            if shutil.disk_usage(target).free < 2 * size:  # the script's next save needs room too
                raise NotWholeError(f"the disk has no room for a copy of {size / 1e9:.1f} GB. Free some space")
            with contextlib.suppress(FileNotFoundError):
                for path in part.files:
                    self.copy_of(path, target).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(path, self.copy_of(path, target))
            self.look()
            if self.part(key, done) != part or (done and _versions(done) != done):
                raise NotWholeError("the script changed or removed it while it was being copied. Save less often")
        except BaseException:
            files.remove(target)
            raise
        return part, target

    def copy_of(self, path: Path, copied: Path) -> Path:
        return copied / save_paths.stored_path(self._folder, path)

    def has_grown(self, marked: Marked, part: Part, copied: Path) -> bool:
        """Return whether the script has added to a done file since it was copied, so that the copy is half of it."""
        for path, now in _versions(marked.done.keys() & part.files.keys()).items():
            if now.size > marked.done[path].size:
                with contextlib.suppress(FileNotFoundError):
                    if _starts_with(path, self.copy_of(path, copied)):
                        return True
        return False

    def is_first_path(self, marked: Marked) -> bool:
        """Return whether a done file is itself what the first pattern names, and so is more than a marker."""
        return any(match.path in marked.done for match in self._matches[0])

    def written_after(self, marked: Marked) -> Versions:
        """Return the save's files that are newer than its done files, unless those have been written again too."""
        if _versions(marked.done) != marked.done:
            return {}
        own = self._saves().get(marked.key, [])
        below = (item for path in own for item in _versions_below(path).items())
        return {path: version for path, version in below if version.changed_at > marked.done_at}

    def too_late(self, path: Path) -> str:
        return (
            f"{self.shown(path)} was changed after {self._pattern.done} was written. `checkpoints.done` must name the "
            "file that is written last, and the script must leave time to copy a save"
        )

    def shown(self, path: Path) -> str:
        return save_paths.shown(save_paths.stored_path(self._folder, path))

    def _check(self, part: Part, key: Key, done: Versions | None, done_at: int) -> None:
        if opened := processes.open_for_writing(part.files):
            raise NotWholeError(f"{self.shown(min(opened))} was still open for writing")
        # A folder's time shows that a file was moved in, or that the script has begun to remove the save.
        for path, version in (part.files | part.folders).items():
            if version.changed_at > done_at:
                raise NotWholeError(self.too_late(path))
        if done is None:
            return
        for path in done.keys() & part.files.keys():
            if _is_cut_short(path):
                raise NotWholeError(f"{self.shown(path)} is a zip file that was cut short")
        present = {
            place
            for place, matches in enumerate(self._matches)
            for match in matches
            if match.belongs_to(key) and any(path.is_relative_to(match.path) for path in [*part.files, *part.links])
        }
        if missing := self.written - present:
            raise NotWholeError(f"it has no {self._pattern.paths[min(missing)]}, which earlier saves had")
        self.written |= present

    def _still_needed(self, below: Versions, new: Versions) -> Versions:
        """Return the files that this host saved in an earlier attempt and need not write again, such as a config.

        A file that differs from a new one only in a number, such as a rank, is a part of the earlier save alone.
        """
        replaced = {without_numbers(str(path)) for path in new}
        return {
            path: version
            for path, version in below.items()
            if path in self._own_put_back and without_numbers(str(path)) not in replaced
        }

    def _saves(self) -> dict[Key, list[Path]]:
        saves: dict[Key, list[Path]] = {}
        for match in (match for matches in self._matches for match in matches):
            # A link such as `model_latest.pt` is another name of a save.
            if len(match.key) == self._pattern.key_length and not (match.key and match.path.is_symlink()):
                saves.setdefault(match.key, []).append(match.path)
        return saves

    def _done_time(self, path: Path, version: Version) -> int:
        """Return when a done file got its content and its name. A later change of its mode or links does not count."""
        if version not in self._done_times:
            self._done_times[version] = max(version.changed_at, path.lstat().st_ctime_ns)
        return self._done_times[version]


class Reads:
    """Notices whether the job reads any of the files that were put back, by their times of access.

    The files are held open, because the script may replace them.
    """

    def __init__(self, folder: AttemptFolder) -> None:
        self._held: list[int] = []
        stamps = put_back.files_put_back(folder).stamps
        paths = [save_paths.on_host(folder, stored) for stored, stamp in stamps.items() if stamp]
        with contextlib.suppress(OSError):
            if 0 < len(paths) <= _MAX_HELD and any(map(_records_reads, paths)):
                self._held = [os.open(_unread(path), os.O_RDONLY) for path in paths]

    def are_none(self) -> bool:
        """Return whether it is certain that no file was read."""
        return bool(self._held) and not any(os.fstat(file).st_atime_ns for file in self._held)

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())


def _unread(path: Path) -> Path:
    os.utime(path, ns=(0, path.stat().st_mtime_ns))
    return path


def _records_reads(path: Path) -> bool:
    """Return whether reading this file sets its time of access. A disk that is mounted with `noatime` does not."""
    with _unread(path).open("rb") as file:
        file.read(1)
    return path.stat().st_atime_ns != 0


def monotonic_at(disk_time: int) -> float:
    """Return a time of the disk's clock on the monotonic clock."""
    return time.monotonic() - (time.time_ns() - disk_time) / 1e9


def disk_time_at(monotonic: float) -> int:
    return time.time_ns() - round((time.monotonic() - monotonic) * 1e9)


def _newest_by(done_at: int, key: Key, saves: Mapping[Key, list[Path]]) -> Key | None:
    """Return the save that a done file marks if several saves share that file, as they do one named `latest`."""
    times = {
        own: max(version.changed_at for version in versions.values())
        for own, paths in saves.items()
        if own[: len(key)] == key and (versions := _versions(paths))
    }
    earlier = [own for own in times if times[own] <= done_at]
    return max(earlier, key=lambda own: (times[own], _natural(own)), default=None)


def _natural(key: Key) -> list[tuple[int, str]]:
    return [(len(value), value) for value in key]


def _versions(paths: Iterable[Path], follow_links: bool = False) -> Versions:
    """Return the version of each of the paths that exists."""
    versions = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = path.stat(follow_symlinks=follow_links)
            size = status.st_size if stat.S_ISREG(status.st_mode) else 0
            versions[path] = Version(status.st_ino, size, status.st_mtime_ns)
    return versions


def _versions_below(path: Path) -> Versions:
    """Return the version of a file, or of each file in a folder."""
    with contextlib.suppress(FileNotFoundError):
        found = [path / below for below in files.walk(path)] if path.is_dir() else [path]
        return _versions(filter(Path.is_file, found), follow_links=True)
    return {}


def _is_cut_short(path: Path) -> bool:
    """Return whether this is the start of a zip file, as torch.save and numpy.savez write, without its end."""
    with path.open("rb") as file:
        return file.read(len(_ZIP_START)) == _ZIP_START and not zipfile.is_zipfile(file)


def _starts_with(path: Path, start: Path) -> bool:
    with path.open("rb") as whole, start.open("rb") as first:
        while block := first.read(CHUNK):
            if whole.read(len(block)) != block:
                return False
    return True
