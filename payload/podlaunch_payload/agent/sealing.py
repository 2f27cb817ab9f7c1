"""Seals this host's part of each checkpoint, and keeps the newest two and the one being collected."""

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
from podlaunch_payload.agent import staging
from podlaunch_payload.agent.layout import CHECKPOINT_NAME, DONE, AttemptFolder, manifest_of
from podlaunch_payload.agent.protocol import Manifest, Order
from podlaunch_payload.helper import files
from podlaunch_payload.helper.wire import CHUNK

KEEP_NEWEST = 2
_SAVES_AHEAD = 2
_MARK_SECONDS = 1
_REMOVAL_SHOWS_SECONDS = 0.5


def seal(folder: AttemptFolder, part: Path, order: Order) -> None:
    """Hash a part's files, and write its manifest.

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

    records.save(manifest_of(part), Manifest(order.worker, len(order.peers), files.describe(part, hash_of)))


def read_number(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return None


class Sealer:
    def __init__(self, folder: AttemptFolder, order: Order, warn: Callable[[str], None]) -> None:
        self.sealed: list[int] = []
        self._folder = folder
        self._order = order
        self._warn = warn
        self._taken: set[int] = set()
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._keep_sealing, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Seal what the job completed last."""
        self._finishing.set()
        if self._thread.is_alive():
            self._thread.join()
        self.sweep()

    def sweep(self) -> None:
        try:
            self._stage_marked()
            staged = self._folder.staged_steps()
            kept = {*staged[: self._order.keep_first], *staged[-KEEP_NEWEST:], read_number(self._folder.named_step)}
            self.sealed = [step for step in self.sealed if step in kept]
            for step in staged:
                part = self._folder.sealed_step(step)
                if step not in kept:
                    files.remove(manifest_of(part))
                    files.remove(part)
                elif step not in self.sealed:
                    if not manifest_of(part).exists():
                        seal(self._folder, part, self._order)
                    self.sealed = sorted([*self.sealed, step])
                    self._make_room(part, kept)
        except OSError as error:
            self._warn(f"a checkpoint could not be sealed in {self._folder.sealed}: {error.strerror or error}")

    def _make_room(self, part: Path, kept: set[int | None]) -> None:
        """A script may count on its older checkpoints, so they go only when the next save is in danger."""
        size = sum(entry.size for entry in records.load(Manifest, manifest_of(part)).files)
        for step in sorted(self._taken - kept):
            if shutil.disk_usage(part).free < _SAVES_AHEAD * size:
                files.remove(self._folder.output / f"checkpoint-{step}")
        if shutil.disk_usage(part).free < size:
            self._warn(f"{self._folder.root} has no room for another checkpoint of {size / 1e9:.1f} GB. Free some.")

    def _keep_sealing(self) -> None:
        while not self._finishing.wait(0.05):
            self.sweep()

    def _stage_marked(self) -> None:
        for child in os.listdir(self._folder.output) if self._folder.output.is_dir() else ():
            name = CHECKPOINT_NAME.fullmatch(child)
            if name and int(name[1]) not in self._taken and (mark := self._folder.output / child / DONE).exists():
                with contextlib.suppress(FileNotFoundError):  # the script rotated it away
                    self._stage(int(name[1]), mark)

    def _stage(self, step: int, mark: Path) -> None:
        checkpoint = mark.parent
        paths = staging.listing(checkpoint)
        drafted = staging.draft(self._folder, checkpoint, paths)
        try:
            # A folder that changed after its mark may be halfway through being removed.
            folders = {checkpoint, *(checkpoint / parent for path in paths for parent in Path(path).parents)}
            if max(folder.stat().st_mtime_ns for folder in folders) > mark.stat().st_ctime_ns:
                time.sleep(_REMOVAL_SHOWS_SECONDS)
            if mark.exists() and staging.listing(checkpoint) == paths:
                staging.publish(self._folder, step, drafted)
                self._taken.add(step)
        finally:
            files.remove(drafted)
