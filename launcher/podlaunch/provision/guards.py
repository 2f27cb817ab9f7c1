"""Checks that a stack's hosts can do without this machine: that they can write to the bucket, and end themselves."""

import time
import urllib.parse
from collections.abc import Sequence

from podlaunch import daemons
from podlaunch.checklist import Check
from podlaunch.errors import InputError, LaunchError
from podlaunch.progress import Event, Report
from podlaunch.providers.base import SELF_DELETE as SELF_DELETE
from podlaunch.providers.registry import kind_of
from podlaunch.provision import selfcheck, state_cache
from podlaunch.provision.state_cache import CachedStack
from podlaunch.spec import outputs
from podlaunch.ssh.remote import on_each, remotes, try_each
from podlaunch.ssh.session import Session

BUCKET, WATCHDOG = "bucket", "watchdog"

_LONGEST_PAUSE_SECONDS = 10
_AWAITED = {BUCKET: "write to the bucket", SELF_DELETE: "end themselves"}
_CONSEQUENCES = {
    BUCKET: "The hosts cannot write to the bucket by themselves, so checkpoints stop reaching it when keys lent by "
    "this machine expire.",
    SELF_DELETE: "The hosts cannot end themselves. The idle limit does not hold, and neither do --down and a job's "
    "limits while this machine is off.",
}
_AFTER_A_FAILED_ENDING = (
    "Do not rely on the idle limit until you know why: see `journalctl -u podlaunch-watchdog` on that host. "
    "`launch down` ends the hosts from this machine."
)


def timeout_seconds() -> float:
    """Return how long a new grant is given to take effect."""
    return daemons.seconds_setting("LAUNCH_GUARD_SECONDS", 420)


def has_watchdog(cached: CachedStack) -> bool:
    """Return whether the stack's hosts are meant to end themselves, in a cloud that podlaunch knows."""
    return bool(cached.provider and cached.cluster and cached.cluster.idle_minutes is not None)


def examine(session: Session, cached: CachedStack, report: Report, seconds: float | None = None) -> list[Check]:
    """Run both checks on every host of a stack that is ready, and remember the result.

    A refusal is tried again for `seconds`. By default that is only while the hosts, and so their grants, are new.
    Raises UnreachableError if a host does not answer.
    """
    if not has_watchdog(cached):
        return [Check(name, "skipped", "the stack's hosts have no watchdog") for name in (BUCKET, SELF_DELETE)]
    if seconds is None:
        seconds = min(cached.born + timeout_seconds() - time.time(), timeout_seconds())
    report(Event("phase", "Checking that the hosts can write to the bucket and end themselves"))
    requests: dict[str, dict[str, str]] = {SELF_DELETE: {}, WATCHDOG: {}}
    assert cached.provider
    checks = kind_of(cached.provider).check_self_delete(cached.provider, cached.instance_ids)
    bucket = _bucket_request(cached)
    if isinstance(bucket, Check):
        checks.append(bucket)
    else:
        requests[BUCKET] = bucket
    checks += _ask_hosts(session, cached, requests, seconds, report)
    checks.sort(key=lambda check: check.name)
    latest = state_cache.load(cached.workspace.state_folder) or cached
    latest.save(guards=tuple(checks))
    return checks


def failures(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check.status == "failed"]


def warn(checks: Sequence[Check], report: Report) -> None:
    """Report the first warning of each check, since a stack's hosts mostly give the same ones."""
    for check in {check.name: check for check in reversed(checks) if check.status == "warning"}.values():
        report(Event("warning", f"{check.detail.rstrip('.')}. {check.remedy}", check.worker))


def failed_endings(session: Session, cached: CachedStack) -> list[Check]:
    """Return a warning for each host that answers, and whose watchdog has tried and failed to end it."""
    hosts = remotes(session, cached.require_cluster()) if has_watchdog(cached) else []
    answers = try_each(hosts, lambda remote: selfcheck.run(remote, {WATCHDOG: {}}))
    return [
        check
        for worker, host_answers in enumerate(answers)
        if not isinstance(host_answers, LaunchError)
        for check in _checks_of(cached, worker, host_answers)
    ]


