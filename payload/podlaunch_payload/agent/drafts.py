"""The draft of a named save: this host's files of one step, linked beside the sealed steps until the save is whole.

A named save keeps the name and path that the script gave it. Ranks write drafts through `rank_saves`, and the agent
publishes them in `named_saves`. Every function here expects its caller to hold `locked`.
"""

import contextlib
import dataclasses
import errno
import fnmatch
import functools
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent import hardlinks, save_paths
from podlaunch_payload.agent.hardlinks import Stamps
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.helper import files, locks
from podlaunch_payload.store.stages import Named, Origin

# Files up to this size are copied and not linked, since scripts write over such files themselves.
SMALL_BYTES = 1 << 20
_POINTER_BYTES = 1 << 16
_LOGS = ("*.log", "log*.txt", "*.jsonl", "*.csv", "*.out", "events.out.tfevents.*")


@dataclass
class Draft:
    """The state of one step's save on this host. Paths are stored paths."""

    step: int
    origin: Origin
    position: int = 0  # how many batches the ranks that save had begun
    began_at: int = 0  # by the disk's clock, in nanoseconds
    writing: list[int] = field(default_factory=list)  # ranks that are inside a save, once for each save
    returned: list[int] = field(default_factory=list)  # ranks that have saved, and may still be adding files
    gone_on: list[int] = field(default_factory=list)
    has_failed: bool = False
    is_overwritten: bool = False  # a later save has begun at one of its paths
    inodes: dict[str, int] = field(default_factory=dict)  # of its paths and their folders, to follow a rename
    at_return: Stamps = field(default_factory=dict)  # its files when the framework last returned
    taken: Stamps | None = None  # the draft's own files after the latest `refresh`

    @property
    def named(self) -> Named:
        assert self.origin.named
        return self.origin.named

    def change(self, paths: list[str], links: dict[str, str] | None = None) -> None:
        named = Named(self.named.framework, list(dict.fromkeys(paths)), self.named.links if links is None else links)
        self.origin = dataclasses.replace(self.origin, named=named)


def locked(folder: AttemptFolder) -> contextlib.AbstractContextManager[None]:
    return locks.holding(folder.drafts / "lock")


def files_of(folder: AttemptFolder, step: int) -> Path:
    return folder.drafts / f"step-{step}"


def load(folder: AttemptFolder, step: int) -> Draft | None:
    with contextlib.suppress(records.RecordError):  # emptied by a power failure
        return records.load_if_present(Draft, _record_of(folder, step))
    return None


def steps(folder: AttemptFolder) -> list[int]:
    """Return the steps that have a draft, oldest first. This needs no lock."""
    return sorted(int(path.stem.removeprefix("step-")) for path in folder.drafts.glob("step-*.json"))


def load_all(folder: AttemptFolder) -> list[Draft]:
    return [draft for step in steps(folder) if (draft := load(folder, step))]


def save(folder: AttemptFolder, draft: Draft) -> None:
    records.save(_record_of(folder, draft.step), draft, durable=False)


def changed_at(folder: AttemptFolder, step: int) -> int:
    """Return when the draft's record was last written, by the disk's clock."""
    return _record_of(folder, step).stat().st_mtime_ns


def remove(folder: AttemptFolder, step: int) -> None:
    return_held(folder, step)
    files.remove(_record_of(folder, step))
    files.remove(files_of(folder, step))


def hold_linked(folder: AttemptFolder, step: int, path: str) -> None:
    """Move earlier saves' files away from a path that is saved again. Writing over them would change their links."""
    parts = [*folder.sealed.glob("step-*/"), *folder.drafts.glob("step-*/")]
    for stored in stamps_at(folder, path):
        source = save_paths.on_host(folder, stored)
        with contextlib.suppress(FileNotFoundError):  # another host on the same disk has moved it
            if any((part / stored).is_file() and (part / stored).samefile(source) for part in parts):
                (held := _held(folder, step) / stored).parent.mkdir(parents=True, exist_ok=True)
                source.replace(held)


def return_held(folder: AttemptFolder, step: int) -> None:
    """Give back the held files that the save did not write again."""
    if (held := _held(folder, step)).exists():
        for stored in files.walk(held):
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                os.link(held / stored, save_paths.on_host(folder, stored))
        files.remove(held)


