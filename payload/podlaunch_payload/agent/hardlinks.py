"""Stages a finished checkpoint: hard-links it where the job cannot delete it, and records what was linked.

The records decide what a host may delete: only a folder that holds nothing except the files that were linked from it.
The Trainer hook and JAX's `save` use this in the job's environment, and the agent does for other scripts.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import os
from dataclasses import dataclass
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent.layout import DONE, AttemptFolder
from podlaunch_payload.helper import files, locks
from podlaunch_payload.store.stages import Finished, Origin, Resume, Stage

STAYS_ON_HOST = "stays on the host (`launch pull` can fetch it until the stack goes down)"

Stamps = dict[str, list[int]]  # each file's size and time of change, by its path in the checkpoint


@dataclass(frozen=True)
class Save:
    """A checkpoint that was staged. `source` is the job's own folder, or empty if it has none."""

    step: int
    origin: Origin
    source: str
    stamps: Stamps

    def has_changed(self, now: Stamps) -> bool:
        """Return whether a file has been written since. Missing files do not count: the job may delete them."""
        return not now.items() <= self.stamps.items()


def stamps_of(checkpoint: Path) -> Stamps:
    """Return the stamp of each file in a folder. Raise FileNotFoundError if the folder is removed meanwhile."""
    paths = files.walk(checkpoint, skip=lambda path: path == DONE) if checkpoint.exists() else ()
    stats = ((path, (checkpoint / path).stat()) for path in paths)
    return {path: [] if path.endswith("/") else [stat.st_size, stat.st_mtime_ns] for path, stat in stats}


def draft(folder: AttemptFolder, checkpoint: Path, stamps: Stamps) -> Path:
    """Link the files into a new folder beside the sealed steps, and return it."""
    target = files.temporary_beside(folder.sealed_step(0))
    link(checkpoint, stamps, target)
    return target


def link(checkpoint: Path, stamps: Stamps, target: Path) -> None:
    """Link the listed files into the new folder `target`. On an error, remove that folder again."""
    target.mkdir(parents=True)
    try:
        for path in stamps:
            files.link_or_copy(checkpoint / path, target / path)
    except OSError:
        files.remove(target)
        raise


def publish(folder: AttemptFolder, save: Save, drafted: Path, may_be_late: bool = False) -> bool:
    """Move a draft to its step's folder, where the agent writes its manifest.

    Return False, and leave the draft, unless its step is above all that were staged before. Otherwise the hosts could
    not agree on the newest checkpoint. With `may_be_late`, the step only has to be a new one.
    """
    with locks.holding(folder.staging_lock):
        earlier = saved_steps(folder)
        if save.step in earlier or (save.step < max(earlier, default=-1) and not may_be_late):
            return False
        # A copy on another disk may have less exact times than its source.
        staged = dataclasses.replace(save, stamps=stamps_of(drafted))
        # The order matters. The step's record exists before the agent can see its folder, and the job's own folder may
        # be deleted only once the staged one is in place.
        records.save(folder.save_record(save.step), staged, durable=False)
        folder.sealed.mkdir(exist_ok=True)
        drafted.rename(folder.sealed_step(save.step))
        remember_source(folder, save)
    return True


def publish_or_set_aside(folder: AttemptFolder, step: int, drafted: Path) -> None:
    """Publish a save that exists only as its draft. If its step is out of order, move it to the output instead."""
    if not publish(folder, Save(step, script_origin(folder), "", stamps_of(drafted)), drafted):
        places = (folder.output / f"uncommitted-{number}" for number in itertools.count(1))
        target = next(path for place in places if not (path := place / f"checkpoint-{step}").exists())
        target.parent.mkdir(parents=True, exist_ok=True)
        drafted.rename(target)
        warn(folder, out_of_order_warning(folder, target))


def remember_source(folder: AttemptFolder, save: Save) -> None:
    """Record that the files in the job's folder are those of the step, and need not be collected."""
    if save.source:
        records.save(_source_record(folder, Path(save.source)), save, durable=False)


def save_from(folder: AttemptFolder, checkpoint: Path) -> Save | None:
    """Return the latest save that was staged from this checkpoint folder of the job."""
    return _load(_source_record(folder, checkpoint))


def save_of(folder: AttemptFolder, step: int) -> Save | None:
    return _load(folder.save_record(step))


