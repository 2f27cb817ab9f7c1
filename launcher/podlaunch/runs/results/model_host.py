"""Finds a host that has a run's model and can work on it: the one that trained it, or a local one."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from podlaunch.deploy import bundles, variables
from podlaunch.deploy.environment_request import read_wanted
from podlaunch.deploy.environments import Builder
from podlaunch.deploy.tasks import Tasks
from podlaunch.engines.plan import MODEL_INPUT, Deployment
from podlaunch.errors import LaunchError, RefusedError
from podlaunch.progress import Report
from podlaunch.provision import stacks
from podlaunch.runs import controller_process, models
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage.table import storage_of
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote, remotes, try_each
from podlaunch.ssh.session import Session
from podlaunch_payload import records
from podlaunch_payload.helper import filesystem
from podlaunch_payload.locations import is_url
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG


@dataclass(frozen=True)
class ModelHost:
    remote: Remote
    model: Path
    is_adapter: bool
    base: str | None  # a folder or a Hub id, where the run knows better than an adapter's own record
    revision: str | None
    tasks: Tasks

    @property
    def trusts_remote_code(self) -> bool:
        recipe = self.tasks.job.train
        return bool(recipe and recipe.trusts_code)


def uncollected(session: Session, run: RunRecord, report: Report) -> ModelHost | None:
    """None if the model is on this machine. Otherwise a host must hold it."""
    try:
        controller_process.model_of(run)
    except RefusedError:
        if holder := on_stack(session, run, report):
            return holder
        raise
    return None


def on_stack(session: Session, run: RunRecord, report: Report) -> ModelHost | None:
    """None unless the stack is up, and one of its hosts holds the whole model."""
    stored, attempt = Definition.load(run.folder), run.progress().attempt
    deployment = records.load_if_present(Deployment, run.deployment(attempt.number))
    if not attempt.succeeded or deployment is None or not stacks.is_up(stored.cluster):
        return None
    hosts = remotes(session, stacks.wake(stored.cluster))
    return among(hosts, run, stored.job, attempt.number, deployment, report)


def among(
    hosts: list[Remote], run: RunRecord, job: Job, attempt: int, deployment: Deployment, report: Report
) -> ModelHost | None:
    def folder_on(remote: Remote) -> Path:
        return remote.host.folders.attempt(run.header.run_id, remote.worker, attempt).results / "model"

    collected = {path.name for path in (run.results / "model").glob("*")}
    listings = try_each(hosts, lambda remote: remote.call(filesystem.glob, folder=str(folder_on(remote)), pattern="*"))
    for remote, names in zip(hosts, listings, strict=True):
        if isinstance(names, LaunchError) or not names:
            continue
        # Until it is collected, the model is on the host that wrote its config: only the first rank does.
        if collected <= set(names) and (collected or {"config.json", ADAPTER_CONFIG} & set(names)):
            base = deployment.input(remote.host, MODEL_INPUT) or None
            tasks = _tasks(remote, job, deployment, report)
            return ModelHost(remote, folder_on(remote), ADAPTER_CONFIG in names, base, None, tasks)
    return None


def here(session: Session, run: RunRecord, report: Report, model: Path | None = None) -> ModelHost:
    """A host of this machine, which reads the collected model where it lies."""
    remote = Remote(session, stacks.wake(stacks.describe("local")), 0)
    builder, wanted = Builder([remote], report), read_wanted("cpu", remote.cluster.platform)
    pinned = builder.settle(wanted)
    builder.build(pinned)
    payload = bundles.of_payload()
    bundles.place_payload(remote, payload)
    deployment = Deployment(pinned.name, "", payload.digest, wanted.variables, python_version=pinned.python)
    stored, model = Definition.load(run.folder), model or run.results / "model"
    tasks = _tasks(remote, stored.job.model_copy(update={"env": {}}), deployment, report)
    # A model from before the job was changed has another base than the one fetched since.
    is_current = stored.first_attempt == 1 or any(
        past.succeeded and past.number >= stored.first_attempt for past in run.progress().attempts
    )
    base = models.fetched(run) if is_current else None
    name, revision = (base.model, base.revision) if base else (None, None)
    is_adapter = (model / ADAPTER_CONFIG).exists()
    if is_adapter and is_current and (own := stored.inputs.get(MODEL_INPUT)):
        name = _base_here(run, own, report)
    return ModelHost(remote, model, is_adapter, name, revision, tasks)


def _base_here(run: RunRecord, base: bundles.Bundle, report: Report) -> str:
    if not os.path.isdir(base.root):
        base = dataclasses.replace(base, root=storage_of(run).input_location(base))
    if is_url(base.root):
        return str(bundles.copy_here("the base model", base, base.entries, run.header.profile, report))
    return base.root


def _tasks(remote: Remote, job: Job, deployment: Deployment, report: Report) -> Tasks:
    secrets = {name: os.environ[name] for name in job.secrets if os.environ.get(name)}
    env = variables.passed_on(remote.cluster) | secrets
    env.pop("OMP_NUM_THREADS", None)  # this process has the machine to itself
    return Tasks(job, deployment, env, [env[name] for name in variables.confidential(env, job.secrets)], report)
