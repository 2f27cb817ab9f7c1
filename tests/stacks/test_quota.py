"""Quota and room are checked before anything bills, and errors that pass do not end a spot run."""

import itertools
import math
from types import SimpleNamespace

import pytest
from google.cloud import tpu_v2

from podlaunch.errors import LaunchError
from podlaunch.providers.failures import CloudError, explained
from podlaunch.providers.registry import kind_of
from podlaunch.provision import capacity, spot, tpu_refusal_watch

V6E_ZONES = ["us-east1-d", "us-east5-a", "us-east5-b"]


def check(workspace, own_name=""):
    """Return the zones that pass, and what is said of them."""
    config, events = workspace.config(), []
    zones = kind_of(config).zones_with_quota(
        config, getattr(config, "candidate_zones", ["any"]), own_name, events.append
    )
    return zones, "\n".join(event.message for event in events)


def test_vcpus_are_counted_by_family_and_capacity_without_the_stacks_own(configure, cloud):
    amazon = cloud.amazon
    amazon.release_image("ami-1")
    amazon.run_instance("ami-1", "p4d.24xlarge", False, {"podlaunch-id": "own"})
    amazon.run_instance("ami-1", "p4d.24xlarge", True, {"team": "other"})
    amazon.run_instance("ami-1", "g6.xlarge", False, {"team": "other"})
    amazon.terminate(amazon.run_instance("ami-1", "p4d.24xlarge", False, {"team": "other"})["InstanceId"])
    amazon.quotas |= {"p": 192, "p spot": 287, "g": 7}
    assert check(configure("p4d-x2"), "own") == (["any"], "the quota in us-east-1 has room for 192 vCPUs")
    with pytest.raises(CloudError, match=r"(?s)needs 192 vCPUs.* is 192, .* use 96.*L-417A185B --desired-value 288"):
        check(configure("p4d-x2"))
    with pytest.raises(CloudError, match="L-7212CCBC --desired-value 288"):
        check(configure("p4d-x2", capacity="spot"), "own")
    with pytest.raises(CloudError, match="L-DB2E81BA --desired-value 8"):
        check(configure("g6"))
    assert check(configure("g6", check_quota=False)) == (["any"], "")
    assert check(configure("p5", reservation="cr-1")) == (["any"], "")


def test_a_quota_that_cannot_be_read_does_not_block(configure, cloud):
    cloud.amazon.quotas["g"] = 0
    cloud.amazon.withheld.add("servicequotas:GetServiceQuota")
    assert "the quota is not checked" in check(configure("g6"))[1]
    del cloud.google.quotas["tpu-v4s-pod"]
    zones, warnings = check(configure("tpu-v4-32"))
    assert zones == ["us-central2-b"] and "shows none for v4-32" in warnings and "tpu-v6e-16" in warnings
    cloud.google.iam.user_permissions.remove("serviceusage.quotas.get")
    zones, warnings = check(configure("tpu-v6e-16", zones=V6E_ZONES))
    assert zones == V6E_ZONES and "serviceusage.quotas.get" in warnings


def test_only_zones_with_tpu_quota_to_spare_are_tried(configure, cloud):
    google, first, second, third = cloud.google, *V6E_ZONES
    google.quotas |= {"tpu-v6e": {"": 0, second: 16, third: -1}, "tpu-v6e-preemptible": {"": 16}}
    google.nodes[f"projects/my-project/locations/{second}/nodes/own"] = tpu_v2.Node(
        name="a/own", accelerator_type="v6e-16"
    )
    workspace = configure("tpu-v6e-16", zones=V6E_ZONES)
    assert check(workspace, "own")[0] == [second, third]
    zones, warnings = check(workspace)
    assert zones == [third] and f"{first}: the limit is 0\n" in warnings and "other TPUs use 16" in warnings
    assert check(configure("tpu-v6e-16", queued=True))[0] == [second, third]
    google.closed_zones.add(first)
    assert check(configure("tpu-v6e-16", queued=False, capacity="spot"))[0] == [second, third]


