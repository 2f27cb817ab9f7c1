"""Traffic that the clouds charge for gets a figure before it flows."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from podlaunch import api
from podlaunch.api import results
from podlaunch.checkpoints import bucket_sync
from podlaunch.provision import bucket, transfers
from podlaunch.provision.pulumi_source import planned
from podlaunch.runs.storage.bucket import BucketStorage
from podlaunch.runs.submit import traffic
from podlaunch.sizing.plan import Plan
from podlaunch.spec.job import Job
from podlaunch_payload.helper import files
from podlaunch_payload.store.base import FolderStore
from podlaunch_payload.store.commits import Manifest
from podlaunch_payload.store.stages import Origin

CHECKPOINT = 1_300_000_000_000


def saves_cost(workspace, saves=None, **job):
    plan, events = Plan(workspace.stack, "", None, checkpoint_bytes=CHECKPOINT, saves=saves), []
    job = Job.model_validate({"script": "job.py", **job})
    traffic.warn_of_saves(job, plan, planned(workspace, None), workspace, events.append)
    return "\n".join(event.message for event in events)


def test_a_bucket_that_stays_behind_in_another_region(configure):
    workspace = configure("p4d", **{"aws:region": "us-west-2"})
    assert transfers.price_notes(workspace, []) == []
    bucket.make(workspace, [])
    assert transfers.price_notes(workspace, []) == [] and not saves_cost(workspace)
    configure("p4d", **{"aws:region": "us-east-1"})
    (note,) = transfers.price_notes(workspace, [])
    assert "about $20 at the list price" in note and "in us-west-2 and the hosts in us-east-1" in note
    assert "each checkpoint (1.3 TB) costs about $26" in saves_cost(workspace)


def test_a_tpu_that_may_move_on_to_another_region(configure):
    workspace = configure("tpu-v6e-16")
    assert transfers.price_notes(workspace, ["us-east5-a", "us-east5-b"]) == []
    assert "in us-east5, if us-east1 has no room" in transfers.price_notes(workspace, ["us-east1-d", "us-east5-a"])[0]
    bucket.make(workspace, ["us-east1-d"])
    assert transfers.price_notes(workspace, ["us-east5-a"])[0].endswith("in us-east1 and the hosts in us-east5")


def test_nat_without_an_endpoint(configure, cloud):
    ec2 = cloud.amazon.client("ec2")
    vpc = ec2.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.9.1.0/24", AvailabilityZone="us-east-1c")["Subnet"]["SubnetId"]
    gateway = ec2.create_nat_gateway(SubnetId=subnet, ConnectivityType="private")["NatGateway"]["NatGatewayId"]
    table = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
    ec2.create_route(RouteTableId=table, DestinationCidrBlock="0.0.0.0/0", NatGatewayId=gateway)
    ec2.associate_route_table(RouteTableId=table, SubnetId=subnet)
    workspace = configure("g6", subnet=subnet, public_address=False)
    assert f"about $58 at the list price of $0.045 a GB, since {subnet} reaches S3" in saves_cost(workspace)
    ec2.create_vpc_endpoint(VpcId=vpc, ServiceName="com.amazonaws.us-east-1.s3", RouteTableIds=[table])
    assert not saves_cost(workspace)


def test_a_mirror_and_a_bucket_in_the_other_cloud(configure):
    workspace = configure("p4d")
    assert "3 checkpoints (3.9 TB) in here costs about $351" in saves_cost(workspace, 3, checkpoints={"store": "here"})
    assert "$117 at the list price of $0.09 a GB, since it leaves AWS" in saves_cost(
        workspace, checkpoints={"store": "gs://other/runs"}
    )


def test_a_download_is_priced_over_all_workers_before_its_first_byte(tmp_path, monkeypatch):
    def stop(*_):
        raise InterruptedError

    monkeypatch.setattr(files, "check_room", stop)
    manifests, events = [Manifest(worker, 2, [files.Entry("weights", CHECKPOINT // 2, "")]) for worker in (0, 1)], []
    with pytest.raises(InterruptedError):
        bucket_sync.download_parts(
            SimpleNamespace(url="s3://b/r"), FolderStore(tmp_path), "p", manifests, "it", events.append
        )
    assert "fetching it (1.3 TB) costs about $117" in events[0].message


def test_verifying_is_priced_before_anything_is_read(monkeypatch):
    stored, events = SimpleNamespace(url="gs://b/r", where=str), []
    run = SimpleNamespace(header=SimpleNamespace(bucket=stored.url), storages={}, results=Path("/nowhere"))
    monkeypatch.setattr(BucketStorage, "store", stored)
    commit = SimpleNamespace(id=SimpleNamespace(step=5, attempt=1, prefix="p"), size=CHECKPOINT, origin=Origin())
    monkeypatch.setattr(results.takeover, "find", lambda *_: run)
    monkeypatch.setattr(results.controller_process, "catch_up", lambda _: None)
    monkeypatch.setattr(results.commits, "committed", lambda _: [commit])
    monkeypatch.setattr(results.commits, "first_damaged_file", lambda *_: events.append("read"))
    api.checkpoints("r", verify=True, report=lambda event: events.append(event.message))
    assert events[0].startswith("verifying (1.3 TB) costs about $156") and events[1:] == ["read"]
