import json
import os
import shutil
import subprocess

from podlaunch import paths
from support.project import SCRIPTS, Project

# Compiling is nearly all of a tiny model's time on XLA.
QUICK = {"XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"}
OWN_TEMPLATE = "{% for m in messages %}{{ m.content ~ (eos_token if m.role == 'assistant' else '=') }}{% endfor %}"
OWN_TOKENS = {"chat_template_path": "mine.jinja", "eos_token": "<s>"}


def make_models(folder, script, environment):
    """Runs a script in a pinned environment, which is built on the way. Returns the run's results."""
    launch = Project(folder)
    launch.write("stacks/Pulumi.yaml", "name: tiny")
    launch.write("stacks/Pulumi.local.yaml", "config: {'podlaunch:kind': local, 'podlaunch:hosts': 1}")
    shutil.copy(SCRIPTS / "tiny_tokenizer.py", launch.folder)
    launch.job((SCRIPTS / script).read_text(), environment=environment)
    try:
        launch("run")
    finally:
        launch.close()
    return launch.results()


def run_python(python, *arguments, env, cwd=None, expect=0):
    """With the payload and without a launcher."""
    env = os.environ | {"PYTHONPATH": str(paths.payload().parent)} | env
    done = subprocess.run([python, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == expect, done.stderr
    return done


def weights(launch, run="r"):
    (file,) = (launch.results(run) / "model").glob("*.safetensors")
    return file.read_bytes()


def losses(launch, run="r"):
    return [(record["step"], record["loss"]) for record in launch.metrics(run) if "loss" in record]


def assert_generates_as_trained(folder):
    """Checks that a whole model, trained with `OWN_TOKENS`, was saved with that template and end token."""
    saved = {path.stem: json.loads(path.read_text()) for path in folder.glob("*config.json")}
    assert (folder / "chat_template.jinja").read_text() == OWN_TEMPLATE
    assert saved["tokenizer_config"]["eos_token"] == "<s>"
    assert sorted(saved["generation_config"]["eos_token_id"]) == [0, 1]
    assert saved["config"]["use_cache"] is True


def differences(tiny, one, other):
    """The largest between two models' weights."""
    program = """
import glob, sys, safetensors.numpy
one, other = (safetensors.numpy.load_file(*glob.glob(f"{folder}/*.safetensors")) for folder in sys.argv[1:])
print(max(abs(one[name] - other[name]).max() for name in one))
"""
    largest = float(tiny.run("-c", program, one, other).stdout)
    print("largest difference:", largest)
    return largest
