"""Stages the job's checkpoint folders that have a `.done` mark, and explains the folders that are not staged."""

import contextlib
import ctypes
import os
import re
import struct
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from podlaunch_payload.agent import hardlinks
from podlaunch_payload.agent.hardlinks import Save
from podlaunch_payload.agent.layout import CHECKPOINT_NAME, DONE, AttemptFolder
from podlaunch_payload.helper import files

# How long to wait for a removal or rewrite that is under way to become visible.
_SETTLE_SECONDS = 0.5
_LOOKS_LIKE_CHECKPOINT = re.compile("checkpoint|ckpt|step", re.IGNORECASE)
_IN_MOVED_TO, _IN_CREATE = 0x80, 0x100
_INOTIFY_EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie and the length of the name that follows


class Marks:
    """Stages the folders that a script marks in its output folder, in the order in which it saved them."""

    def __init__(self, folder: AttemptFolder) -> None:
        self._folder = folder
        self._seen: dict[str, int] = {}  # the folders that were handled, each with its place in the creation order
        self._creations: _CreationOrder | None = None

    def watch(self) -> None:
        """Start recording the order in which folders are created. Call this before the job starts."""
        if sys.platform == "linux":
            self._creations = _CreationOrder(self._folder.output)

    def close(self) -> None:
        if self._creations:
            self._creations.close()

    def stage_new(self) -> None:
        for name, created in self._newly_marked():
            with contextlib.suppress(FileNotFoundError):  # the script rotated it away
                if self._stage(self._folder.output / name):
                    self._seen[name] = created

    def _newly_marked(self) -> list[tuple[str, int]]:
        """Return the name and creation order of each marked folder that is not yet handled, oldest first."""
        output = self._folder.output
        children = os.listdir(output) if output.is_dir() else []
        order = self._creations.order() if self._creations else {}
        names = [
            name for name in children if self._seen.get(name) != order.get(name, -1) and CHECKPOINT_NAME.fullmatch(name)
        ]
        marked = []
        # Newest first: once a later save is seen to be marked, so is every earlier one.
        for name in sorted(names, key=lambda name: order.get(name, -1), reverse=True):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                marked.append((order.get(name, -1), (output / name / DONE).stat().st_mtime_ns, _step_of(name), name))
        return [(name, created) for created, *_, name in sorted(marked)]

    def _stage(self, checkpoint: Path) -> bool:
        """Stage a marked folder, or warn about it. Return False if the folder has to be checked again."""
        folder, mark = self._folder, checkpoint / DONE
        if checkpoint == _being_saved(folder):
            return False
        if earlier := hardlinks.save_from(folder, checkpoint):  # by the Trainer hook, or under this name before
            result = Survey()
            _compare(folder, checkpoint, earlier, result)
            for problem in result.problems:
                hardlinks.warn(folder, problem)
            return True
        stamps = hardlinks.stamps_of(checkpoint)
        drafted = hardlinks.draft(folder, checkpoint, stamps)
        try:
            # A folder that changed after its mark may be halfway through being removed, or written again.
            folders = {checkpoint, *(checkpoint / parent for path in stamps for parent in Path(path).parents)}
            marked_at = mark.stat().st_ctime_ns
            is_rewritten = any(stamp and stamp[1] > marked_at for stamp in stamps.values())
            if is_rewritten or max(path.stat().st_mtime_ns for path in folders) > marked_at:
                time.sleep(_SETTLE_SECONDS)
            # Publish only if nothing changed while the files were linked. Otherwise the draft could mix two saves.
            if not mark.exists() or hardlinks.stamps_of(checkpoint) != stamps:
                return False
            save = Save(_step_of(checkpoint.name), hardlinks.script_origin(folder), str(checkpoint), stamps)
            if not hardlinks.publish(folder, save, drafted):
                hardlinks.warn(folder, hardlinks.out_of_order_warning(folder, checkpoint))
            elif is_rewritten and mark.stat().st_ctime_ns == marked_at:
                hardlinks.warn(folder, f"{checkpoint} has files that are newer than its {DONE}. Create that file last.")
            return True
        finally:
            files.remove(drafted)


class _CreationOrder:
    """The order in which a folder's children are made, from inotify.

    Linux gives files that are written within a few milliseconds the same time, and the clock may be set back.
    """

    def __init__(self, folder: Path) -> None:
        libc = ctypes.CDLL(None)
        self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _IN_CREATE | _IN_MOVED_TO)
        self._order: dict[str, int] = {}
        self._count = 0

    def order(self) -> dict[str, int]:
        with contextlib.suppress(OSError):  # no more events, or the account may have no more watches
            while events := os.read(self._descriptor, 1 << 16):
                while events:
                    end = _INOTIFY_EVENT.size + _INOTIFY_EVENT.unpack_from(events)[3]
                    name, events = os.fsdecode(events[_INOTIFY_EVENT.size : end].rstrip(b"\0")), events[end:]
                    if CHECKPOINT_NAME.fullmatch(name):
                        self._order[name] = self._count = self._count + 1
        return self._order

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        self._descriptor = -1


