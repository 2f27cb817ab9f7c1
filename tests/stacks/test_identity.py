"""What hosts may do with their own identity, under the clouds' IAM rules."""

import datetime

import pytest
import requests
from google.cloud import tpu_v2

from podlaunch.providers.aws import ec2
from podlaunch.providers.google import tpu
from podlaunch.spec.outputs import Provider
from support.clouds.storage import HOST_KEY
from support.waiting import wait_for

ZONE = "projects/my-project/locations/us-central2-b"
OLD_CONDITION = '(resource.name.extract("/nodes/{name}") == "" || resource.name.extract("/nodes/{name}") == "own")'


def as_host(cloud, method, path):
    headers = {"Authorization": f"Bearer {HOST_KEY}"}
    return requests.request(method, f"{cloud.urls['google']}/{path}", headers=headers).status_code


def grant_as_declared(cloud, made):
    """Give the stand-in a node and the bindings that the program asked for, without any host."""
    google = cloud.google
    google.nodes[f"{ZONE}/nodes/own"] = tpu_v2.Node(service_account=made["V2Vm"]["serviceAccount"])
    for number, asked in enumerate([made["IAMMember"], *made.all("BucketIAMMember")]):
        condition = asked.get("condition", {}).get("expression", "")
        google.iam.bind(number, asked["member"], asked["role"], asked.get("bucket"), condition)


def test_a_tpu_may_delete_tpus_and_write_its_bucket_once_its_bindings_have_spread(declare, cloud):
    made = declare("tpu-v4-32", read_buckets=["models"])
    grant_as_declared(cloud, made)
    own = cloud.storage.make(made.cluster.store)[5:]
    cloud.storage.make("gs://models")
    assert [as_host(cloud, "DELETE", f"v2/{ZONE}/nodes/none") for _ in range(2)] == [403, 404]
    assert as_host(cloud, "DELETE", f"v2/{ZONE}/queuedResources/none") == 404
    assert as_host(cloud, "PATCH", f"v2/{ZONE}/nodes/own") == 403
    assert [as_host(cloud, "PUT", f"{own}/key") for _ in range(2)] == [403, 200]
    assert [as_host(cloud, method, "models/key") for method in ("GET", "GET", "PUT")] == [403, 404, 403]
    cloud.google.iam.revoke("podlaunchSelfDelete")
    assert as_host(cloud, "DELETE", f"v2/{ZONE}/nodes/none") == 403


def test_a_condition_on_the_name_of_a_tpu_never_grants(declare, cloud):
    made = declare("tpu-v4-32")
    made["IAMMember"]["condition"] = {"expression": OLD_CONDITION}
    cloud.google.iam.binding_lag = 0
    grant_as_declared(cloud, made)
    assert as_host(cloud, "DELETE", f"v2/{ZONE}/nodes/own") == 403


@pytest.mark.heavy
def test_a_new_account_is_waited_for_and_the_tpu_then_deletes_itself(stacks, launch, cloud):
    asked = launch("up", "--stack", "tpu-v4-8", expect=2).stderr
    assert asked.index("every TPU of the project my-project") < asked.index("Bring up stack")
    # IAM shows the account by then, but the TPU API does not know it yet.
    late = cloud.faults.add("create", "Error 400: Service account podlaunch-1@p does not exist.", times=1, status=400)
    stacks.up("tpu-v4-8")
    assert late.reached.is_set()
    cloud.start_watchdogs(idle_minutes=0.01)
    wait_for(lambda: not cloud.google.nodes, "the TPU to delete itself")


@pytest.mark.parametrize(
    ("state", "health", "expected", "is_in_maintenance"),
    [
        ("READY", "HEALTHY", "running", False),
        ("REPAIRING", "HEALTH_UNSPECIFIED", "starting", True),
        ("READY", "UNHEALTHY_MAINTENANCE", "running", True),
        ("STOPPING", "UNHEALTHY_MAINTENANCE", "starting", True),
        ("STOPPING", "HEALTHY", "stopped", False),
        ("PREEMPTED", "UNHEALTHY_MAINTENANCE", "dead", False),
    ],
)
def test_a_tpu_in_maintenance_is_not_lost(state, health, expected, is_in_maintenance):
    machine = tpu.node_machine("node", tpu_v2.Node(state=state, health=health))
    assert (machine.state, machine.is_in_maintenance) == (expected, is_in_maintenance)


def test_what_an_instance_does_at_a_shutdown_and_when_its_capacity_block_ends(declare, cloud):
    provider = Provider(kind="ec2", region="us-east-1")
    cloud.amazon.templates |= {"i-1": declare("g6")["LaunchTemplate"], "i-2": {}}
    assert ec2.shutdown_behaviors(provider, ["i-1", "i-2"]) == {"i-1": "terminate", "i-2": "stop"}
    cloud.amazon.reservation = {"reservationType": "default", "endDate": "2027-01-02T11:30:00Z"}
    assert ec2.reservation_end(provider, "cr-1") is None
    cloud.amazon.reservation["reservationType"] = "capacity-block"
    end = datetime.datetime(2027, 1, 2, 11, 30, tzinfo=datetime.UTC)
    assert ec2.reservation_end(provider, "cr-1") == end.timestamp()