def describe(failed: list[Check]) -> str:
    """Say what the failed checks mean, with one host's evidence for each, and the next step."""
    lines = []
    for name in dict.fromkeys(check.name for check in failed):
        first = next(check for check in failed if check.name == name)
        where = "" if first.worker is None else f"worker {first.worker}: "
        lines += [_CONSEQUENCES[name], f"  {where}{first.detail}", f"  {first.remedy}"]
    return "\n".join(lines)


def _bucket_request(cached: CachedStack) -> dict[str, str] | Check:
    """Return the arguments of the bucket's check, or its result if there is no need to ask the hosts."""
    assert cached.provider
    cluster, kind, metadata = cached.require_cluster(), kind_of(cached.provider), outputs.metadata_url()
    if not cluster.store.startswith(f"{kind.cloud.bucket_scheme}://"):
        return Check(BUCKET, "skipped", "the stack has no bucket in the hosts' own cloud")
    if not metadata:
        return Check(BUCKET, "failed", "the hosts may not use their identity", "Unset LAUNCH_METADATA_URL.")
    try:
        access = kind.cloud.bucket_access(cluster.store, cluster.profile)
    except (LaunchError, InputError) as error:
        return Check(BUCKET, "failed", str(error), kind.bucket_remedy)
    endpoint = kind.cloud.bucket_endpoint(access).rstrip("/")
    folder = urllib.parse.quote(cluster.store.partition("://")[2].rstrip("/"))
    cloud, folder_url = kind.cloud.metadata_name, f"{endpoint}/{folder}/runs"
    return {"cloud": cloud, "metadata": metadata, "folder_url": folder_url, "region": access.region}


def _ask_hosts(
    session: Session, cached: CachedStack, requests: dict[str, dict[str, str]], seconds: float, report: Report
) -> list[Check]:
    """Run the checks on every host, and repeat them for up to `seconds` while waiting may make one pass."""
    hosts = remotes(session, cached.require_cluster())
    deadline, pause, has_reported = time.monotonic() + seconds, 0.5, False
    while True:
        answers = on_each(hosts, lambda remote: selfcheck.run(remote, requests))
        awaited = {name: answer for host_answers in answers for name, answer in host_answers.items() if answer.may_pass}
        awaited.pop(WATCHDOG, None)
        seconds_left = deadline - time.monotonic()
        if not awaited or seconds_left <= 0:
            break
        if not has_reported:
            rights = " and to ".join(_AWAITED[name] for name in sorted(awaited))
            message = f"Waiting up to {seconds_left:.0f} s for the hosts' right to {rights}; IAM can take minutes"
            report(Event("phase", message))
            report(Event("detail", f"the answer so far: {next(iter(awaited.values())).text}"))
            has_reported = True
        time.sleep(min(pause, seconds_left))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    checks = [check for worker, answer in enumerate(answers) for check in _checks_of(cached, worker, answer)]
    if has_reported and not failures(checks):
        report(Event("detail", "the hosts now have that right"))
    return checks


def _checks_of(cached: CachedStack, worker: int, answers: dict[str, selfcheck.Answer]) -> list[Check]:
    """Turn one host's answers into checks. An earlier failure is only a warning, since its cause may be gone."""
    assert cached.provider
    kind = kind_of(cached.provider)
    remedies = {BUCKET: kind.bucket_remedy, SELF_DELETE: kind.self_delete_remedy}
    checks = []
    for name, answer in answers.items():
        if name == WATCHDOG:
            checks += [] if answer.passed else [Check(name, "warning", answer.text, _AFTER_A_FAILED_ENDING, worker)]
        elif answer.passed:
            checks.append(Check(name, "passed", answer.text, worker=worker))
        else:
            checks.append(Check(name, "failed", answer.text, remedies[name], worker))
    return checks
