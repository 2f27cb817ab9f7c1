"""Puts the restored named saves back where the script left them, before the job starts."""

import contextlib
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent import drafts, hardlinks, save_paths
from podlaunch_payload.agent.hardlinks import Stamps
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.helper import files
from podlaunch_payload.store.stages import Restored

# Files that one rank writes. On a stack of another size, that rank may be on another host.
_OF_ONE_RANK = re.compile(r"/(__\d+_\d+\.distcp|random_states_\d+\.pkl)$")


@dataclass(frozen=True)
class PutBack:
    """The files that were put back, by stored path."""

    stamps: Stamps = field(default_factory=dict)
    of_other_hosts: list[str] = field(default_factory=list)


def put_back(folder: AttemptFolder) -> Path | None:
    """Move each restored named save to its own path. Return the path of the one that the script is to resume from."""
    resume = hardlinks.resume_of(folder)
    named = [checkpoint for checkpoint in resume.checkpoints if checkpoint.origin.named]
    if not any(checkpoint.origin.is_marked for checkpoint in resume.checkpoints):
        _set_aside_later_saves(folder, resume.step or 0)
    stamps: Stamps = {}
    of_other_hosts: set[str] = set()
    # Newest first, since a path that was saved again must get nothing of its earlier saves.
    taken: list[str] = []
    for checkpoint in reversed(named):
        moved = _move(folder, checkpoint, taken)
        stamps |= moved
        of_other_hosts |= moved.keys() & checkpoint.of_other_hosts
    if named:
        records.save(folder.put_back, PutBack(stamps, sorted(of_other_hosts)), durable=False)
    for checkpoint in named:
        if checkpoint.step == resume.step_for_script and checkpoint.origin.named:
            return save_paths.on_host(folder, checkpoint.origin.named.paths[0])
    return None


def files_put_back(folder: AttemptFolder) -> PutBack:
    with contextlib.suppress(records.RecordError):  # emptied by a power failure
        return records.load_if_present(PutBack, folder.put_back) or PutBack()
    return PutBack()


def remove_other_hosts_files(folder: AttemptFolder, path: str) -> None:
    """Remove the files that were put back and that other hosts may write, from a path that is saved again.

    Those hosts write them anew on their own disks, and the copies here would otherwise mix two saves.
    """
    record = files_put_back(folder)
    if not (replaced := {*record.of_other_hosts, *filter(_OF_ONE_RANK.search, record.stamps)}):
        return
    named = [checkpoint.origin.named for checkpoint in hardlinks.resume_of(folder).checkpoints]
    inner = [own for save in named if save for own in save.paths if own != path and save_paths.is_within(own, path)]
    for stored, stamp in drafts.stamps_at(folder, path).items():
        is_stale = stored in replaced and stamp and stamp == record.stamps.get(stored)
        if is_stale and not any(save_paths.is_within(stored, other_save) for other_save in inner):
            save_paths.on_host(folder, stored).unlink(missing_ok=True)


def _move(folder: AttemptFolder, checkpoint: Restored, taken: list[str]) -> Stamps:
    """Move a checkpoint's files and make its links, except at the paths in `taken`. Add its own paths to those."""
    named, root = checkpoint.origin.named, folder.restored(checkpoint.step)
    assert named
    stamps = {
        stored: stamp
        for stored, stamp in hardlinks.stamps_of(root).items()
        if not any(save_paths.is_within(stored, path) for path in taken)
    }
    for stored in stamps:
        target = save_paths.on_host(folder, stored)
        if stored.endswith("/"):
            target.mkdir(parents=True, exist_ok=True)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            # The temporary name is for a disk that hosts share, where another host's job may be reading already.
            shutil.move(root / stored, temporary := files.temporary_beside(target))
            temporary.replace(target)
    for stored, destination in named.links.items():
        if stored not in taken:
            link = save_paths.on_host(folder, stored)
            link.parent.mkdir(parents=True, exist_ok=True)
            temporary = files.temporary_beside(link)
            temporary.symlink_to(os.path.relpath(save_paths.on_host(folder, destination), link.parent))
            temporary.replace(link)
    pointers = [stored for stored in stamps if not any(save_paths.is_within(stored, path) for path in named.paths)]
    taken += [*(path for path in named.paths if not save_paths.is_place(path)), *named.links, *pointers]
    files.remove(root)
    return stamps


def _set_aside_later_saves(folder: AttemptFolder, step: int) -> None:
    """Rename the saves after `step` that an earlier attempt left outside its own folder.

    Such a save may be half written, or be on only some hosts, and the script would take it for its newest.
    """
    begun = list(drafts.begun(folder))
    later = {save.path for save in begun if save.step > step and save.attempt != folder.root.name}
    for path in sorted(later):
        source = save_paths.on_host(folder, path)
        aside = source.with_name(f".{source.name}.before-{folder.root.name}") if source.name else source
        holds_more = save_paths.is_place(path) or drafts.holds_other_saves(folder, path)
        # On a disk that hosts share, another host may have renamed it, and have put the checkpoint in its place.
        if not (holds_more or source.is_relative_to(folder.root) or os.path.lexists(aside)):
            with contextlib.suppress(OSError):
                source.rename(aside)
                problem = f"{save_paths.shown(path)} was saved after step {step}, from which the run goes on"
                hardlinks.warn(folder, f"{problem}, so it was renamed to {aside.name}")
    if later:
        drafts.keep_begun(folder, [save for save in begun if save.step <= step])
