"""The checks of a stack's hosts together: reach, the same environments, and speed."""

import contextlib
import random
import secrets
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from podlaunch.checklist import Check
from podlaunch.engines.placement import PORTS
from podlaunch.errors import HostError, LaunchError
from podlaunch.progress import size_text
from podlaunch.ssh.remote import Remote, on_each, try_each
from podlaunch_payload.helper import health, network_checks

_KNOCK_SECONDS = 10
_RING_BYTES = 8 * 2**20
# A host is slow if it takes this many times as long as the others, and longer than a busy moment would explain.
_SLOW_FACTOR, _SLOW_SECONDS = 2.5, 0.05
REPLACE = "See what else runs there with `launch ssh-all -- top -bn1`; if nothing does, replace the host."


@dataclass(frozen=True)
class _Door:
    token: str
    address: str
    port: int


@contextlib.contextmanager
def _listening(hosts: list[Remote]) -> Iterator[list[_Door]]:
    tokens, ports = {remote: secrets.token_hex(8) for remote in hosts}, random.sample(PORTS, len(PORTS))

    def open_door(remote: Remote) -> _Door:
        token, address = tokens[remote], remote.host.private_address
        candidates = ports[hosts.index(remote) :: len(hosts)][:50]  # its own, since hosts may share an address
        return _Door(
            token, address, remote.call(network_checks.listen, token=token, address=address, candidates=candidates)
        )

    try:
        yield on_each(hosts, open_door)
    finally:
        try_each(hosts, lambda remote: remote.call(network_checks.stop_listening, token=tokens[remote]))


def rendezvous(hosts: list[Remote]) -> list[Check]:
    """Whether every host reaches the first one on a port of the range that runs use."""
    name, ports = "rendezvous", f"TCP and UDP ports {PORTS[0]} to {PORTS[-1]}"
    if len(hosts) == 1:
        return [Check(name, "skipped", "there is one host")]
    try:
        with _listening(hosts[:1]) as (door,):
            problems = on_each(
                hosts[1:],
                lambda remote: remote.call(network_checks.try_connect, door.address, door.port, _KNOCK_SECONDS),
            )
    except HostError as error:
        return [Check(name, "failed", str(error), "Give its private address in the hostfile, as address=IP.")]
    remedy = f"Open all traffic between the hosts, at least {ports}, or give their private addresses in the hostfile."
    failed = [
        Check(name, "failed", f"it cannot reach {door.address}:{door.port}: {problem}", remedy, remote.worker)
        for remote, problem in zip(hosts[1:], problems, strict=True)
        if problem
    ]
    return failed or [Check(name, "passed", f"every host reaches {door.address} on port {door.port}")]


def environments(hosts: list[Remote]) -> tuple[list[Check], list[str]]:
    """Also the names of those that are whole on every host. A name ends in the fingerprint of its lock."""
    found = on_each(
        hosts, lambda remote: remote.call(health.environments, folder=str(remote.host.folders.environments))
    )
    names = sorted({name for on_host in found for name in on_host if not name.startswith(("trial", "agent-"))})
    shared = [name for name in names if all(on_host.get(name) for on_host in found)]
    checks = [Check("environment", "passed", f"the same on every host: {', '.join(shared)}")] * bool(shared)
    for remote, on_host in zip(hosts, found, strict=True):
        for name in (name for name in names if not on_host.get(name)):
            what = "has been changed by hand" if name in on_host else "is on other hosts, and not on this one"
            remedy = "The next run that uses it builds it anew. Put your own packages under `requirements`."
            checks.append(Check("environment", "warning", f"{name} {what}", remedy, remote.worker))
    return checks or [Check("environment", "skipped", "none is installed yet; the first run does that")], shared


def slow_ones(seconds: Mapping[int, float], noticeable: float = _SLOW_SECONDS) -> dict[int, float]:
    """How many times as long as the others each slow one takes."""
    found = {}
    for key, own in seconds.items() if len(seconds) > 1 else ():
        usual = statistics.median_low(other for other_key, other in seconds.items() if other_key != key)
        if own > max(_SLOW_FACTOR * usual, usual + noticeable):
            found[key] = own / max(usual, 1e-9)
    return found


def judge_links(workers: list[int], seconds: list[float]) -> list[Check]:
    """`seconds` are of each host's link to the next. A host is to blame if its link in and its link out are slow."""
    fastest = min(seconds)
    is_slow = [each > max(_SLOW_FACTOR * fastest, fastest + _SLOW_SECONDS) for each in seconds]
    checks = []
    for place, worker in enumerate(workers):
        after, factor = (place + 1) % len(workers), seconds[place] / max(fastest, 1e-9)
        if is_slow[place] and is_slow[place - 1]:
            detail = f"it is slow: traffic to and from it takes {factor:.0f} times as long as between others"
            checks.append(Check("all-reduce", "warning", detail, REPLACE, worker))
        elif is_slow[place] and not is_slow[after]:
            detail = f"it is slow: its link to worker {workers[after]} takes {factor:.0f} times as long as the fastest"
            checks.append(Check("all-reduce", "warning", detail, REPLACE, worker))
    return checks


def all_reduce(hosts: list[Remote]) -> list[Check]:
    """Over the hosts' network, with nothing installed."""
    if len(hosts) == 1:
        return [Check("all-reduce", "skipped", "there is one host")]
    with _listening(hosts) as doors:

        def take_part(remote: Remote) -> network_checks.RingTimes:
            place = hosts.index(remote)
            own, onward = doors[place], doors[(place + 1) % len(hosts)]
            return remote.call(
                network_checks.time_ring,
                own.token,
                onward.token,
                onward.address,
                onward.port,
                place,
                len(hosts),
                _RING_BYTES,
            )

        outcomes = try_each(hosts, take_part)
    results = [outcome for outcome in outcomes if not isinstance(outcome, LaunchError)]
    if len(results) < len(hosts):
        remedy = "Open all traffic between the hosts, and see that they agree on the MTU."
        pairs = zip(hosts, outcomes, strict=True)
        return [Check("all-reduce", "failed", str(o), remedy, r.worker) for r, o in pairs if isinstance(o, LaunchError)]
    if not all(result["is_right"] for result in results):
        return [Check("all-reduce", "failed", "its sums are wrong", "The network alters data. Replace the hosts.")]
    workers, links = [remote.worker for remote in hosts], [result["link_seconds"] for result in results]
    took = (
        f"{size_text(_RING_BYTES)} over {len(hosts)} hosts in {max(each['seconds'] for each in results) * 1e3:,.0f} ms"
    )
    checks = [
        Check("all-reduce", "passed", f"{took}; the slowest link carries {size_text(_RING_BYTES / max(links))}/s")
    ]
    return checks + judge_links(workers, links) + _slow_processors(hosts)


def _slow_processors(hosts: list[Remote]) -> list[Check]:
    def measure(remote: Remote) -> float:
        return remote.call(health.computing_seconds)

    share_processors = len({remote.host.machine for remote in hosts}) < len(hosts)
    seconds = list(map(measure, hosts)) if share_processors else on_each(hosts, measure)
    slow = slow_ones({remote.worker: each for remote, each in zip(hosts, seconds, strict=True)})
    return [
        Check(
            "all-reduce", "warning", f"it is slow: it computes {factor:.0f} times as long as the others", REPLACE, key
        )
        for key, factor in slow.items()
    ]
