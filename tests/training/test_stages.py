"""Scripts that train several times, and the best checkpoint, on two hosts with separate disks."""

import json

import pytest

from support.project import SCRIPTS
from support.training import weights

pytestmark = [pytest.mark.timeout(1500), pytest.mark.heavy, pytest.mark.long]


def curve(launch, run="r"):
    keys = ("stage", "step", "run_step", "loss", "eval_loss", "learning_rate")
    return [tuple(map(record.get, keys)) for record in launch.metrics(run)]


def test_each_stage_resumes_from_its_own_checkpoint_and_ends_as_an_unbroken_run(launch, tiny):
    """The second stage is another process, and the third is its Trainer once more, in the same output_dir."""
    launch.write("stages.sh", 'set -e\npython job.py "$1" first\npython job.py "$1" second again\n')
    launch.job(
        (SCRIPTS / "staged_trainer.py").read_text(),
        engine="torchrun",
        environment=None,
        script="stages.sh",
        inputs={"base": str(tiny.model)},
        args=["{base}"],
        checkpoints={"keep": 1},
        limits={"max_restarts": 3},
    )
    assert "warning" not in launch("run", "--name", "unbroken").stderr.lower()
    for signal in launch.signals.glob("trained-*"):
        signal.unlink()
    plan = {1: ["first", 3], 2: ["second", 3], 3: ["again", 1]}
    assert launch.json("run", "--set", f"env.PLAN={json.dumps(plan)}")["attempt"] == 4
    assert curve(launch) == curve(launch, "unbroken") and weights(launch) == weights(launch, "unbroken")
    assert not list(launch.signals.glob("trained-[34]-first-*")) and not list(launch.signals.glob("trained-4-second-*"))
    listed = [(each["step"], each["stage"], each["stage_step"], each["best"]) for each in launch.json("checkpoints")]
    assert listed == [(2, 1, 2, True), (6, 1, 6, False), (12, 2, 6, False), (18, 3, 6, False)]
    assert not list((launch.results() / "output").rglob("checkpoint-*"))
    assert "Loss, stage 3" in (launch.results() / "report.html").read_text()
    launch("export", "--step", "12", "--to", "second")
    assert (launch.folder / "second/model.safetensors").exists()


def test_the_recipes_best_checkpoint_outlasts_keep_and_a_resume(launch, recipe):
    recipe(
        "full",
        "torchrun",
        max_steps=8,
        save_steps=2,
        eval_steps=2,
        metric_for_best_model="loss",
        greater_is_better=True,
    )
    launch("run", "--set", "checkpoints.keep=2")
    launch("resume", "--step", "6", "-y", "--set", "train.args.max_steps=10")
    highest = max((each for each in launch.metrics() if "eval_loss" in each), key=lambda each: each["eval_loss"])
    assert highest["step"] == 2
    assert [(each["step"], each["best"]) for each in launch.json("checkpoints")] == [(2, True), (8, False), (10, False)]
