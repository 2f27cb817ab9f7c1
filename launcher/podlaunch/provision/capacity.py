"""Keeps a cluster from paying for some of its hosts in one zone after another.

Pulumi asks for separate hosts one by one, so a zone with room for one of two starts that one, which then bills.
"""

import time

from podlaunch.progress import Event, Report
from podlaunch.providers.failures import CloudError
from podlaunch.providers.registry import kind_of
from podlaunch.spec.stackconfig import AnyConfig, CloudConfig

# How long a shortage is taken to last. EC2 can refuse to reserve what it would start, so zones must be tried
# directly again in the end.
_WARY_SECONDS = 1800


class PartialZones:
    """Remembers the zones that had room for only part of a cluster. Until there is one, every zone is simply tried."""

    def __init__(self) -> None:
        self._partial_at: dict[str, float] = {}

    def note_partial(self, config: AnyConfig, zone: str, made: int, report: Report) -> None:
        """Remember that the zone started only `made` of the stack's hosts."""
        if isinstance(config, CloudConfig) and kind_of(config).has_separate_hosts:
            self._partial_at[zone] = time.monotonic()
            hosts = kind_of(config).offer(config).hosts
            report(Event("warning", f"{zone} had room for {made} of {hosts} hosts, which bill until they end"))

    def require(self, config: AnyConfig, zone: str, report: Report) -> None:
        """Raise a lack of capacity, without starting a host, if the zone is likely to have room for only a part."""
        recent = [name for name, when in self._partial_at.items() if time.monotonic() - when < _WARY_SECONDS]
        if not (recent and zone and isinstance(config, CloudConfig)):
            return
        kind = kind_of(config)
        # Where capacity cannot be confirmed, all that can be done is to try the zone less often.
        if not kind.confirm_capacity(config, zone, report) and zone in recent:
            hosts = kind.offer(config).hosts
            raise CloudError(f"{zone} lately had room for only some of the {hosts} hosts.", "capacity")
