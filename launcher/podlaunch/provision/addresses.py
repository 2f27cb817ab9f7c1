"""Follows hosts whose addresses have changed, as a TPU's can in maintenance. Pulumi's state keeps the old ones."""

import contextlib
import dataclasses
import re

from podlaunch.errors import InputError, LaunchError
from podlaunch.providers.registry import kind_of
from podlaunch.provision import state_cache
from podlaunch.provision.state_cache import CachedStack

_ED25519 = re.compile(r"ssh-ed25519 AAAA[A-Za-z0-9+/]{64}")


def refresh(cached: CachedStack) -> CachedStack:
    """Ask the provider for the workers' addresses and host keys, and remember any that have changed.

    Nothing changes if the provider cannot be asked. Callers go on to report that the hosts do not answer.
    """
    if not (cached.cluster and cached.provider):
        return cached
    with contextlib.suppress(LaunchError, InputError):
        addresses = kind_of(cached.provider).current_addresses(cached.provider)
        if addresses is not None:
            cached = _with_addresses(state_cache.current(cached.workspace), addresses)
            cached = _with_published_keys(cached)
    return cached


def published_keys(cached: CachedStack) -> list[str | None]:
    """Return the host key that the provider shows for each worker, or None where it shows none."""
    if cached.provider:
        with contextlib.suppress(LaunchError, InputError):  # an organization's policy can forbid this
            published = kind_of(cached.provider).host_keys(cached.provider, cached.instance_ids)
            return [next(filter(_ED25519.fullmatch, keys), None) for keys in published]
    return [None] * len(cached.instance_ids)


def _with_addresses(cached: CachedStack, current: list[tuple[str, str]]) -> CachedStack:
    """Remember the addresses if they are new, and return the stack as it is with them."""
    addresses = tuple(current)
    if cached.output is None or state_cache.with_addresses(cached.output, addresses) == cached.output:
        return cached
    cached.save(addresses=addresses, is_ready=False, state_mark=None, checked=0)
    return state_cache.current(cached.workspace, afresh=True)


def _with_published_keys(cached: CachedStack) -> CachedStack:
    """Remember any new host keys, as a worker with a new boot disk has.

    A new key is accepted only from the provider, and never from the host itself.
    """
    if cached.cluster is None:
        return cached
    hosts = [
        dataclasses.replace(host, host_key=key or host.host_key)
        for host, key in zip(cached.cluster.hosts, published_keys(cached), strict=True)
    ]
    if hosts == cached.cluster.hosts:
        return cached
    return cached.save(cluster=dataclasses.replace(cached.cluster, hosts=hosts), is_ready=False)
