"""Runs that a released podlaunch began finish under today's code. The release's code comes from git's history."""

import json
import subprocess
from pathlib import Path

import pytest

from support import chains
from support.counter import assert_as_if_unbroken
from support.waiting import require

ROOT = Path(__file__).parents[2]
RELEASE = "ad8f108"
PACKAGE_FOLDERS = ("launcher", "payload", "stacks")


@pytest.fixture(scope="module")
def release_variables(tmp_path_factory):
    """Return the variables with which `launch` is the release's."""
    folder = tmp_path_factory.mktemp("release")
    command = [require("git"), "archive", RELEASE, "environments", *PACKAGE_FOLDERS]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the project lacks commit {RELEASE}; `git fetch --unshallow` gets it")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": ":".join(str(folder / name) for name in PACKAGE_FOLDERS)}


@pytest.fixture
def paused_run(launch, release_variables):
    """Have the release start a run, which waits after step 3 with step 2 committed."""
    launch.job(env={"PLAN": json.dumps({"1:3": "pause"})})
    launch("run", "--detach", env=release_variables)
    for worker in (0, 1):
        launch.heard(f"at-1:3-{worker}")
    launch.wait_for_commit(2)
    # Only the release has this module, so the hosts really are running its payload.
    assert list(launch.home.glob("stacks/*/local/host-0/**/podlaunch_payload/agent/handin.py"))


@pytest.mark.heavy
def test_a_run_that_the_release_stopped_resumes(launch, release_variables, paused_run):
    launch("stop", env=release_variables)
    assert launch.json("resume", "r")["state"] == "succeeded"
    assert_as_if_unbroken(launch)


@pytest.mark.parametrize("controller", [pytest.param("still running", marks=pytest.mark.heavy), "gone"])
def test_a_run_that_the_release_left_running_finishes(launch, paused_run, controller):
    if controller == "gone":
        launch.kill("podlaunch.runs.controller")
    assert launch.json("status", "r")["state"] == "running"
    launch.allow("go-1:3")
    status = launch.json("attach", "r")
    assert (status["state"], status["attempt"]) == ("succeeded", 1)
    assert launch.steps()[-1] == 6
    assert_as_if_unbroken(launch)


@pytest.mark.heavy
@pytest.mark.long
def test_a_model_that_the_release_stored_can_be_chained(launch, release_variables):
    today, launch.env = launch.env, launch.env | release_variables
    launch.forks = False
    chains.save_model(launch)
    assert "origins" not in launch.json("status", "first")
    launch.env = today
    chains.write_reader(launch)
    launch("run")
    assert launch.heard("second-1-1") == chains.saved()
