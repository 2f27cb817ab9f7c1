"""Hosts prove that they can end themselves and write to the bucket, and nothing is left billing unnoticed."""

import datetime
import json

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from podlaunch_stacks.scripts import selfcheck
from support.terminal import Terminal
from support.waiting import wait_for

heavy, long = pytest.mark.heavy, pytest.mark.long
pytestmark = pytest.mark.timeout(900)
NO_WAIT = {"LAUNCH_GUARD_SECONDS": "0.001"}


def failed(stack):
    return {(check["name"], check["worker"]) for check in stack["guards"] if check["status"] == "failed"}


@pytest.mark.parametrize(("method", "body"), [("PUT", b"podlaunch"), ("DELETE", b"")])
def test_a_host_signs_its_requests_as_botocore_does(method, body):
    url = "https://s3.eu-west-1.amazonaws.com/my.bucket/a%20b/runs/.probe-1"
    request = AWSRequest(method, url, data=body)
    S3SigV4Auth(Credentials("id", "secret", "token"), "s3", "eu-west-1").add_auth(request)
    now = datetime.datetime.fromisoformat(request.headers["X-Amz-Date"]).timestamp()
    keys = {"AccessKeyId": "id", "SecretAccessKey": "secret", "Token": "token"}
    signed = selfcheck.sign_for_s3(method, url, body, "eu-west-1", keys, now)
    assert signed["Authorization"] == request.headers["Authorization"]


@pytest.mark.parametrize("own", ["nodes/mine", "queuedResources/mine?force=true"])
@pytest.mark.parametrize("status", [200, 403, 404, 503])
def test_only_a_404_proves_the_right_to_delete_and_the_own_name_is_never_used(monkeypatch, own, status):
    deleted = []

    def send(method, url, headers):
        if method == "GET":
            return '{"access_token": "made-up"}'
        deleted.append(url)
        if status != 200:
            raise selfcheck.CheckError("refused", True, status)
        return "{}"

    monkeypatch.setattr(selfcheck, "send", send)
    monkeypatch.setitem(selfcheck.CHECKS, "right", selfcheck.check_right_to_delete)
    answer = selfcheck.answer("right", {"own_url": f"api/{own}", "metadata": "made-up"})
    assert answer["passed"] == (status == 404)
    (url,) = deleted
    assert url.startswith(f"api/{own.partition('/')[0]}/podlaunch-absent-") and "mine" not in url and "?" not in url


@heavy
def test_a_tpu_that_may_not_delete_itself_takes_no_unattended_run_until_it_may(stacks, launch, cloud):
    stack, iam = "tpu-v4-8", cloud.google.iam
    iam.binding_lag = 10**6
    done = stacks.up(stack, env=NO_WAIT)
    assert "UNGUARDED: the hosts cannot end themselves" in done.stdout and "idle minutes" not in done.stdout
    assert "gave 403 Permission 'tpu.nodes.delete' denied" in done.stderr
    (listed,) = [each for each in launch.json("stacks") if each["up"]]
    assert listed["guarded"] is False and failed(listed) == {("bucket", 0), ("self-delete", 0)}

    refused = launch("run", "--stack", stack, "-y", expect=2, env=NO_WAIT).stderr
    assert "--allow-unguarded" in refused and "at $12.88 an hour, until it is taken down" in refused
    assert cloud.google.nodes and not launch.results().exists()

    for binding in iam.bindings.values():
        binding.denials_left = 2
    done = launch("run", "--stack", stack)
    assert "for the hosts' right to write to the bucket and to end themselves" in done.stderr
    assert [each["guarded"] for each in launch.json("stacks") if each["up"]] == [True]
    assert not [key for key in cloud.storage.keys(listed["store"]) if "probe" in key]

    iam.revoke("podlaunchSelfDelete")
    again = ("resume", "r", "--step", "0", "-y")
    assert "UNGUARDED" in launch(*again, expect=2, env=NO_WAIT).stderr
    assert "UNGUARDED" in launch(*again, "--allow-unguarded").stderr


