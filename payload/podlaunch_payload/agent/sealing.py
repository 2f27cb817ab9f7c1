"""Seals this host's part of each checkpoint, and keeps those that may still be committed."""

import contextlib
import hashlib
import math
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent import hardlinks, marks
from podlaunch_payload.agent.layout import AttemptFolder, manifest_of
from podlaunch_payload.agent.protocol import HostAssignment, Status
from podlaunch_payload.helper import files
from podlaunch_payload.helper.wire import CHUNK
from podlaunch_payload.store import stages
from podlaunch_payload.store.commits import Manifest
from podlaunch_payload.store.stages import Origin

KEEP_NEWEST = 2
_SAVES_AHEAD = 2
_MARK_SECONDS = 1
_INSPECT_SECONDS = 1
# An inspection reads every checkpoint's folder, so it waits at least this many times as long as the last one took.
_INSPECT_PAUSES = 20


def seal(folder: AttemptFolder, part: Path, order: HostAssignment) -> None:
    """Hash a part's files, and write its manifest."""
    records.save(manifest_of(part), _manifest(folder, part, order))


def _manifest(folder: AttemptFolder, part: Path, order: HostAssignment, origin: Origin | None = None) -> Manifest:
    """Hash a part's files.

    A terabyte takes longer than the watchdog waits for a run that is past its limit, so it leaves signs of progress.
    """
    marked_at = -math.inf

    def hash_of(path: Path | str, _: os.stat_result) -> str:
        nonlocal marked_at
        digest = hashlib.sha256()
        with open(path, "rb", buffering=0) as file:
            while block := file.read(CHUNK):
                digest.update(block)
                if time.monotonic() - marked_at > _MARK_SECONDS:
                    marked_at = time.monotonic()
                    with contextlib.suppress(OSError):  # a full disk must not stop the sealing
                        folder.hashed.touch()
        return digest.hexdigest()

    return Manifest(order.worker, len(order.peers), files.describe(part, hash_of), origin)


