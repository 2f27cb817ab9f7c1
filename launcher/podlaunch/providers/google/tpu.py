"""Google Cloud: a stack's TPU node, its queued request and its bucket."""

import contextlib
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from google.api_core.exceptions import NotFound
from google.cloud import tpu_v2

from podlaunch.providers.base import BucketUsage, Machine, State
from podlaunch.providers.google.apis import READING, asking, call, operate, tpu
from podlaunch.spec.outputs import Provider

_PROVISIONING_SECONDS = 3600
# In any other state, also one that Google adds later, it is of no use but may still have its disks.
_NODE_STATES: dict[str, State] = {
    "READY": "running",
    **dict.fromkeys(("CREATING", "STARTING", "RESTARTING", "REPAIRING", "REIMAGING"), "starting"),
    **dict.fromkeys(("PREEMPTED", "TERMINATED", "DELETING"), "dead"),
}
_REQUEST_STATES: dict[str, State] = {
    "ACTIVE": "running",
    **dict.fromkeys(("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING"), "queued"),
}


def path_of(provider: Provider, collection: str = "nodes") -> str:
    """A queued request has the id of its node."""
    return f"projects/{provider.project}/locations/{provider.zone}/{collection}/{provider.name}"


def get_node(path: str) -> tpu_v2.Node | None:
    with asking(f"describe {path}"), contextlib.suppress(NotFound):
        return tpu().get_node(name=path, **READING)
    return None


def get_request(path: str) -> tpu_v2.QueuedResource | None:
    with asking(f"describe {path}"), contextlib.suppress(NotFound):
        return tpu().get_queued_resource(name=path, **READING)
    return None


def request_machine(path: str, request: tpu_v2.QueuedResource) -> Machine:
    said = _name_of(request.state.state)
    return Machine(path, _REQUEST_STATES.get(said, "dead"), said)


def node_machine(path: str, node: tpu_v2.Node) -> Machine:
    """Describe a node. One in maintenance comes back by itself, unless its state is final."""
    said = _name_of(node.state)
    state = _NODE_STATES.get(said, "stopped")
    if state != "dead" and (said == "REPAIRING" or _name_of(node.health) == "UNHEALTHY_MAINTENANCE"):
        return Machine(path, "running" if state == "running" else "starting", said, is_in_maintenance=True)
    return Machine(path, state, said)


def worker_addresses(node: tpu_v2.Node) -> list[tuple[str, str]]:
    """Each worker's public address, if it has one, and its private one. A worker has an endpoint in each network."""
    primary = list(node.network_endpoints)[:: max(1, len(node.network_configs))]
    return [(endpoint.access_config.external_ip, endpoint.ip_address) for endpoint in primary]


def set_metadata(path: str, changes: dict[str, str]) -> None:
    """The workers take it up as they run."""
    with asking(f"change the metadata of {path}"):
        metadata = dict(tpu().get_node(name=path, **READING).metadata) | changes
        operate("PATCH", path, tpu_v2.Node(metadata=metadata), updateMask="metadata")


def machine_ids(provider: Provider, _: Sequence[str]) -> Sequence[str]:
    return [path_of(provider)]


def machines(provider: Provider, _: Sequence[str]) -> list[Machine]:
    request_path, node_path = path_of(provider, "queuedResources"), path_of(provider)
    request, node = get_request(request_path), get_node(node_path)
    return [
        *([] if request is None else [request_machine(request_path, request)]),
        *([] if node is None else [node_machine(node_path, node)]),
    ]


def remove(_: Provider, doomed: Sequence[Machine]) -> None:
    for machine in doomed:
        delete(machine.id)


def delete(path: str) -> None:
    is_request = "/queuedResources/" in path
    deadline = time.monotonic() + _PROVISIONING_SECONDS
    # A request cannot be deleted while its node is being made, and that node would then bill.
    while is_request and time.monotonic() < deadline:
        request = get_request(path)
        if request is None or _name_of(request.state.state) != "PROVISIONING":
            break
        time.sleep(2)
    with asking(f"delete {path}"):
        operate("DELETE", path, **({"force": "true"} if is_request else {}))


def host_keys(provider: Provider, instance_ids: Sequence[str]) -> list[list[str]]:
    """The guest agent publishes them as guest attributes, unless a policy forbids those."""
    with asking("show the host keys"):
        answer = tpu().get_guest_attributes({"name": path_of(provider), "query_path": "hostkeys/"}, **READING)
    keys = [[f"{item.key} {item.value}" for item in worker.query_value.items] for worker in answer.guest_attributes]
    return keys if len(keys) == len(instance_ids) else [[] for _ in instance_ids]


def ensure_bucket(provider: Provider, bucket: str, labels: dict[str, str]) -> None:
    wanted = {
        "name": bucket,
        "location": provider.region,
        "labels": labels,
        "iamConfiguration": {"uniformBucketLevelAccess": {"enabled": True}, "publicAccessPrevention": "enforced"},
        # By default every pruned checkpoint would bill for another week.
        "softDeletePolicy": {"retentionDurationSeconds": "0"},
        "lifecycle": {"rule": [{"action": {"type": "AbortIncompleteMultipartUpload"}, "condition": {"age": 2}}]},
    }
    with asking(f"make the bucket {bucket}"):
        # Listed within the project, so that a stranger's bucket of that name is never taken for ours.
        own = call("GET", "storage", "storage/v1/b", project=provider.project, prefix=bucket) or {}
        if bucket not in [each["name"] for each in own.get("items", [])]:
            call("POST", "storage", "storage/v1/b", wanted, project=provider.project)


def bucket_region(_: Provider, bucket: str) -> str | None:
    with asking(f"find the bucket {bucket}"):
        found = call("GET", "storage", f"storage/v1/b/{bucket}")
    return None if found is None else str(found["location"]).lower()


def holdings(_: Provider, bucket: str) -> BucketUsage | None:
    with asking(f"list the bucket {bucket}"):
        if call("GET", "storage", f"storage/v1/b/{bucket}") is None:
            return None
        sizes = [int(entry["size"]) for entry in _objects(bucket)]
    return BucketUsage(len(sizes), sum(sizes))


def delete_bucket(_: Provider, bucket: str) -> None:
    def delete_object(entry: dict[str, str]) -> None:
        name = urllib.parse.quote(entry["name"], safe="")
        call("DELETE", "storage", f"storage/v1/b/{bucket}/o/{name}", generation=entry["generation"])

    with asking(f"delete the bucket {bucket}"), ThreadPoolExecutor(8) as threads:
        list(threads.map(delete_object, _objects(bucket)))
        call("DELETE", "storage", f"storage/v1/b/{bucket}")


def _objects(bucket: str) -> Iterator[dict[str, str]]:
    following: dict[str, str] = {}
    while True:
        page = call("GET", "storage", f"storage/v1/b/{bucket}/o", versions="true", **following) or {}
        yield from page.get("items", [])
        if "nextPageToken" not in page:
            return
        following = {"pageToken": page["nextPageToken"]}


def _name_of(state: Any) -> str:
    return str(getattr(state, "name", state))
