"""Helpers for the tests that train in the pinned environments."""

import json
import os
import shutil
import subprocess

from podlaunch import paths
from podlaunch_payload.helper import locks
from support.forking import UNSET_ON_A_LAPTOP
from support.project import SCRIPTS, Project

# Compiling is nearly all of a tiny model's time on XLA.
QUICK = {"XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"}
FAST_IMPORTS = SCRIPTS.parent / "fast_imports"
OWN_TEMPLATE = "{% for m in messages %}{{ m.content ~ (eos_token if m.role == 'assistant' else '=') }}{% endfor %}"
OWN_TOKENS = {"chat_template_path": "mine.jinja", "eos_token": "<s>"}


def source_of(*scripts):
    """Return the source of one job that runs these files of tests/support/scripts, with fast imports."""
    files = [FAST_IMPORTS / "sitecustomize.py", *(SCRIPTS / script for script in scripts)]
    return "\n".join(file.read_text() for file in files)


def make_models(folder, script, environment):
    """Run one of tests/support/scripts in a pinned environment, which is built if need be. Return the results."""
    return _run_as_one_job(folder, [script], environment)


def _run_as_one_job(folder, scripts, environment):
    launch = Project(folder, forks=True)
    use_one_host(launch)
    shutil.copy(SCRIPTS / "tiny_tokenizer.py", launch.folder)
    launch.job(source_of(*scripts), environment=environment)
    try:
        launch("run")
    finally:
        launch.close()
    return launch.results()


def python_of(environment, folder):
    """Return the Python of an environment, which a job in `folder` builds if need be."""
    launch = Project(folder, forks=True)
    use_one_host(launch)
    launch.job("tell('python', sys.executable)", environment=str(environment))
    try:
        launch("run")
    finally:
        launch.close()
    return launch.heard("python")


def shared_models(tmp_path_factory, environment):
    """Return the results folder with every tiny model. They are made once for all of a session's xdist workers."""
    session = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session = session.parent
    link = session / f"models-{environment}"
    with locks.holding(link.with_suffix(".lock")):
        if not link.exists():
            folder = tmp_path_factory.mktemp(environment)
            link.symlink_to(_run_as_one_job(folder, ["tiny_model.py", "tiny_decoders.py"], environment))
    return link.resolve()


def run_python(python, *arguments, env, cwd=None, expect=0):
    """Run a Python that can import the payload, without a launcher."""
    # The environments are installed without bytecode, so each process must keep what it compiles.
    inherited = {name: value for name, value in os.environ.items() if name not in UNSET_ON_A_LAPTOP}
    env = inherited | {"PYTHONPATH": f"{paths.payload().parent}:{FAST_IMPORTS}"} | env
    done = subprocess.run([python, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == expect, done.stderr
    return done


def use_one_host(launch):
    """Make the stack `local` a single host, which halves the cost of a test that needs no second rank."""
    launch.write("stacks/Pulumi.yaml", "name: one")
    launch.write("stacks/Pulumi.local.yaml", "config: {'podlaunch:kind': local, 'podlaunch:hosts': 1}")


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
    """Return the largest difference between two models' weights."""
    program = """
import glob, sys, safetensors.numpy
one, other = (safetensors.numpy.load_file(*glob.glob(f"{folder}/*.safetensors")) for folder in sys.argv[1:])
print(max(abs(one[name] - other[name]).max() for name in one))
"""
    largest = float(tiny.run("-c", program, one, other).stdout)
    print("largest difference:", largest)
    return largest
