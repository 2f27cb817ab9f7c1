"""The real Pulumi engine, from `up` to `down`, with real OpenSSH hosts behind a stand-in provider."""

import time

import pytest

from support.quick import is_quick, warm
from support.sshd import plain_ssh


@pytest.mark.parametrize(
    ("stack", "hosts"), [pytest.param("tpu-v4-32", 4, marks=[pytest.mark.heavy, pytest.mark.long]), ("p4d-x2", 2)]
)
def test_stock_pulumi_up_then_ssh_all_then_a_run_that_takes_the_stack_down(stacks, launch, stack, hosts):
    launch.forks = False  # since this test looks at what `ssh-all` imports
    began = time.time()
    stacks.log_in()
    stacks.pulumi("stack", "init", stack)
    stacks.pulumi("up", "--stack", stack, "--yes", "--skip-preview")
    results = launch.json("ssh-all", "--stack", stack, "--", "echo $HOME")
    assert len({result["stdout"] for result in results}) == hosts
    (listed,) = [each for each in launch.json("stacks") if each["up"]]
    assert listed["name"] == stack and began - 1 <= listed["since"] <= time.time()
    assert 0 < listed["cost"] <= (time.time() - listed["since"]) / 3600 * listed["price_per_hour"]
    assert plain_ssh(launch, stack, f"{stack}-1", "echo $HOME") == results[1]["stdout"]
    warm(launch, "--stack", stack)
    next(launch.root.glob(f"backend/.pulumi/stacks/*/{stack}.json")).touch()
    assert not is_quick(launch, "--stack", stack)

    done = launch("run", "--stack", stack, "--down")
    assert all(f"[{worker}] hello from {worker} of {hosts}" in done.stdout for worker in range(hosts))
    assert "the provider confirms that its hosts are gone" in done.stderr and stacks.is_empty()
    assert "is down. Bring it up" in stacks.ssh(stack, expect=2).stderr


@pytest.mark.heavy
def test_stock_pulumi_runs_the_local_stack_and_refuses_a_bad_one(stacks, launch):
    stacks.log_in()
    stacks.pulumi("stack", "init", "local")
    stacks.pulumi("up", "--stack", "local", "--yes", "--skip-preview")
    servers = launch.processes("podlaunch.localhosts.server")
    assert launch.json("run", "--stack", "local")["state"] == "succeeded"
    assert len(servers) == 2 and launch.processes("podlaunch.localhosts.server") == servers
    stacks.pulumi("destroy", "--stack", "local", "--yes", "--skip-preview")
    assert not launch.processes("podlaunch.localhosts.server")

    stacks.set("tpu-v4-32", type="v4-33")
    stacks.pulumi("stack", "init", "tpu-v4-32")
    said = stacks.pulumi("up", "--yes", "--skip-preview", expect=1)
    assert "there is no v4-33. Choose from" in said and "Traceback" not in said and stacks.is_empty()


@pytest.mark.heavy
def test_a_run_asks_before_paying_and_the_bucket_outlives_the_stack(stacks, launch, cloud):
    launch.job("print(1)", secrets=["MADE_UP"])
    assert "MADE_UP is not set" in launch("run", "--stack", "g6", "-y", expect=2).stderr
    launch.job()
    asked = launch("run", "--stack", "g6", expect=2).stderr
    assert "job r: job.py" in asked and "at $0.81 an hour?" in asked and "add -y" in asked and stacks.is_empty()

    assert launch.json("run", "--stack", "g6", "-y", "--down")["state"] == "succeeded" and stacks.is_empty()
    s3 = cloud.amazon.client("s3")
    (bucket,) = [each["Name"] for each in s3.list_buckets()["Buckets"]]
    assert all(s3.get_public_access_block(Bucket=bucket)["PublicAccessBlockConfiguration"].values())
    s3.put_object(Bucket=bucket, Key="kept", Body=b"x" * 2000)

    assert launch.json("resume", "r", "--step", "0", "-y")["attempt"] == 2
    assert [each["store"] for each in launch.json("stacks") if each["up"]] == [f"s3://{bucket}"]
    launch("rm", "r", "-y")
    assert f"s3://{bucket} (1 object, 2.0 kB) is kept" in stacks.down("g6").stdout and stacks.is_empty()
    assert "Delete the bucket" in launch("down", "--stack", "g6", "--delete-bucket", expect=2).stderr
    assert launch.json("down", "--stack", "g6", "--delete-bucket", "-y")["bucket_deleted"]
    assert not s3.list_buckets()["Buckets"] and not (launch.root / "pulumi/credentials.json").exists()
