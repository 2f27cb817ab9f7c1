"""Rehearsals of scripts on Python alone. Those of Trainers are in tests/training/."""

import json
from types import SimpleNamespace

import pytest

from podlaunch import api
from podlaunch.rehearse import comparison, trial_hosts
from podlaunch_payload.helper import facts
from podlaunch_payload.train.patches import rehearsal
from support.rehearsed import SCRIPT

pytestmark = pytest.mark.usefixtures("own_hosts")  # a rehearsal must leave no local host running


def rehearse(launch, fault, *words, expect=0):
    launch.job(SCRIPT, env={"FAULT": fault}, checkpoints={"store": "s3://never-touched/runs"})
    checks = launch.json("rehearse", *words, expect=expect)["checks"]
    assert launch.json("status", "--all") == [] and not (launch.folder / "runs").exists()
    assert not list((launch.home / "rehearsals").iterdir()) and not launch.processes("podlaunch.localhosts")
    return {check["name"]: check for check in checks}


def test_a_sound_script_passes_and_the_stack_is_not_touched(launch):
    checks = rehearse(launch, "none", "--stack", "p4d-x2")
    assert [checks[name]["status"] for name in ("train", "save", "kill", "resume", "compare")] == ["passed"] * 5
    assert not list(launch.home.glob("stacks/*/p4d-x2/known.json"))


@pytest.mark.parametrize(
    ("fault", "name", "said"),
    [
        ("crashes at save", "save", "cannot pickle the optimizer"),
        pytest.param("drops state", "compare", "state.json in the last checkpoint", marks=pytest.mark.heavy),
        pytest.param("starts over", "resume", "it started over", marks=pytest.mark.heavy),
    ],
)
def test_a_planted_fault_is_caught(launch, fault, name, said):
    checks = rehearse(launch, fault, "--stack", "g6", expect=1)
    assert checks[name]["status"] == "failed" and said in checks[name]["detail"] and checks[name]["remedy"]
    assert (launch.home / "rehearsal-logs/worker-0.log").exists()


@pytest.mark.heavy
def test_a_script_that_never_saves_is_warned_of(launch):
    checks = rehearse(launch, "never saves", "--stack", "g6")
    assert (checks["save"]["status"], checks["resume"]["status"]) == ("warning", "skipped")


@pytest.mark.heavy
def test_an_adopted_host_stands_in_for_this_machine(launch, site):
    site.adopt_new(1)
    assert rehearse(launch, "none", "--stack", "g6", "--on", "site")["compare"]["status"] == "passed"
    assert "not an adopted stack" in launch("rehearse", "--on", "g6", expect=2).stderr


@pytest.mark.heavy
def test_a_killed_rehearsal_is_cleared_by_the_next(launch):
    launch.job("tell('up', 1); pause()")
    rehearsing = launch.spawn("rehearse", "--stack", "g6")
    launch.heard("up")
    rehearsing.kill()
    rehearsing.wait()
    assert "there is no run yet" in launch("status", expect=2).stderr
    rehearse(launch, "never saves", "--stack", "g6")


def test_on_a_mac_xla_asks_for_a_linux_host(here, monkeypatch):
    (here / "train.py").touch()
    (here / "launch.yaml").write_text("script: train.py")
    monkeypatch.setattr(facts, "platform_name", lambda: "darwin-arm64")
    with pytest.raises(api.RefusedError, match=r"XLA runs only on Linux.*--on"):
        api.rehearse(stack="tpu-v4-8")
    assert not list((here.parent / "state").glob(f"*/{trial_hosts.NAME}-*"))


def test_a_failure_on_the_hosts_leaves_a_report_without_secrets(launch):
    secrets = {"MY_LOGIN": "is listed/secret+1", "OTHER_API_KEY": "only-named-like-one"}
    leak = """
    import sys, urllib.parse
    print(os.environ["MY_LOGIN"], urllib.parse.quote(os.environ["MY_LOGIN"], safe=""), sys.argv, Path.home())
    print(urllib.parse.quote(os.environ["MY_LOGIN"]), urllib.parse.urlencode({"q": os.environ["MY_LOGIN"]}))
    print("only-named-like-one", os.environ["DB"], os.environ["DB_PASSWORD"])
    raise ValueError("the cause")
    """
    env = {"DB": "postgres://me:in-a-url@db/x", "DB_PASSWORD": "written-in-the-job"}
    launch.job(leak, secrets=["MY_LOGIN"], env=env, args=["--api-key", "after-a-flag"])
    found = launch.json("rehearse", "--on-hosts", "--report", "out/bug.json", expect=1, env=secrets)
    assert found["report_file"] == str(launch.folder / "out/bug.json") and found["is_up"]
    text = (launch.folder / "out/bug.json").read_text()
    report = json.loads(text)
    assert [check["name"] for check in report["checks"] if check["status"] == "failed"] == ["train"]
    assert "ValueError: the cause" in str(report["logs"]) and len(report["stack"]["hosts"]) == 2
    for secret in ("secret+1", "secret%2B1", "only-named-like-one", "in-a-url", "written-in-the-job", "after-a-flag"):
        assert secret not in text
    assert launch.json("status", "--all") == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--on-hosts", "--on", "lab"], "Give one of them"),
        (["--keep-up"], "--keep-up applies only with --on-hosts"),
        (["--report", "x.json"], "--report applies only with --on-hosts"),
        (["--on-hosts", "--report", "job.py/x.json"], "the report cannot be written"),
        (["--on-hosts", "--report", "launch.yaml"], "which is not an earlier report"),
        (["--on-hosts", "--down", "--keep-up"], "Give one of them"),
        (["--minutes", "nan"], "--minutes must be a number above 0"),
    ],
)
def test_flags_that_cannot_take_effect_are_refused(launch, words, said):
    launch.job("pass")
    assert said in launch("rehearse", *words, expect=2).stderr


@pytest.mark.parametrize(("loss", "status"), [(2.0, "passed"), (2.01, "warning"), (2.1, "failed"), (None, "failed")])
def test_on_accelerators_only_a_small_difference_is_let_pass(loss, status):
    unbroken, resumed = (comparison.Evidence([{"step": 3, "loss": each}], {}, {}) for each in (2.0, loss))
    assert comparison.compare_on_accelerators(unbroken, [resumed]).status == status
    assert comparison.compare(unbroken, [resumed]).status == ("passed" if loss == 2 else "failed")


def test_on_its_own_hosts_a_job_keeps_its_precision_and_optimizer(monkeypatch):
    def shortened():
        sizes = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
        given = {"eval_strategy": "no", "bf16": True, "optim": "paged_adamw_8bit", "push_to_hub": True, "max_steps": 99}
        rehearsal.shorten(arguments := SimpleNamespace(**given, **dict.fromkeys(sizes, 8)), has_global_batch=False)
        return arguments.bf16, arguments.optim, arguments.push_to_hub, arguments.max_steps

    assert shortened() == (False, "adamw_torch", False, 6)
    monkeypatch.setenv(rehearsal.ON_HOSTS_VARIABLE, "1")
    assert shortened() == (True, "paged_adamw_8bit", False, 6)
