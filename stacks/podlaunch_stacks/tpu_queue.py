"""TPUs through queued resources, since Pulumi's resource takes neither spot nor metadata.

The request and the wait are two resources. So a request is in the state before the hours of waiting begin, and
`destroy` withdraws it even if the wait was interrupted.
"""

import time
from typing import Any

import pulumi
from google.cloud import tpu_v2
from pulumi.dynamic import CreateResult, DiffResult, ReadResult, Resource, UpdateResult

from podlaunch.errors import Code, LaunchError
from podlaunch.providers.failures import CloudError
from podlaunch.providers.google import tpu
from podlaunch.providers.google.apis import operate, translating_errors
from podlaunch_stacks.dynamic import Props, Provider, changed

_LONGEST_PAUSE_SECONDS = 30


def request_of(props: Props) -> tpu_v2.CreateQueuedResourceRequest:
    node = tpu_v2.Node({**props["node"], "metadata": props["metadata"], "labels": props["labels"]})
    queued = tpu_v2.QueuedResource(
        tpu={"node_spec": [{"parent": props["parent"], "node_id": props["name"], "node": node}]}
    )
    if props["capacity"] == "spot":
        queued.spot = tpu_v2.QueuedResource.Spot()
    elif props["capacity"] == "reserved":
        queued.guaranteed = tpu_v2.QueuedResource.Guaranteed()
        given = props["reservation"]
        queued.reservation_name = given if "/" in given else f"{props['parent']}/reservations/{given}"
    if props["hours"]:
        seconds = {"seconds": int(props["hours"] * 3600)}
        queued.queueing_policy = tpu_v2.QueuedResource.QueueingPolicy(valid_until_duration=seconds)
    return tpu_v2.CreateQueuedResourceRequest(
        parent=props["parent"], queued_resource_id=props["name"], queued_resource=queued
    )


class RequestProvider(Provider):
    def create(self, props: Props) -> CreateResult:
        path = f"{props['parent']}/queuedResources/{props['name']}"
        if tpu.get_request(path) is None:  # else an interrupted `up` has made it
            with translating_errors(f"queue {path}"):
                request = request_of(props)
                operate(
                    "POST",
                    f"{request.parent}/queuedResources",
                    request.queued_resource,
                    queuedResourceId=request.queued_resource_id,
                )
        return CreateResult(path, props)

    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        replaces = changed(olds, news, "parent", "name", "node", "capacity", "reservation")
        return DiffResult(changes=bool(replaces), replaces=replaces, delete_before_replace=True)

    def read(self, id_: str, props: Props) -> ReadResult:
        return ReadResult("" if tpu.get_request(id_) is None else id_, props)

    def delete(self, id_: str, _props: Props) -> None:
        tpu.delete(id_)


class QueuedRequest(Resource, module="podlaunch", name="QueuedRequest"):
    def __init__(self, name: str, props: dict[str, Any], opts: pulumi.ResourceOptions) -> None:
        super().__init__(RequestProvider(), name, props, opts)


class NodeProvider(Provider):
    """Waits for a request's node. It never deletes the node, since deleting the request does that."""

    def create(self, props: Props) -> CreateResult:
        _await_active(props["request"])
        path = props["request"].replace("/queuedResources/", "/nodes/")
        return CreateResult(path, _sync_node(path, props))

    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        replaces = changed(olds, news, "request")
        is_changed = bool(replaces or changed(olds, news, "metadata"))
        return DiffResult(changes=is_changed, replaces=replaces, delete_before_replace=True)

    def update(self, id_: str, _olds: Props, news: Props) -> UpdateResult:
        return UpdateResult(_sync_node(id_, news))

    def read(self, id_: str, props: Props) -> ReadResult:
        return ReadResult("" if tpu.get_node(id_) is None else id_, props)


class QueuedNode(Resource, module="podlaunch", name="QueuedNode"):
    addresses: pulumi.Output[list[Any]]

    def __init__(
        self, name: str, request: QueuedRequest, metadata: pulumi.Input[Any], opts: pulumi.ResourceOptions
    ) -> None:
        super().__init__(NodeProvider(), name, {"request": request.id, "metadata": metadata, "addresses": None}, opts)


def _await_active(path: str) -> None:
    """Wait until the request has its node. Raises LaunchError if the request ends without one."""
    pause = 0.5
    while True:
        try:
            request = tpu.get_request(path)
        except CloudError as error:
            if error.cause in ("credentials", "permission", "zone"):  # any other error can clear in hours of waiting
                raise
        else:
            machine = None if request is None else tpu.request_machine(path, request)
            if machine and machine.state == "running":
                return
            if machine is None or machine.state != "queued":
                raise LaunchError(_why_ended(path, request))
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _why_ended(path: str, request: tpu_v2.QueuedResource | None) -> str:
    if request is None:
        return f"{path} was deleted while it waited."
    machine, error = tpu.request_machine(path, request), request.state.failed_data.error
    if machine.cloud_state.startswith("SUSPEND"):
        return f"{machine}: its node was preempted. {Code.NODE_PREEMPTED.tag}"
    deadline_exceeded = 4
    if error.code == deadline_exceeded:
        return f"{machine}: {error.message} It reached the queue's time limit. {Code.QUEUE_TIMEOUT.tag}"
    return f"{machine}: {error.message}"


def _sync_node(path: str, props: Props) -> Props:
    """Update the node's metadata, and return the properties with the workers' addresses added."""
    node = tpu.get_node(path)
    if node is None:
        raise LaunchError(
            f"{path} does not exist: it was preempted, or deleted. Run `launch up` to make another. "
            f"{Code.NODE_PREEMPTED.tag}"
        )
    if not props["metadata"].items() <= dict(node.metadata).items():
        tpu.set_metadata(path, props["metadata"])
    return {**props, "addresses": [list(pair) for pair in tpu.worker_addresses(node)]}
