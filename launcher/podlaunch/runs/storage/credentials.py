"""Lends this machine's keys for a bucket to hosts that have no identity of their own there."""

import json
import math

from podlaunch.runs import clocks
from podlaunch.ssh.remote import Remote, try_each
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.helper import filesystem
from podlaunch_payload.store.access import BucketAccess

_RENEW_SECONDS = 600


class KeyLender:
    """Writes keys into the folders of one attempt, renews them, and takes them back."""

    def __init__(self, folders: list[AttemptFolder], profile: str) -> None:
        self._folders, self._profile = folders, profile
        self._keys: dict[str, tuple[float, str]] = {}  # by scheme: when they were made, and the keys as JSON
        self._lent: dict[tuple[int, str], float] = {}  # by worker and scheme: when that host's keys were made

    def lend(self, remote: Remote, access: BucketAccess, force: bool = False) -> None:
        """Give a host fresh keys, unless it has them. With `force`, write them even then."""
        from podlaunch.providers import buckets

        if access.identity:
            return
        made_at, keys = self._keys.get(access.scheme, (-math.inf, ""))
        if clocks.uptime() - made_at > _RENEW_SECONDS:
            made_at, keys = self._keys[access.scheme] = clocks.uptime(), json.dumps(buckets.loan(access, self._profile))
        if force or self._lent.get((remote.worker, access.scheme)) != made_at:
            loans = self._folders[remote.worker].loans
            remote.call(filesystem.make_private_folder, path=str(loans))
            remote.write({str(loans / access.scheme): keys})
            self._lent[remote.worker, access.scheme] = made_at

    def terms(self, access: BucketAccess) -> str:
        """Return a sentence on what the keys that were lent allow, and for how long."""
        from podlaunch.providers.registry import cloud_at

        if "token" not in json.loads(self._keys[access.scheme][1]):
            return "They are your own, and do not expire"
        longest = cloud_at(access.url).lent_keys_lifetime
        return f"They have all your rights, and last {longest} at most unless it renews them"

    def recall(self, hosts: list[Remote]) -> None:
        """Delete the keys from every host that answers."""

        def remove(remote: Remote) -> None:
            loans = self._folders[remote.worker].loans
            remote.call(filesystem.remove, folder=str(loans.parent), patterns=[loans.name])

        if self._lent:
            try_each(hosts, remove)
            self._lent.clear()
