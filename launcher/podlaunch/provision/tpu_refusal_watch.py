"""Notices a TPU that Google refuses to begin, since Pulumi's provider would ask again in silence for an hour."""

import time
from collections.abc import Collection

from podlaunch import daemons
from podlaunch.errors import LaunchError
from podlaunch.progress import Event, Report
from podlaunch.providers.failures import CloudError, classify
from podlaunch.providers.google.tpu import DIRECT_NODE_TYPE
from podlaunch.providers.registry import kind_of
from podlaunch.provision.pulumi_stack import Engine


class RefusalWatch:
    """Google answers 429 when the quota is too low, and the provider takes that for being asked to slow down."""

    def __init__(self, engine: Engine, report: Report) -> None:
        self._engine, self._report = engine, report
        self._has_warned = False
        self._patience = daemons.seconds_setting("LAUNCH_ACCEPT_SECONDS", 90)
        self._next_look: float | None = None
        self._misses = 0

    def __call__(self, making: Collection[str]) -> None:
        if DIRECT_NODE_TYPE not in making:
            return
        if self._next_look is None:
            self._next_look = time.monotonic() + self._patience / 3
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + self._patience / 3
        try:
            if provider := self._engine.snapshot().provider:
                is_begun = bool(kind_of(provider).machines(provider, ()))
                self._misses = 0 if is_begun else self._misses + 1
        except LaunchError as error:
            if not self._has_warned:
                self._report(Event("warning", f"a refusal for lack of quota may go unnoticed for an hour: {error}"))
                self._has_warned = True
        if self._misses == 3:
            raise CloudError(
                f"Google has not begun the TPU after {self._patience:g} s, as happens when the quota is too low.\n"
                f"{classify('QUOTA_EXCEEDED').advice}",
                "quota",
            )
