"""Stacks that Pulumi makes, as day-to-day commands see them. Nothing here makes or destroys a host."""

from pathlib import Path

from podlaunch.errors import InputError, RefusedError
from podlaunch.provision import cluster_from_output, state_cache
from podlaunch.provision.state_cache import CachedStack
from podlaunch.provision.workspace import Workspace
from podlaunch.spec import offer
from podlaunch.spec.cluster import Cluster, Host, Route
from podlaunch.spec.offer import Offer
from podlaunch.spec.stackconfig import AnyConfig, CustomConfig, Ec2Config, TpuConfig

KINDS = ("tpu", "ec2", cluster_from_output.CUSTOM)


def offer_of(config: AnyConfig) -> Offer:
    if isinstance(config, TpuConfig):
        return offer.of_tpu(config, config.candidate_zones)
    if isinstance(config, Ec2Config):
        return offer.of_ec2(config)
    return Offer("cpu", "", 1, 1, "a Pulumi program of your own", None, ["its price is known once it is up"])


def planned(workspace: Workspace, known: CachedStack | None) -> Cluster:
    """The cluster of a stack that is down: all that can be known without its hosts."""
    try:
        config = workspace.config()
    except InputError:
        if not (known and (known.has_resources or known.is_unconfirmed)):
            raise
        config = CustomConfig()  # what is left of it can still be listed and taken down
    config = CustomConfig() if config.kind == "local" else config
    terms = offer_of(config)
    hosts = [
        Host(f"{workspace.stack}-{k}", "", Route("", 22, ""), None, f"<worker-{k}>", f"worker-{k}", slots=terms.slots)
        for k in range(terms.hosts)
    ]
    return Cluster(
        stack=workspace.stack,
        kind=config.kind,
        state_folder=str(workspace.state_folder),
        hosts=[cluster_from_output.with_scratch(host, "/<scratch>") for host in hosts],
        accelerator=terms.accelerator,
        device_name=terms.device,
        platform="linux-x86_64",
        price_per_hour=terms.price_per_hour or 0,
        profile=getattr(config, "profile", None) or "",
    )


def wake(cluster: Cluster) -> Cluster:
    """The hosts as last known, which may have replaced these."""
    known = state_cache.load(Path(cluster.state_folder))
    return known.cluster if known and known.cluster and len(known.cluster.hosts) == len(cluster.hosts) else cluster


def is_up(cluster: Cluster) -> bool:
    """Also if only a part of it exists, since that may bill."""
    known = state_cache.load(Path(cluster.state_folder))
    return bool(known and known.has_resources)


def hosts_of(known: CachedStack) -> Cluster:
    if known.cluster:
        return known.cluster
    stack = known.workspace.stack
    if known.problem:
        raise InputError(known.problem)
    if known.has_resources:
        raise RefusedError(
            f"stack {stack} is only partly up, or its program exports no `cluster`. Finish it with "
            f"`launch up --stack {stack}`, or remove it with `launch down --stack {stack}`."
        )
    raise RefusedError(f"stack {stack} is down. Bring it up with `launch up --stack {stack}`.")
