"""The agent's side of named saves: it stages each draft once the save is whole, and keeps step with the other hosts.

A checkpoint needs a part from every host. If only some hosts write a save, the others learn of it from the heartbeats,
and stage an empty part once their own ranks are past it.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from podlaunch_payload.agent import drafts, hardlinks, put_back, save_paths
from podlaunch_payload.agent.drafts import Draft
from podlaunch_payload.agent.hardlinks import Save, Stamps
from podlaunch_payload.agent.layout import CHECKPOINT_NAME, DONE, AttemptFolder, checkpoints_in
from podlaunch_payload.agent.protocol import AnnouncedSave, Outcome, SaveNews
from podlaunch_payload.helper import files
from podlaunch_payload.store.stages import Origin, lasting_steps, without_numbers

# A save from which the script has not gone on counts after no host has saved for this long, as in a long evaluation.
QUIET_SECONDS = 5
_ANNOUNCED = 4  # how many of its newest saves a host repeats in each heartbeat, besides those that outlast `keep`

# Sends this host's news to the other hosts, and returns theirs.
Exchange = Callable[[SaveNews], list[SaveNews]]


class NamedSaves:
    """Stages this host's part of each named save."""

    def __init__(self, folder: AttemptFolder, exchange: Exchange = lambda _: []) -> None:
        self._folder, self._exchange = folder, exchange
        self._announced: list[AnnouncedSave] = []
        self._heard: dict[int, AnnouncedSave] = {}  # the other hosts' saves for which this host has no part yet
        self._settled: set[int] = set()  # the steps that were staged or given up
        self._activity: list[tuple[int, int, Stamps]] = []
        self._active_at = -math.inf
        self.is_ending = False  # ranks are being killed, so a save that is quiet may have been cut short

    def sweep(self, outcome: Outcome | None = None) -> None:
        """Stage the saves that are whole. `outcome` says that the job's processes have ended, and how."""
        pending, positions = drafts.steps(self._folder), self._positions()
        peers = self._exchange(self._news(positions))
        self._heard |= {save.step: save for news in peers for save in news.saves if save.step not in self._settled}
        if not pending and not self._heard:
            return
        with drafts.locked(self._folder):
            own = {draft.step: draft for draft in drafts.load_all(self._folder)}
            self._note_activity(list(own.values()))
            for step in sorted(own.keys() | self._heard.keys()):
                if draft := own.get(step):
                    if draft.writing and not outcome:
                        break  # steps are staged in order
                    if not self._settle(draft, positions, peers, outcome) and not outcome:
                        break
                elif outcome == "succeeded" or min(positions.values(), default=-1) > self._heard[step].position:
                    self.stage(step, self._heard[step].origin, None)
        self._exchange(self._news(positions))

    def stage(self, step: int, origin: Origin, drafted: Path | None, position: int = 0) -> bool:
        """Stage a folder of files, by their stored paths, as this host's part, and tell the other hosts.

        Without `drafted` the part is empty. Return False, and leave the folder, if the step is out of order.
        """
        self._settled.add(step)
        self._heard.pop(step, None)
        part = drafted or hardlinks.draft(self._folder, self._folder.drafts, {})
        # An empty part may be late, if this host heard of the save only after it had staged a later one.
        if not hardlinks.publish(self._folder, Save(step, origin, "", {}), part, may_be_late=not drafted):
            if not drafted:
                files.remove(part)
            return False
        if drafted:
            every = [*self._announced, AnnouncedSave(step, position, origin)]
            lasting = lasting_steps({save.step: save.origin for save in every})
            self._announced = [save for save in every if save.step in lasting or save in every[-_ANNOUNCED:]]
        return True

    def _settle(self, draft: Draft, positions: dict[int, int], peers: list[SaveNews], outcome: Outcome | None) -> bool:
        """Stage a draft or give it up. Return False if that cannot be decided yet."""
        folder = self._folder
        is_shared = any(map(save_paths.may_be_shared, draft.named.paths))
        savers = {*draft.returned, *draft.gone_on}
        others = [position for rank, position in positions.items() if rank not in savers]
        # On a disk that hosts share, the other hosts' ranks write into this host's files too.
        is_alone = not is_shared or all(news.position > draft.position for news in peers)
        is_whole = outcome == "succeeded" or (
            all(position > draft.position for position in others)
            and ((not draft.returned and is_alone) or self._is_finished_anyway(draft, peers, outcome))
        )
        is_whole = is_whole and not draft.writing
        if not (is_whole or outcome or draft.has_failed):
            return False
        if is_whole and draft.step > 0 and not script_marks_its_saves(folder):
            if (draft.returned or is_shared) and not draft.is_overwritten:
                drafts.refresh(folder, draft)
            is_sound = not (draft.has_failed or self._may_be_mixed(draft, peers))
            part = drafts.files_of(folder, draft.step)
            if is_sound and not self.stage(draft.step, draft.origin, part, draft.position):
                self._warn_if_out_of_order(draft)
        self._settled.add(draft.step)  # no empty part may stand in for one that was given up
        self._heard.pop(draft.step, None)
        drafts.remove(folder, draft.step)
        return True

    def _may_be_mixed(self, draft: Draft, peers: list[SaveNews]) -> bool:
        """Return whether a later save at its path may have come before this one's files were safe."""
        if not draft.is_overwritten:
            return False
        # A copy of a file that another host was still writing cannot be taken again.
        paths = filter(save_paths.may_be_shared, draft.named.paths if peers else [])
        if any(drafts.is_on_another_disk(self._folder, path) for path in paths):
            return True
        return hardlinks.stamps_of(drafts.files_of(self._folder, draft.step)) != draft.taken

    def _is_finished_anyway(self, draft: Draft, peers: list[SaveNews], outcome: Outcome | None) -> bool:
        """Return whether a save is whole although the script has not gone on from it, and may have more to add."""
        quiet = min([time.monotonic() - self._active_at, *(news.quiet_seconds for news in peers)])
        is_early = not outcome and (self.is_ending or quiet < QUIET_SECONDS)
        if draft.is_overwritten or is_early or _awaits_mark(draft):
            return False
        drafts.refresh(self._folder, draft)
        drafts.save(self._folder, draft)
        now, before = hardlinks.stamps_of(drafts.files_of(self._folder, draft.step)), self._previous_like(draft)
        sizes_before = {without_numbers(path): stamp[0] for path, stamp in before.items() if stamp}
        if not sizes_before.keys() <= set(map(without_numbers, now)):
            return False
        # A job that was ended may have been in the middle of a file of its own. Small files are written at once.
        added = {path: stamp for path, stamp in now.items() if stamp and stamp not in draft.at_return.values()}
        return not outcome or all(
            0 < size <= drafts.SMALL_BYTES or size >= sizes_before.get(without_numbers(path), math.inf)
            for path, (size, _) in added.items()
        )

    def _previous_like(self, draft: Draft) -> Stamps:
        """Return the files of the latest earlier save whose paths differ from this one's only in their numbers."""
        for save in saves(self._folder):
            if save.origin.named and save.origin.named.series == draft.named.series:
                return save.stamps
        return {}

    def _warn_if_out_of_order(self, draft: Draft) -> None:
        # A script may well save once more at its last step, or export a model after a Trainer has finished.
        if draft.step not in hardlinks.saved_steps(self._folder) and draft.origin.stage == 1:
            path = save_paths.on_host(self._folder, draft.named.paths[0])
            hardlinks.warn(self._folder, hardlinks.out_of_order_warning(self._folder, path))

    def _note_activity(self, own: list[Draft]) -> None:
        is_writing = any(draft.writing for draft in own)
        # Listing a save's files keeps the ranks waiting for the lock, so it is done only where it can tell something.
        watched = [] if is_writing else [draft for draft in own if not draft.is_overwritten]
        activity = [(draft.step, len(draft.returned), drafts.stamps_of(self._folder, draft)) for draft in watched]
        if is_writing or (activity and activity != self._activity):
            self._active_at = time.monotonic()
        self._activity = activity

    def _news(self, positions: dict[int, int]) -> SaveNews:
        quiet = math.floor(min(time.monotonic() - self._active_at, QUIET_SECONDS))
        return SaveNews(self._announced, min(positions.values(), default=0), quiet)

    def _positions(self) -> dict[int, int]:
        positions = {}
        for path in self._folder.rank_positions.glob("*"):
            with contextlib.suppress(OSError):
                # A power failure may leave zero bytes in place of the number.
                positions[int(path.name)] = int(path.read_text().strip("\0") or 0)
        return positions


