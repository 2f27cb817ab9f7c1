"""Records a checked job as a run, and hands it to a controller."""

import os
import secrets
from pathlib import Path

from podlaunch.deploy import bundles, wheelhouse
from podlaunch.deploy.code import commit_of
from podlaunch.engines import hosts_used
from podlaunch.errors import RefusedError
from podlaunch.progress import Event, Report
from podlaunch.provision import spot, stacks
from podlaunch.runs import controller_process, limits, record, relocation, webhooks
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import Header, Progress, RunRecord
from podlaunch.runs.stack_busy import refuse_if_busy
from podlaunch.runs.storage import staged_inputs
from podlaunch.runs.storage.base import StoredRun
from podlaunch.runs.storage.table import storage_of
from podlaunch.runs.submit.checking import Checked, HashedInputs
from podlaunch.runs.submit.run_name import choose_name, names_in, store_of, taken_by
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch.ssh.session import Session
from podlaunch_payload import records
from podlaunch_payload.helper import locks


def load_bucket(checked: Checked, cargo: HashedInputs, stack_store: str, profile: str, report: Report) -> None:
    """What can be done before hosts bill: see that the bucket can be written, and put the local inputs there."""
    job, platform = checked.job, checked.cluster.platform
    if not (root := staged_inputs.root_for(job, stack_store)):
        return
    choose_name(checked.given_name, job, checked.job_file, checked.results_in, names_in(root, profile))
    named = cargo.inputs | ({"--resume-from": cargo.imported} if cargo.imported else {})
    wanted = checked.wanted
    if "environment" in job.stage and not wanted.unlocked:
        python = wanted.pythons[0]
        obtainable = (each for each in wanted.variants if wheelhouse.is_obtainable(each.trial, python, platform))
        variant = next(obtainable, wanted.variants[-1])
        named["the environment"] = wheelhouse.gather(variant.lock, python, platform, report)
    staged_inputs.stage(root, profile, named, report)


def submit(
    session: Session,
    checked: Checked,
    cargo: HashedInputs,
    down_after: bool,
    report: Report,
    webhook: str | None = None,
    has_made_hosts: bool = False,
) -> RunRecord:
    """Record the run and start its controller. `has_made_hosts` says that the stack was brought up for this run."""
    if checked.job.limits.max_cost and not checked.cluster.price_per_hour:
        report(Event("warning", f"limits.max_cost does not apply: stack {checked.cluster.stack} has no price"))
    tell_terms(checked.job, checked.cluster, report)
    load_bucket(checked, cargo, checked.cluster.store, checked.cluster.profile, report)
    if checked.idle_hosts:
        report(Event("warning", "XLA cannot join hosts on its CPU device, so this job runs on worker 0 alone"))
    report(Event("phase", f"Connecting to stack {checked.cluster.stack}"))
    cluster = stacks.connect(session, checked.cluster, report, for_a_run=True)
    with locks.holding(Path(cluster.state_folder) / "submit.lock"):
        refuse_if_busy(session, cluster, own_run_id=None)
        progress = Progress(down_after=down_after, has_made_hosts=has_made_hosts)
        run = _create(checked, hosts_used(cluster, checked.job, checked.wanted.variables), cargo, progress)
        webhooks.remember(run, webhook)
        controller_process.ensure_controller(run)
    if storage_of(run).is_shared:
        report(Event("phase", f"Run {run.name} is stored in {run.header.bucket}"))
    return run


def tell_terms(job: Job, cluster: Cluster, report: Report) -> None:
    if (seconds := limits.allowed_seconds(job, cluster)) and cluster.idle_minutes is not None:
        terms = "Half an hour later they end even if the bucket has not taken the results"
        report(Event("warning", f"if the run takes {seconds / 3600:.3g} hours, it and its hosts are ended. {terms}"))
    if spot.is_spot(cluster):
        report(Event("warning", "preempted hosts are replaced only while this machine is on, so do not let it sleep"))


def _create(checked: Checked, cluster: Cluster, cargo: HashedInputs, progress: Progress) -> RunRecord:
    name, job, profile = checked.name, checked.job, cluster.profile
    if root := staged_inputs.root_for(job, cluster.store):
        name = choose_name(checked.given_name, job, checked.job_file, checked.results_in, names_in(root, profile))
    folder, results = record.runs_folder() / name, checked.results_in / name
    store = store_of(results, job)
    with locks.holding(record.runs_folder() / ".lock"):
        if taken := taken_by(results, job):
            raise RefusedError(f"another run has just taken the name {name}: {taken}. Run this again.")
        record.make_folder(folder)
        code = bundles.snapshot(checked.job_file.folder, checked.code, folder / "code")
        stored = Definition(
            job.model_dump(mode="json"),
            cluster,
            checked.wanted,
            code,
            cargo.inputs,
            job_file=str(checked.job_file.document.path.resolve()),
            overrides=checked.job_file.overrides,
            chose_environment=checked.job_file.job.environment is not None,
            first_ranks=cargo.imported_ranks,
            imported=cargo.imported,
            imported_step=cargo.imported_step,
            chosen=checked.sized.settings,
            estimate=checked.sized.estimate,
            commit=commit_of(checked.job_file.folder),
        )
        stored.save(folder)
        records.save(folder / "progress.json", progress)
        run_id, workers = f"{name}-{secrets.token_hex(4)}", len(cluster.hosts)
        places = (os.getcwd(), str(results), str(store), root and f"{root}/{name}", profile)
        header = Header(
            name,
            run_id,
            record.creation_time(),
            cluster.stack,
            cluster.state_folder,
            workers,
            *places,
            checked.is_rehearsal,
        )
        run = RunRecord(folder, header)
        storage = storage_of(run)
        if not storage.store.create("run.json", records.encode(StoredRun(name, run_id, workers, stored.job_fields))):
            raise RefusedError(f"{storage.store.where()} has just been taken by another run. Choose another --name.")
        relocation.mark(results, run_id)
        records.save(folder / "run.json", header)
    return run
