"""Waits until every host of a cloud stack takes a login and has finished its own preparation."""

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
    said: str = ""


def patience() -> float:
    return daemons.seconds_setting("LAUNCH_READY_SECONDS", 1200)


def wait(session: Session, known: CachedStack, report: Report, seconds: float) -> CachedStack:
    """Wait until every host is prepared, and return the stack with what was learnt of its hosts."""
    if time.time() - known.born > _ASK_PROVIDER_SECONDS:  # a TPU may have moved since Pulumi made it
        known = addresses.relearn(known)
    cluster = known.require_cluster()
    report(Event("phase", f"Waiting for the host{'s' * (len(cluster.hosts) > 1)} to be ready"))
    started = asked = time.monotonic()
    waiting, probes = remotes(session, cluster), dict[int, _Probe]()
    pause = 0.25
    while True:
        answers = try_each(waiting, functools.partial(_probe, known=known))
        outcomes = {remote.worker: answer for remote, answer in zip(waiting, answers, strict=True)}
        for worker, outcome in outcomes.items():
            if isinstance(outcome, HostError):
                raise outcome
            probe = outcome if isinstance(outcome, _Probe) else _Probe(said="waiting for SSH")
            if probe != probes.get(worker):
                _tell(report, worker, probe)
            probes[worker] = probe
        waiting = [remote for remote in waiting if not probes[remote.worker].scratch]
        if not waiting:
            return _settled(session, known, [probes[worker].scratch for worker in cluster.workers()], report)
        is_late = time.monotonic() - started > seconds
        if is_late or time.monotonic() - asked > _ASK_PROVIDER_SECONDS:
            asked = time.monotonic()
            if lost := diagnosis.lost_machines(known):
                raise CloudError(f"the provider says that {'; '.join(lost)}.", "capacity")
            known = addresses.relearn(known)
            waiting = remotes(session, known.require_cluster(), [remote.worker for remote in waiting])
        if is_late:
            reasons = [_reason(remote, outcomes[remote.worker]) for remote in waiting]
            raise UnreachableError(
                "\n".join([f"stack {cluster.stack} was not ready within {seconds:.0f} s.", *reasons])
            )
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def for_a_run(session: Session, known: CachedStack, report: Report) -> Cluster:
    """After stock `pulumi up`, nobody has waited yet."""
    cluster = known.require_cluster()
    if known.is_ready:
        return cluster
    if diagnosis.exclusion(known).findings:
        on_each(remotes(session, cluster), lambda remote: remote.call(activity.ping))  # no wait would help
    left = patience() - _age(known) if known.born else patience()
    return wait(session, known, report, max(left, 0)).require_cluster()


def _age(known: CachedStack) -> float:
    """Return the seconds since the hosts were made. Another machine's clock may have stamped that, and be ahead."""
    return max(0, time.time() - known.born)


def for_commands(session: Session, known: CachedStack, report: Report) -> Cluster:
    """Hosts that failed to prepare, or of which one is dead, must still take commands."""
    cluster = known.require_cluster()
    if known.is_ready or diagnosis.exclusion(known).findings:
        return cluster
    left = min(_BOOT_SECONDS, patience()) - _age(known)
    try:
        return wait(session, known, report, max(left, 0)).require_cluster()
    except LaunchError as error:
        report(Event("warning", str(error)))
        return state_cache.latest_cluster(cluster)  # with any host keys that were learnt


def _probe(remote: Remote, known: CachedStack) -> _Probe:
    assert known.output
    if not known.output.ready_command:
        remote.call(filesystem.make_private_folder, path=str(remote.host.folders.root))
        return _Probe(remote.host.scratch)
    done = remote.run(known.output.ready_command, timeout=120)
    said = done.stdout.decode(errors="replace").strip()
    if done.exit_code in _STILL_PREPARING or done.timed_out:
        return _Probe(said=said or "preparing")
    if done.exit_code:
        raise HostError(f"{remote.label} could not be prepared: {done.text}", "failed")
    last_line = said.rpartition("\n")[2]
    scratch = last_line if last_line.startswith("/") else remote.host.scratch
    return _Probe(scratch, done.stderr.decode(errors="replace").strip())


def _tell(report: Report, worker: int, probe: _Probe) -> None:
    for warning in probe.said.splitlines() if probe.scratch else ():
        report(Event("warning", warning, worker))
    report(Event("detail", "ready" if probe.scratch else probe.said, worker))


def _reason(remote: Remote, outcome: _Probe | LaunchError) -> str:
    return f"{remote.label} is still {outcome.said}." if isinstance(outcome, _Probe) else str(outcome)


def _settled(session: Session, known: CachedStack, scratches: list[str], report: Report) -> CachedStack:
    """Until now the hosts' keys were taken on trust. Nothing of the user's has been sent yet."""
    cluster = known.require_cluster()
    keys = [host.host_key for host in cluster.hosts]
    if not all(keys):
        keys = [own or published for own, published in zip(keys, addresses.published_keys(known), strict=True)]
    hosts = [
        dataclasses.replace(cluster_from_output.with_scratch(host, scratch), host_key=key)
        for host, scratch, key in zip(cluster.hosts, scratches, keys, strict=True)
    ]
    cluster = dataclasses.replace(cluster, hosts=hosts)
    if not all(host.host_key for host in hosts):
        report(Event("detail", "the provider shows no host keys, so those of the first contact are pinned"))
    known = known.save(cluster=cluster)
    on_each(remotes(session, cluster), _tell_watchdog)
    return known.save(is_ready=True)


def _tell_watchdog(remote: Remote) -> None:
    """Instances do not know each other at boot, and their user data does not follow the stack's file."""
    cluster = remote.cluster
    hosts = [host.private_address for host in cluster.hosts]
    note: StackNote = {"own": remote.host.private_address, "hosts": hosts, "idle_minutes": cluster.idle_minutes or 0}
    remote.call(activity.write_note, name="stack", text=json.dumps(note))
