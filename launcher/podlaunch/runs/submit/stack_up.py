"""Brings a cloud stack up for a run, and does not leave it billing unnoticed if the run then cannot start."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from podlaunch.errors import InputError, LaunchError, RefusedError
from podlaunch.progress import Event, Report
from podlaunch.provision import bringup, bucket, guards, ready, state_cache, takedown
from podlaunch.provision.bringup import Proposal
from podlaunch.provision.state_cache import CachedStack
from podlaunch.provision.workspace import Workspace
from podlaunch.runs import billing, limits, record, teardown
from podlaunch.runs.storage import staged_inputs
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import remotes, try_each
from podlaunch.ssh.session import Session
from podlaunch_payload.helper import activity

Confirm = Callable[[Proposal], None]
LoadBucket = Callable[[str, str], None]  # given the stack's bucket and the AWS profile
Ask = Callable[[str], bool]  # puts a yes-or-no question to a user who is present


class UnguardedError(RefusedError):
    """The hosts could not prove what a run that nobody watches relies on."""


@dataclass
class StackUp:
    session: Session
    workspace: Workspace | None  # None for a stack that is in no cloud
    confirm: Confirm | None
    retry_until_up: bool
    down_after: bool
    report: Report
    before_paying: Callable[[Job], None]
    allow_unguarded: bool = False
    ask: Ask | None = None  # None if nobody is watching
    has_brought_up: bool = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        workspace = self.workspace
        if not (error and workspace and self.has_brought_up) or record.live_runs(str(workspace.state_folder)):
            return
        notice = billing.notice(state_cache.load(workspace.state_folder) or CachedStack(workspace, ""))
        is_gone = False
        try:
            if isinstance(error, Exception) and self._should_take_down(error, notice):
                takedown.take_down(workspace, self.report)
                is_gone = True
        except (LaunchError, InputError) as failure:
            self.report(Event("warning", str(failure)))
        finally:  # also after Ctrl-C at the question
            if is_gone:
                self.report(Event("phase", f"Stack {workspace.stack}, which was made for this run, is down again"))
            else:
                self.report(Event("warning", notice))

    def _should_take_down(self, error: Exception, notice: str) -> bool:
        if self.down_after:
            return True
        if isinstance(error, UnguardedError):
            # Nothing else would end these hosts, so they stay only if the user says so.
            return not (self.ask and self.ask(f"The run is refused: {error}\n{notice}\nKeep the stack up?"))
        return bool(self.ask and self.ask(f"The run could not start: {error}\n{notice}\nTake the stack down now?"))

    def require_guards(self, job: Job) -> None:
        """Have the hosts prove that they can do without this machine. If they cannot, refuse an unattended run."""
        known = state_cache.current(self.workspace) if self.workspace else None
        if known is None or not guards.has_watchdog(known):
            return
        cluster = ready.for_a_run(self.session, known, self.report)
        has_promise = self.down_after or limits.allowed_seconds(job, cluster) is not None
        if not cluster.idle_minutes and not has_promise:  # the user has taken it on to end the hosts
            return
        known = state_cache.current(known.workspace)
        checks = guards.examine(self.session, known, self.report, 0 if self.allow_unguarded else None)
        guards.warn(checks, self.report)
        failed = guards.failures(checks)
        if (
            staged_inputs.root_for(job, cluster.store) != f"{cluster.store.rstrip('/')}/runs"
        ):  # it has a bucket of its own
            failed = [check for check in failed if check.name != guards.BUCKET]
        if not failed:
            return
        problem = f"stack {cluster.stack} is UNGUARDED.\n{guards.describe(failed)}"
        if self.allow_unguarded:
            self.report(Event("warning", problem))
            return
        # --down and limits are for when the user has left, so being present now is not enough for them.
        if not has_promise and self.ask and self.ask(f"warning: {problem}\nRun it anyway, and watch it yourself?"):
            return
        advice = "Fix that and run this again, or add --allow-unguarded and keep this machine on until the run ends."
        lines = [problem, advice]
        if not self.has_brought_up:
            lines.append(billing.notice(state_cache.current(known.workspace)))
        raise UnguardedError("\n".join(lines))

    def bring_up(self, job: Job, load_bucket: LoadBucket, cost: str = "") -> bool:
        """Bring the stack up if it is down. Returns false if there was no need, or no `confirm` to ask."""
        workspace, confirm = self.workspace, self.confirm
        if workspace is None:
            return False
        known = state_cache.current(workspace)
        if known.cluster and not _answers(self.session, known) and teardown.reconcile(known, self.report):
            known = state_cache.current(workspace)
        if known.cluster and self.down_after:
            takedown.check_possible(known)
        if known.cluster or confirm is None:
            return False
        self.before_paying(job)
        afterwards = "taken down when the run ends" if self.down_after else "left up afterwards; --down would end it"
        purpose = ". ".join(filter(None, [_describe(job), cost, f"The stack is {afterwards}"]))

        def agree(proposal: Proposal) -> None:
            confirm(dataclasses.replace(proposal, purpose=purpose))
            load_bucket(*bucket.make(workspace, proposal.zones))

        bringup.bring_up(self.session, workspace, bringup.Choices(self.retry_until_up), agree, self.report)
        self.has_brought_up = True
        return True


def _answers(session: Session, known: CachedStack) -> bool:
    """Return whether any host answers, which is quicker to find out than asking the provider."""
    hosts = remotes(session, known.cluster) if known.cluster and known.is_ready else []
    return not all(try_each(hosts, lambda remote: remote.call(activity.ping)))


def _describe(job: Job) -> str:
    if job.train:
        how = "training from scratch of" if job.train.method == "scratch" else f"{job.train.method} tuning of"
        work = f"{how} {job.train.model} on {job.train.data.path}"
    else:
        work = " on ".join(filter(None, [job.script or job.module, ", ".join(job.inputs.values())]))
    return f"job {job.name}: {work}" if job.name else work
