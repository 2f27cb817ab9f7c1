import json
import platform
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.project import SCRIPTS
from support.training import QUICK, run_python, shared_models


@dataclass
class Twin:
    """The `xla-cpu` environment, and the tiny models that were made in it."""

    models: Path
    python: str

    def on_xla(self, *arguments, devices=1):
        env = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(devices), "TF_CPP_MIN_LOG_LEVEL": "2"}
        return run_python(self.python, *arguments, env=env)

    def without_xla(self, *arguments, cwd=None):
        """As on a machine that lacks it."""
        hidden = "import runpy, sys; sys.modules['torch_xla'] = None; sys.argv.pop(0);"
        start = "runpy.run_module" if str(arguments[0]).startswith("podlaunch") else "runpy.run_path"
        program = f"{hidden} {start}(sys.argv[0], run_name='__main__')"
        return run_python(self.python, "-c", program, *arguments, env={"USE_TORCH_XLA": "0"}, cwd=cwd)

    def loss_of(self, launch, model):
        """Over the tokens of the rows for evaluation, a row at a time."""
        rows = launch.json("data", "--set", "train.data.path=held.jsonl", "--show", "99")["shown"]
        asked = launch.write("rows.json", json.dumps(rows))
        return float(self.without_xla(SCRIPTS / "plain_loss.py", model, asked).stdout)


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("torch_xla is built for Linux on x86-64 alone")
    made = shared_models(tmp_path_factory, "xla-cpu") / "output"
    return Twin(made, (made / "python").read_text())


@pytest.fixture
def pod(launch):
    """Makes `local` a stand-in pod of two hosts. Returns the job's variables for that."""

    def make(chips=1, devices=2, **more):
        launch.write("stacks/Pulumi.yaml", "name: pod")
        launch.write("stacks/Pulumi.local.yaml", f"config: {{'podlaunch:kind': local, 'podlaunch:slots': {chips}}}")
        return {
            "PJRT_DEVICE": "TPU",
            "PYTHONPATH": str(SCRIPTS.parent / "clouds/pod"),
            "POD_DEVICES": str(devices),
            "POD_LINKS": str(launch.signals),
            "LIBTPU_LOCK_FILE": str(launch.root / "libtpu_lockfile"),
            **more,
        }

    return make


@pytest.fixture
def recipe(launch, twin):
    """Writes a job for the bundled payload, with rows of several lengths."""

    def write(engine, model, method, env, train=None, **args):
        def row(number):
            prompt, answer = f"What is {number}?", f"It is {number * 7}." + "!" * (number % 5)
            return {"text": f"{prompt} {answer}"} if method == "scratch" else {"prompt": prompt, "completion": answer}

        for name, numbers in (("data.jsonl", range(96)), ("held.jsonl", range(96, 103))):
            launch.write(name, "".join(json.dumps(row(number)) + "\n" for number in numbers))
        usual = {"max_steps": 9, "save_steps": 5, "logging_steps": 1, "learning_rate": 1e-2, "max_length": 64}
        train = (train or {}) | {
            "model": str(twin.models / model),
            "data": {"path": "data.jsonl", "eval": "held.jsonl"},
            "method": method,
            "args": usual | {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1} | args,
        }
        launch.write_job({"name": "r", "engine": engine, "env": env | QUICK, "train": train})

    return write
