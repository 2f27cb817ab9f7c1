"""Starting runs. They go on detached; `wait` and `follow` watch them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from podlaunch.api import data
from podlaunch.api.monitoring import RunStatus, status
from podlaunch.progress import Event, Report, ignore
from podlaunch.provision import stacks
from podlaunch.runs import models, webhooks
from podlaunch.runs.definition import Definition
from podlaunch.runs.job_files import places_of
from podlaunch.runs.results import takeover
from podlaunch.runs.submit import checking, fit, new_run, resumption, traffic
from podlaunch.runs.submit.stack_up import Ask, Confirm, StackUp
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch.ssh.session import AskPassphrase, Session
from podlaunch_payload.train.recipe import is_local


@dataclass(frozen=True)
class PlannedHost:
    worker: int
    host: str
    launcher: list[str]
    program: list[str]
    env: dict[str, str]
    files: dict[str, str]


@dataclass(frozen=True)
class DryRun:
    """Hashes and the run's id are shown as `<hash>` and `<id>`, and ports are examples."""

    name: str
    stack: str
    engine: str
    environment: str
    secrets: list[str]
    code: list[str]
    hosts: list[PlannedHost]


def dry_run(
    job: str | Path | None = None,
    stack: str = "local",
    *,
    name: str | None = None,
    overrides: Sequence[str] = (),
    force: bool = False,
    report: Report = ignore,
) -> DryRun:
    """Check a job and return what each host would be told, without touching any."""
    checked = checking.check(job, stack, name, overrides)
    fit.admit(checked.sized.plan, force, ignore)
    for warning in checked.sized.plan.warnings:
        report(Event("warning", warning))
    _warn_of_unused_data(checked.job, report)
    checking.check_patch_versions(checked, report)
    hosts = [
        PlannedHost(plan.order.worker, host.name, plan.order.launcher, plan.order.program, plan.order.env, plan.files)
        for host, plan in zip(checked.cluster.hosts, checked.plans, strict=True)
    ]
    settled = checked.job
    return DryRun(
        checked.name,
        stack,
        settled.engine or "",
        settled.environment or "",
        settled.secrets,
        checked.code,
        hosts,
    )


def run(
    job: str | Path | None = None,
    stack: str = "local",
    *,
    name: str | None = None,
    overrides: Sequence[str] = (),
    resume_from: str | Path | None = None,
    force: bool = False,
    down: bool = False,
    webhook: str | None = None,
    confirm: Confirm | None = None,
    retry_until_up: bool = False,
    allow_unguarded: bool = False,
    ask: Ask | None = None,
    report: Report = ignore,
    ask_passphrase: AskPassphrase | None = None,
) -> RunStatus:
    """`job` is a file or a bundled recipe's name, and `overrides` are `key=value` as for --set.

    A cloud stack that is down is brought up only with `confirm`, which sees the price and can raise to cancel.
    A job that does not fit by its plan runs only with `force`.
    Hosts that cannot prove that they can end themselves and write to the bucket take it only with `allow_unguarded`.
    `ask` puts a yes-or-no question to a user who is watching: whether to go on all the same, or to take hosts down.
    """
    webhooks.check(webhook)
    checked = checking.check(job, stack, name, overrides)
    if down:
        stacks.check_can_destroy(checked.cluster)
    models.check_access(checked.job, report)
    fit.admit(checked.sized.plan, force, report)
    traffic.warn_of_saves(checked.job, checked.sized.plan, checked.cluster, stacks.cloud_workspace(stack), report)
    unused = _warn_of_unused_data(checked.job, report)
    cargo = checking.weigh(checked, resume_from, report)

    def load_bucket(url: str, profile: str) -> None:
        new_run.load_bucket(checked, cargo, url, profile, report)

    check = _data_check(checked.cluster, report, already_said=unused)
    if checked.job.train and checked.job.train.changes_tokens:
        # Only the tokenizer can tell whether these settings work, so hosts that are already up wait for it too.
        check(checked.job)
    with (
        Session(ask_passphrase) as session,
        StackUp(
            session, stacks.cloud_workspace(stack), confirm, retry_until_up, down, report, check, allow_unguarded, ask
        ) as hosts,
    ):
        if hosts.bring_up(checked.job, load_bucket, fit.cost_text(checked.sized.plan)):
            checked = checking.check(job, stack, name, overrides)  # against the hosts as they have turned out
        hosts.require_guards(checked.job)
        return status(new_run.submit(session, checked, cargo, down, report, webhook, hosts.has_brought_up).name)


def resume(
    name: str | None = None,
    *,
    step: int | None = None,
    stack: str | None = None,
    overrides: Sequence[str] = (),
    sync: bool = False,
    force: bool = False,
    down: bool = False,
    webhook: str | None = None,
    confirm: Confirm | None = None,
    retry_until_up: bool = False,
    allow_unguarded: bool = False,
    ask: Ask | None = None,
    report: Report = ignore,
    ask_passphrase: AskPassphrase | None = None,
) -> RunStatus:
    """Start another attempt, from the newest committed checkpoint that verifies, or from `step`.

    `stack` moves the run, `overrides` change its job, and `sync` reads its job file and its code again.
    `name` may be the URL of a run's store, from any machine.
    """
    webhooks.check(webhook)
    found = takeover.find(name, report)
    webhooks.remember(found, webhook)
    if (stored := Definition.load(found.folder)).predates_token_checks and not (sync and step == 0):
        report(Event("warning", _earlier_release_warning(stored.unused_arguments)))
    request = resumption.Request(step, stack, overrides, sync, down, force)
    cluster, workspace = resumption.hosts_for(found, stack)
    if down:
        stacks.check_can_destroy(cluster)
    check = _data_check(cluster, report)
    with (
        Session(ask_passphrase) as session,
        StackUp(session, workspace, confirm, retry_until_up, down, report, check, allow_unguarded, ask) as hosts,
    ):
        resumption.resume(session, found, request, hosts, report)
    return status(found.name)


def _warn_of_unused_data(job: Job, report: Report) -> list[str]:
    """Report what the job's local data holds and training will not use. Returns those warnings."""
    warnings = data.unused_locally(job.train) if job.train else []
    for warning in warnings:
        report(Event("warning", warning))
    return warnings


def _earlier_release_warning(unused_arguments: Sequence[str]) -> str:
    unused = (
        f" It goes on without {', '.join(unused_arguments)} of train.args, as it began." if unused_arguments else ""
    )
    return (
        "an earlier podlaunch began this run. Rows with a system prompt or with weights, and rows under some chat "
        f"templates, now give other tokens, so the result may not equal an unbroken run's.{unused} "
        "To start over with the job as written, add --sync --step 0"
    )


def _data_check(cluster: Cluster, report: Report, already_said: Sequence[str] = ()) -> Callable[[Job], None]:
    """Return a function that checks a job's data the first time that it is called."""
    is_done = False

    def check(job: Job) -> None:
        nonlocal is_done
        if is_done:
            return
        is_done = True
        # A run that was taken over has its local files on another machine.
        if job.train and all(map(os.path.exists, filter(is_local, places_of(job).values()))):
            report(Event("phase", "Checking the data with the model's tokenizer"))
            for warning in data.check_usable(job.train, models.token_of(job), cluster.profile):
                if warning not in already_said:
                    report(Event("warning", warning))

    return check
