"""DPO over SPMD, on real torch_xla with its CPU devices."""

import json
import shutil

import pytest

from podlaunch_payload.train.objectives.dpo import XLA_LOSSES
from support.preferences import figures, recipe_for
from support.project import SCRIPTS
from support.training import QUICK, weights

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]
COMPARED = ("loss", "grad_norm", "eval_loss", "rewards/margins", "rewards/chosen", "logps/rejected")
EVERY_LOSS = {"loss_type": list(XLA_LOSSES), "loss_weights": [1, 2, 3, 0.01, 0.5, 0.2, 0.7, 1.5, 2.5]}
LOGS_ACROSS_THE_SAVE = {"gradient_accumulation_steps": 2, "logging_steps": 2, "max_steps": 10, "eval_steps": 10}


@pytest.mark.parametrize(
    ("model", "method", "place", "args"),
    [
        ("llama", "lora", "one host", EVERY_LOSS | {"label_smoothing": 0.1, "activation_checkpointing": True}),
        pytest.param("qwen", "full", "two hosts", LOGS_ACROSS_THE_SAVE, marks=pytest.mark.long),
    ],
)
def test_it_equals_trl_stops_compiling_and_resumes_exactly(launch, twin, pod, model, method, place, args):
    # An epoch's last batch is half full, and so is the evaluation's. The longest rows are cut.
    args = {"max_steps": 9, "save_steps": 5, "eval_steps": 9, "max_length": 42, "learning_rate": 1e-3} | args
    train = recipe_for(launch.folder, twin.models / model, "turns", method, per_device_eval_batch_size=4, **args)
    launch.write("cases.json", json.dumps({"dpo": {"train": train, "trainers": ["trl"]}}))
    twin.without_xla(SCRIPTS / "preference_cases.py", "cases.json", cwd=launch.folder)
    expected = figures(json.loads((launch.folder / "logs.json").read_text())["dpo"]["trl"])

    train["args"] |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "bf16": False}
    env = pod() if place == "two hosts" else {"CPU_NUM_DEVICES": "2"}
    launch.write_job({"name": "r", "engine": "xla-spmd", "env": env | QUICK, "train": train})
    launch("run")
    found = figures(launch.metrics())
    keys = [key for key in expected if key[1] in COMPARED]
    print("largest difference:", max(abs(found[key] - expected[key]) for key in keys if key[1] == "loss"))
    assert {name for _, name in keys} == set(COMPARED)
    assert {key: found[key] for key in keys} == pytest.approx({key: expected[key] for key in keys}, rel=1e-4, abs=1e-4)
    counts = {step: found[step, "compilations"] for step, name in keys if name == "loss"}
    for steps in (range(3, 6), range(7, 11)):  # the first save compiles what it needs
        assert len({count for step, count in counts.items() if step in steps}) == 1, counts

    unbroken = weights(launch)
    shutil.rmtree(launch.results() / "model")
    launch("resume", "--step", "5", "-y")
    resumed = figures(launch.metrics())
    assert weights(launch) == unbroken and [resumed[key] for key in keys] == [found[key] for key in keys]
