"""One host's part in committing an attempt's steps, with nothing but the store between the hosts.

Worker 0 names its newest step, or first an earlier one that must be kept with it, such as the best.
Each host sends its part of that, or voids it if it can never have one.
"""

import contextlib
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent.layout import AttemptFolder, manifest_of
from podlaunch_payload.agent.protocol import Phase, read_outcome
from podlaunch_payload.helper import files
from podlaunch_payload.store import commits, stages
from podlaunch_payload.store.bucket import BucketStore
from podlaunch_payload.store.commits import Manifest, StepId

_NAMED, _VOID = "named", "void"


def sealed_steps(folder: AttemptFolder) -> list[int]:
    return sorted(int(path.stem[5:]) for path in folder.sealed.glob("step-*.json"))


def send_part(store: BucketStore, part: Path, prefix: str) -> None:
    """Its files first, and its manifest last."""
    raw = manifest_of(part).read_bytes()
    manifest = records.decode(Manifest, raw, manifest_of(part))
    store.send(part, manifest.files, commits.part_key(prefix, manifest.worker))
    store.write(commits.manifest_key(prefix, manifest.worker), raw)


class HandIn:
    """All that it remembers it can read again from the store, so it may be killed at any instant."""

    def __init__(
        self, store: BucketStore, folder: AttemptFolder, attempt: int, worker: int, workers: int, skips: bool = True
    ) -> None:
        """Unless it `skips` to the newest, it takes the steps in order. A rehearsal resumes from an early one."""
        self.committed = -1
        self._skips = skips
        self._store, self._folder = store, folder
        self._attempt, self._worker, self._workers = attempt, worker, workers
        self._void: set[int] = set()

    def advance(self, is_final: bool, has_time: bool = False) -> Phase:
        """`is_final` says that this host will seal no more, and must be known before this is called.

        With `has_time`, no step is skipped to get to the newest sooner.
        """
        sealed = sealed_steps(self._folder)
        if not is_final and not self._open_of(sealed):
            return "waiting"
        # Read first: once worker 0 is through, what the survey finds is final.
        is_closed = bool(is_final and self._worker and read_outcome(self._store, self._attempt, 0))
        named, held = self._survey()
        if named is None and self._worker == 0:
            if not (candidates := self._open_of(sealed)):
                return "done" if is_final else "waiting"
            named = StepId(self._attempt, self._choose(candidates) if self._skips and not has_time else candidates[0])
            self._pin(named)
            self._store.write(f"{named.prefix}/{_NAMED}", b"")
        if named is None or f"worker-{self._worker}.json" in held:
            return "done" if is_closed else "waiting"
        return self._answer(named, sealed, is_final)

    def _choose(self, candidates: list[int]) -> int:
        """Return the oldest step that has to outlast the newest, which is usually the newest itself."""
        origins = {}
        for step in candidates:
            with contextlib.suppress(FileNotFoundError, records.RecordError):  # a newer save has displaced it
                manifest = records.load(Manifest, manifest_of(self._folder.sealed_step(step)))
                origins[step] = manifest.origin or stages.Origin()
        return min(stages.lasting_steps(origins), default=candidates[-1])

    def _open_of(self, sealed: list[int]) -> list[int]:
        return [step for step in sealed if step > self.committed and step not in self._void]

    def _survey(self) -> tuple[StepId | None, set[str]]:
        """The step that is named, and what the store has of it."""
        for step in reversed(commits.steps_of(self._store, self._attempt)):
            if step.step <= self.committed:
                break
            if step.step in self._void:
                continue
            held = set(self._store.children(step.prefix))
            if commits.manifest_names(self._workers) <= held:
                self.committed = step.step
            elif _VOID in held:
                self._void.add(step.step)
            elif _NAMED in held:
                return step, held
        return None, set()

    def _answer(self, named: StepId, sealed: list[int], is_final: bool) -> Phase:
        self._pin(named)
        if named.step not in sealed and not is_final and max(sealed, default=-1) < named.step:
            return "waiting"
        try:
            send_part(self._store, self._folder.sealed_step(named.step), named.prefix)
        except (FileNotFoundError, files.MismatchError, records.RecordError):
            self._store.write(f"{named.prefix}/{_VOID}", b"")
        return "sending"

    def _pin(self, step: StepId) -> None:
        files.write_if_room(self._folder.named_step, str(step.step).encode())