def note_return(folder: AttemptFolder, draft: Draft) -> None:
    """Record what the save's paths hold now that the framework has written them."""
    for path in draft.named.paths:
        source = save_paths.on_host(folder, path)
        for place in (source, source.parent):
            with contextlib.suppress(FileNotFoundError):
                draft.inodes[save_paths.stored_path(folder, place)] = place.lstat().st_ino
    draft.at_return = stamps_of(folder, draft)


def refresh(folder: AttemptFolder, draft: Draft) -> None:
    """Make the draft's files the same as those at the save's paths now. If the script deleted the save, keep them.

    If that cannot be done, the draft has failed, and its files are removed so that they do not fill the job's disk.
    """
    try:
        if not draft.has_failed:
            _take_files(folder, draft)
            draft.taken = hardlinks.stamps_of(files_of(folder, draft.step))
    except OSError as error:
        draft.has_failed = True
        files.remove(files_of(folder, draft.step))
        place = save_paths.on_host(folder, draft.named.paths[0]).parent
        hardlinks.warn(folder, f"a save in {place} is not committed: {error.strerror or error}")
        if not (hardlinks.saved_steps(folder) or hardlinks.resume_of(folder).checkpoints):
            # A restart must not set the save aside, since the run has no checkpoint to put in its place.
            keep_begun(folder, [save for save in begun(folder) if save.step != draft.step])


def is_on_another_disk(folder: AttemptFolder, stored: str) -> bool:
    """Return whether the files at a stored path have to be copied, because they cannot be linked."""
    with contextlib.suppress(FileNotFoundError):
        return save_paths.on_host(folder, stored).stat().st_dev != folder.drafts.stat().st_dev
    return False


def _take_files(folder: AttemptFolder, draft: Draft) -> None:
    return_held(folder, draft.step)
    draft.change([_follow_rename(folder, draft, path) for path in draft.named.paths])
    target = files_of(folder, draft.step)
    target.mkdir(exist_ok=True)
    if not (wanted := stamps_of(folder, draft)):
        return
    pointers, links = _pointers(folder, draft)
    wanted, present = pointers | wanted, hardlinks.stamps_of(target)
    if present.keys() - wanted.keys():
        files.remove(target)
        target.mkdir()
        present = {}
    new = {stored: stamp for stored, stamp in wanted.items() if present.get(stored) != stamp}
    to_copy = sum(stamp[0] for stored, stamp in new.items() if stamp and is_on_another_disk(folder, stored))
    if to_copy and shutil.disk_usage(target).free < to_copy + files.LEAST_FREE_BYTES:
        problem = f"it is on another disk, and {folder.scratch} has no room for a copy"
        raise OSError(errno.ENOSPC, f"{problem}. Give the hosts a larger scratch disk.")
    for stored, stamp in new.items():
        with contextlib.suppress(FileNotFoundError):  # a temporary file of a rank that is still saving
            _add(save_paths.on_host(folder, stored), target / stored, stamp)
    draft.change(draft.named.paths, links)


def stamps_of(folder: AttemptFolder, draft: Draft) -> Stamps:
    """Return the files that belong to the save now."""
    stamps: Stamps = {}
    for path in draft.named.paths:
        at_path = stamps_at(folder, path)
        # A folder that holds the job's code or other saves is not all this save's.
        if save_paths.is_place(path) or holds_other_saves(folder, path):
            at_path = {stored: stamp for stored, stamp in at_path.items() if stamp and stamp[1] >= draft.began_at}
        stamps |= at_path
    return stamps


def stamps_at(folder: AttemptFolder, path: str) -> Stamps:
    """Return the stamp of the file at a stored path, or of each file in the folder there, by stored path."""
    source = save_paths.on_host(folder, path)
    found: Stamps = {}
    is_place = save_paths.is_place(path)  # only then can a file be below another place, which is slow to find out
    with contextlib.suppress(FileNotFoundError):
        for below in files.walk(source) if source.is_dir() else [""]:
            with contextlib.suppress(FileNotFoundError):
                status = (source / below).stat()
                stored = save_paths.stored_path(folder, source / below) if is_place else f"{path}/{below}".rstrip("/")
                found |= {f"{stored}/": []} if below.endswith("/") else {stored: [status.st_size, status.st_mtime_ns]}
    return found


