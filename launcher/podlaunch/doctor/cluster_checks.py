"""Checks of a stack's hosts together: that they reach each other, have the same environments and are equally fast."""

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

_CONNECT_SECONDS = 10
_RING_BYTES = 8 * 2**20
# A host is slow if it takes this many times as long as the others, and longer than a busy moment would explain.
_SLOW_FACTOR, _SLOW_SECONDS = 2.5, 0.05
REPLACE = "See what else runs there with `launch ssh-all -- top -bn1`; if nothing does, replace the host."


@dataclass(frozen=True)
class _Listener:
    """A port on which a host listens for a check. The token tells this check's connections from any other."""

    token: str
    address: str
    port: int


@contextlib.contextmanager
def _listening(hosts: list[Remote]) -> Iterator[list[_Listener]]:
    """Have each host listen on one of the ports that runs use, until the block ends."""
    tokens, ports = {remote: secrets.token_hex(8) for remote in hosts}, random.sample(PORTS, len(PORTS))

    def listen(remote: Remote) -> _Listener:
        token, address = tokens[remote], remote.host.private_address
        candidates = ports[hosts.index(remote) :: len(hosts)][:50]  # no other host tries these; addresses may be shared
        return _Listener(token, address, remote.call(network_checks.listen, token, address, candidates))

    try:
        yield on_each(hosts, listen)
    finally:
        try_each(hosts, lambda remote: remote.call(network_checks.stop_listening, token=tokens[remote]))


def rendezvous(hosts: list[Remote]) -> list[Check]:
    """Check that every host can connect to the first one, on a port in the range that runs use."""
    name, ports = "rendezvous", f"TCP and UDP ports {PORTS[0]} to {PORTS[-1]}"
    if len(hosts) == 1:
        return [Check(name, "skipped", "there is one host")]
    try:
        with _listening(hosts[:1]) as (listener,):
            target = (listener.address, listener.port, _CONNECT_SECONDS)
            problems = on_each(hosts[1:], lambda remote: remote.call(network_checks.try_connect, *target))
    except HostError as error:
        return [Check(name, "failed", str(error), "Give its private address in the hostfile, as address=IP.")]
    remedy = f"Open all traffic between the hosts, at least {ports}, or give their private addresses in the hostfile."
    failed = [
        Check(name, "failed", f"it cannot reach {listener.address}:{listener.port}: {problem}", remedy, remote.worker)
        for remote, problem in zip(hosts[1:], problems, strict=True)
        if problem
    ]
    return failed or [Check(name, "passed", f"every host reaches {listener.address} on port {listener.port}")]


def environments(hosts: list[Remote]) -> tuple[list[Check], list[str]]:
    """Check that the hosts have the same environments, and also return the names of those intact on every host.

    A name ends in the hash of the environment's lock, so equal names mean equal packages.
    """
    intact = on_each(hosts, lambda remote: remote.call(health.environments, str(remote.host.folders.environments)))
    names = sorted({name for on_host in intact for name in on_host if not name.startswith(("trial", "agent-"))})
    shared = [name for name in names if all(on_host.get(name) for on_host in intact)]
    checks = [Check("environment", "passed", f"the same on every host: {', '.join(shared)}")] if shared else []
    for remote, on_host in zip(hosts, intact, strict=True):
        for name in (name for name in names if not on_host.get(name)):
            what = "has been changed by hand" if name in on_host else "is on other hosts, and not on this one"
            remedy = "The next run that uses it builds it anew. Put your own packages under `requirements`."
            checks.append(Check("environment", "warning", f"{name} {what}", remedy, remote.worker))
    return checks or [Check("environment", "skipped", "none is installed yet; the first run does that")], shared


def slow_workers(seconds: Mapping[int, float], noticeable: float = _SLOW_SECONDS) -> dict[int, float]:
    """Return the workers that are slow, each with how many times as long it takes as the others' median."""
    if len(seconds) < 2:
        return {}
    factors = {}
    for worker, own in seconds.items():
        usual = statistics.median_low(theirs for other, theirs in seconds.items() if other != worker)
        if own > max(_SLOW_FACTOR * usual, usual + noticeable):
            factors[worker] = own / max(usual, 1e-9)
    return factors


def judge_links(workers: list[int], seconds: list[float]) -> list[Check]:
    """Return warnings about the slow links of a ring. `seconds` has the time of each host's link to the next.

    If the links into and out of a host are both slow, the warning is about that host.
    """
    fastest = min(seconds)
    is_slow = [link > max(_SLOW_FACTOR * fastest, fastest + _SLOW_SECONDS) for link in seconds]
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
    """Time an all-reduce over the hosts' network. It uses plain sockets, so nothing needs to be installed."""
    if len(hosts) == 1:
        return [Check("all-reduce", "skipped", "there is one host")]
    with _listening(hosts) as listeners:

        def take_part(remote: Remote) -> network_checks.RingTimes:
            place = hosts.index(remote)
            own, following = listeners[place], listeners[(place + 1) % len(hosts)]
            onward = (following.token, following.address, following.port)
            return remote.call(network_checks.time_ring, own.token, *onward, place, len(hosts), _RING_BYTES)

        outcomes = try_each(hosts, take_part)
    results = [outcome for outcome in outcomes if not isinstance(outcome, LaunchError)]
    if len(results) < len(hosts):
        remedy = "Open all traffic between the hosts, and see that they agree on the MTU."
        return [
            Check("all-reduce", "failed", str(outcome), remedy, remote.worker)
            for remote, outcome in zip(hosts, outcomes, strict=True)
            if isinstance(outcome, LaunchError)
        ]
    if not all(result["is_right"] for result in results):
        return [Check("all-reduce", "failed", "its sums are wrong", "The network alters data. Replace the hosts.")]
    workers, links = [remote.worker for remote in hosts], [result["link_seconds"] for result in results]
    seconds = max(result["seconds"] for result in results)
    took = f"{size_text(_RING_BYTES)} over {len(hosts)} hosts in {seconds * 1e3:,.0f} ms"
    passed = Check("all-reduce", "passed", f"{took}; the slowest link carries {size_text(_RING_BYTES / max(links))}/s")
    return [passed, *judge_links(workers, links), *_slow_processors(hosts)]


def _slow_processors(hosts: list[Remote]) -> list[Check]:
    def measure(remote: Remote) -> float:
        return remote.call(health.computing_seconds)

    # Hosts on one machine are timed one after another, or they would slow each other down.
    share_processors = len({remote.host.machine for remote in hosts}) < len(hosts)
    seconds = list(map(measure, hosts)) if share_processors else on_each(hosts, measure)
    slow = slow_workers({remote.worker: own for remote, own in zip(hosts, seconds, strict=True)})
    detail = "it is slow: it computes {:.0f} times as long as the others"
    return [Check("all-reduce", "warning", detail.format(factor), REPLACE, worker) for worker, factor in slow.items()]
