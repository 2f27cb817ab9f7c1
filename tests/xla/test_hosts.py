"""SPMD over two hosts, each a process of its own that computes for the whole stand-in pod."""

import json
import re
import subprocess

import pytest

from podlaunch import paths
from support.training import QUICK

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]
long = pytest.mark.long
LOG_PROGRAMS = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "xla_graph_executor=3"}


def test_no_host_exits_while_another_may_still_launch_a_program(launch, twin, pod):
    source = """
        import atexit, torch

        if WORKER == 1:
            atexit.register(lambda: tell("first host had finished", Path(os.environ["SIGNALS"], "finished").exists()))
            tell("returned")
            sys.exit(0)
        pause("returned")
        tell("finished", (torch.ones(8, 8, device="xla") @ torch.ones(8, 8, device="xla")).sum().item())
    """
    launch.job(source, engine="xla-spmd", environment=None, env=pod())
    launch("run")
    assert launch.heard("first host had finished") is True


@long
def test_all_hosts_launch_the_same_programs(launch, recipe, pod):
    recipe("xla-spmd", "gemma3", "lora", pod() | LOG_PROGRAMS, packing=True, optim="adafactor", max_steps=6)
    launch("run")
    first, second = (
        re.findall(r"Executing IR graph hash (\w+) .* done!", launch("logs", "--worker", worker).stdout)
        for worker in (0, 1)
    )
    assert len(first) > 20 and first == second


@long
def test_a_save_on_one_host_alone_is_named(launch, twin, pod):
    source = """
        import torch, transformers

        arguments = transformers.TrainingArguments(OUTPUT, report_to="none")
        trainer = transformers.Trainer(torch.nn.Linear(2, 2), arguments)
        if trainer.is_world_process_zero():
            trainer.save_model(OUTPUT / "model")
    """
    launch.job(source, engine="xla-spmd", environment=None, env=pod() | QUICK)
    assert "worker 0 is at a save, and worker 1 at the end of the job" in launch("run", expect=1).stderr


@long
def test_the_all_reduce_sums_over_every_device_of_a_pod(launch, twin, pod):
    """As `doctor` starts it on a TPU host."""
    request = {"library": "torch_xla", "kind": "tpu", "bytes": 2**20, "ranks": 4}
    env = launch.env | pod(devices=4) | {"LAUNCH_XLA_ENGINE": "xla-spmd", "LAUNCH_XLA_DEVICES": "4"}
    env |= {"LAUNCH_HOSTS": "127.0.0.1", "LOCAL_RANK": "0"}
    env["PYTHONPATH"] += f":{paths.payload().parent}"
    command = [twin.python, "-m", "podlaunch_payload.train.tasks.collective"]
    done = subprocess.run(command, input=json.dumps(request), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [rank["is_right"] for rank in json.loads(done.stdout)["ranks"]] == [True]


@long
def test_a_chips_memory_is_asked_of_the_runtime_and_a_failure_is_shown(twin):
    """The CPU device keeps no figures, so getting as far as its refusal is all that can be shown here."""
    program = """
import os, torch_xla
from podlaunch_payload.train import step_stats

torch_xla.device()
os.environ["PJRT_DEVICE"] = "TPU"
print(step_stats.peak_memory(), step_stats.peak_memory())
"""
    done = twin.on_xla("-c", program)
    assert done.stdout == "None None\n"
    assert len(re.findall("memory cannot be read: .*GetAllocatorStats", done.stderr)) == 1, done.stderr
