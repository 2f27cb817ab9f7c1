"""Follows a TPU whose workers have moved, as in maintenance. Pulumi's state goes on naming their old addresses."""

import contextlib
import dataclasses
import re

from podlaunch.errors import InputError, LaunchError
from podlaunch.providers.registry import kind_of
from podlaunch.provision import state_cache
from podlaunch.provision.state_cache import CachedStack

_ED25519 = re.compile(r"ssh-ed25519 AAAA[A-Za-z0-9+/]{64}")


def relearn(known: CachedStack) -> CachedStack:
    """Ask the provider for the workers' addresses and host keys, and remember any that have changed.

    Nothing changes if the provider cannot be asked. Callers go on to report that the hosts do not answer.
    """
    if not (known.cluster and known.provider):
        return known
    with contextlib.suppress(LaunchError, InputError):
        addresses = kind_of(known.provider).current_addresses(known.provider)
        if addresses is not None:
            known = _with_addresses(state_cache.current(known.workspace), addresses)
            known = _with_published_keys(known)
    return known


def published_keys(known: CachedStack) -> list[str | None]:
    """Return the host key that the provider shows for each worker, or None where it shows none."""
    if known.provider:
        with contextlib.suppress(LaunchError, InputError):  # an organization's policy can forbid this
            published = kind_of(known.provider).host_keys(known.provider, known.instance_ids)
            return [next(filter(_ED25519.fullmatch, keys), None) for keys in published]
    return [None] * len(known.instance_ids)


def _with_addresses(known: CachedStack, found: list[tuple[str, str]]) -> CachedStack:
    addresses = tuple(found)
    if known.output is None or state_cache.with_addresses(known.output, addresses) == known.output:
        return known
    known.save(addresses=addresses, is_ready=False, state_mark=None, checked=0)
    return state_cache.current(known.workspace, afresh=True)


def _with_published_keys(known: CachedStack) -> CachedStack:
    """A worker with a new boot disk has a new key. It is taken only from the provider, never from the host."""
    if known.cluster is None:
        return known
    hosts = [
        dataclasses.replace(host, host_key=key or host.host_key)
        for host, key in zip(known.cluster.hosts, published_keys(known), strict=True)
    ]
    if hosts == known.cluster.hosts:
        return known
    return known.save(cluster=dataclasses.replace(known.cluster, hosts=hosts), is_ready=False)