def holds_other_saves(folder: AttemptFolder, path: str) -> bool:
    """Return whether a save was begun below a stored path that is not a whole place."""
    return any(save.path.startswith(f"{path}/") for save in begun(folder))


@dataclass(frozen=True)
class Begun:
    """A path to which a save was begun on this host. These records outlast their attempt."""

    attempt: str  # the name of its folder
    step: int
    path: str


def note_begun(folder: AttemptFolder, step: int, path: str) -> None:
    with folder.begun_saves.open("ab") as journal:
        journal.write(records.encode(Begun(folder.root.name, step, path)))


def begun(folder: AttemptFolder) -> Iterator[Begun]:
    """Yield the saves that any attempt of the run has begun on this host, oldest first."""
    with contextlib.suppress(FileNotFoundError):
        for line in folder.begun_saves.read_bytes().splitlines():
            with contextlib.suppress(records.RecordError):  # cut short by a power failure
                yield _decode_begun(line)


def keep_begun(folder: AttemptFolder, saves: list[Begun]) -> None:
    """Forget every begun save but these."""
    files.write_atomically(folder.begun_saves, b"".join(map(records.encode, saves)), durable=False)


@functools.cache  # every save reads all earlier lines
def _decode_begun(line: bytes) -> Begun:
    return records.decode(Begun, line, "a begun save")


def _follow_rename(folder: AttemptFolder, draft: Draft, path: str) -> str:
    """Return where a save is now, if the script has renamed it or its folder."""
    source = save_paths.on_host(folder, path)
    if os.path.lexists(source):
        return path
    for moved in (source, source.parent):
        inode = draft.inodes.get(save_paths.stored_path(folder, moved))
        with contextlib.suppress(FileNotFoundError):
            for sibling in moved.parent.iterdir():
                if sibling != moved and sibling.lstat().st_ino == inode:
                    renamed = save_paths.stored_path(folder, sibling / source.relative_to(moved))
                    note_begun(folder, draft.step, renamed)
                    return renamed
    return path


def _pointers(folder: AttemptFolder, draft: Draft) -> tuple[Stamps, dict[str, str]]:
    """Return the small files that the script wrote beside the save, and the links that it made to it.

    Scripts find their newest save by such a file or link, often named `latest`.
    """
    sources = {save_paths.on_host(folder, path): path for path in draft.named.paths if not save_paths.is_place(path)}
    resolved = {source.resolve(): path for source, path in sources.items() if not source.is_symlink()}
    stamps: Stamps = {}
    links = {}
    # Other programs write into the home folder and /tmp too.
    parents = {source.parent for source in sources} - {Path.home(), Path("/tmp")}
    for sibling in (child for parent in parents if parent.is_dir() for child in parent.iterdir()):
        with contextlib.suppress(FileNotFoundError):
            stored, status = save_paths.stored_path(folder, sibling), sibling.lstat()
            is_new = status.st_mtime_ns >= draft.began_at and not sibling.name.endswith(files.PARTIAL_SUFFIX)
            if sibling.is_symlink():
                if target := resolved.get(Path(os.path.realpath(sibling))):
                    links[stored] = target
            elif is_new and sibling.is_file() and status.st_size <= _POINTER_BYTES and not _is_log(sibling):
                stamps[stored] = [status.st_size, status.st_mtime_ns]
    return stamps, links


def _add(source: Path, target: Path, stamp: list[int]) -> None:
    if stamp:
        target.unlink(missing_ok=True)
    if stamp and (stamp[0] <= SMALL_BYTES or _is_log(source)):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)
    else:
        files.link_or_copy(source, target)


def _is_log(path: Path) -> bool:
    return any(fnmatch.fnmatch(path.name, pattern) for pattern in _LOGS)


def _record_of(folder: AttemptFolder, step: int) -> Path:
    return folder.drafts / f"step-{step}.json"


def _held(folder: AttemptFolder, step: int) -> Path:
    return folder.drafts / f"held-{step}"
