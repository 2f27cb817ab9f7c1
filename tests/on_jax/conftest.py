import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.project import SCRIPTS
from support.training import run_python, shared_models


@dataclass
class Reference:
    """Tiny models that transformers made, and torch to check the results with."""

    models: Path
    python: str

    def run(self, *arguments):
        return run_python(self.python, *arguments, env={}).stdout

    def loss_of(self, launch, model):
        rows = launch.json("data", "--set", "train.data.path=held.jsonl", "--show", "99")["shown"]
        return float(self.run(SCRIPTS / "plain_loss.py", model, launch.write("rows.json", json.dumps(rows))))


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    made = shared_models(tmp_path_factory, "cpu") / "output"
    return Reference(made, (made / "python").read_text())


@pytest.fixture
def stacks(launch):
    """`local` is two hosts of two devices, and `one` a single device."""
    launch.write("stacks/Pulumi.yaml", "name: jax")
    for name, size in (("local", 2), ("one", 1)):
        config = {"podlaunch:kind": "local", "podlaunch:hosts": size, "podlaunch:slots": size}
        launch.write(f"stacks/Pulumi.{name}.yaml", json.dumps({"config": config}))
