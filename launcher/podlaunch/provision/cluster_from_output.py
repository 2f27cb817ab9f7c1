"""Turns a stack's `cluster` output into hosts that this machine can log in to."""

import dataclasses
import os
import re
from pathlib import Path

from podlaunch.errors import InputError
from podlaunch.providers import client_identity
from podlaunch.provision.pulumi_state import Snapshot
from podlaunch.provision.workspace import Workspace
from podlaunch.spec.cluster import Cluster, Host, Route
from podlaunch.spec.hostfile import parse_destination
from podlaunch.spec.outputs import ClusterOutput, HostOutput
from podlaunch.ssh import config

CUSTOM = "custom"


def cluster_of(workspace: Workspace, output: ClusterOutput, snapshot: Snapshot, before: Cluster | None) -> Cluster:
    """Return the cluster that `output` describes. Hosts that were in `before` keep what was learnt about them."""
    earlier = {host.instance_id: host for host in before.hosts} if before else {}
    keys, jump = identity_files(workspace, output), _jump(output)
    machine_ids = {machine["id"] for machine in snapshot.machines}
    # A TPU that is made anew has its old name, and new host keys.
    instance_ids = [
        exported.instance_id if exported.instance_id in machine_ids else f"{exported.instance_id}@{snapshot.born:.0f}"
        for exported in output.hosts
    ]
    os_login_user = _os_login_user(output, earlier.get(instance_ids[0])) if output.os_login else None
    hosts = []
    for worker, (exported, instance_id) in enumerate(zip(output.hosts, instance_ids, strict=True)):
        user, same = os_login_user or exported.user, earlier.get(instance_id)
        proxy = _proxy_command(output, exported, user, worker)
        host = Host(
            name=f"{workspace.stack}-{worker}",
            instance_id=instance_id,
            route=Route(exported.address, exported.port, user, tuple(keys), proxy_command=proxy, jump=jump),
            host_key=exported.host_key or (same.host_key if same else None),
            private_address=exported.private_address or exported.address,
            machine=f"worker-{worker}",
            slots=exported.slots,
        )
        hosts.append(with_scratch(host, same.scratch if same and output.ready_command else output.scratch))
    return Cluster(
        stack=workspace.stack,
        kind=output.provider.kind if output.provider else CUSTOM,
        state_folder=str(workspace.state_folder),
        hosts=hosts,
        accelerator=output.accelerator,
        device_name=output.device,
        platform=output.platform,
        price_per_hour=output.price_per_hour or 0,
        zone=output.zone,
        store=output.store,
        idle_minutes=output.idle_minutes,
    )


def with_scratch(host: Host, scratch: str) -> Host:
    """Return the host with this scratch folder.

    Its cache goes there too, since a cloud's boot disk is small and slow.
    """
    return dataclasses.replace(host, scratch=scratch, cache=f"{scratch}/cache")


def identity_files(workspace: Workspace, output: ClusterOutput) -> list[str]:
    """Return the private keys to offer to the hosts.

    The user's default keys are offered only if they may be accepted, since each can ask for a passphrase.
    """
    named = []
    if output.identity_file:
        named.append(os.path.abspath(Path(workspace.folder) / os.path.expanduser(output.identity_file)))
    usual = [os.path.expanduser(path) for path in config.DEFAULT_KEYS]
    accepted = [path for path in usual if public_half(path) in output.public_keys]
    may_accept_any = not output.public_keys and not output.os_login
    return [str(client_identity.key_path()), *named, *(usual if may_accept_any else accepted)]


def public_half(key_path: str) -> str:
    """Return the public key beside a private one, without its comment, or "" if there is none."""
    try:
        return " ".join(Path(f"{key_path}.pub").read_text(errors="replace").split()[:2])
    except OSError:
        return ""


def _jump(output: ClusterOutput) -> Route | None:
    if not output.jump:
        return None
    destination = parse_destination(output.jump)
    if destination is None:
        raise InputError(f"the stack's jump host {output.jump!r} is not `[user@]host[:port]`. Fix the program.")
    return config.resolve(destination, None)


def _proxy_command(output: ClusterOutput, host: HostOutput, user: str, worker: int) -> str | None:
    """Return the output's proxy command with this host's values filled in."""
    if not output.proxy_command:
        return None
    values = {"%%": "%", "%h": host.address, "%p": host.port, "%r": user}
    values |= {"{instance_id}": host.instance_id, "{worker}": worker}
    return re.sub("|".join(map(re.escape, values)), lambda token: str(values[token[0]]), output.proxy_command)


def _os_login_user(output: ClusterOutput, earlier: Host | None) -> str:
    if earlier:
        return earlier.route.user
    from podlaunch.providers.google import identity

    return identity.os_login_user(output.provider.project if output.provider else "", client_identity.public_key())
