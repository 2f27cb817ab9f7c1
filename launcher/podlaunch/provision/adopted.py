"""Stacks of hosts that the user already has. They are never made or destroyed."""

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
        """The same hosts as last adopted, since their keys or the way to them may have changed."""
        if cluster.stack not in names():
            return cluster
        current = describe(cluster.stack)
        is_same = [(host.name, host.scratch) for host in current.hosts] == [(h.name, h.scratch) for h in cluster.hosts]
        if not is_same:
            return cluster
        # A run may use fewer slots than its hosts have.
        hosts = [
            dataclasses.replace(now, slots=then.slots) for now, then in zip(current.hosts, cluster.hosts, strict=True)
        ]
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
    hosts: dict[tuple[str, str], Host] = {}
    for line in lines:
        route = config.resolve(line.destination, ssh_config)
        if twin := hosts.get((route.user, route.endpoint)):
            raise InputError(f"{line.place}: {line.name} is the same host as {twin.name}. List it once.")
        hosts[route.user, route.endpoint] = Host(line.name, route.endpoint, route)
    return list(hosts.values())


def survey(
    session: Session,
    stack: str,
    lines: list[HostLine],
    hosts: list[Host],
    scratch: str | None,
    accept_new_keys: bool,
) -> Cluster:
    """Log in to every host and find out what it has."""
    cluster = Cluster(stack, KIND, str(state_folder(stack)), hosts)
    session.disconnect(cluster.state_folder)  # keys are checked afresh
    if accept_new_keys:
        files.remove(state_folder(stack) / "host_keys")
        hosts = [dataclasses.replace(host, route=_without_known_hosts(host.route)) for host in hosts]
        cluster = dataclasses.replace(cluster, hosts=hosts)
    facts = on_each(remotes(session, cluster), lambda remote: remote.call(collect_facts))
    _check_alike(lines, facts)
    share_loopback = len({found["network_id"] for found in facts}) == 1
    cluster = dataclasses.replace(
        cluster,
        hosts=[
            dataclasses.replace(
                host,
                private_address=line.private_address or private_address(line, found, share_loopback),
                machine=found["hostname"],
                scratch=str(Path(found["home"]) / scratch.removeprefix("~/")) if scratch else choose_scratch(found),
                cache=f"{found['home']}/.cache/podlaunch",
                slots=line.slots or len(found["tpu_chips"] or found["gpus"]) or 1,
            )
            for host, line, found in zip(hosts, lines, facts, strict=True)
        ],
        accelerator=_accelerator(facts[0]),
        device_name=", ".join(sorted({name for found in facts for name in found["tpu_chips"] or found["gpus"]})),
        platform=facts[0]["platform"],
    )
    free = min(on_each(remotes(session, cluster), _make_scratch))
    device, memory, cores = (min(found[key] for found in facts) for key in ("gpu_bytes", "memory", "cores"))
    return dataclasses.replace(cluster, room=HostCapacity(device, memory, free, cores))


def _make_scratch(remote: Remote) -> int:
    """Returns its free bytes."""
    remote.call(filesystem.make_private_folder, path=str(remote.host.folders.root))
    return remote.free_bytes(remote.host.folders.root)


def save(cluster: Cluster) -> None:
    records.save(Path(cluster.state_folder) / "cluster.json", cluster)


def choose_scratch(facts: Facts) -> str:
    """The writable local disk with the most room."""
    disk = max(facts["disks"], key=facts["disks"].__getitem__)
    return f"{disk}/.podlaunch/scratch" if disk == facts["home"] else f"{disk}/podlaunch-{Path(facts['home']).name}"


def private_address(line: HostLine, facts: Facts, share_loopback: bool) -> str:
    """Where peers reach a host: where its sshd took our connection, which behind a cloud's NAT is private."""
    address = facts["ssh_address"]
    if address and (share_loopback or not ipaddress.ip_address(address).is_loopback):
        return str(address)
    if share_loopback:
        return "127.0.0.1"
    if not facts["route_address"]:
        raise InputError(f"{line.place}: no address was found at which peers reach {line.name}. Add address=IP.")
    return str(facts["route_address"])


def _accelerator(facts: Facts) -> str:
    return "tpu" if facts["tpu_chips"] else "gpu" if facts["gpus"] else "cpu"


def _check_alike(lines: list[HostLine], facts: list[Facts]) -> None:
    def kind(found: Facts) -> str:
        return f"{found['platform']} with {_accelerator(found).upper()}s"

    for line, found in zip(lines, facts, strict=True):
        if kind(found) != kind(facts[0]):
            raise InputError(
                f"{line.place}: {line.name} is {kind(found)}, but {lines[0].name} is {kind(facts[0])}. "
                "A stack runs one environment, so adopt them as two stacks."
            )
        if found["gpus"] and (line.slots or 0) > len(found["gpus"]):
            raise InputError(f"{line.place}: {line.name} has {len(found['gpus'])} GPUs. Lower slots={line.slots}.")


def _without_known_hosts(route: Route) -> Route:
    return dataclasses.replace(route, known_hosts=(), jump=_without_known_hosts(route.jump) if route.jump else None)
