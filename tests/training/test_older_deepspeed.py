"""Older releases of DeepSpeed, which are really installed: the engine starts them, and ZeRO resumes exactly."""

import json

import pytest

from support.older import MIDDLE, OLDEST
from support.training import losses, source_of
from support.waiting import wait_for

pytestmark = [pytest.mark.timeout(900), pytest.mark.heavy]
long = pytest.mark.long


@pytest.mark.parametrize(
    ("environment", "stage"),
    [
        pytest.param(OLDEST, 3, id="oldest-zero3"),
        pytest.param(OLDEST, 2, id="oldest-zero2", marks=long),
        pytest.param(MIDDLE, 3, id="middle-zero3", marks=long),
    ],
)
def test_a_trainer_script_survives_a_killed_rank_and_ends_as_an_unbroken_one(launch, environment, stage):
    launch.job(
        source_of("zero_trainer.py"),
        engine="deepspeed",
        environment=str(environment),
        env={"DS_ACCELERATOR": "cpu"},
        limits={"max_restarts": 1},
        args=["--local_rank={local_rank}", f"--stage={stage}"],
    )
    running = launch.spawn("run", "--json")
    wait_for(lambda: (launch.signals / "trained-1-0").exists() or running.poll() is not None, seconds=600)
    assert running.poll() is None, running.communicate()[1]
    unbroken = launch.heard("trained-1-0")
    launch.wait_for_commit(5)
    launch.allow("kill")
    output, errors = running.communicate()
    assert running.returncode == 0 and json.loads(output)["attempt"] == 2, errors
    assert "goes on without" not in errors

    after_checkpoint = {step: loss for step, loss in unbroken["losses"].items() if int(step) > 5}
    for rank in (0, 1):
        assert launch.heard(f"trained-2-{rank}") == {"losses": after_checkpoint, "weights": unbroken["weights"]}
    assert {str(step): loss for step, loss in losses(launch)} == unbroken["losses"]
    assert (launch.results() / "model/model.safetensors").exists()
