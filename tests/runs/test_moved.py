"""A run's results stay whole, and true to its state, when the project folder moves or the run is redone."""

import json
import shutil

import pytest

from support.counter import assert_as_if_unbroken
from support.waiting import wait_for

PLAN = json.dumps({"1:3": "pause", "1:5": "crash"})


def paused_after_a_commit(launch):
    launch.write("corpus/a", "text")
    launch.job(env={"PLAN": PLAN}, limits={"max_restarts": 1}, inputs={"corpus": "corpus"})
    launch("run", "-d")
    launch.wait_for_commit(2)
    assert launch.steps() == [2]
    return launch.folder


def test_a_live_run_follows_its_renamed_project_folder_through_a_restart_and_is_removed_there(launch):
    old = paused_after_a_commit(launch)
    launch.folder = old.rename(launch.root / "renamed")
    launch.allow("go-1:3")
    wait_for((launch.results() / "checkpoints/checkpoint-4").exists)  # with no command to tell the controller
    launch.allow("go-1:5")
    assert "resumed at 4" in launch("attach").stdout
    assert_as_if_unbroken(launch)
    assert not old.exists()

    results = launch.folder.rename(launch.root / "renamed again") / "runs/r"
    launch.folder = launch.signals
    assert launch("rm", "r", "-y").stdout == "Run r is deleted.\n" and not results.exists()


@pytest.mark.heavy
@pytest.mark.long
def test_a_run_whose_store_cannot_be_found_does_not_start_over(launch):
    launch.job(env={"PLAN": json.dumps({"1:3": "crash", "2:3": "crash"})}, limits={"max_restarts": 3})
    launch("run", "-d")
    launch.wait_for_commit(2)
    launch.kill("podlaunch.runs.controller")
    for worker in (0, 1):  # so that the store has the only copy
        shutil.rmtree(launch.attempt_folder(worker))
    (launch.root / "far").mkdir()
    moved, launch.folder = launch.folder.rename(launch.root / "far/away"), launch.signals
    assert "does not start over" in launch("attach", "r", expect=None).stderr
    assert "project folder was moved" in launch("rm", "r", "-y", expect=2).stderr

    launch.folder = moved
    assert "resumed at 2" in launch("resume", "r").stdout
    assert not (launch.root / "my project").exists()


@pytest.mark.heavy
def test_a_failed_redo_has_no_model_and_keeps_the_earlier_one(launch):
    launch.job(
        """
        assert ATTEMPT == 1
        (OUTPUT / "model").mkdir()
        header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
        (OUTPUT / "model/model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\\0\\0\\x80?")
        (OUTPUT / "checkpoint-1").mkdir()
        (OUTPUT / "checkpoint-1/state").touch()
        (OUTPUT / "checkpoint-1/.done").touch()
        """
    )
    launch("run")
    weights = (launch.results() / "model/model.safetensors").read_bytes()
    assert launch.json("resume", "--step", "1", expect=1)["state"] == "failed"
    for _ in ("as it was left", "as it is laid out again"):
        assert not (launch.results() / "model").exists()
        assert (launch.results() / "model-attempt-1/model.safetensors").read_bytes() == weights
        launch("collect")
    assert "model-attempt-1" in launch("generate", "r", "hello", expect=2).stderr