def read_number(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return None


class Sealer:
    """Keeps the newest two steps, the one being collected, and each stage's last and best until their turn."""

    def __init__(self, folder: AttemptFolder, order: HostAssignment, warn: Callable[[str], None]) -> None:
        self.sealed: list[int] = []
        self._saved: list[int] = []
        self._needed: list[int] = []
        self._folder = folder
        self._order = order
        self._report = warn
        self._warned: set[str] = set()
        self._warning_files: set[Path] = set()
        self._marks = marks.Marks(folder)
        self._origins: dict[int, Origin] = {}
        self._shipped: set[Path] = set()  # marked folders that came with the job's code
        self._suspected: set[str] = set()
        self._inspect_at = 0.0
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._keep_sealing, daemon=True)

    def start(self) -> None:
        """Call it before the job starts."""
        self._marks.watch()
        self._shipped = marks.misplaced(self._folder)
        self._thread.start()

    def finish(self) -> None:
        """Seal what the job completed last."""
        self._finishing.set()
        if self._thread.is_alive():
            self._thread.join()
        self.sweep()
        self._marks.close()
        with contextlib.suppress(OSError):
            for checkpoint in sorted(marks.misplaced(self._folder) - self._shipped):
                self._warn(marks.misplaced_warning(checkpoint))

    def update(self, status: Status) -> None:
        # In this order, a step is never seen as sealed before the steps that must be committed ahead of it.
        status.sealed, status.needed, status.saved = self.sealed, self._needed, self._saved

    def sweep(self) -> None:
        try:
            for message in self._stage():
                self._warn(message)
            staged = self._folder.staged_steps()
            if staged[-1:] != self._saved[-1:]:
                self._note_saves()
            kept = self._choose_kept(staged)
            self.sealed = [step for step in self.sealed if step in kept]
            for step in staged:
                if step not in kept:
                    self._drop(step)
                elif step not in self.sealed and self._seal(step):
                    self.sealed = sorted([*self.sealed, step])
                    self._make_room(step, kept)
        except OSError as error:
            self._warn(f"a checkpoint could not be sealed in {self._folder.sealed}: {error.strerror or error}")

    def inspect(self) -> None:
        """Warn of what breaks the checkpoint protocol. A problem must show twice, since the job may be in mid-save."""
        problems = marks.survey(self._folder).problems
        problems += map(marks.misplaced_warning, sorted(marks.misplaced(self._folder) - self._shipped))
        for problem in problems:
            if problem in self._suspected:
                self._warn(problem)
        self._suspected = set(problems)

    def _stage(self) -> list[str]:
        """Stage what a script has marked, and return the warnings of all who stage."""
        try:
            self._marks.stage_new()
        except OSError as error:  # the steps that are staged already must still be sealed
            self._warn(f"a checkpoint could not be sealed in {self._folder.sealed}: {error.strerror or error}")
        return hardlinks.left_warnings(self._folder, self._warning_files)

    def _note_saves(self) -> None:
        self._saved = hardlinks.saved_steps(self._folder)
        resumed = hardlinks.resume_of(self._folder).step or 0
        if self._saved and self._saved[0] < resumed:
            self._warn(
                f"the job resumed from step {resumed}, but saved step {self._saved[0]}, which now counts as the "
                "newer of the two. A script must load $LAUNCH_RESUME_FROM, and count its steps on from there."
            )

    def _choose_kept(self, staged: list[int]) -> set[int]:
        origins = {step: self._origins.get(step) or self._origin_of(step) for step in staged}
        self._origins, named = origins, read_number(self._folder.named_step)
        needed: set[int] = set()
        for newest in staged[-KEEP_NEWEST:]:
            needed |= stages.lasting_steps({step: origins[step] for step in staged if step <= newest}) - {newest}
        # Needed steps are named before any later one, so those below the named step have had their turn.
        self._needed = sorted(step for step in needed if named is None or step >= named)
        kept = {*staged[: self._order.keep_first], *staged[-KEEP_NEWEST:], *self._needed}
        return kept if named is None else kept | {named}

    def _origin_of(self, step: int) -> Origin:
        return save.origin if (save := hardlinks.save_of(self._folder, step)) else Origin()

    def _seal(self, step: int) -> bool:
        """Write the step's manifest. Returns False if the job has written over its files, which are hard links."""
        part = self._folder.sealed_step(step)
        if manifest_of(part).exists():
            return True
        manifest, save = (
            _manifest(self._folder, part, self._order, self._origins[step]),
            hardlinks.save_of(self._folder, step),
        )
        if save and save.has_changed(hardlinks.stamps_of(part)):
            self._warn(f"the files of checkpoint {step} were changed after it was saved, so it is not committed")
            self._drop(step)
            return False
        records.save(manifest_of(part), manifest)
        return True

    def _drop(self, step: int) -> None:
        part = self._folder.sealed_step(step)
        files.remove(manifest_of(part))
        files.remove(part)

    def _make_room(self, step: int, kept: set[int]) -> None:
        """A script may count on its older checkpoints, so they go only when the next save is in danger."""
        part = self._folder.sealed_step(step)
        size = sum(entry.size for entry in records.load(Manifest, manifest_of(part)).files)
        if shutil.disk_usage(part).free >= _SAVES_AHEAD * size:
            return
        for save in sorted(hardlinks.sources(self._folder), key=lambda save: save.step):
            is_spare = save.step < step and save.step not in kept and not save.origin.stages[-1].trainer
            if is_spare and shutil.disk_usage(part).free < _SAVES_AHEAD * size:
                hardlinks.remove_if_unchanged(self._folder, Path(save.source))
        if shutil.disk_usage(part).free < size:
            self._warn(f"{self._folder.root} has no room for another checkpoint of {size / 1e9:.1f} GB. Free some.")

    def _keep_sealing(self) -> None:
        while not self._finishing.wait(0.05):
            self.sweep()
            if (began := time.monotonic()) > self._inspect_at:
                with contextlib.suppress(OSError):  # the job is changing its folders, and the next look will do
                    self.inspect()
                self._inspect_at = began + max(_INSPECT_SECONDS, _INSPECT_PAUSES * (time.monotonic() - began))

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._report(message)
