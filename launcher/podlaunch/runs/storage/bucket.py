"""Looks after a store that is a bucket. The hosts fill it; the controller keeps them at it, and mirrors some."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

from podlaunch import daemons, progress
from podlaunch.checkpoints import bucket_sync, result_folders
from podlaunch.errors import LaunchError, StoreError
from podlaunch.progress import Event, size_text
from podlaunch.runs import ownership
from podlaunch.runs.controller.agents import Agents
from podlaunch.runs.decide import HostObservation
from podlaunch.runs.record import Attempt, RunRecord
from podlaunch.runs.storage import download
from podlaunch.runs.storage.host_fetch import HostFetch
from podlaunch.spec.job import Job
from podlaunch_payload.agent.protocol import Upload
from podlaunch_payload.helper.files import MismatchError
from podlaunch_payload.locations import is_url
from podlaunch_payload.store import commits
from podlaunch_payload.store.commits import StepId

_LOOK_AFTER_SECONDS = 1
_HURRIED_SECONDS = 10
_TELL_SECONDS = 5


def patience() -> float:
    return daemons.seconds_setting("LAUNCH_STORE_SECONDS", 120)


class BucketStorage:
    def __init__(self, run: RunRecord, job: Job, attempt: Attempt, agents: Agents) -> None:
        self._run, self._attempt, self._agents = run, attempt, agents
        self._keep = job.checkpoints.keep
        self._mirrors_checkpoints = bool(job.checkpoints.store) and not is_url(job.checkpoints.store or "")
        self._errands = HostFetch(agents.folders, agents.deployment, run.header.profile, run.report)
        self._announced = -1
        self._looked_after = 0.0
        self._waiting_since: float | None = None
        self._moved = self._told = time.monotonic()
        self._sent_when_told = 0
        self._headway: object = None

    def lend(self, worker: int, again: bool = False) -> None:
        assert self._agents.deployment.store
        self._errands.lend(self._agents.hosts[worker], self._agents.deployment.store, again)

    def has_work(self, sights: Sequence[HostObservation]) -> bool:
        return _newest(sights) > self._announced or time.monotonic() - self._looked_after > _LOOK_AFTER_SECONDS

    def advance(self, sights: Sequence[HostObservation]) -> None:
        self._looked_after = time.monotonic()
        for sight in sights:
            if sight.upload and sight.upload.phase != "done":
                self.lend(sight.worker, again=not sight.uploader_alive)
                if not sight.uploader_alive:
                    self._agents.start_uploader(self._agents.hosts[sight.worker])
        self._announce(_newest(sights))

    def is_ready(self, sights: Sequence[HostObservation], is_hurried: bool) -> bool:
        """Once the job is over: whether there is nothing more to wait for."""
        now, behind = time.monotonic(), self._behind(sights)
        sent = sum(sight.upload.sent_bytes for sight in sights if sight.upload)
        if self._waiting_since is None:
            self._waiting_since, self._told, self._sent_when_told = now, now, sent
        if (headway := (sent, list(behind))) != self._headway:
            self._moved, self._headway = now, headway
        if behind and now - self._told > _TELL_SECONDS:
            rate = size_text(max(0, sent - self._sent_when_told) / (now - self._told))
            self._told, self._sent_when_told = now, sent
            self._run.report(Event("detail", f"the hosts are still uploading: {size_text(sent)} so far, {rate}/s"))
        if is_hurried and now - self._waiting_since > _HURRIED_SECONDS:
            return True
        # Without a word of a problem, an uploader may be slow as well as frozen.
        factor = 1 if any(upload.problem for upload in behind.values()) else 10
        return not behind or now - self._moved > factor * patience()

    def finish(self, sights: Sequence[HostObservation], succeeded: bool) -> None:
        run, number = self._run, self._attempt.number
        for worker, upload in self._behind(sights).items():
            why = upload.problem or f"See {self._agents.folders[worker].agent_log} there."
            raise LaunchError(f"{self._agents.hosts[worker].label} has not finished uploading. {why}")
        if not ownership.successor(run, self._attempt):  # the machine that has the run now has its own `keep`
            commits.prune(run.store, self._keep)
        self._announce(
            max((each.id.step for each in commits.committed(run.store) if each.id.attempt == number), default=-1)
        )
        with self._only_a_copy():
            download.bring_down(run, self._attempt, math.inf if self._mirrors_checkpoints else download.UNASKED_BYTES)
        for step in commits.loose_steps(run.store, number):
            download.warn_of_loose_step(run, step, sights)

    def _behind(self, sights: Sequence[HostObservation]) -> dict[int, Upload]:
        """With a host missing, the others would wait for its part for ever."""
        is_short = any(sight.upload is None for sight in sights)
        return {
            sight.worker: upload
            for sight in sights
            if (upload := sight.upload) and upload.phase != "done"
            if not (is_short and upload.phase == "waiting" and upload.has_results)
        }

    def _announce(self, step: int) -> None:
        if step <= self._announced:
            return
        run, self._announced = self._run, step
        if commit := commits.read_commit(run.store, StepId(self._attempt.number, step)):
            run.report(progress.committed(step, commit.size))
        if self._mirrors_checkpoints and run.bucket:
            result_folders.hide_checkpoint(run.results, step)
            with self._only_a_copy():
                with contextlib.suppress(MismatchError):  # pruned meanwhile
                    bucket_sync.bring_checkpoints(run.bucket, run.mirror, run.report)
                commits.prune(run.mirror, self._keep)
                result_folders.show_checkpoints(run.mirror, run.results)

    @contextlib.contextmanager
    def _only_a_copy(self) -> Iterator[None]:
        """A full disk here must not end a run that the bucket has."""
        try:
            yield
        except StoreError:
            raise
        except OSError as error:
            advice = f"The bucket has it. Mend that, then run `launch collect {self._run.name}`"
            self._run.report(Event("warning", f"not all could be copied to this machine: {error}. {advice}"))


def _newest(sights: Sequence[HostObservation]) -> int:
    steps = (sight.upload.committed for sight in sights if sight.upload)
    return max((step for step in steps if step is not None), default=-1)
