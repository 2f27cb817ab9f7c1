"""`down` ends the machines first, whatever state Pulumi is in."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy
long = pytest.mark.long
# Not the command line, which would offer to download a Pulumi that is missing.
TAKE_DOWN = "import sys; from podlaunch import api; api.down(sys.argv[1])"


def state_file(launch):
    (path,) = launch.home.glob("pulumi/.pulumi/stacks/*/*.json")
    return path


def lock_from_another_machine(launch):
    state = state_file(launch)
    lock = state.parents[2] / "locks/organization" / state.parent.name / state.stem / "theirs.json"
    lock.parent.mkdir(parents=True, exist_ok=True)
    holder = {"pid": 1, "username": "someone", "hostname": "elsewhere", "timestamp": "2026-12-01T00:00:00Z"}
    lock.write_text(json.dumps(holder))


def test_a_stack_remembered_in_format_1_goes_down_although_its_state_is_lost(stacks, launch, cloud):
    stored = (Path(__file__).parents[1] / "project/stacks-format-1/known.json").read_text()
    stored = stored.replace("@HOME@", str(launch.home)).replace("@FOLDER@", str(launch.folder))
    (launch.home / "stacks/project/g6").mkdir(parents=True)
    (launch.home / "stacks/project/g6/known.json").write_text(stored)
    cloud.amazon.release_image("ami-1")
    names = (json.loads(stored)["provider_fields"]["name"], "another-stack")
    _, other = (cloud.amazon.run_instance("ami-1", "g6.xlarge", False, {"podlaunch-id": name}) for name in names)
    assert launch.json("down", "--stack", "project/g6", "-y", "--force")["gone"]
    assert cloud.amazon.running() == [other["InstanceId"]]


def test_spot_hosts_end_although_pulumi_is_locked_and_their_expired_requests_stop_nothing(stacks, launch, cloud):
    stacks.set("g6", capacity="spot")
    stacks.up("g6")
    lock_from_another_machine(launch)
    said = stacks.down("g6", expect=2).stderr
    assert not cloud.amazon.running()
    assert "--unlock" in said and "The provider confirms that no host is left" in said
    cloud.amazon.let_four_hours_pass()
    assert launch.json("down", "--stack", "g6", "-y", "--unlock")["gone"] and stacks.is_empty()


@long
def test_a_spot_host_that_has_been_gone_for_hours_is_replaced(stacks, cloud):
    stacks.set("p4d-x2", capacity="spot")
    stacks.up("p4d-x2")
    lost, survivor = cloud.amazon.running()
    cloud.amazon.terminate(lost)
    cloud.amazon.let_four_hours_pass()
    stacks.up("p4d-x2")
    stacks.ssh("p4d-x2")
    assert len(cloud.amazon.running()) == 2 and survivor in cloud.amazon.running()
    # Earlier editions of the manual did not list this action.
    cloud.amazon.withheld.add("ec2:CancelSpotInstanceRequests")
    stacks.down("p4d-x2")
    assert stacks.is_empty()


@long
@pytest.mark.parametrize(("stack", "settings"), [("g6", {}), ("tpu-v4-8", {"queued": True})])
def test_hosts_end_although_the_destroy_fails(stacks, cloud, stack, settings):
    stacks.set(stack, **settings)
    stacks.up(stack)
    cloud.faults.add("resource deletion", "something new")
    said = stacks.down(stack, expect=1).stderr
    assert not cloud.live_hosts() and not cloud.google.requests
    assert "something new" in said and "The provider confirms that no host is left" in said
    cloud.faults.clear()
    stacks.down(stack)
    assert stacks.is_empty()


@long
@pytest.mark.parametrize("fault", ["damaged state", "no Pulumi", "wrong passphrase"])
def test_hosts_end_although_pulumi_cannot_open_the_stack(stacks, launch, cloud, fault):
    stacks.up("tpu-v4-8")
    env = {
        "no Pulumi": {"PATH": str(launch.root), "HOME": str(launch.root)},
        "wrong passphrase": {"PULUMI_CONFIG_PASSPHRASE": "wrong"},
    }.get(fault, {})
    if fault == "damaged state":
        state_file(launch).write_text("{")
    command = [sys.executable, "-P", "-c", TAKE_DOWN, "tpu-v4-8"]
    done = subprocess.run(command, cwd=launch.folder, env=launch.env | env, capture_output=True, text=True)
    assert not cloud.google.nodes
    assert done.returncode and "no host is left" in done.stderr


@long
def test_a_machine_that_pulumi_protects_is_not_ended(stacks, launch, cloud):
    stacks.log_in()
    stacks.up("g6")
    (path,) = launch.root.glob("backend/.pulumi/stacks/*/g6.json")
    state = json.loads(path.read_text())
    for resource in state["checkpoint"]["latest"]["resources"]:
        resource["protect"] = resource["type"].endswith(":Instance")
    path.write_text(json.dumps(state))
    assert "perhaps billing" in stacks.down("g6", expect=1).stderr and cloud.amazon.running()
