"""Who gets in to a cloud stack, and the guards of `down`."""

import getpass
import json
import shutil

import pytest
from google.cloud import tpu_v2

from support.terminal import Terminal
from support.waiting import require, wait_for

pytestmark = pytest.mark.heavy
PAUSING = 'tell(f"up-{WORKER}", 1); pause("go")'


def test_a_new_address_is_noticed_and_down_needs_neither_ssh_nor_the_project(stacks, launch, cloud):
    stacks.up("g6")
    hosts = cloud.amazon.running()
    stacks.set("g6", type="g6.2xlarge")
    cloud.move_laptop("198.51.100.9")
    terminal = Terminal(launch, "ssh-all", "--stack", "g6", "--", "true")
    terminal.expect(b"Your address is now 198.51.100.9")
    terminal.expect(b"Update the firewall now?")
    terminal.type(b"y\n")
    terminal.expect(b"Run your command again")
    assert terminal.process.wait() == 3
    stacks.ssh("g6")
    (group,) = cloud.provider.of_type("SecurityGroup")
    assert group.inputs["ingress"][0]["cidrBlocks"] == ["198.51.100.9/32"] and cloud.amazon.running() == hosts

    cloud.move_laptop("198.51.100.10")
    shutil.rmtree(launch.folder / "stacks")
    (name,) = [each["name"] for each in launch.json("stacks") if each["up"]]
    assert f"`launch down --stack {name}` ends it" in stacks.down("g6").stderr and cloud.live_hosts()
    assert "no host answers" in stacks.down(name).stderr and stacks.is_empty()


@pytest.mark.parametrize("stack", ["g6", pytest.param("tpu-v4-8", marks=pytest.mark.long)])
def test_a_colleague_gets_in_without_a_restart_and_cannot_lose_the_owners_run(stacks, launch, cloud, stack):
    stacks.log_in()
    colleague = {"env": {"LAUNCH_HOME": str(launch.home / "colleague")}}
    launch.job(PAUSING)
    launch("run", "--stack", stack, "-y", "-d")
    launch.heard("up-0")
    assert "run r is live" in stacks.down(stack, expect=2).stderr
    assert "do not have this machine's key" in stacks.ssh(stack, expect=3, **colleague).stderr
    assert "no host answers to say whether" in stacks.down(stack, expect=2, **colleague).stderr

    launch("up", "--stack", stack, **colleague)
    assert launch.json("status", "--stack", stack, **colleague) == [{"name": "r", "workers": [0], "is_own": False}]
    assert "started from another machine, is live" in stacks.down(stack, expect=2, **colleague).stderr
    launch.kill("podlaunch.runs.controller")
    launch.allow("go")
    wait_for(lambda: not launch.json("status", "--stack", stack, **colleague), "the job to end")
    assert "exist nowhere else" in stacks.down(stack, expect=2, **colleague).stderr

    launch("attach", "r")
    assert len(cloud.hosts) == 1
    stacks.down(stack, **colleague)
    assert "is down" in stacks.ssh(stack, expect=2).stderr and stacks.is_empty()


def test_a_run_that_could_not_take_its_stack_down_does_not_start(stacks, launch, cloud):
    stacks.log_in()
    stacks.set("tpu-v4-8", os_login=True)
    for words in (["stack", "init", "tpu-v4-8"], ["up", "--yes", "--skip-preview"]):
        stacks.pulumi(*words, passphrase="made-up")
    assert "PULUMI_CONFIG_PASSPHRASE" in launch("run", "--stack", "tpu-v4-8", "--down", expect=2).stderr
    assert not launch.results().exists()
    cloud.move_laptop("198.51.100.9")
    colleague = {"LAUNCH_HOME": str(launch.home / "colleague"), "PULUMI_CONFIG_PASSPHRASE": "made-up"}
    assert "others can use" in stacks.down("tpu-v4-8", expect=2, env=colleague).stderr
    stacks.down("tpu-v4-8", "--force", env=colleague)
    assert stacks.is_empty()


def test_a_run_whose_stack_cannot_be_taken_down_says_so_and_fails(stacks, launch, cloud):
    stacks.set("tpu-v4-8", os_login=True, proxy_command=f"{require('nc')} %h %p")
    cloud.google.publishes_keys = False
    cloud.faults.add("delete", "Error 403: Permission 'tpu.nodes.delete' denied")
    done = launch("run", "--stack", "tpu-v4-8", "-y", "--down", "--json", expect=1)
    assert json.loads(done.stdout)["state"] == "succeeded"
    assert "Stack tpu-v4-8 stays up" in done.stderr and "perhaps billing" in done.stderr
    assert "Accepted publickey for someone_example_com" in (cloud.hosts[0].folder / "sshd.log").read_text()


def test_a_host_that_does_not_have_its_published_key_gets_nothing(stacks, launch, cloud, monkeypatch):
    other = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIBERERERERERERERERERERERERERERERERERERERERER"
    monkeypatch.setattr("support.clouds.host.CloudHost.host_key", other)
    assert "host key has changed" in launch("run", "--stack", "g6", "-y", expect=3).stderr
    assert stacks.is_empty() and not launch.results().exists()


@pytest.mark.parametrize("os_login", ["TRUE", "FALSE"])
def test_an_existing_pod_is_adopted(launch, cloud, os_login):
    cloud.google.project_metadata["enable-oslogin"] = os_login
    path = "projects/my-project/locations/us-central2-b/nodes/mine"
    theirs = {"ssh-keys": "them:ssh-ed25519 AAAAtheirs"}
    node = tpu_v2.Node(accelerator_type="v4-16", network_config={"enable_external_ips": True}, metadata=theirs)
    cloud.google.create_node(path, node)
    flags = [
        "--zone",
        "us-central2-b",
        "--scratch",
        "scratch",
        "--ssh-config",
        launch.write("config", f"Port {cloud.port}"),
    ]
    assert "Did you mean 'mine'" in launch("adopt", "pod", "--tpu", "mien", *flags, expect=2).stderr
    adopted = launch.json("adopt", "pod", "--tpu", "mine", *flags)
    assert (adopted["accelerator"], adopted["price_per_hour"], len(adopted["hosts"])) == ("tpu", 25.76, 2)
    assert node.metadata["ssh-keys"].startswith(theirs["ssh-keys"])
    launch.job()
    assert launch.json("run", "--stack", "pod")["state"] == "succeeded"
    launch("down", "--stack", "pod", "-y")
    assert len(cloud.live_hosts()) == 2


def test_anybodys_program_that_exports_a_cluster_works(stacks, launch, site):
    jump, server = site.server(), site.server()
    launch.env["HOME"] = str(launch.root / "user")
    (launch.root / "user/.ssh").mkdir(parents=True)
    site.name("gate", jump)
    shutil.copy(site.config, launch.root / "user/.ssh/config")
    host = {"instance_id": "one", "address": "127.0.0.1", "port": server.port, "user": getpass.getuser()}
    cluster = {
        "format": 1,
        "hosts": [host],
        "scratch": str(server.home),
        "identity_file": str(site.key),
        "jump": "gate",
    }
    launch.write("stacks/__main__.py", f"import pulumi\npulumi.export('cluster', {cluster!r})\n")
    launch.write("stacks/Pulumi.mine.yaml", "config:\n  theirs:size: 1\n")
    done = launch("run", "--stack", "mine", "-y", "--down")
    assert "hello from 0 of 1" in done.stdout and "an unknown price" in done.stderr and jump.logins()
    assert "names no provider to confirm" in done.stderr
    assert "is down" in stacks.ssh("mine", expect=2).stderr
