import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.training import run_python, shared_models


@dataclass
class Tiny:
    model: Path
    wide: Path
    python: str

    def run(self, *arguments, cwd=None, expect=0):
        env = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
        return run_python(self.python, *arguments, cwd=cwd, expect=expect, env=env)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    made = shared_models(tmp_path_factory, "cpu")
    return Tiny(made / "model", made / "output/wide", (made / "output/python").read_text())


@pytest.fixture
def recipe(launch, tiny):
    """Writes a job for the bundled payload: 8 steps an epoch on two ranks, a save at step 5 and at the end."""

    def write(method="lora", engine="deepspeed", zero_stage=None, model=None, strategy=None, train=None, **args):
        rows = [{"prompt": f"What is {number}?", "completion": f"It is {number * 7}."} for number in range(36)]
        launch.write("data.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        train = (train or {}) | {
            "model": str(model or tiny.model),
            "data": {"path": "data.jsonl", "eval": 4},
            "method": method,
            "strategy": {"zero_stage": zero_stage} if zero_stage else strategy,
            "args": {"max_steps": 12, "save_steps": 5, "logging_steps": 1, "learning_rate": 3e-3}
            | {"per_device_train_batch_size": 2, **args},
        }
        launch.write_job({"name": "r", "engine": engine, "train": train})

    return write
