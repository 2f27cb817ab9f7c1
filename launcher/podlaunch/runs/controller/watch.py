"""Sees one prepared attempt through: observe the hosts, decide, act."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from podlaunch.checkpoints import result_folders, unstored
from podlaunch.errors import InputError, LaunchError, StoreError, UnreachableError, exit_code_of
from podlaunch.progress import Event
from podlaunch.providers.failures import CloudError
from podlaunch.runs import clocks, relocation
from podlaunch.runs.controller.agents import Agents
from podlaunch.runs.controller.lost_hosts import AbsentHosts
from podlaunch.runs.decide import HostObservation, decide
from podlaunch.runs.record import Attempt, RunRecord
from podlaunch.runs.results import answers, collected
from podlaunch.runs.storage import logs
from podlaunch.runs.storage.base import store_timeout
from podlaunch.runs.storage.table import storage_of
from podlaunch.runs.verdict import Verdict, judge
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote, try_each
from podlaunch_payload.agent.modelcheck import ModelError
from podlaunch_payload.store import commits

LOOK_EVERY_SECONDS = 0.15
RETRY_SECONDS = 2.0

OnSights = Callable[[Sequence[HostObservation], int], None]  # what was seen, and the step reached


class Watch:
    def __init__(
        self,
        run: RunRecord,
        job: Job,
        attempt: Attempt,
        reach: Callable[[], list[Remote]],
        save: Callable[[], None],
    ) -> None:
        """`reach` gives the hosts as they can be reached now, and `save` stores changes to `attempt`."""
        self._run = run
        self._job = job
        self._attempt = attempt
        self._reach = reach
        self._save = save
        self._agents = Agents(run, attempt, reach(), job.limits.stall_seconds)
        self._storage = storage_of(run)
        self._collector = self._agents.storage.collector(job, attempt, self._agents)
        self._metrics = logs.Metrics(run, attempt.number)
        self._background = ThreadPoolExecutor(1)
        self._collecting: Future[None] | None = None
        self._warned: set[str] = set()
        self._store_failures = 0
        self._partial_saves = unstored.PartialSaves()
        self._absent_hosts = AbsentHosts(self._storage, attempt.number, self._agents.hosts[0].cluster)

    def until_over(self, stop_request: Callable[[], str | None], on_sights: OnSights) -> Verdict:
        try:
            sights = self._look(is_first=True)
            if self._agents.gather_again(sights):
                sights = self._look()
            while True:
                request = stop_request()
                on_sights(sights, max(self._metrics.last_step, *(s.status.step if s.status else 0 for s in sights)))
                decision = decide(sights, bool(request or self._attempt.problem), request in ("abandon", "collect"))
                is_over = decision.finish and self._collector.can_finish(sights, request == "abandon")
                if is_over and (verdict := self._finish(sights, bool(request))):
                    return verdict
                self._start(decision.start)
                for worker in decision.end:
                    self._agents.end(worker, decision.may_save and not self._attempt.problem)
                self._collect_meanwhile(sights)
                time.sleep(RETRY_SECONDS if all(sight.unreachable for sight in sights) else LOOK_EVERY_SECONDS)
                sights = self._look()
        finally:
            self._agents.close()

    def _look(self, is_first: bool = False) -> list[HostObservation]:
        if not relocation.is_in_place(self._run):
            relocation.raise_if_moved(self._run)
            self._warn(f"{relocation.lost_message(self._run)}. Until then, new results go to the old path")
        sights = self._absent_hosts.review(self._agents.look(), wait=is_first)
        for sight in sights:
            label = self._agents.hosts[sight.worker].label
            if sight.unreachable:
                self._warn(f"{sight.unreachable} Its job goes on; trying again.", key=label)
            elif label in self._warned and not (sight.loss or sight.is_from_store):
                self._warned.remove(label)
                self._run.report(Event("phase", f"{label} answers again"))
            for warning in sight.status.warnings if sight.status else ():
                self._warn_of_results(f"{label}: {warning}")
            if sight.upload and sight.upload.problem:
                self._warn(
                    f"{label}: {sight.upload.problem}. It keeps its newest checkpoints, and tries again.",
                    f"{label} upload",
                )
        statuses = {sight.worker: sight.status for sight in sights if sight.status}
        if partial := self._partial_saves.warning(statuses, time.monotonic()):
            self._warn(partial)
        # An earlier controller may have died between starting an agent and recording it.
        self._attempt.started = sorted({*self._attempt.started, *(sight.worker for sight in sights if sight.status)})
        self._attempt.saw_failure |= any(sight.has_failed for sight in sights)
        # Kept as it goes, since a host that is lost takes its own count with it.
        self._attempt.seconds = max(
            [self._attempt.seconds, *(sight.status.seconds for sight in sights if sight.status)]
        )
        if self._attempt.started_at and not self._attempt.verdict and any(sight.loss for sight in sights):
            # Nobody saw when it went, and it may have ended itself at the run's limit.
            start = (self._attempt.started_boot, self._attempt.started_uptime, self._attempt.started_at)
            self._attempt.seconds = max(self._attempt.seconds, clocks.seconds_since(*start))
        if any(sight.unreachable for sight in sights):
            with contextlib.suppress(LaunchError):
                self._agents.hosts = self._reach()
        try:
            self._metrics.show()
        except OSError as error:
            self._warn(f"the metrics cannot be written here: {error}")
        return sights

    def _start(self, workers: list[int]) -> None:
        if not workers:
            return
        hosts = [self._agents.hosts[worker] for worker in workers]
        try:
            outcomes: list[object] = list(try_each(hosts, self._start_on))
        except InputError as refusal:
            outcomes = [refusal] * len(workers)
        for worker, outcome in zip(workers, outcomes, strict=True):
            if outcome is None:
                self._attempt.started = sorted({*self._attempt.started, worker})
            elif isinstance(outcome, Exception) and not isinstance(outcome, UnreachableError):
                self._attempt.problem, self._attempt.problem_exit_code = str(outcome), exit_code_of(outcome)
        self._save()

    def _start_on(self, remote: Remote) -> None:
        if not (attempt := self._attempt).started_at:
            attempt.started_boot, attempt.started_uptime = clocks.boot_id(), clocks.uptime()
            attempt.started_at = time.time()
        self._collector.before_start(remote)
        self._agents.start(remote, self._job.secrets)

    def _collect_meanwhile(self, sights: Sequence[HostObservation]) -> None:
        """In the background, so that a long transfer delays neither logs nor a stop."""
        if self._collecting and not self._collecting.done():
            return
        if self._collecting:
            self._collecting.result()

        def advance() -> None:
            try:
                self._collector.advance(sights)
            except (LaunchError, InputError, OSError) as error:
                self._warn(f"a checkpoint could not be collected, and stays on the hosts for now: {error}")
                time.sleep(RETRY_SECONDS)

        if self._collector.has_work(sights):
            self._collecting = self._background.submit(advance)

    def _finish(self, sights: Sequence[HostObservation], stop_requested: bool) -> Verdict | None:
        """None if it is to be tried again."""
        attempt, run = self._attempt, self._run
        verdict = judge(
            sights, self._agents.hosts[0].cluster, stop_requested or bool(attempt.problem), attempt.saw_failure
        )
        if attempt.problem:
            verdict = Verdict("failed", attempt.problem_exit_code, attempt.problem)
        if self._collecting:
            self._collecting.result()
        try:
            self._collector.finish(sights, verdict.state == "succeeded")
            attempt.collected = all(sight.is_over for sight in sights)
            attempt.left_on = [sight.worker for sight in sights if sight.status and sight.status.has_left_files]
            attempt.succeeded |= verdict.state == "succeeded"
            result_folders.publish_results(run.mirror, run.results, attempt.number, len(sights), attempt.succeeded)
            self._metrics.show()
            attempt.has_committed = any(
                commit.id.attempt == attempt.number for commit in commits.committed(self._storage.store)
            )
            unstored_steps = collected.report_unstored(run, attempt, sights, self._job.checkpoints.keep)
            collected.report_output(run, attempt, sights)
            lacks_model = attempt.succeeded and self._job.train and not collected.has_model(run, attempt)
            is_empty_handed = attempt.succeeded and collected.is_empty_handed(run, attempt)
        except ModelError as error:
            attempt.succeeded = False
            return Verdict("failed", 1, f"the saved model is unsound: {error}", code=error.code)
        except (LaunchError, InputError, OSError) as error:
            attempt.collected = attempt.succeeded = False
            if self._may_pass(error):
                return None
            is_stored = all(sight.upload and sight.upload.phase == "done" for sight in sights)
            place = "in the bucket" if is_stored else "still on the hosts"
            problem = f"The results could not be collected, and are {place}: {error}"
            advice = f"Mend that, then run `launch collect {run.name}`."
            return Verdict("failed", 1, "\n".join(filter(None, [verdict.message, problem, advice])))
        if lacks_model:
            attempt.succeeded = False
            return Verdict("failed", 1, "Training ended, but no host holds a model. See the log.")
        if is_empty_handed:
            self._warn_of_results(collected.NOTHING_COLLECTED)
        if verdict.state == "succeeded" and not any(sight.is_from_store for sight in sights):
            answers.ask_after_training(run, self._job, attempt.number, self._agents.hosts, self._agents.deployment)
        if attempt.collected and not any(sight.loss for sight in sights):
            self._save()
            self._agents.free_hosts(sights, unstored_steps)
        return verdict

    def _may_pass(self, error: Exception) -> bool:
        """A host that went out of reach shows in the next look. The bucket gets a while."""
        if not isinstance(error, StoreError | CloudError):
            return isinstance(error, UnreachableError)
        self._warn(f"{error}; trying again", key="store")
        self._store_failures += 1
        time.sleep(RETRY_SECONDS)
        return self._store_failures * RETRY_SECONDS < store_timeout()

    def _warn_of_results(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            collected.warn(self._run, self._attempt, message)

    def _warn(self, message: str, key: str | None = None) -> None:
        if (key or message) not in self._warned:
            self._warned.add(key or message)
            self._run.report(Event("warning", message))
