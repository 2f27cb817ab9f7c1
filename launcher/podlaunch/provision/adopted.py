"""Stacks of hosts that the user already has. podlaunch never makes or destroys such hosts."""

import dataclasses
import ipaddress
from pathlib import Path

from podlaunch import paths
from podlaunch.errors import InputError
from podlaunch.progress import Report
from podlaunch.provision.source import StackSource
from podlaunch.spec.cluster import Cluster, Host, HostCapacity, Route
from podlaunch.spec.hostfile import HostLine
from podlaunch.ssh import config
from podlaunch.ssh.remote import Remote, on_each, remotes
from podlaunch.ssh.session import Session
from podlaunch_payload import records
from podlaunch_payload.helper import files, filesystem
from podlaunch_payload.helper.facts import Facts, collect_facts

KIND = "adopted"


class AdoptedSource(StackSource):
    destroys_hosts = False
    uses_ssh_config = True

    def is_up(self, cluster: Cluster) -> bool:
        return True

    def wake(self, cluster: Cluster) -> Cluster:
        """Return the hosts as last adopted if they are the same ones, since their keys or routes may have changed."""
        if cluster.stack not in names():
            return cluster
        current = describe(cluster.stack)
        if [(host.name, host.scratch) for host in current.hosts] != [(h.name, h.scratch) for h in cluster.hosts]:
            return cluster
        # A run may use fewer slots than its hosts have.
        pairs = zip(current.hosts, cluster.hosts, strict=True)
        hosts = [dataclasses.replace(latest, slots=recorded.slots) for latest, recorded in pairs]
        return dataclasses.replace(current, hosts=hosts, device_name=cluster.device_name)

    def down(self, cluster: Cluster, report: Report, unlock: bool) -> bool:
        """Forget the stack. Its pinned host keys stay, for when it is adopted again."""
        files.remove(Path(cluster.state_folder) / "cluster.json")
        return False

    def down_question(self, stack: str) -> str:
        return f"Forget stack {stack}? Its hosts keep running."

    def down_message(self, stack: str, is_gone: bool) -> str:
        return f"Stack {stack} is forgotten; its hosts are untouched."


def state_folder(stack: str) -> Path:
    return paths.home() / "adopted" / stack


def names() -> list[str]:
    return sorted(path.parent.name for path in (paths.home() / "adopted").glob("*/cluster.json"))


def describe(stack: str) -> Cluster:
    return records.load(Cluster, state_folder(stack) / "cluster.json")


def resolve_hosts(lines: list[HostLine], ssh_config: Path | None) -> list[Host]:
    """Return a host for each line of a hostfile, with the route that the user's ssh_config gives it."""
    hosts: dict[tuple[str, str], Host] = {}
    for line in lines:
        route = config.resolve(line.destination, ssh_config)
        if same := hosts.get((route.user, route.endpoint)):
            raise InputError(f"{line.place}: {line.name} is the same host as {same.name}. List it once.")
        hosts[route.user, route.endpoint] = Host(line.name, route.endpoint, route)
    return list(hosts.values())


def survey(
    session: Session, stack: str, lines: list[HostLine], hosts: list[Host], scratch: str | None, accept_new_keys: bool
) -> Cluster:
    """Log in to every host, and return the cluster with the hardware and scratch space that the hosts have."""
    cluster = Cluster(stack, KIND, str(state_folder(stack)), hosts)
    session.disconnect(cluster.state_folder)  # keys are checked afresh
    if accept_new_keys:
        files.remove(state_folder(stack) / "host_keys")
        hosts = [dataclasses.replace(host, route=_without_known_hosts(host.route)) for host in hosts]
        cluster = dataclasses.replace(cluster, hosts=hosts)
    facts = on_each(remotes(session, cluster), lambda remote: remote.call(collect_facts))
    _check_alike(lines, facts)
    share_loopback = len({host_facts["network_id"] for host_facts in facts}) == 1
    hosts = [
        dataclasses.replace(
            host,
            private_address=line.private_address or private_address(line, own, share_loopback),
            machine=own["hostname"],
            scratch=str(Path(own["home"]) / scratch.removeprefix("~/")) if scratch else choose_scratch(own),
            cache=f"{own['home']}/.cache/podlaunch",
            slots=line.slots or len(own["tpu_chips"] or own["gpus"]) or 1,
        )
        for host, line, own in zip(hosts, lines, facts, strict=True)
    ]
    devices = ", ".join(sorted({name for own in facts for name in own["tpu_chips"] or own["gpus"]}))
    accelerator, platform = _accelerator(facts[0]), facts[0]["platform"]
    cluster = dataclasses.replace(cluster, hosts=hosts, accelerator=accelerator, device_name=devices, platform=platform)
    free = min(on_each(remotes(session, cluster), _make_scratch))
    device, memory, cores = (min(host_facts[key] for host_facts in facts) for key in ("gpu_bytes", "memory", "cores"))
    return dataclasses.replace(cluster, room=HostCapacity(device, memory, free, cores))


def _make_scratch(remote: Remote) -> int:
    """Make the host's scratch folder, and return its free bytes."""
    remote.call(filesystem.make_private_folder, path=str(remote.host.folders.root))
    return remote.free_bytes(remote.host.folders.root)


def save(cluster: Cluster) -> None:
    records.save(Path(cluster.state_folder) / "cluster.json", cluster)


def choose_scratch(facts: Facts) -> str:
    """Return a scratch folder on the writable local disk that has the most room."""
    disk = max(facts["disks"], key=facts["disks"].__getitem__)
    return f"{disk}/.podlaunch/scratch" if disk == facts["home"] else f"{disk}/podlaunch-{Path(facts['home']).name}"


def private_address(line: HostLine, facts: Facts, share_loopback: bool) -> str:
    """Return the address at which the other hosts reach a host.

    That is usually where its sshd accepted our connection, which behind a cloud's NAT is the private address.
    """
    address = facts["ssh_address"]
    if address and (share_loopback or not ipaddress.ip_address(address).is_loopback):
        return str(address)
    if share_loopback:
        return "127.0.0.1"
    if not facts["route_address"]:
        raise InputError(f"{line.place}: no address was found at which peers reach {line.name}. Add address=IP.")
    return str(facts["route_address"])


def _accelerator(facts: Facts) -> str:
    if facts["tpu_chips"]:
        return "tpu"
    return "gpu" if facts["gpus"] else "cpu"


def _check_alike(lines: list[HostLine], facts: list[Facts]) -> None:
    """Raise InputError unless the hosts have the same platform and accelerator, and enough GPUs for their slots."""

    def system(host_facts: Facts) -> str:
        return f"{host_facts['platform']} with {_accelerator(host_facts).upper()}s"

    for line, host_facts in zip(lines, facts, strict=True):
        if system(host_facts) != system(facts[0]):
            raise InputError(
                f"{line.place}: {line.name} is {system(host_facts)}, but {lines[0].name} is {system(facts[0])}. "
                "A stack runs one environment, so adopt them as two stacks."
            )
        if host_facts["gpus"] and (line.slots or 0) > len(host_facts["gpus"]):
            raise InputError(f"{line.place}: {line.name} has {len(host_facts['gpus'])} GPUs. Lower slots={line.slots}.")


def _without_known_hosts(route: Route) -> Route:
    return dataclasses.replace(route, known_hosts=(), jump=_without_known_hosts(route.jump) if route.jump else None)
