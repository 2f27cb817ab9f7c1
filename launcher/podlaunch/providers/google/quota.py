"""A Google project's TPU quota, as far as the Service Usage API shows it.

Google documents neither all of the metrics' names, nor whether v4 and v5p count chips or cores. So wherever there is
doubt, this takes the reading that leaves the most room, and the TPU API has the last word.
"""

import math
from collections.abc import Iterator
from typing import Any

from google.cloud import tpu_v2

from podlaunch.providers.google.apis import asking, call
from podlaunch.spec import hardware
from podlaunch.spec.stackconfig import TpuConfig

_SERVICE = "tpu.googleapis.com"
_METRIC_STEMS = {"v5litepod": "v5s-litepod"}  # the others are named as in the TPU API
_UNLIMITED = -1


def limits(project: str, config: TpuConfig) -> dict[str, float]:
    """Return the limit in each of the stack's zones for which Google shows one."""
    prefix = config.slice.generation.prefix
    stem = f"{_SERVICE}/tpu-{_METRIC_STEMS.get(prefix, prefix)}"
    # A generation can have several metrics, such as one for pods and one for single hosts.
    metrics = [
        metric
        for metric in _metrics(project)
        if metric["metric"].startswith(stem)
        and ("preemptible" in metric["metric"]) == _is_spot(config)
        and "reserved" not in metric["metric"]
    ]
    found = {zone: [limit for each in metrics for limit in _limits_in(zone, each)] for zone in config.candidate_zones}
    return {zone: max(values) for zone, values in found.items() if values}


def needed(config: TpuConfig) -> int:
    """Return the least that the slice counts for: its cores on v2 and v3, and otherwise its chips."""
    return config.slice.devices


def used_by(nodes: list[tpu_v2.Node], config: TpuConfig) -> int:
    """Add up the nodes that count against the same quota as the stack's slice."""
    generation, used = config.slice.generation, 0
    for node in nodes:
        family, _, size = node.accelerator_type.rpartition("-")
        scheduling = node.scheduling_config
        is_alike = family == generation.prefix and (scheduling.spot or scheduling.preemptible) == _is_spot(config)
        if is_alike and not scheduling.reserved:
            other = hardware.Slice(generation, int(size))
            # Pods and single hosts can have a quota each.
            used += other.devices if (other.hosts > 1) == (config.slice.hosts > 1) else 0
    return used


def _is_spot(config: TpuConfig) -> bool:
    return config.chosen_capacity in ("spot", "preemptible")


def _metrics(project: str) -> list[dict[str, Any]]:
    path = f"v1beta1/projects/{project}/services/{_SERVICE}/consumerQuotaMetrics"
    metrics: list[dict[str, Any]] = []
    following: dict[str, str] = {}
    with asking(f"show the TPU quota of {project}"):
        while True:
            page = call("GET", "serviceusage", path, view="FULL", **following) or {}
            metrics += page.get("metrics", [])
            if not page.get("nextPageToken"):
                return metrics
            following = {"pageToken": page["nextPageToken"]}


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
