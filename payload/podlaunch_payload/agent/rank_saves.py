"""A rank's side of a named save. The patches of frameworks call this.

It uses no collective operation, since many scripts save on one rank only. Instead each rank counts the batches that it
begins, which is its *position*. A save is whole on a host once every rank there has gone on from it.
"""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from podlaunch_payload.agent import drafts, hardlinks, named_saves, patterns, put_back, save_paths
from podlaunch_payload.agent.drafts import Draft
from podlaunch_payload.agent.layout import AttemptFolder, own_attempt
from podlaunch_payload.agent.sealing import read_number
from podlaunch_payload.store.stages import Named, Origin

_nesting = threading.local()


class _Rank:
    """This process's position, and the saves that it has yet to go on from."""

    def __init__(self, folder: AttemptFolder) -> None:
        # A script that starts its ranks itself may give them only a local number.
        self.folder, self.number = folder, global_rank(int(os.environ.get("LOCAL_RANK") or 0))
        folder.rank_positions.mkdir(exist_ok=True)
        # A shell script may run several processes one after another as this rank.
        self.returned = set(drafts.steps(folder))
        self.position = read_number(path := folder.rank_positions / str(self.number)) or 0
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self.write_position()

    def write_position(self) -> None:
        os.pwrite(self._file, b"%20d" % self.position, 0)

    def leave_saves(self, but: int | None = None) -> None:
        """Take the final state of the saves from which this rank has returned. Call this with the drafts locked."""
        for step in sorted(self.returned - {but}):
            self.returned.discard(step)
            if (draft := drafts.load(self.folder, step)) and self.number in draft.returned:
                if not draft.is_overwritten:
                    drafts.refresh(self.folder, draft)
                draft.returned.remove(self.number)
                draft.gone_on.append(self.number)
                drafts.save(self.folder, draft)


def go_on() -> None:
    """Record that this rank begins another batch, and so has finished with its earlier saves."""
    if _is_ignored() or not (folder := own_attempt()):
        return
    with _warning_of_errors(folder):
        rank = _own_rank(folder)
        if rank.returned:
            with drafts.locked(folder):
                rank.leave_saves()
        rank.position += 1
        rank.write_position()


@dataclass(frozen=True)
class Saving:
    """A save that has begun. Without a rank, it is one that podlaunch ignores."""

    rank: _Rank | None = None
    step: int = 0

    def finish(self) -> None:
        """Record that this rank has written its files. Any thread may call this."""
        self._end(has_failed=False)

    def fail(self) -> None:
        """Record that the save raised an error, so that its step is not committed."""
        self._end(has_failed=True)

    def _end(self, has_failed: bool) -> None:
        if not (rank := self.rank):
            return
        with _warning_of_errors(rank.folder), drafts.locked(rank.folder):
            if not (draft := drafts.load(rank.folder, self.step)) or rank.number not in draft.writing:
                return
            draft.writing.remove(rank.number)
            draft.has_failed |= has_failed
            if has_failed:
                drafts.return_held(rank.folder, self.step)
            drafts.note_return(rank.folder, draft)
            draft.returned = sorted({*draft.returned, rank.number})
            drafts.save(rank.folder, draft)
            rank.returned.add(self.step)


def begin(
    step: int,
    path: str | os.PathLike[str],
    framework: str,
    origin: Origin | None = None,
    writes_over: bool = True,
    is_written: bool = False,
) -> Saving:
    """Record that this rank is about to write a file or folder that belongs to the checkpoint of `step`.

    All saves of one step become one checkpoint, with the latest `origin`. The default is that of a script's own save.
    Unless the framework `writes_over` the files at the path, it deletes them all, and none is given back. A path that
    `is_written` already only joins the checkpoint, so its files are left as they are.
    """
    if _is_ignored() or "://" in os.fspath(path) or not (folder := own_attempt()):
        return Saving()
    with _warning_of_errors(folder), drafts.locked(folder):
        rank, stored = _own_rank(folder), save_paths.stored_path(folder, path)
        rank.leave_saves(but=step)
        draft = drafts.load(folder, step)
        if not draft and named_saves.script_marks_its_saves(folder):
            return Saving()
        named = draft.named if draft else Named(framework, [])
        origin = dataclasses.replace(origin or hardlinks.script_origin(folder), named=named)
        if not draft:
            drafts.save(folder, draft := Draft(step, origin))
            draft.began_at = drafts.changed_at(folder, step)
        if not is_written and (stored not in named.paths or (rank.number in draft.gone_on and not draft.writing)):
            _prepare_path(folder, step, stored, writes_over)
        draft.origin, draft.position = origin, max(draft.position, rank.position)
        draft.change([*named.paths, stored])
        draft.writing.append(rank.number)
        draft.gone_on = [number for number in draft.gone_on if number != rank.number]
        drafts.save(folder, draft)
        return Saving(rank, step)
    return Saving()


@contextlib.contextmanager
def saving(step: int, path: str | os.PathLike[str], framework: str, origin: Origin | None = None) -> Iterator[None]:
    """Call `begin`, and count the save as written when the block ends. Saves inside the block are parts of this one."""
    save = begin(step, path, framework, origin)
    try:
        with ignored():
            yield
    except BaseException:
        save.fail()
        raise
    save.finish()


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """Ignore this thread's saves and batches inside the block, because an outer framework takes care of them."""
    _nesting.depth = getattr(_nesting, "depth", 0) + 1
    try:
        yield
    finally:
        _nesting.depth -= 1


@dataclass(frozen=True)
class RestoredSave:
    """A named save that was put back on this host. Its paths are in the order in which they were saved."""

    step: int
    paths: list[Path]
    framework: str
    origin: Origin


def restored(step: int | None = None) -> RestoredSave | None:
    """Return the save of `step`, or else the newest, if it was put back for this attempt."""
    folder = None if patterns.VARIABLE in os.environ else own_attempt()
    for checkpoint in reversed(hardlinks.resume_of(folder).checkpoints if folder else []):
        if folder and (named := checkpoint.origin.named) and step in (None, checkpoint.step):
            paths = [save_paths.on_host(folder, path) for path in named.paths]
            return RestoredSave(checkpoint.step, paths, named.framework, checkpoint.origin)
    return None


def _prepare_path(folder: AttemptFolder, step: int, path: str, writes_over: bool) -> None:
    """Keep the earlier saves at a path from being changed by the new one, or from becoming a part of it."""
    for earlier in drafts.load_all(folder):
        if earlier.step != step and any(save_paths.is_within(other, path) for other in earlier.named.paths):
            earlier.is_overwritten = True
            drafts.save(folder, earlier)
    drafts.note_begun(folder, step, path)
    put_back.remove_other_hosts_files(folder, path)
    if writes_over:
        drafts.hold_linked(folder, step, path)


def _is_ignored() -> bool:
    return bool(getattr(_nesting, "depth", 0)) or patterns.VARIABLE in os.environ


def _own_rank(folder: AttemptFolder) -> _Rank:
    return _rank_of(folder, os.getpid())


@functools.cache
def _rank_of(folder: AttemptFolder, _pid: int) -> _Rank:
    """Return the state of one process. A forked child is another rank."""
    return _Rank(folder)


def global_rank(default: int = 0) -> int:
    """Return this process's rank in its process group, or else the one that its engine gave it, or else `default`."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK") or default)


@contextlib.contextmanager
def _warning_of_errors(folder: AttemptFolder) -> Iterator[None]:
    """Let the job go on if a save cannot be recorded."""
    try:
        yield
    except OSError as error:
        hardlinks.warn(folder, f"a save of the job could not be recorded, and is not committed: {error}")
