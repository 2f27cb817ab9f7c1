"""Watching and stopping runs. A `name` of None is the latest run.

Each of these starts a live run's controller again if it has died.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from podlaunch.errors import UnreachableError
from podlaunch.progress import Event, Report, ignore
from podlaunch.runs import controller_process, record
from podlaunch.runs.record import Progress, RunRecord, State
from podlaunch.runs.results import follow as following
from podlaunch.spec.cluster import select_workers

_STOP_UNHEARD_SECONDS = 10


@dataclass(frozen=True)
class RunStatus:
    """`exit_code` is what `launch run` exits with, and None while the run is live."""

    name: str
    state: State
    attempt: int
    step: int
    stack: str
    created: float
    results: str
    hosts: list[str]
    message: str
    exit_code: int | None
    controller_pid: int | None
    left_billing: bool = False  # it failed before its first step, and the hosts that it made are still up
    taken_over_by: str = ""  # who has continued the run from another machine
    warnings: list[str] = field(default_factory=list)  # the latest about saves and results, of every attempt


def status(name: str | None = None) -> RunStatus:
    run = record.find_run(name)
    return _status(run, controller_process.catch_up(run))


def list_runs() -> list[RunStatus]:
    """Oldest first."""
    return [_status(run, controller_process.catch_up(run)) for run in record.all_runs()]


def follow(name: str | None = None) -> Iterator[Event]:
    """The run's progress and its hosts' output, until it ends."""
    return following.follow_attempt(record.find_run(name))


def wait(name: str | None = None, *, report: Report = ignore, timeout: float | None = None) -> RunStatus:
    """Raises TimeoutError if the run is still live after `timeout` seconds; the run goes on."""
    run = record.find_run(name)
    for event in following.follow_attempt(run, timeout):
        report(event)
    return _status(run, run.progress())


def logs(name: str | None = None, *, workers: str | None = None, follow: bool = False) -> Iterator[Event]:
    """Every attempt's output, a line an event."""
    run = record.find_run(name)
    return following.read_logs(run, select_workers(workers, run.header.workers), follow)


def stop(name: str | None = None, *, force: bool = False, report: Report = ignore) -> RunStatus:
    """Returns once the job's processes are gone and what it finished is collected.

    With `force`, neither a last checkpoint nor hosts that cannot be reached are waited for. It then returns whatever
    state the run is in, and the status's `message` says what may be left. `report` hears of it if the run was live.
    """
    from podlaunch.runs import (
        forced_stop,  # slow to import
        record_repair,
    )

    run = record_repair.find_run(name) if force else record.find_run(name)
    controller_process.follow_move(run)
    if (progress := run.progress()).is_final:
        return _status(run, progress)
    report(Event("phase", f"Stopping run {run.name}"))
    controller_process.wake_daemons(run)
    if force:
        forced_stop.stop(run)
        return _status(run, run.progress())
    run.request_stop(progress.attempt.number, force=False)
    last_heard = time.monotonic()
    for _ in following.until_final(run):
        progress = run.progress()
        if progress.is_final or set(progress.hosts) != {"unreachable"}:
            last_heard = time.monotonic()
        elif time.monotonic() - last_heard > _STOP_UNHEARD_SECONDS:
            raise UnreachableError(
                f"no host of run {run.name} answers, so its job may still be running. It is stopped as soon as one "
                f"does. If they are gone for good, run `launch stop {run.name} --force`."
            )
    return _status(run, run.progress())


def _status(run: RunRecord, progress: Progress) -> RunStatus:
    message, left_billing = progress.message, progress.left_billing
    if left_billing:  # which the stack may have ceased to be since
        from podlaunch.provision import state_cache  # slow to import
        from podlaunch.runs import billing

        known = state_cache.load(Path(run.header.state_folder))
        if not (known and known.has_resources):
            message, left_billing = billing.without_notice(message, run.header.stack), False
    return RunStatus(
        name=run.name,
        state=progress.state,
        attempt=progress.attempt.number,
        step=progress.step,
        stack=run.header.stack,
        created=run.header.created,
        results=run.header.results,
        hosts=progress.hosts,
        message=message,
        exit_code=progress.exit_code,
        controller_pid=None if progress.is_final else progress.controller_pid,
        left_billing=left_billing,
        taken_over_by=progress.taken_over_by,
        warnings=[warning for attempt in progress.attempts for warning in attempt.warnings],
    )
