"""The README's two cloud runs, from the real Pulumi engine to a model that loads."""

import json

import pytest

from support.waiting import wait_for

pytestmark = [pytest.mark.heavy, pytest.mark.lifelike, pytest.mark.timeout(2400)]
LAUNCHER = [pytest.param(True, id="killed"), pytest.param(False, id="watching", marks=pytest.mark.long)]


def run(launch, cloud, words, is_killed):
    """Runs with --down. A launcher that is killed does not come back until the hosts have ended themselves."""
    if not is_killed:
        return launch("run", *words, "-y", "--down").stderr
    launch("run", *words, "-y", "--down", "--detach")

    def state():
        return json.loads((launch.home / "runs/r/progress.json").read_text())["state"]

    wait_for(lambda: state() in ("running", "failed"), "the job to start", seconds=1200)
    assert state() == "running", launch("attach", expect=None).stderr
    launch.kill("podlaunch.runs.controller")
    launch.kill("podlaunch.ssh.pool")
    cloud.hasten_watchdogs(grace=60)
    wait_for(lambda: not cloud.google.nodes and not cloud.amazon.running(), "the hosts to end", seconds=1200)
    return launch("attach").stderr


def environment_on(host, name):
    (packages,) = host.disk.glob(f"{host.image.scratch[1:]}/*/cache/environments/{name}-*/lib/python*/site-packages")
    return packages


@pytest.mark.parametrize("is_killed", LAUNCHER)
def test_gemma3_lora_on_a_v4_32(stacks, launch, cloud, models, in_miniature, tpu_environment, is_killed):
    flags = in_miniature("gemma3", tpu_environment, save_steps=2, per_device_train_batch_size=1)
    said = run(launch, cloud, ["gemma3-lora", "--stack", "tpu-v4-32", *flags], is_killed)

    assert "the provider confirms that its hosts are gone" in said and stacks.is_empty()
    assert len(cloud.hosts) == 4 and launch.steps() == [2, 3]
    assert "/computeMetadata/v1/instance/attributes/tpu-env" in cloud.metadata_requests
    for host in cloud.hosts:
        libpython = environment_on(host, "tpu") / "torch_xla/lib/libpython3.11.so.1.0"
        assert "/cache/python/cpython-3.11" in str(libpython.readlink())
    assert 0 < models.distance("gemma3", launch.results() / "model") < 10


@pytest.mark.long
@pytest.mark.parametrize("is_killed", LAUNCHER)
def test_llama_70b_full_on_a_spot_p4d_x2(stacks, launch, cloud, models, in_miniature, cuda_on_processors, is_killed):
    stacks.set("p4d-x2", capacity="spot")
    changes = (cuda_on_processors, "train.strategy={zero_stage: 3}")
    flags = in_miniature("llama", *changes, max_steps=2, gradient_accumulation_steps=1)
    said = run(launch, cloud, ["llama-70b-full", "--stack", "p4d-x2", *flags], is_killed)

    assert "the provider confirms that its hosts are gone" in said and stacks.is_empty()
    assert [environment_on(host, "cuda").parent.name for host in cloud.hosts] == ["python3.12"] * 2
    assert 0 < models.distance("llama", launch.results() / "model") < 10
