"""What is settled and refused for a job of Axolotl or LLaMA-Factory before any host is touched."""

import json

import pytest

from podlaunch import api
from podlaunch.deploy import locks
from podlaunch.spec import environment

MODULES = {"axolotl": "axolotl.cli.train", "llamafactory": "llamafactory.launcher"}


def plan_of(here, family, stack="local", config="seed: 1", **job):
    (here / "config.yaml").write_text(config)
    fields = {"environment": family, "module": MODULES[family], "args": ["config.yaml"], **job}
    (here / "launch.yaml").write_text(json.dumps(fields))
    return api.dry_run(stack=stack)


@pytest.mark.parametrize(("stack", "device"), [("local", "cpu"), ("p4d-x2", "cuda")])
def test_the_family_means_torchrun_and_the_build_for_the_stack_without_telemetry(here, stack, device):
    plan = plan_of(here, "axolotl", stack)
    variables = plan.hosts[-1].env
    assert (plan.engine, variables["DS_ACCELERATOR"], variables["AXOLOTL_DO_NOT_TRACK"]) == ("torchrun", device, "1")


def test_a_tpu_is_refused(here):
    with pytest.raises(api.InputError, match=r"no pinned build for the TPUs of stack tpu-v4-32\. Use a stack of GPUs"):
        plan_of(here, "llamafactory", "tpu-v4-32")


@pytest.mark.parametrize("family", environment.TORCH_FAMILIES)
def test_the_build_for_gpus_adds_only_cudas_compiler(family):
    folders = environment.bundled_environments()
    cpu, cuda = (set(locks.parse((folders[f"{family}-{kind}"] / "lock.txt").read_text())) for kind in ("cpu", "cuda"))
    assert cpu < cuda and all(pin.name.startswith("nvidia-") for pin in cuda - cpu)
