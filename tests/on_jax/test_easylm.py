"""The EasyLM example, in the checkout of Gemma-EasyLM that $GEMMA_EASYLM names. Its code is not in this repository."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from support.waiting import wait_for

pytestmark = [pytest.mark.heavy, pytest.mark.long, pytest.mark.timeout(1200)]
CHECKOUT = os.environ.get("GEMMA_EASYLM")
EXAMPLE = Path(__file__).parents[2] / "examples/easylm"
TOKENS_A_STEP = 16 * 32
# It trains until it is stopped, and also evaluates, which needs a function that JAX has removed.
ARGUMENTS = [
    *("--total_steps=1000000", "--save_model_freq=40", "--log_freq=20", "--eval_steps=1"),
    *("--eval_dataset.type=json", "--eval_dataset.text_processor.fields=text"),
    *(f"--eval_dataset.json_dataset.{key}" for key in ("path=rows.jsonl", "seq_length=32", "batch_size=16")),
]


def logged(log, name):
    return [float(value) for value in re.findall(rf"'{name}': (?:array\()?([-+.e\d]+)", log)]


@pytest.mark.skipif(not CHECKOUT, reason="GEMMA_EASYLM does not name a checkout of Gemma-EasyLM")
def test_its_own_trainer_goes_on_from_its_streaming_train_state(launch):
    shutil.copytree(Path(CHECKOUT) / "EasyLM", launch.folder / "EasyLM")
    subprocess.run([sys.executable, EXAMPLE / "tiny_gemma.py"], cwd=launch.folder, check=True)
    job = YAML(typ="safe").load(EXAMPLE / "launch.yaml")
    launch.write_job(job | {"name": "r", "args": job["args"] + ARGUMENTS, "env": {"WANDB_ERROR_REPORTING": "false"}})
    launch("run", "-d")
    wait_for(lambda: launch.events("checkpoint"), seconds=900)  # the environment may have to be installed
    [rank] = [each for each in launch.processes("gemma_train") if each.environ()["LAUNCH_WORKER"] == "1"]
    rank.kill()
    wait_for(lambda: list(launch.results().glob("store/attempt-2/step-*/worker-1.json")), seconds=600)
    launch("stop")

    for worker in (0, 1):
        first, second = (launch.results() / f"logs/worker-{worker}.log").read_text().split("podlaunch: attempt 2")
        start = int(re.search(r"Start training from step (\d+)", second)[1])
        assert start > 0 and start % 40 == 0
        assert logged(second, "dataset_total_tokens")[0] == (start + 1) * TOKENS_A_STEP
        assert logged(second, "eval_loss")[0] < logged(first, "eval_loss")[0] / 2
        print(start, *(list(zip(logged(log, "step"), logged(log, "loss"), strict=True)) for log in (first, second)))
