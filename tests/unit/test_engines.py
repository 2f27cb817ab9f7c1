"""The table of engines, and that shared code needs nothing of an engine but its entry."""

import dataclasses
import typing

import pytest

from podlaunch import engines
from podlaunch.engines.base import Engine
from podlaunch.engines.placement import Launch
from podlaunch.engines.sharding import Sharding
from podlaunch.errors import InputError
from podlaunch.provision import stacks
from podlaunch.runs.submit import checking, plan_choices
from podlaunch.spec.job import EngineName, Job
from podlaunch.spec.jobfile import load_job
from support.models import LLAMA_8B, write_job

SMALL = LLAMA_8B | {"num_hidden_layers": 2}


class MadeUp(Engine):
    """Offers to replicate the model or to shard it, and selects the second through `train.args`."""

    name = "made-up"
    package = "torch"

    def launch(self, place):
        return Launch(["made-up-launcher", *place.rank_command], ranks=place.slots)

    def shardings(self, recipe, device_kind):
        sharded = Sharding("sliced", shards_weights=True, shards_checkpoints=True, fsdp="v2", args={"fsdp": True})
        return [Sharding("copied"), sharded]


@pytest.fixture
def check(here, monkeypatch):
    """Return a function that checks a job under the made-up engine, as `launch run` does before it touches a host."""
    monkeypatch.setitem(engines.ENGINES, MadeUp.name, MadeUp())

    def check(config, stack):
        write_job(here, config, rows=8, words=600, per_device_train_batch_size=1, max_length=512)
        job_file = load_job(here / "launch.yaml")
        job_file = dataclasses.replace(job_file, job=job_file.job.model_copy(update={"engine": MadeUp.name}))
        return checking.check_on(job_file, stacks.describe(stack), "r", here / "runs")

    return check


def test_the_schema_and_the_table_have_the_same_engines():
    assert set(typing.get_args(EngineName)) == set(engines.ENGINES)


@pytest.mark.parametrize("name", ["horovod", None])
def test_an_unknown_engine_is_an_error(name):
    with pytest.raises(InputError, match=r"there is no engine .* torchrun"):
        engines.find(name)


@pytest.mark.parametrize(
    ("fields", "environment", "packages", "expected"),
    [
        ({"script": "a.py"}, "own", {"torch", "deepspeed"}, "deepspeed"),
        ({"script": "a.py"}, "own", {"torch", "jax"}, "torchrun"),
        ({"script": "a.py"}, "own", {"torch", "torch-xla", "deepspeed"}, "xla-spawn"),
        ({"train": {"model": "m", "data": {"path": "d"}}}, "own", {"torch", "torch-xla"}, "xla-spmd"),
        ({"script": "a.py"}, "keras-tpu", {"torch", "jax"}, "jax"),
        ({"script": "a.sh"}, "own", {"torch", "deepspeed"}, "plain"),
        ({"script": "a.sh"}, "own", {"jax"}, "jax"),
        ({"script": "a.py"}, "own", set(), "plain"),
    ],
)
def test_the_default_engine_follows_from_the_environment(fields, environment, packages, expected):
    assert engines.default_for(Job(**fields), environment, packages).name == expected


def test_a_new_engine_is_launched_and_gets_its_fastest_sharding_that_fits(check):
    checked = check(SMALL, "p4d")
    assert (checked.job.environment, checked.plans[0].assignment.launcher[0]) == ("cuda", "made-up-launcher")
    assert (checked.sized.plan.fits, checked.sized.plan.strategy.description) == (True, "copied")
    assert "fsdp" not in checked.job.train.args


def test_a_new_engines_sharding_is_written_into_the_job_and_can_be_taken_out(check):
    sized = check(LLAMA_8B, "p4d").sized
    assert (sized.plan.fits, sized.plan.strategy.fsdp) == (True, "v2")
    assert sized.plan.passed_over[0].startswith("copied")
    assert sized.job.train.args["fsdp"] is True
    written = plan_choices.without_choices(sized.job, sized.settings)
    assert "fsdp" not in written.train.args
    assert plan_choices.open_choices(written, sized.settings) == sized.settings
    assert "fsdp" in sized.estimate.setting  # so that its speed is not taken for that of the other sharding


def test_a_new_engine_is_refused_on_an_accelerator_that_it_has_no_environment_for(check):
    with pytest.raises(InputError, match="made-up cannot use the TPUs"):
        check(SMALL, "tpu-v4-8")
