"""Notices a TPU that Google refuses to create, since Pulumi's provider would silently retry for an hour."""

import time
from collections.abc import Collection

from podlaunch import daemons
from podlaunch.errors import LaunchError
from podlaunch.progress import Event, Report
from podlaunch.providers.failures import CloudError, classify
from podlaunch.providers.google.tpu import DIRECT_NODE_TYPE
from podlaunch.providers.registry import kind_of
from podlaunch.provision.pulumi_stack import PulumiStack


class RefusalWatch:
    """Ends an update if its TPU does not appear in three polls in a row.

    Google answers 429 when the quota is too low, and Pulumi's provider takes that for a rate limit.
    """

    def __init__(self, pulumi: PulumiStack, report: Report) -> None:
        self._pulumi, self._report = pulumi, report
        self._has_warned = False
        self._timeout = daemons.seconds_setting("LAUNCH_ACCEPT_SECONDS", 90)
        self._next_poll: float | None = None
        self._misses = 0

    def __call__(self, making: Collection[str]) -> None:
        if DIRECT_NODE_TYPE not in making:
            return
        if self._next_poll is None:
            self._next_poll = time.monotonic() + self._timeout / 3
        if time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + self._timeout / 3
        try:
            if provider := self._pulumi.snapshot().provider:
                exists = bool(kind_of(provider).machines(provider, ()))
                self._misses = 0 if exists else self._misses + 1
        except LaunchError as error:
            if not self._has_warned:
                self._report(Event("warning", f"a refusal for lack of quota may go unnoticed for an hour: {error}"))
                self._has_warned = True
        if self._misses == 3:
            raise CloudError(
                f"Google has not begun the TPU after {self._timeout:g} s, as happens when the quota is too low.\n"
                f"{classify('QUOTA_EXCEEDED').advice}",
                "quota",
            )