def sources(folder: AttemptFolder) -> list[Save]:
    """Return the latest save that was staged from each of the job's checkpoint folders."""
    return [save for path in folder.saves.glob("source-*.json") if (save := _load(path))]


def saved_steps(folder: AttemptFolder) -> list[int]:
    """Return every step that was staged in this attempt, whether the host still has it or not, in order."""
    return sorted(int(path.stem.removeprefix("step-")) for path in folder.saves.glob("step-*.json"))


def remove_if_unchanged(folder: AttemptFolder, checkpoint: Path) -> None:
    """Remove a checkpoint folder of the job, unless it holds anything that was not staged."""
    with contextlib.suppress(FileNotFoundError):
        if (save := save_from(folder, checkpoint)) and not save.has_changed(stamps_of(checkpoint)):
            files.remove(checkpoint)


def unlink_staged_files(folder: AttemptFolder, checkpoint: Path) -> None:
    """Prepare a folder to be saved into again. Writing over a file would also change its staged link."""
    if save := save_from(folder, checkpoint):
        for path, stamp in stamps_of(checkpoint).items():
            if stamp and stamp == save.stamps.get(path):
                (checkpoint / path).unlink()


@dataclass(frozen=True)
class _Copies:
    folder: str
    stamps: Stamps


def remember_copies(folder: AttemptFolder, root: Path, stamps: Stamps) -> None:
    """Record that podlaunch wrote these files as copies of another host's, to be removed when the job ends."""
    records.save(folder.saves / f"copies-{os.urandom(8).hex()}.json", _Copies(str(root), stamps), durable=False)


def unchanged_copies(folder: AttemptFolder) -> set[Path]:
    """Return the files that `remember_copies` recorded, except those that the job has changed since."""
    unchanged: set[Path] = set()
    for record in folder.saves.glob("copies-*.json"):
        with contextlib.suppress(OSError, records.RecordError):
            copies = records.load(_Copies, record)
            now = stamps_of(root := Path(copies.folder))
            unchanged |= {root / path for path, stamp in copies.stamps.items() if stamp and now.get(path) == stamp}
    return unchanged


def finished_stages(folder: AttemptFolder) -> Finished:
    return records.load_if_present(Finished, folder.finished_stages) or Finished()


def resume_of(folder: AttemptFolder) -> Resume:
    return records.load_if_present(Resume, folder.resume) or Resume()


def script_origin(folder: AttemptFolder) -> Origin:
    """Return the origin of a save that a script makes by itself, after whichever Trainers have finished."""
    return Origin([*finished_stages(folder).stages, Stage()])


def warn(folder: AttemptFolder, message: str) -> None:
    """Leave a warning for the agent, which passes it on to the user. Any process of the job may call this."""
    name = hashlib.sha256(content := os.fsencode(message)).hexdigest()
    with contextlib.suppress(OSError):
        files.write_atomically(folder.warnings / f"{name}.txt", content, durable=False)


def new_warnings(folder: AttemptFolder, already_read: set[Path]) -> list[str]:
    """Return the warnings that are new, and add their files to `already_read`."""
    warnings = {path: os.fsdecode(path.read_bytes()) for path in set(folder.warnings.glob("*.txt")) - already_read}
    already_read.update(warnings)
    return sorted(warnings.values())


def describe_destination(folder: AttemptFolder, checkpoint: Path) -> str:
    """Return the words of a warning that say where a folder ends up if it is not committed."""
    is_collected = checkpoint.is_relative_to(folder.output) or checkpoint.is_relative_to(folder.code)
    return "is collected as output" if is_collected else STAYS_ON_HOST


def out_of_order_warning(folder: AttemptFolder, checkpoint: Path) -> str:
    return (
        f"{checkpoint} is not above the steps that were saved before it, so it "
        f"{describe_destination(folder, checkpoint)} and cannot be resumed. Give each save a higher step than the last."
    )


def _source_record(folder: AttemptFolder, checkpoint: Path) -> Path:
    return folder.saves / f"source-{hashlib.sha256(os.fsencode(checkpoint)).hexdigest()}.json"


def _load(path: Path) -> Save | None:
    """Treat a record that a power cut emptied as missing, so that the job's folder is kept."""
    try:
        return records.load_if_present(Save, path)
    except records.RecordError:
        return None
