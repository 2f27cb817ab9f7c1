"""An earlier run's model goes from its stack's bucket to the hosts of another stack, and never to this machine."""

import shutil

import pytest

from support.chains import save_model, saved, write_reader

WEIGHTS = saved(workers=1)["pytorch_model-0.bin"].encode()


def reads_of_weights(cloud):
    return [line for line in cloud.storage.requests if " GET " in line and "pytorch_model" in line.partition("?")[0]]


@pytest.mark.heavy
@pytest.mark.parametrize("stack", ["g4dn", pytest.param("tpu-v4-8", marks=pytest.mark.long)])
def test_hosts_of_another_stack_or_cloud_fetch_the_weights_themselves(stacks, launch, cloud, stack):
    save_model(launch, "--stack", "g6", "-y", "--down")
    for copy in ("model", "store"):  # a small model is also copied here when its run ends
        shutil.rmtree(launch.results("first") / copy)
    cloud.storage.requests.clear()

    launch.write("rows.jsonl", '{"text": "some words"}\n')
    train = {"model": "run:first", "data": "rows.jsonl"}
    launch.write("train.yaml", f"train: {train}")
    assert launch.json("plan", "train.yaml", "--stack", stack)["parameters"] > 0
    write_reader(launch)
    launch("run", "--stack", stack, "--dry-run")
    assert not reads_of_weights(cloud)

    done = launch("run", "--stack", stack, "-y", "--down")
    assert launch.heard("second-1-0") == saved(workers=1)
    assert "the hosts get keys lent by this machine" in done.stderr
    # The host has the weights, and they were read once. So that one read was the host's.
    assert len(reads_of_weights(cloud)) == 1
    assert not any("pytorch_model" in line for line in cloud.storage.requests if " PUT " in line)
    here = [path for folder in (launch.folder, launch.home) for path in folder.rglob("*") if path.is_file()]
    assert not any(WEIGHTS in path.read_bytes() for path in here)

    asked = launch("down", "--stack", "g6", "--delete-bucket", expect=2).stderr
    assert "run second starts from the model of run first, and cannot be resumed without it" in asked
    stacks.down("g6", "--delete-bucket")
    refusal = launch("resume", "second", "--step", "0", "-y", expect=2).stderr
    assert "needs the model of run first" in refusal and stacks.is_empty()