def test_an_ordinary_project_is_told_that_v4_needs_approval_and_v6e_does_not(configure, cloud):
    cloud.google.quotas["tpu-v4s-pod"] = {"": 0}
    with pytest.raises(CloudError, match=r"(?s)us-central2-b: the limit is 0.*Google approves.*tpu-v6e-16"):
        check(configure("tpu-v4-32"))
    cloud.google.closed_zones.add("us-central2-b")
    with pytest.raises(CloudError, match=r"(?s)may not use this zone.*Google approves.*tpu-v6e-16"):
        check(configure("tpu-v4-32"))
    denied = explained("could not list the TPUs in us-central2-b", "403 Read access to project 'p' was denied")
    assert "tpu-v6e-16" in str(denied)


@pytest.mark.heavy
def test_up_makes_nothing_without_quota(stacks, launch, cloud):
    cloud.amazon.quotas["p"] = 96
    assert "needs 192 vCPUs" in stacks.up("p4d-x2", expect=1).stderr
    cloud.google.closed_zones.add("us-central2-b")
    assert "tpu-v6e-16" in stacks.up("tpu-v4-32", expect=1).stderr
    assert not list(launch.home.glob("pulumi/.pulumi/stacks/*/*")) and not cloud.google.buckets


def test_after_half_a_cluster_a_zone_has_to_show_room_for_all_of_it(configure, cloud, monkeypatch):
    config, zones, events = configure("p4d-x2").config(), capacity.PartialZones(), []
    cloud.amazon.room = {"us-east-1a": 1, "us-east-1b": 1}
    zones.require(config, "us-east-1a", events.append)
    zones.note_partial(config, "us-east-1a", 1, events.append)
    with pytest.raises(CloudError, match=r"room for 2 x p4d\.24xlarge in us-east-1b: there is no capacity"):
        zones.require(config, "us-east-1b", events.append)
    cloud.faults.add("aws", "InvalidCapacityReservationId.NotFound", where="CancelCapacity", times=1, status=400)
    zones.require(config, "us-east-1c", events.append)
    assert cloud.amazon.held == {"cr-0": False}

    cloud.amazon.withheld.add("ec2:CancelCapacityReservation")
    with pytest.raises(LaunchError, match=r"may bill .* --capacity-reservation-id cr-1"):
        zones.require(config, "us-east-1c", events.append)
    cloud.amazon.withheld.add("ec2:CreateCapacityReservation")
    zones.require(config, "us-east-1b", events.append)
    assert "tried without knowing that it has room" in events[-1].message

    config = configure("p4d-x2", capacity="spot").config()
    with pytest.raises(CloudError, match="us-east-1a lately had room for only some"):
        zones.require(config, "us-east-1a", events.append)
    monkeypatch.setattr(capacity, "_WARY_SECONDS", 0)
    zones.require(config, "us-east-1a", events.append)


def test_a_watch_for_refusals_that_cannot_look_says_so_once(monkeypatch):
    def snapshot():
        raise LaunchError("no answer")

    monkeypatch.setattr(tpu_refusal_watch, "time", SimpleNamespace(monotonic=itertools.count(step=100).__next__))
    events = []
    watch = tpu_refusal_watch.RefusalWatch(SimpleNamespace(snapshot=snapshot), events.append)
    for _ in range(3):
        watch([tpu_refusal_watch.DIRECT_NODE_TYPE])
    assert [event.message.endswith("unnoticed for an hour: no answer") for event in events] == [True]


def replace_against(*refusals):
    """Return how many attempts a replacement took that met these refusals."""
    attempts = []

    def attempt():
        attempts.append(None)
        if len(attempts) <= len(refusals):
            raise explained("could not be brought up", refusals[len(attempts) - 1])

    spot._keep_trying(attempt, math.inf, lambda _: None)
    return len(attempts)


def test_spot_replacement_outlasts_errors_that_pass_and_no_others(monkeypatch):
    monkeypatch.setenv("LAUNCH_RETRY_SECONDS", "0.001")
    passing = ["MaxSpotInstanceCountExceeded", "RequestLimitExceeded", "StatusCode: 503", "Server.InternalError"]
    assert replace_against(*passing) == 5
    with pytest.raises(CloudError, match="create-service-linked-role"):
        replace_against("AuthFailure.ServiceLinkedRoleCreationNotPermitted")
    monkeypatch.setattr(spot, "_LINGERING_SECONDS", 0)
    with pytest.raises(CloudError, match="the quota is too low"):
        replace_against(passing[0], passing[0])
