"""A Google project's TPU quota, as far as the Service Usage API shows it.

Google documents neither all of the metrics' names, nor whether v4 and v5p count chips or cores. So wherever there is
doubt, this takes the reading that leaves the most room, and the TPU API decides.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from podlaunch.progress import Event, Report
from podlaunch.providers.base import SKIP_QUOTA_ADVICE
from podlaunch.providers.failures import V4_ADVICE, CloudError
from podlaunch.providers.google import apis
from podlaunch.spec import hardware
from podlaunch.spec.stackconfig import TpuConfig

if TYPE_CHECKING:
    from google.cloud import tpu_v2

_SERVICE = "tpu.googleapis.com"
_METRIC_STEMS = {"v5litepod": "v5s-litepod"}  # the others are named as in the TPU API
_UNLIMITED = -1


def zones_with_quota(config: TpuConfig, zones: list[str], own_name: str, report: Report) -> list[str]:
    """Return those of the zones that have quota for the slice, and raise CloudError if none has."""
    project, needed = apis.project_id(config.project), config.slice.devices  # cores on v2 and v3, otherwise chips
    limits = _limits_or_warn(project, config, report)
    shortages: dict[str, str] = {}
    for zone in zones:
        try:
            others = [node for node in apis.nodes(project, zone) if node.name.rpartition("/")[2] != own_name]
        except CloudError as error:
            if error.cause != "zone" or len(zones) == 1:
                raise
            shortages[zone] = "the project may not use this zone"
            continue
        # A queued request can wait for others to end.
        used = 0 if config.is_queued else _used_by(others, config)
        if zone in limits and used + needed > limits[zone]:
            shortages[zone] = f"the limit is {limits[zone]:.0f}" + (f", of which other TPUs use {used}" if used else "")
    listing = "".join(f"\n  {zone}: {shortage}" for zone, shortage in shortages.items())
    if len(shortages) == len(zones):
        advice = "Ask for more under IAM & Admin > Quotas, or set `podlaunch:zones` to where you have some."
        raise CloudError(
            f"the quota is too low: {config.chosen_capacity} {config.type} needs at least {needed} in project "
            f"{project}. Nothing was made.{listing}\n{V4_ADVICE if _is_v4(config) else advice} {SKIP_QUOTA_ADVICE}",
            "quota",
        )
    if shortages:
        report(Event("warning", f"some zones lack quota for {config.type}, and are not tried:{listing}"))
    if confirmed := [zone for zone in zones if zone in limits and zone not in shortages]:
        report(Event("detail", f"the quota has room for {config.type} in {', '.join(confirmed)}"))
    return [zone for zone in zones if zone not in shortages]


def _limits_or_warn(project: str, config: TpuConfig, report: Report) -> dict[str, float]:
    """Return the limit in each zone. If Google shows none, warn that the quota is not checked."""
    if not config.check_quota or config.chosen_capacity == "reserved":
        return {}
    try:
        limits, problem = _limits(project, config), f"Google shows none for {config.type}."
    except CloudError as error:
        limits, problem = {}, str(error)
    if not limits:
        advice = f"\n{V4_ADVICE}" if _is_v4(config) and not config.grant else ""
        report(Event("warning", f"the quota is not checked: {problem}{advice}"))
    return limits


def _is_v4(config: TpuConfig) -> bool:
    return config.slice.generation.prefix == "v4"


def _limits(project: str, config: TpuConfig) -> dict[str, float]:
    """Return the limit in each of the stack's zones for which Google shows one."""
    prefix = config.slice.generation.prefix
    stem = f"{_SERVICE}/tpu-{_METRIC_STEMS.get(prefix, prefix)}"
    path = f"v1beta1/projects/{project}/services/{_SERVICE}/consumerQuotaMetrics"
    with apis.translating_errors(f"show the TPU quota of {project}"):
        listed = list(apis.list_all("serviceusage", path, "metrics", view="FULL"))
    # A generation can have several metrics, such as one for pods and one for single hosts.
    metrics = [
        metric
        for metric in listed
        if metric["metric"].startswith(stem)
        and ("preemptible" in metric["metric"]) == config.is_spot
        and "reserved" not in metric["metric"]
    ]
    by_zone = {
        zone: [limit for metric in metrics for limit in _limits_in(zone, metric)] for zone in config.candidate_zones
    }
    return {zone: max(values) for zone, values in by_zone.items() if values}


def _used_by(nodes: list[tpu_v2.Node], config: TpuConfig) -> int:
    """Add up the nodes that count against the same quota as the stack's slice."""
    generation, used = config.slice.generation, 0
    for node in nodes:
        family, _, size = node.accelerator_type.rpartition("-")
        scheduling = node.scheduling_config
        is_alike = family == generation.prefix and (scheduling.spot or scheduling.preemptible) == config.is_spot
        if is_alike and not scheduling.reserved:
            other = hardware.Slice(generation, int(size))
            # Pods and single hosts can have a quota each.
            used += other.devices if (other.hosts > 1) == (config.slice.hosts > 1) else 0
    return used


def _limits_in(zone: str, metric: dict[str, Any]) -> Iterator[float]:
    """Yield the metric's limit for the zone, or else for its region."""
    for scope, place in (("zone", zone), ("region", hardware.region_of(zone))):
        for limit in metric.get("consumerQuotaLimits", []):
            buckets = limit.get("quotaBuckets", []) if f"{{{scope}}}" in limit["unit"] else []
            own = [bucket for bucket in buckets if bucket.get("dimensions", {}).get(scope) == place]
            for bucket in own or [bucket for bucket in buckets if not bucket.get("dimensions")]:
                value = int(bucket.get("effectiveLimit", 0))  # Google's JSON leaves a zero out
                yield math.inf if value == _UNLIMITED else value
                return
