"""Takes a run through its attempts. Each step is recorded, so that another controller can go on from it."""

import contextlib
import copy
import dataclasses
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from podlaunch.deploy import variables
from podlaunch.errors import InputError, LaunchError, RefusedError, StoreError, UnreachableError, exit_code_of
from podlaunch.progress import Event
from podlaunch.provision import diagnosis, notices, spot, stacks
from podlaunch.provision.state_cache import identities
from podlaunch.runs import billing, controller_process, relocation, teardown, webhooks
from podlaunch.runs.controller import lost_hosts, measurements, restarts
from podlaunch.runs.controller.prepare import Preparation
from podlaunch.runs.controller.watch import Watch
from podlaunch.runs.decide import HostObservation
from podlaunch.runs.definition import Definition
from podlaunch.runs.limits import LimitError, seconds_left
from podlaunch.runs.record import Attempt, Progress, RunRecord
from podlaunch.runs.results import collected, earlier_model, reporting
from podlaunch.runs.storage import ownership
from podlaunch.runs.storage.table import storage_of
from podlaunch.runs.verdict import Blame, Verdict
from podlaunch.ssh.remote import Remote, remotes
from podlaunch.ssh.session import ClosedError, Session
from podlaunch_payload.store import commits


class Controller:
    """Whoever makes one holds the run's lock."""

    def __init__(self, run: RunRecord, session: Session) -> None:
        self._run = run
        self._storage = storage_of(run)
        self._session = session
        self._stored = Definition.load(run.folder)
        self._progress = run.progress()
        self._saved = copy.deepcopy(self._progress)
        self._is_cut_off = False
        self._telling = ThreadPoolExecutor(1)
        self._sent: dict[tuple[int, str], Future[None]] = {}

    def drive(self) -> None:
        progress = self._progress
        while True:
            if progress.state == "recovering" and progress.attempt.restarts:
                self._tell("recovering", before.message if (before := progress.attempts[-2].verdict) else "")
            if self._lacks_secrets():
                self._tell("waiting", progress.message).result()
                self._save()
                return
            verdict = progress.attempt.verdict or (None if progress.attempt.prepared else self._prepare())
            verdict = verdict or self._watch(progress.attempt).until_over(self._stop_request, self._note)
            # Maintenance that came with no notice first shows as hosts that fall silent.
            if verdict.blame == "fault" and diagnosis.node_in_maintenance(stacks.known_of(self._stored.cluster)):
                verdict = dataclasses.replace(verdict, blame="maintenance")
            if verdict.state == "failed":  # perhaps only because the store was moved. The next controller tries again.
                relocation.raise_if_moved(self._run)
            # Stored before the hosts may go, or a later controller would take their absence for a failure.
            progress.attempt.verdict = verdict
            self._save()
            if owner := ownership.successor(self._storage, progress.attempt):
                self._give_way(owner, verdict)
                return
            if not (choice := self._choose()).restart:
                break
            self._run.report(
                Event("warning", f"attempt {progress.attempt.number} failed; restarting.\n{verdict.message}")
            )
            last = progress.attempt
            progress.attempts.append(Attempt(last.number + 1, last.events_offset, restarts=last.restarts + 1))
            progress.state = "recovering"
            self._save()
        verdict = dataclasses.replace(verdict, message="\n".join(filter(None, [verdict.message, choice.why_not])))
        measurements.settle(self._run, self._stored, progress.attempt.number)
        known = stacks.known_of(self._stored.cluster)
        if progress.down_after or (verdict.is_at_limit and known):
            verdict = self._take_down(verdict)
        elif known and {"lost", "gone"} & {*progress.hosts}:
            teardown.reconcile(known, self._run.report, self._run.header.run_id)
        if not progress.down_after:
            verdict = self._with_billing_notice(verdict)
        self._tell(verdict.state, verdict.message).result()
        self._conclude(verdict)

    def collect_again(self, with_checkpoints: bool = False) -> None:
        """For a run that has ended: fetch whatever the store lacks, and lay the results out anew."""
        run, storage, progress = self._run, self._storage, self._progress
        last = progress.attempt
        pending = [attempt for attempt in progress.attempts if attempt.started and storage.needs_collecting(attempt)]
        if pending:
            storage.check_collectable(self._reach)
        for attempt in pending:
            was_collected = attempt.collected
            verdict = self._collect_ended(attempt)
            if attempt is last and not was_collected:
                attempt.verdict = verdict
                self._conclude(verdict)
            if not attempt.collected:
                raise LaunchError(verdict.message)
            if not commits.has_results(storage.store, attempt.number):
                run.report(
                    Event("warning", f"some of attempt {attempt.number}'s results are neither here nor on a host")
                )
        for attempt in progress.attempts:
            storage.download_attempt(attempt, math.inf)
        storage.download_claims()
        if with_checkpoints:
            storage.download_checkpoints(run.mirror, run.report)
        collected.lay_out(run, progress)
        earlier_model.set_aside(run, progress)
        reporting.leave_report(run, progress)

    def _collect_ended(self, attempt: Attempt) -> Verdict:
        """Also ends whatever of the attempt still runs on a host that was out of reach."""
        verdict = self._watch(attempt).until_over(lambda: "collect", lambda *_: None)
        self._save()
        return verdict

    def _give_way(self, owner: ownership.Owner, verdict: Verdict) -> None:
        """End this machine's part in a run that another has taken over. The hosts are now that machine's to end."""
        message = ownership.message(self._run, owner)
        verdict = Verdict("succeeded", 0, message) if verdict.state == "succeeded" else Verdict("stopped", 1, message)
        self._progress.taken_over_by = owner.name
        self._tell(verdict.state, message).result()
        self._conclude(verdict)

    def _conclude(self, verdict: Verdict) -> None:
        progress = self._progress
        progress.state, progress.exit_code, progress.message = verdict.state, verdict.exit_code, verdict.message
        reporting.leave_report(self._run, progress)
        self._save()

    def _tell(self, event: str, message: str = "") -> Future[None]:
        """In order, and in the background. What a dead controller had not sent yet, the next one does."""
        attempt, key = self._progress.attempt, (self._progress.attempt.number, event)

        def send(progress: Progress) -> None:
            if event not in attempt.told:
                webhooks.tell(self._run, progress, event, message)
                attempt.told = [*attempt.told, event]

        if key not in self._sent:
            self._sent[key] = self._telling.submit(send, copy.deepcopy(self._progress))
        return self._sent[key]

    def _lacks_secrets(self) -> bool:
        """A command in any terminal may have started this controller. The run then waits for a better one."""
        progress = self._progress
        has_to_start = len(progress.attempt.started) < len(self._stored.cluster.hosts) and not progress.attempt.verdict
        progress.needs = variables.unset(self._stored.job.secrets) if has_to_start and not self._stop_request() else []
        progress.message = controller_process.waiting_message(self._run, progress.needs) if progress.needs else ""
        self._save()
        return bool(progress.needs)

    def _reach(self) -> list[Remote]:
        return remotes(self._session, stacks.wake(self._stored.cluster))

    def _watch(self, attempt: Attempt) -> Watch:
        return Watch(self._run, self._stored.job, attempt, self._reach, self._save)

    def _stop_request(self) -> str | None:
        return self._run.stop_request(self._progress)

    def _prepare(self) -> Verdict | None:
        """None when the attempt is ready to start."""
        progress = self._progress
        progress.controller_pid, progress.attempt.price_per_hour = os.getpid(), self._stored.cluster.price_per_hour
        self._save()
        if verdict := self._revive():
            return verdict
        began, progress.attempt.began_at = time.monotonic(), time.time()
        self._save()
        try:
            # Before anything is put in this attempt's folder, which another machine's attempt may have by now.
            ownership.refuse_if_taken(self._storage, progress.attempt)
            for earlier in progress.attempts[:-1]:
                if earlier.started and not earlier.collected:  # it may hold a newer checkpoint
                    self._collect_ended(earlier)
            with self._interruptible() as session:
                hosts = remotes(session, stacks.wake(self._stored.cluster))
                Preparation(self._run, self._stored, progress, hosts).carry_out()
        except ClosedError:
            return Verdict("stopped", 1)
        except (UnreachableError, StoreError) as error:
            blame: Blame = "preemption" if spot.loss(self._stored.cluster) else "fault"
            return Verdict("failed", exit_code_of(error), str(error), blame)
        except (LaunchError, InputError, OSError) as error:
            return _failure(error)
        finally:
            progress.attempt.setup_seconds += (time.monotonic() - began) * bool(self._stored.cluster.price_per_hour)
        progress.attempt.prepared = True
        progress.attempt.instance_ids = [remote.host.instance_id for remote in hosts]
        progress.step = progress.attempt.resumed_step or 0
        self._save()
        job, count = self._stored.job, len(hosts)
        self._run.report(Event("start", f"Starting {job.engine} on {count} host{'s' * (count > 1)}"))
        return None

    def _revive(self) -> Verdict | None:
        """None when the hosts answer, or this attempt is one that the user started."""
        if not self._progress.attempt.restarts:
            return None
        cluster, before = self._stored.cluster, self._progress.attempts[-2]
        was_preempted = bool(before.verdict and before.verdict.blame == "preemption")
        # Unless an earlier controller has replaced them already.
        is_doomed = was_preempted and identities(stacks.wake(cluster)) == before.instance_ids
        try:
            ownership.refuse_if_taken(self._storage, self._progress.attempt)
            seconds_left(self._stored.job, cluster, self._progress)  # before any host is paid for
            lost_hosts.revive(
                self._session, cluster, is_doomed, lambda: bool(self._stop_request()), self._charge, self._run.report
            )
        except ClosedError:
            return Verdict("stopped", 1)
        except (LaunchError, InputError, OSError) as error:
            failure, cause = _failure(error), before.verdict
            if failure.state == "failed" and cause and cause.blame == "job":
                # Hosts end themselves after a job that fails unwatched, so their absence is not what went wrong.
                return Verdict("failed", cause.exit_code, f"{cause.message}\nIt could not be restarted. {error}")
            return failure
        return None

    def _charge(self, seconds: float) -> None:
        """Count time in which the hosts billed while the run waited. Raises LimitError once the limits are used up."""
        self._progress.attempt.setup_seconds += seconds * bool(self._stored.cluster.price_per_hour)
        self._save()
        seconds_left(self._stored.job, self._stored.cluster, self._progress)

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[Session]:
        """A session that a stop request or the limit cancels, which ends the installs that it has running."""
        done, cluster = threading.Event(), self._stored.cluster
        left = seconds_left(self._stored.job, cluster, self._progress)
        deadline = time.monotonic() + left if left and cluster.price_per_hour else math.inf

        def cancel_on_request() -> None:
            while not done.wait(0.1):
                if self._stop_request() or time.monotonic() > deadline:
                    session.cancel_all()
                    return

        with Session() as session:
            threading.Thread(target=cancel_on_request, daemon=True).start()
            try:
                yield session
            except (LaunchError, InputError, ClosedError):
                if time.monotonic() > deadline:
                    raise LimitError from None
                if session.is_closed:
                    raise ClosedError from None
                raise
            finally:
                done.set()

    def _note(self, sights: Sequence[HostObservation], step: int) -> None:
        progress = self._progress
        if all(sight.status and sight.status.ending for sight in sights):
            if progress.state != "collecting":
                self._run.report(Event("phase", "Collecting the results"))
            progress.state = "collecting"
        elif any(sight.status and sight.status.started for sight in sights):
            progress.state = "running"
        if progress.attempt.restarts and all(each.status and each.status.started for each in sights):
            self._tell("recovered")
        was_cut_off, self._is_cut_off = self._is_cut_off, any(sight.unreachable for sight in sights)
        if self._is_cut_off and not was_cut_off:
            threading.Thread(target=self._explain_silence, daemon=True).start()
        progress.step = progress.attempt.step = max(progress.step, step)
        progress.memory = [sight.status.memory if sight.status else [] for sight in sights]
        progress.hosts = list(map(_host_state, sights))
        progress.controller_pid = os.getpid()
        with contextlib.suppress(OSError):  # on a full disk, supervising matters more than the record
            self._save()

    def _choose(self) -> restarts.Choice:
        if self._stop_request():
            return restarts.Choice(False)
        cluster, limits = self._stored.cluster, self._stored.job.limits
        usual = restarts.CLOUD_RESTARTS if stacks.known_of(cluster) else 0
        allowed = usual if limits.max_restarts is None else limits.max_restarts
        verdict = self._progress.attempt.verdict
        is_at_block_end = verdict is not None and verdict.blame == "reservation"
        is_extended = is_at_block_end and notices.is_block_extended(cluster, limits.save_seconds, self._run.report)
        return restarts.choose(self._progress.attempts, allowed, spot.is_spot(cluster), is_extended)

    def _explain_silence(self) -> None:
        if known := stacks.known_of(self._stored.cluster):
            for finding in diagnosis.diagnose(known).findings:
                self._run.report(Event("warning", finding))

    def _with_billing_notice(self, verdict: Verdict) -> Verdict:
        """Add what is still billing, if the run has failed before its first step on hosts that it made."""
        progress, known = self._progress, stacks.known_of(self._stored.cluster)
        has_failed_early = verdict.state == "failed" and not progress.has_made_a_step
        if not (has_failed_early and progress.has_made_hosts and known and known.has_resources):
            return verdict
        progress.left_billing = True
        return dataclasses.replace(verdict, message=f"{verdict.message}\n{billing.notice(known)}")

    def _take_down(self, verdict: Verdict) -> Verdict:
        """The verdict keeps its state if the stack stays up, but says so, and does not exit with 0."""
        cluster, report = self._stored.cluster, self._run.report
        try:
            if self._progress.attempt.succeeded and collected.is_empty_handed(self._run, self._progress.attempt):
                raise RefusedError(
                    "the job left nothing to collect, and may have written elsewhere. Look with `launch ssh-all`, "
                    f"fetch with `launch pull`, then run `launch down --stack {cluster.stack}`."
                )
            teardown.refuse_if_in_use(self._session, cluster, report, self._run.header.run_id)
            is_gone = teardown.take_down(self._session, cluster, report)
        except (LaunchError, InputError, OSError) as error:
            problem = f"Stack {cluster.stack} stays up: {error}"
            message = "\n".join(filter(None, [verdict.message, problem]))
            return Verdict(verdict.state, verdict.exit_code or exit_code_of(error), message)
        report(Event("phase", teardown.gone_message(cluster, is_gone)))
        if (known := stacks.known_of(cluster)) and known.store:
            report(Event("detail", f"the bucket {known.store} is kept"))
        return verdict

    def _save(self) -> None:
        if self._progress != self._saved:
            self._run.save(now := copy.deepcopy(self._progress))
            self._saved = now


def _failure(error: Exception) -> Verdict:
    if isinstance(error, LimitError):
        return Verdict("stopped", 1, str(error), is_at_limit=True)
    return Verdict("failed", exit_code_of(error), str(error))


def _host_state(sight: HostObservation) -> str:
    if sight.is_from_store:
        return "gone"
    if sight.unreachable or sight.is_wiped:
        return "unreachable" if sight.unreachable else "lost"
    if sight.status and sight.status.ending:
        return sight.status.ending.outcome
    return "running" if sight.status and sight.status.started else "starting"
