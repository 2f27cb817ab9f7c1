"""`launch rehearse --on-hosts`, with scripts on Python alone and with the README's two recipes."""

import json
import signal

import pytest

from support.rehearsed import SCRIPT
from support.waiting import wait_for

pytestmark = [pytest.mark.heavy, pytest.mark.lifelike, pytest.mark.timeout(2400)]
ACTS = ("train", "save", "kill", "resume", "compare")


def by_name(found):
    return {check["name"]: check["status"] for check in found["checks"]}


def report_of(launch, stack):
    return json.loads((launch.folder / f"runs/rehearsal-{stack}.json").read_text())


def test_it_states_the_price_then_rehearses_through_the_bucket_and_leaves_nothing(stacks, launch, cloud):
    launch.job(SCRIPT, env={"FAULT": "none"})
    refused = launch("rehearse", "--stack", "p4d", "--on-hosts", expect=2)
    assert "Allow 15 to 30 minutes, which is $5.49 to $10.98" in refused.stderr and "add -y" in refused.stderr
    assert "a job which hangs adds at most $10.98" in refused.stderr
    assert stacks.is_empty() and not cloud.hosts and not (launch.folder / "runs").exists()

    found = launch.json("rehearse", "--stack", "p4d", "--on-hosts", "-y")
    statuses = by_name(found)
    assert {statuses[name] for name in ("hosts", "devices", "bucket", "self-delete", *ACTS, "down")} == {"passed"}
    assert not found["is_up"] and stacks.is_empty() and launch.json("status", "--all") == []
    assert stacks.launch.json("down", "--stack", "p4d", "-y")["bucket"]["bytes"] == 0

    report = report_of(launch, "p4d")
    assert by_name(report) == statuses
    assert report["stack"]["hosts"][0]["gpu_bytes"] > 0 and "Checkpoint 6 is committed" in str(report["events"])
    assert cloud.hosts[0].address not in json.dumps(report)


@pytest.mark.long
def test_a_failed_guard_is_reported_and_a_stack_that_was_up_stays_up(stacks, launch, cloud):
    launch.job(SCRIPT, env={"FAULT": "none"})
    cloud.google.iam.binding_lag = 10**6
    launch.env["LAUNCH_GUARD_SECONDS"] = "0.001"
    stacks.up("tpu-v4-8")
    done = launch("rehearse", "--stack", "tpu-v4-8", "--on-hosts", expect=1)
    assert "Failed: bucket, self-delete." in done.stdout
    assert by_name(report_of(launch, "tpu-v4-8"))["compare"] == "passed"
    assert "bills $12.88 an hour" in done.stderr and "until it is taken down" in done.stderr
    launch("rehearse", "--stack", "tpu-v4-8", "--on-hosts", "--down", expect=1)
    assert stacks.is_empty()


@pytest.mark.long
def test_ctrl_c_takes_down_the_hosts_that_it_made_and_leaves_a_report(stacks, launch):
    launch.job("print('it has begun', flush=True); pause()")
    rehearsing = launch.spawn("rehearse", "--stack", "g6", "--on-hosts", "-y")
    wait_for(lambda: any("begun" in log.read_text() for log in launch.home.glob("rehearsals/*/*/logs/*")), seconds=900)
    rehearsing.send_signal(signal.SIGINT)
    assert rehearsing.wait() == 130 and stacks.is_empty()
    statuses = by_name(report_of(launch, "g6"))
    assert (statuses["train"], statuses["down"]) == ("failed", "passed")


@pytest.mark.long
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption_while_the_hosts_are_being_made_takes_them_down(stacks, launch, cloud, sent):
    launch.job("pause()")
    cloud.boot = lambda *_: None  # so the host is never ready
    rehearsing = launch.spawn("rehearse", "--stack", "tpu-v4-8", "--on-hosts", "-y")
    wait_for(lambda: cloud.google.nodes, seconds=300)
    rehearsing.send_signal(sent)
    assert rehearsing.wait() == 130 and stacks.is_empty()
    statuses = by_name(report_of(launch, "tpu-v4-8"))
    assert (statuses["hosts"], statuses["down"]) == ("failed", "passed")


@pytest.mark.long
def test_hosts_that_cannot_be_had_are_in_the_report(stacks, launch, cloud):
    cloud.faults.add("create", "InsufficientInstanceCapacity")
    found = launch.json("rehearse", "--stack", "g6", "--on-hosts", "-y", expect=1)
    assert by_name(found)["hosts"] == "failed" and stacks.is_empty()
    assert "InsufficientInstanceCapacity" in json.dumps(report_of(launch, "g6"))


def rehearse(launch, *words):
    checks = launch.json("rehearse", *words, "--on-hosts", "-y")["checks"]
    return {check["name"] for check in checks if check["status"] == "passed"}


REHEARSED = {"bucket", "self-delete", "train", "save", "kill", "resume", "compare", "export", "reload", "down"}


@pytest.mark.long
def test_gemma3_lora_is_rehearsed_on_a_v4_32(stacks, launch, in_miniature, tpu_environment):
    passed = rehearse(launch, "gemma3-lora", "--stack", "tpu-v4-32", *in_miniature("gemma3", tpu_environment))
    assert passed >= REHEARSED | {"device all-reduce"} and stacks.is_empty()


@pytest.mark.long
def test_llama_70b_full_is_rehearsed_on_a_p4d_x2(stacks, launch, in_miniature, cuda_on_processors):
    flags = in_miniature("llama", cuda_on_processors, "train.strategy={zero_stage: 3}")
    passed = rehearse(launch, "llama-70b-full", "--stack", "p4d-x2", *flags)
    assert passed >= REHEARSED | {"device all-reduce"} and stacks.is_empty()