def saves(folder: AttemptFolder) -> Iterator[Save]:
    """Yield the named saves that this attempt has staged, newest first."""
    for step in reversed(hardlinks.saved_steps(folder)):
        if (save := hardlinks.save_of(folder, step)) and save.origin.named:
            yield save


def has_shared_draft(folder: AttemptFolder) -> bool:
    """Return whether a save that is not staged yet is at a path to which other hosts may be writing."""
    return any(save_paths.may_be_shared(path) for draft in drafts.load_all(folder) for path in draft.named.paths)


def unchanged_files(folder: AttemptFolder, stamps: Stamps) -> set[Path]:
    """Return the files of a save that are still at their own paths as they were saved."""
    unchanged = set()
    for stored, stamp in stamps.items():
        with contextlib.suppress(OSError):
            status = (path := save_paths.on_host(folder, stored)).stat()
            if stamp == [status.st_size, status.st_mtime_ns]:
                unchanged.add(path)
    return unchanged


def files_by_save(folder: AttemptFolder) -> list[set[Path]]:
    """Return the unchanged files of each save that was staged, newest first, and then those that were put back."""
    every = [*(save.stamps for save in saves(folder)), put_back.files_put_back(folder).stamps]
    return [unchanged for stamps in every if (unchanged := unchanged_files(folder, stamps))]