@dataclass
class Survey:
    """The job's checkpoint folders, grouped by whether their files were staged."""

    staged: dict[Path, int] = field(default_factory=dict)  # folders whose files were all staged, each with its step
    staged_files: set[Path] = field(default_factory=set)  # in folders to which the job has since added files
    unfinished: Path | None = None  # the folder that the job may still be writing
    problems: list[str] = field(default_factory=list)


def survey(folder: AttemptFolder, has_pattern: bool = False) -> Survey:
    """Compare the job's checkpoint folders with what was staged from them. A job with a pattern needs no marks."""
    result, saves = Survey(), {Path(save.source): save for save in hardlinks.sources(folder)}
    for checkpoint, save in saves.items():
        with contextlib.suppress(OSError):  # it is being removed, or cannot be read and so is kept
            _compare(folder, checkpoint, save, result)
    being_saved = _being_saved(folder)
    in_output = () if has_pattern else folder.output.glob("checkpoint-*")
    candidates = {*in_output, *([being_saved] if being_saved else [])} - saves.keys()
    unmarked = {}
    for path in candidates:
        with contextlib.suppress(OSError):
            if CHECKPOINT_NAME.fullmatch(path.name) and path.is_dir() and not (path / DONE).exists():
                unmarked[path] = (path.stat().st_mtime_ns, _step_of(path.name))
    newest = max(hardlinks.saved_steps(folder), default=-1)
    pending = [path for path, (_, step) in unmarked.items() if step > newest or path == being_saved]
    result.unfinished = result.unfinished or max(pending, key=unmarked.__getitem__, default=None)
    result.problems += [unmarked_warning(folder, path) for path in sorted(unmarked.keys() - {result.unfinished})]
    return result


def _compare(folder: AttemptFolder, checkpoint: Path, save: Save, result: Survey) -> None:
    """Add a checkpoint folder to `result`, according to how it has changed since it was staged."""
    if not checkpoint.exists():
        return
    now = hardlinks.stamps_of(checkpoint)
    if not save.has_changed(now):
        result.staged[checkpoint] = save.step
    elif save.stamps.items() <= now.items():
        result.staged_files |= {checkpoint / path for path, stamp in save.stamps.items() if stamp}
        result.staged_files.add(checkpoint / DONE)
        problem = f"files were added to {checkpoint} after it was saved, and are not part of checkpoint {save.step}"
        result.problems.append(f"{problem}. Each {hardlinks.describe_destination(folder, checkpoint)}.")
    elif checkpoint == _being_saved(folder):
        result.unfinished = checkpoint
    else:
        result.problems.append(
            f"{checkpoint} was written again after it was saved. The later version "
            f"{hardlinks.describe_destination(folder, checkpoint)} and cannot be resumed. "
            "Give each save a higher step than the last."
        )


def unmarked_warning(folder: AttemptFolder, checkpoint: Path, is_kept_on_host: bool = False) -> str:
    fate = hardlinks.STAYS_ON_HOST if is_kept_on_host else hardlinks.describe_destination(folder, checkpoint)
    return f"{checkpoint} was not finished with a {DONE} file, so it {fate} and cannot be resumed"


def misplaced(folder: AttemptFolder) -> set[Path]:
    """Return the folders that are marked as checkpoints, but under a name or in a place that is not read."""
    roots = (folder.output, folder.code, folder.restores)
    marked = {mark.parent for root in roots for depth in ("*", "*/*") for mark in root.glob(f"{depth}/{DONE}")}
    return {
        path
        for path in marked
        if _LOOKS_LIKE_CHECKPOINT.search(path.name) and not path.is_symlink() and not hardlinks.save_from(folder, path)
        if not (path.parent == folder.output and CHECKPOINT_NAME.fullmatch(path.name))
    }


def misplaced_warning(checkpoint: Path) -> str:
    return (
        f"{checkpoint} has a {DONE} file, but is not committed and cannot be resumed. Save as "
        "$LAUNCH_OUTPUT_DIR/checkpoint-N, where N is the step."
    )


def _being_saved(folder: AttemptFolder) -> Path | None:
    """Return the folder that a Trainer is saving into, if it is."""
    try:
        return Path(os.fsdecode(folder.trainer_saving.read_bytes()))
    except FileNotFoundError:
        return None


def _step_of(name: str) -> int:
    return int(name.removeprefix("checkpoint-"))