@heavy
@long
def test_hosts_that_a_refused_run_has_made_are_taken_down(stacks, launch, cloud):
    cloud.google.iam.binding_lag = 10**6
    said = launch("run", "--stack", "tpu-v4-8", "-y", "-d", expect=2, env=NO_WAIT).stderr
    assert "UNGUARDED" in said and "is down again" in said and stacks.is_empty()

    stacks.set("tpu-v4-8", idle_minutes=0)  # which says nothing about --down
    assert "UNGUARDED" in launch("run", "--stack", "tpu-v4-8", "-y", "--down", expect=2, env=NO_WAIT).stderr
    assert stacks.is_empty()


@heavy
@long
def test_a_watchdog_that_could_not_end_its_host_shows_in_status_doctor_and_stacks(stacks, launch, cloud):
    stack = "tpu-v4-8"
    assert "after 30 idle minutes" in stacks.up(stack).stdout
    assert "could not end" not in launch("status", "--stack", stack).stderr
    cloud.google.iam.revoke("podlaunchSelfDelete")
    cloud.start_watchdogs(idle_minutes=0.01)
    wait_for((cloud.live_hosts()[0].machine.root / "var/lib/podlaunch/watchdog-failure.json").exists)
    said = launch("status", "--stack", stack).stderr
    assert "could not end this host" in said and "403" in said
    checks = json.loads(launch("doctor", "--stack", stack, "--json", expect=1).stdout)["checks"]
    found = {check["name"]: check["status"] for check in checks}
    assert [found[name] for name in ("bucket", "self-delete", "watchdog")] == ["passed", "failed", "warning"]
    assert "up, UNGUARDED" in launch("stacks").stdout


@heavy
@long
def test_an_instance_needs_its_watchdog_a_shutdown_command_and_to_be_terminated_by_it(stacks, launch, cloud):
    stacks.set("g6", hosts=2)
    up = launch.json("up", "--stack", "g6", "-y")
    assert up["guarded"] is True and {check["name"] for check in up["guards"]} == {"bucket", "self-delete"}
    first, second = cloud.live_hosts()
    first.kill("watchdog.py")
    (second.machine.root / "sbin/shutdown").unlink()
    for template in cloud.amazon.templates.values():
        template["instanceInitiatedShutdownBehavior"] = "stop"
    terminal = Terminal(launch, "run", "--stack", "g6")
    terminal.expect(b"watch it yourself? [y/N]")
    terminal.type(b"y\n")
    terminal.expect(b"succeeded")
    assert terminal.process.wait() == 0
    said = json.dumps([each["guards"] for each in launch.json("stacks") if each["up"]])
    assert all(text in said for text in ("watchdog is not running", "no /sbin/shutdown", "would only stop i-"))


@heavy
@long
def test_a_run_that_fails_before_its_first_step_says_what_bills_and_offers_to_end_it(stacks, launch, cloud):
    launch.job("raise SystemExit(3)", limits={"max_restarts": 0})
    done = launch("run", "--stack", "g6", "-y", "--json", expect=1)
    assert json.loads(done.stdout)["left_billing"] and cloud.live_hosts()
    assert "at $0.81 an hour, until it has been idle for 30 minutes. `launch down --stack g6`" in done.stderr
    assert "still up" not in launch("resume", expect=1).stderr  # these hosts were there before
    stacks.down("g6")

    launch.job(setup="exit 7")
    terminal = Terminal(launch, "run", "--stack", "g6")
    for question in (b"an hour? [y/N]", b"down now? [y/N]"):
        terminal.expect(question)
        terminal.type(b"y\n")
    terminal.expect(b"the provider confirms")
    assert terminal.process.wait() == 1 and stacks.is_empty()
    status = launch.json("status")
    assert not status["left_billing"] and "7" in status["message"] and "still up" not in status["message"]
