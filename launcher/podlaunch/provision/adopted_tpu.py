"""Finds the workers of a TPU that the user already has, and authorizes this machine's key on them."""

import dataclasses
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlaunch.errors import InputError, RefusedError, UnreachableError, nearest
from podlaunch.progress import Event, Report
from podlaunch.providers import client_identity
from podlaunch.providers.google import apis, identity, tpu
from podlaunch.spec import hardware
from podlaunch.spec.cluster import Cluster, Host
from podlaunch.spec.hostfile import Destination, HostLine
from podlaunch.spec.outputs import Provider
from podlaunch.ssh import config
from podlaunch.ssh.remote import LoginRefusedError, on_each, remotes
from podlaunch.ssh.session import Session
from podlaunch_payload.helper import activity

_KEY_ARRIVAL_SECONDS = 90


@dataclass(frozen=True)
class Pod:
    lines: list[HostLine]
    hosts: list[Host]
    traits: dict[str, Any]  # fields of the cluster that the TPU API knows better than the hosts do


def find(node_id: str, zone: str, project: str | None, ssh_config: Path | None, report: Report) -> Pod:
    """Look up a running TPU, add this machine's key to it, and return its workers."""
    for flag, value in (("--tpu", node_id), ("--zone", zone), ("--project", project or "none")):
        if not re.fullmatch(r"[a-z][-a-z0-9.:]*", value):
            raise InputError(f"{flag} {value!r} is not a name that Google Cloud has. Give the short name.")
    provider = Provider(kind="tpu", project=apis.project_id(project), zone=zone, name=node_id)
    path = tpu.path_of(provider)
    node = tpu.get_node(path)
    if node is None:
        node_ids = [other.name.rpartition("/")[2] for other in apis.nodes(provider.project, zone)]
        others = nearest(node_id, node_ids) or "Check --zone and --project."
        raise InputError(f"{provider.project} has no TPU {node_id} in {zone}. {others}")
    if (machine := tpu.node_machine(path, node)).state != "running":
        raise RefusedError(f"{machine}. Adopt it once it is READY.")
    report(Event("phase", f"Adding this machine's key to {node_id}"))
    user = identity.admit(provider.project, path, node, client_identity.public_key())
    lines, hosts = [], []
    for worker, (public, private) in enumerate(tpu.worker_addresses(node)):
        name, destination = f"{node_id}-{worker}", Destination(public or private, user)
        route = config.resolve(destination, ssh_config)
        # Cloud addresses are reused, so what known_hosts says of one is about some other machine.
        route = dataclasses.replace(route, identity_files=(str(client_identity.key_path()),), known_hosts=())
        lines.append(HostLine(f"worker {worker}", name, destination, None, private))
        hosts.append(Host(name, f"{path}/{node.id}/{worker}", route))
    traits: dict[str, Any] = {"accelerator": "tpu", "device_name": f"TPU {node.accelerator_type}", "zone": zone}
    try:
        pod = hardware.find_slice(node.accelerator_type)
    except ValueError:
        return Pod(lines, hosts, traits)
    lines = [dataclasses.replace(line, slots=pod.chips_per_host) for line in lines]
    return Pod(lines, hosts, traits | {"price_per_hour": pod.price(zone)})


def await_key(session: Session, cluster: Cluster) -> None:
    """Wait until every worker accepts the new key, which the guest agent takes a while to install."""
    deadline = time.monotonic() + _KEY_ARRIVAL_SECONDS
    while True:
        try:
            on_each(remotes(session, cluster), lambda remote: remote.call(activity.ping))
            return
        except UnreachableError as error:
            if not isinstance(error, LoginRefusedError) or time.monotonic() > deadline:
                raise
        time.sleep(3)