def files_not_kept(folder: AttemptFolder, keep: int) -> set[Path]:
    """Return the files of the saves that the script still has, and that are too old for the store to keep."""
    staged = list(saves(folder))[::-1]
    kept = {*(save.step for save in staged[-keep:]), *lasting_steps({save.step: save.origin for save in staged})}
    older: set[Path] = set()
    newer: set[Path] = set()
    for save in staged:
        (newer if save.step in kept else older).update(unchanged_files(folder, save.stamps))
    return older - newer


def spent_paths(folder: AttemptFolder) -> dict[Path, int]:
    """Return the step of each file or folder that holds nothing except what was staged from it."""
    return {
        save_paths.on_host(folder, path): save.step
        for save in saves(folder)
        for path in (save.origin.named.paths if save.origin.named else ())
        if not save_paths.is_place(path)
        and (now := drafts.stamps_at(folder, path))
        and now.items() <= save.stamps.items()
    }


def script_marks_its_saves(folder: AttemptFolder) -> bool:
    """Return whether the script commits its checkpoints itself, with `.done` files. Its other saves are then output."""
    newest = [hardlinks.save_of(folder, step) for step in hardlinks.saved_steps(folder)[-1:]]
    origins = [save.origin for save in [*hardlinks.resume_of(folder).checkpoints, *newest] if save]
    return any(origin.is_marked for origin in origins) or any(
        (path / DONE).exists() for path in checkpoints_in(folder.output).values()
    )


def _awaits_mark(draft: Draft) -> bool:
    """Return whether the save is where a script that writes `.done` files would put it."""
    parts = [path.split("/") for path in draft.named.paths]
    return any(part[0] == "LAUNCH_OUTPUT_DIR" and CHECKPOINT_NAME.fullmatch("".join(part[1:2])) for part in parts)
