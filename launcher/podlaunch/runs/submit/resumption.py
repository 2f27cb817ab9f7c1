"""Starts another attempt of a run that has ended, perhaps changed, perhaps on other hosts."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from podlaunch.checkpoints.restore import choose_commit
from podlaunch.deploy import bundles, variables
from podlaunch.errors import RefusedError
from podlaunch.progress import Event, Report, ignore
from podlaunch.provision import pulumi_source, stacks, state_cache, transfers
from podlaunch.provision.workspace import Workspace
from podlaunch.runs import controller_process, job_files, limits, models, relocation
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import Attempt, Progress, RunRecord
from podlaunch.runs.results import earlier_model, takeover
from podlaunch.runs.stack_busy import refuse_if_busy
from podlaunch.runs.storage import logs, staged_inputs
from podlaunch.runs.storage.base import StoredRun
from podlaunch.runs.storage.table import storage_of
from podlaunch.runs.submit import changes, fit, locking, traffic
from podlaunch.runs.submit.changes import Amended
from podlaunch.runs.submit.new_run import tell_terms
from podlaunch.runs.submit.stack_up import StackUp
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch.ssh.session import Session
from podlaunch_payload import records
from podlaunch_payload.helper import files, locks
from podlaunch_payload.store import commits


@dataclass(frozen=True)
class Request:
    step: int | None
    stack: str | None
    overrides: Sequence[str]
    sync: bool
    down_after: bool
    force: bool = False


def hosts_for(run: RunRecord, stack: str | None) -> tuple[Cluster, Workspace | None]:
    """A cloud stack is taken as it is now, since its old hosts are gone."""
    cluster = Definition.load(run.folder).cluster
    if stack := stack or ("" if cluster.state_folder else cluster.stack):  # a run of another machine has no folder
        return stacks.describe(stack), stacks.cloud_workspace(stack)
    if (known := stacks.known_of(cluster)) is None:
        return cluster, None
    known = state_cache.current(known.workspace)
    return known.cluster or pulumi_source.planned(known.workspace, known), known.workspace


def resume(session: Session, run: RunRecord, request: Request, hosts: StackUp, report: Report) -> None:
    """Hosts are brought up once every check that needs none has passed."""
    cluster = hosts_for(run, request.stack)[0]
    with locks.holding(Path(cluster.state_folder) / "submit.lock"):
        with controller_process.exclusive(
            run, f"Watch it with `launch attach {run.name}`, or `launch stop {run.name}` first."
        ):
            if storage_of(run).is_shared or request.step == 0:  # else `_check_store` refuses
                relocation.require(run)
            if takeover.take_in_attempts(run):
                report(Event("warning", "another machine's attempt has stored no outcome. If it is live, this ends it"))
            stored, progress = Definition.load(run.folder), run.progress()
            if progress.state == "succeeded" and request.step is None:
                raise RefusedError(f"run {run.name} has succeeded. To redo it from a checkpoint, add --step N.")
            _check_store(run, starts_over=request.step == 0)
            _refuse_to_leave_results(run, stored, cluster)
            if request.step == 0:
                stored = dataclasses.replace(stored, imported=None, imported_step=0)
            commit = _commit_to_resume(run, stored, request.step)
            layout = stored.layout_of(commit)
            if request.sync and (keys := sorted({assignment.partition("=")[0] for assignment in stored.overrides})):
                report(Event("warning", f"an earlier --set still overrules the job file for {', '.join(keys)}"))

            amended = changes.amend(stored, cluster, request.overrides, request.sync, layout)
            job = amended.definition.job
            job_files.refuse_written_secrets(job, variables.secret_values(job.secrets))
            if _base_of(job) != _base_of(stored.job):
                models.check_access(job, report)
            if amended.definition.wanted != stored.wanted:
                locking.lock_ahead(amended.definition.wanted, cluster, report)
            if amended.plan:
                fit.admit(amended.plan, request.force, report)
                traffic.warn_of_saves(job, amended.plan, cluster, hosts.workspace, report, run.header.bucket)
            if commit and storage_of(run).is_shared:
                restoring = f"restoring checkpoint {commit.id.step}"
                transfers.warn_of_traffic(
                    hosts.workspace, cluster.zone, run.header.bucket, restoring, commit.size, report
                )
            limits.seconds_left(job, cluster, progress)
            load_bucket = functools.partial(_load_bucket, run, amended.definition, report)
            if hosts.bring_up(job, load_bucket):
                cluster = hosts_for(run, request.stack)[0]
                amended = changes.amend(stored, cluster, request.overrides, request.sync, layout)
            hosts.require_guards(job)
            tell_terms(job, cluster, report)
            load_bucket(cluster.store, cluster.profile)
            report(Event("phase", f"Connecting to stack {cluster.stack}"))
            refuse_if_busy(session, stacks.connect(session, cluster, report, for_a_run=True), run.header.run_id)

            number = progress.attempt.number + 1
            _store(run, stored, amended, number, is_fresh=layout is None)
            attempts = [*run.progress().attempts, Attempt(number, logs.size_of(run.events), wanted_step=request.step)]
            run.save(
                Progress(
                    attempts=attempts,
                    step=progress.step,
                    down_after=request.down_after,
                    has_made_hosts=hosts.has_brought_up,
                )
            )
            if earlier := earlier_model.set_aside(run, run.progress()):
                report(Event("phase", f"The model that the run has made so far is kept in {earlier}"))
        controller_process.ensure_controller(run)


def _load_bucket(run: RunRecord, stored: Definition, report: Report, stack_store: str, profile: str) -> None:
    """A run whose store is a folder moves to the bucket of a cloud stack, and the folder becomes its mirror."""
    if not storage_of(run).is_shared and (root := staged_inputs.root_for(stored.job, stack_store)):
        moved = RunRecord(run.folder, dataclasses.replace(run.header, bucket=f"{root}/{run.name}", profile=profile))
        storage = storage_of(moved)
        storage.store.create("run.json", records.encode(StoredRun(run.name, run.header.run_id, 0, stored.job_fields)))
        _check_store(moved, starts_over=False)
        report(Event("phase", f"Moving the run's store to {moved.header.bucket}"))
        storage.import_mirror(report)
        records.save(run.folder / "run.json", moved.header)
        run.header = moved.header
    storage_of(run).stage(stored.cargo, report)


def _commit_to_resume(run: RunRecord, stored: Definition, step: int | None) -> commits.Commit | None:
    storage = storage_of(run)
    newest = next(reversed(commits.committed(storage.store)), None)
    commit = newest if step is None else choose_commit(storage.store, step, storage.find_damage, ignore)
    if commit and commit.id.attempt < stored.first_attempt:
        raise RefusedError(
            f"the job was changed with --step 0 after checkpoint {commit.id.step} was saved. Go on with --step 0, or "
            f"give the old job that checkpoint, from {run.results / 'checkpoints'}, with `launch run --resume-from`."
        )
    return commit


def _base_of(job: Job) -> tuple[str, str | None] | None:
    return (job.train.model, job.train.revision) if job.train else None


def _refuse_to_leave_results(run: RunRecord, stored: Definition, cluster: Cluster) -> None:
    before = stored.cluster
    is_moving = (before.state_folder, len(before.hosts)) != (cluster.state_folder, len(cluster.hosts))
    if is_moving and any(past.started and not past.collected for past in run.progress().attempts):
        raise RefusedError(
            f"stack {before.stack} may hold a newer checkpoint of run {run.name}. Run `launch collect {run.name}` "
            f"first, or give it up with `launch down --stack {before.stack} --force`."
        )


def _store(run: RunRecord, before: Definition, amended: Amended, attempt: int, is_fresh: bool) -> None:
    """The definition comes last. What is forgotten before it is only found again."""
    after, cluster = amended.definition, amended.definition.cluster
    held = [(each.job_fields, each.inputs, each.ranks_at_first) for each in (before, after)]
    if is_fresh and held[0] != held[1]:
        after = dataclasses.replace(after, first_attempt=attempt)
    if amended.code:
        files.remove(snapshot := run.folder / f"code-{attempt}")
        after = dataclasses.replace(after, code=bundles.snapshot(*amended.code, snapshot))
    if after.wanted != before.wanted:
        (run.pinned).unlink(missing_ok=True)
    if _base_of(after.job) != _base_of(before.job):
        models.forget(run)
    run.header = dataclasses.replace(
        run.header,
        stack=cluster.stack,
        state_folder=cluster.state_folder,
        workers=max(run.header.workers, len(cluster.hosts)),
    )
    records.save(run.folder / "run.json", run.header)
    storage_of(run).store.write(
        "run.json", records.encode(StoredRun(run.name, run.header.run_id, len(cluster.hosts), after.job_fields))
    )
    after.save(run.folder)


def _check_store(run: RunRecord, starts_over: bool) -> None:
    """A store that was moved, or is on a disk that is not mounted, must not pass for one without checkpoints."""
    header, store = run.header, storage_of(run).store
    raw = store.read("run.json")
    if raw is None and not starts_over:
        raise RefusedError(
            f"the store of run {run.name} is not at {store.where()}. Put it back, run this in the project "
            "folder if that was moved, or start over with --step 0."
        )
    if raw and records.decode(StoredRun, raw, store.where("run.json")).run_id != header.run_id:
        raise RefusedError(f"{store.where()} belongs to another run. Put this run's store there, or remove that.")
