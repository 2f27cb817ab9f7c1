"""Waits until every host of a cloud stack accepts a login and has finished its boot script."""

import dataclasses
import functools
import json
import time
from dataclasses import dataclass

from podlaunch import daemons
from podlaunch.errors import HostError, LaunchError, UnreachableError
from podlaunch.progress import Event, Report
from podlaunch.providers.failures import CloudError
from podlaunch.provision import addresses, cluster_from_output, diagnosis, state_cache
from podlaunch.provision.state_cache import CachedStack
from podlaunch.spec.cluster import Cluster
from podlaunch.ssh.remote import Remote, on_each, remotes, try_each
from podlaunch.ssh.session import Session
from podlaunch_payload.agent.watchdog_note import StackNote
from podlaunch_payload.helper import activity, filesystem

_STILL_PREPARING = (75, 126, 127)  # the last two: the command is not installed yet
_LONGEST_PAUSE_SECONDS = 5
_ASK_PROVIDER_SECONDS = 30
_BOOT_SECONDS = 300


@dataclass(frozen=True)
class _Probe:
    scratch: str = ""  # empty until the host is ready
    message: str = ""


def timeout_seconds() -> float:
    """Return how many seconds hosts are given to become ready."""
    return daemons.seconds_setting("LAUNCH_READY_SECONDS", 1200)


def wait(session: Session, cached: CachedStack, report: Report, seconds: float) -> CachedStack:
    """Wait until every host is prepared, and return the stack with what was learnt of its hosts."""
    if time.time() - cached.born > _ASK_PROVIDER_SECONDS:  # a TPU may have moved since Pulumi made it
        cached = addresses.refresh(cached)
    cluster = cached.require_cluster()
    report(Event("phase", f"Waiting for the {'hosts' if len(cluster.hosts) > 1 else 'host'} to be ready"))
    started = provider_asked = time.monotonic()
    waiting, probes = remotes(session, cluster), dict[int, _Probe]()
    pause = 0.25
    while True:
        answers = try_each(waiting, functools.partial(_probe, cached=cached))
        outcomes = {remote.worker: answer for remote, answer in zip(waiting, answers, strict=True)}
        for worker, outcome in outcomes.items():
            if isinstance(outcome, HostError):
                raise outcome
            probe = outcome if isinstance(outcome, _Probe) else _Probe(message="waiting for SSH")
            if probe != probes.get(worker):
                _report_probe(report, worker, probe)
            probes[worker] = probe
        waiting = [remote for remote in waiting if not probes[remote.worker].scratch]
        if not waiting:
            return _mark_ready(session, cached, [probes[worker].scratch for worker in cluster.workers()], report)
        is_late = time.monotonic() - started > seconds
        if is_late or time.monotonic() - provider_asked > _ASK_PROVIDER_SECONDS:
            provider_asked = time.monotonic()
            if lost := diagnosis.lost_machines(cached):
                raise CloudError(f"the provider says that {'; '.join(lost)}.", "capacity")
            cached = addresses.refresh(cached)
            waiting = remotes(session, cached.require_cluster(), [remote.worker for remote in waiting])
        if is_late:
            reasons = [_why_not_ready(remote, outcomes[remote.worker]) for remote in waiting]
            headline = f"stack {cluster.stack} was not ready within {seconds:.0f} s."
            raise UnreachableError("\n".join([headline, *reasons]))
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def for_a_run(session: Session, cached: CachedStack, report: Report) -> Cluster:
    """Return the cluster once every host is ready. After a plain `pulumi up`, nothing has waited for that yet."""
    cluster = cached.require_cluster()
    if cached.is_ready:
        return cluster
    if diagnosis.exclusion(cached).findings:
        on_each(remotes(session, cluster), lambda remote: remote.call(activity.ping))  # no wait would help
    seconds_left = timeout_seconds() - _age(cached) if cached.born else timeout_seconds()
    return wait(session, cached, report, max(seconds_left, 0)).require_cluster()


def _age(cached: CachedStack) -> float:
    """Return the seconds since the hosts were made. Another machine's clock may have stamped that, and be ahead."""
    return max(0, time.time() - cached.born)


def for_commands(session: Session, cached: CachedStack, report: Report) -> Cluster:
    """Return the cluster after a short wait for hosts that are booting.

    Hosts that are not ready only get a warning, since commands are how the user finds out what is wrong.
    """
    cluster = cached.require_cluster()
    if cached.is_ready or diagnosis.exclusion(cached).findings:
        return cluster
    seconds_left = min(_BOOT_SECONDS, timeout_seconds()) - _age(cached)
    try:
        return wait(session, cached, report, max(seconds_left, 0)).require_cluster()
    except LaunchError as error:
        report(Event("warning", str(error)))
        return state_cache.latest_cluster(cluster)  # with any host keys that were learnt


def _probe(remote: Remote, cached: CachedStack) -> _Probe:
    """Ask a host whether it is ready. Raises HostError if its boot script has failed."""
    assert cached.output
    if not cached.output.ready_command:
        remote.call(filesystem.make_private_folder, path=str(remote.host.folders.root))
        return _Probe(remote.host.scratch)
    done = remote.run(cached.output.ready_command, timeout=120)
    message = done.stdout.decode(errors="replace").strip()
    if done.exit_code in _STILL_PREPARING or done.timed_out:
        return _Probe(message=message or "preparing")
    if done.exit_code:
        raise HostError(f"{remote.label} could not be prepared: {done.text}", "failed")
    last_line = message.rpartition("\n")[2]
    scratch = last_line if last_line.startswith("/") else remote.host.scratch
    return _Probe(scratch, done.stderr.decode(errors="replace").strip())


def _report_probe(report: Report, worker: int, probe: _Probe) -> None:
    for warning in probe.message.splitlines() if probe.scratch else ():
        report(Event("warning", warning, worker))
    report(Event("detail", "ready" if probe.scratch else probe.message, worker))


def _why_not_ready(remote: Remote, outcome: _Probe | LaunchError) -> str:
    return f"{remote.label} is still {outcome.message}." if isinstance(outcome, _Probe) else str(outcome)


def _mark_ready(session: Session, cached: CachedStack, scratches: list[str], report: Report) -> CachedStack:
    """Record the hosts' scratch folders and published keys, and mark the stack as ready.

    Until now the hosts' keys were taken on trust, and nothing of the user's has been sent to them.
    """
    cluster = cached.require_cluster()
    keys = [host.host_key for host in cluster.hosts]
    if not all(keys):
        keys = [own or published for own, published in zip(keys, addresses.published_keys(cached), strict=True)]
    hosts = [
        dataclasses.replace(cluster_from_output.with_scratch(host, scratch), host_key=key)
        for host, scratch, key in zip(cluster.hosts, scratches, keys, strict=True)
    ]
    cluster = dataclasses.replace(cluster, hosts=hosts)
    if not all(host.host_key for host in hosts):
        report(Event("detail", "the provider shows no host keys, so those of the first contact are pinned"))
    cached = cached.save(cluster=cluster)
    on_each(remotes(session, cluster), _configure_watchdog)
    return cached.save(is_ready=True)


def _configure_watchdog(remote: Remote) -> None:
    """Give a host's watchdog its peers and the idle limit.

    Instances do not know each other at boot, and their user data does not follow changes to the stack's file.
    """
    cluster = remote.cluster
    hosts = [host.private_address for host in cluster.hosts]
    note: StackNote = {"own": remote.host.private_address, "hosts": hosts, "idle_minutes": cluster.idle_minutes or 0}
    remote.call(activity.write_note, name="stack", text=json.dumps(note))
