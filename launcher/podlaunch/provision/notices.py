"""Finds out where, and when, hosts get notice that the cloud is about to stop them."""

import dataclasses
import time

from podlaunch.progress import Report, ignore
from podlaunch.providers.registry import cloud_of, kind_of
from podlaunch.provision import selfcheck, spot, stacks
from podlaunch.provision.state_cache import CachedStack
from podlaunch.spec import outputs
from podlaunch.spec.cluster import Cluster
from podlaunch.ssh.remote import remotes, try_each
from podlaunch.ssh.session import Session
from podlaunch_payload.agent.metadata import STOPPING_MAINTENANCE_EVENT, UPLOAD_SECONDS
from podlaunch_payload.store.access import Metadata

_MAINTENANCE_EVENT = "maintenance-event"


def metadata_to_watch(cluster: Cluster, report: Report = ignore) -> Metadata | None:
    """Return the metadata server that the agents watch for notices, or None if no notice can come.

    On-demand hosts are watched too, since maintenance or the end of a Capacity Block stops them as well.
    """
    metadata = spot.metadata_of(cluster)
    if metadata is None:
        return None
    return dataclasses.replace(metadata, terminates_at=_termination_time(cluster, report))


def is_block_extended(cluster: Cluster, save_seconds: float, report: Report) -> bool:
    """Return whether the hosts' Capacity Block now ends too late to have been the reason for a last save."""
    terminates_at = _termination_time(cluster, report)
    return terminates_at is not None and terminates_at - time.time() > save_seconds + UPLOAD_SECONDS


def is_maintenance_announced(session: Session, cached: CachedStack | None) -> bool:
    """Return whether any worker that answers has notice of maintenance, which only its metadata server gives."""
    url = outputs.metadata_url()
    provider = cached.provider if cached else None
    if not (url and cached and cached.cluster and provider and kind_of(provider).returns_from_maintenance):
        return False
    request = {_MAINTENANCE_EVENT: {"cloud": cloud_of(provider).metadata_name, "metadata": url}}
    events = try_each(
        remotes(session, cached.cluster), lambda remote: selfcheck.run(remote, request)[_MAINTENANCE_EVENT].text
    )
    return STOPPING_MAINTENANCE_EVENT in events


def _termination_time(cluster: Cluster, report: Report) -> float | None:
    """Return when the hosts' Capacity Block starts to terminate them, if they are in one."""
    cached = stacks.cached_stack(cluster)
    config = cached.cloud_config() if cached else None
    if not (cached and cached.provider and config):
        return None
    return kind_of(config).termination_time(config, cached.provider, report)
