"""Finds a host that has a run's model and can work on it: the host that trained it, or a local host."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path

from podlaunch.deploy import bundles, variables
from podlaunch.deploy.environment_request import read_environment
from podlaunch.deploy.environments import Builder
from podlaunch.deploy.links import Link
from podlaunch.deploy.tasks import Tasks
from podlaunch.engines.plan import Deployment
from podlaunch.errors import LaunchError, RefusedError
from podlaunch.progress import Report
from podlaunch.provision import stacks
from podlaunch.runs import controller_process, models
from podlaunch.runs.chains import placing, stored_models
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
from podlaunch_payload.train.recipe import MODEL_INPUT


@dataclass(frozen=True)
class ModelHost:
    """A host, and the model's folder on it."""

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
    """Return the host that holds the model, or None if it is on this machine. Raises if it is in neither place."""
    try:
        controller_process.model_of(run)
    except RefusedError:
        if host := on_stack(session, run, report):
            return host
        raise
    return None


def on_stack(session: Session, run: RunRecord, report: Report) -> ModelHost | None:
    """Return a host of the run's stack that holds the whole model, or None. A stack that is down stays down."""
    definition, attempt = Definition.load(run.folder), run.progress().attempt
    deployment = records.load_if_present(Deployment, run.deployment(attempt.number))
    if not attempt.succeeded or deployment is None or not stacks.is_up(definition.cluster):
        return None
    hosts = remotes(session, stacks.wake(definition.cluster))
    return among(hosts, run, definition.job, attempt.number, deployment, report)


def among(
    hosts: list[Remote], run: RunRecord, job: Job, attempt: int, deployment: Deployment, report: Report
) -> ModelHost | None:
    """Return the first of `hosts` that holds the attempt's whole model, or None."""

    def folder_on(remote: Remote) -> Path:
        return run.folder_on(remote, attempt).results / "model"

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
    """Return a local host, with the `cpu` environment built, that reads the collected model in place."""
    remote = Remote(session, stacks.wake(stacks.describe("local")), 0)
    builder, request = Builder([remote], report), read_environment("cpu", remote.cluster.platform)
    pinned = builder.choose(request)
    builder.build(pinned)
    payload = bundles.of_payload()
    bundles.place_payload(remote, payload)
    deployment = Deployment(pinned.name, "", payload.digest, request.variables, python_version=pinned.python)
    definition, model = Definition.load(run.folder), model or run.results / "model"
    tasks = _tasks(remote, definition.job.model_copy(update={"env": {}}), deployment, report)
    # A model from before the job was changed has another base than the one fetched since.
    is_current = definition.first_attempt == 1 or any(
        past.succeeded and past.number >= definition.first_attempt for past in run.progress().attempts
    )
    base = models.fetched(run) if is_current else None
    name, revision = (base.model, base.revision) if base else (None, None)
    is_adapter = (model / ADAPTER_CONFIG).exists()
    if is_adapter and is_current and (linked := linked_base(run, definition, model)):
        name, revision = str(placing.base_here(run, linked, remote, tasks, report)), None
    elif is_adapter and is_current and (local_base := definition.inputs.get(MODEL_INPUT)):
        name = _base_here(run, local_base, report)
    return ModelHost(remote, model, is_adapter, name, revision, tasks)


def linked_base(run: RunRecord, definition: Definition, adapter: Path) -> Link | None:
    """Return the base of the adapter in this folder, if the run may have taken it from an earlier run."""
    if not definition.links or (definition.job.train and MODEL_INPUT not in definition.links):
        return None
    base = stored_models.base_of(run, definition, json.loads((adapter / ADAPTER_CONFIG).read_bytes()))
    return None if base.is_empty else base


def _base_here(run: RunRecord, base: bundles.Bundle, report: Report) -> str:
    """Return a folder with the base model, downloading it from the bucket if it is not on this machine."""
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
