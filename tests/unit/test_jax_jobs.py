"""What is settled and refused for a JAX job before any host is touched."""

import json
import re

import pytest

from podlaunch import api
from podlaunch.spec import environment
from support.models import GEMMA, LLAMA_8B, write_job


def plan_of(here, stack, **job):
    (here / "job.py").touch()
    (here / "launch.yaml").write_text(json.dumps({"script": "job.py", **job}))
    return api.dry_run(stack=stack)


@pytest.mark.parametrize(
    ("stack", "platforms", "devices"), [("local", "cpu", 2), ("tpu-v4-32", "tpu,cpu", 16), ("p4d-x2", "cuda,cpu", 16)]
)
def test_a_familys_name_means_the_build_for_the_stack(here, stack, platforms, devices):
    plan = plan_of(here, stack, environment="keras")
    assert plan.engine == "jax" and len({host.env["LAUNCH_JAX_COORDINATOR"] for host in plan.hosts}) == 1
    assert (plan.hosts[-1].env["JAX_PLATFORMS"], plan.hosts[-1].env["LAUNCH_JAX_DEVICES"]) == (platforms, str(devices))


def test_a_build_that_the_stack_cannot_use_is_refused(here):
    with pytest.raises(api.InputError, match="Say `environment: keras`"):
        plan_of(here, "local", environment="keras-tpu")
    with pytest.raises(api.InputError, match="no pinned build for the GPUs"):
        plan_of(here, "g6", environment="gemma")


@pytest.mark.parametrize("family", environment.JAX_FAMILIES)
def test_twins_share_every_version(family):
    cpu, tpu = (
        set(
            re.findall(
                r"(?m)^\S+==\S+", (environment.bundled_environments()[f"{family}-{kind}"] / "lock.txt").read_text()
            )
        )
        for kind in ("cpu", "tpu")
    )
    assert cpu < tpu and any(pin.startswith("libtpu==") for pin in tpu - cpu)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"method": "full"}, "tunes with LoRA"),
        ({"packing": True}, "train.args.packing: Keras has no such setting"),
        ({"lr_scheduler_type": "polynomial"}, "train.args.lr_scheduler_type"),
        ({"train": {"lora": {"target_modules": ["q_prj"]}}}, "Did you mean 'q_proj'"),
        ({"train": {"lora": {"dropout": 0.2}}}, "has no dropout"),
        ({"config": LLAMA_8B}, "trains Gemma 3, and this is llama"),
    ],
)
def test_what_the_keras_trainer_cannot_do_is_refused(here, changes, said):
    write_job(here, **{"config": GEMMA, "method": "lora", "words": 9, "job": {"engine": "jax"}} | changes)
    with pytest.raises(api.InputError, match=said):
        api.dry_run(stack="tpu-v4-32")
