"""`init --from` converts a SkyPilot task into a job and a stack."""

import json

import pytest

from podlaunch import api
from podlaunch.spec.jobfile import load_job
from podlaunch.spec.stack import read_config

TASK = """
name: My Tune
num_nodes: 2
workdir: .
resources: {infra: aws/us-west-2, accelerators: "A100:8", use_spot: true, ports: 6006}
envs: {SIZE: 007, HF_TOKEN: null, WANDB_API_KEY: abcdef, EMPTY: "", ROWS: /data/a}
file_mounts:
  /data: ./rows
  /checkpoints: {name: mine, mode: MOUNT}
service: {replicas: 2}
setup: |
  conda create -n tune python=3.11 -y
  pip install -U six
  echo ready > ready
run: |
  first=$(echo "$SKYPILOT_NODE_IPS" | head -n1)
  conda activate tune && python -c 'import six'
  echo "$SKYPILOT_NODE_RANK/$SKYPILOT_NUM_NODES $first $SIZE" $(cat /data/a "$ROWS" ready) /database
  echo $SKYPILOT_CLUSTER_INFO
"""


def test_a_task_becomes_a_job_that_runs_and_what_is_left_out_is_named(launch):
    launch.write("task.yaml", TASK)
    launch.write("rows/a", "row\n")
    made = launch.json("init", "--from", "task.yaml")
    for part in ("service", "resources.ports", "/checkpoints", "conda create", "SKYPILOT_CLUSTER_INFO", "HF_TOKEN"):
        assert any(part in note for note in made["notes"]), part
    config = read_config(launch.folder / f"stacks/Pulumi.{made['stack']}.yaml")
    assert (config.type, config.hosts, config.region, config.capacity) == ("p4d.24xlarge", 2, "us-west-2", "spot")
    assert "abcdef" not in (launch.folder / "launch.yaml").read_text()
    for _ in range(2):  # what `setup` writes is there in a later run too
        shown = launch("run", env={"HF_TOKEN": "made-up-1", "WANDB_API_KEY": "made-up-2"}).stdout
        assert "[1] 1/2 127.0.0.1 007 row row ready /database" in shown
    launch.write("bad.yaml", "{run: a, envs: [HF_TOKEN=hush]}")
    assert "hush" not in launch("init", "--from", "bad.yaml", expect=2).stderr
    assert "never overwritten" in launch("init", "--from", "task.yaml", expect=2).stderr


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"accelerators": "tpu-v4-32", "zone": "us-central2-b"}, "v4-32"),
        ({"accelerators": "tpu-v5litepod-16", "infra": "gcp"}, "v5litepod-16"),
        ({"accelerators": {"A100-80GB": 8}}, "p4de.24xlarge"),
        ({"accelerators": ["L4:1", "T4:1"], "memory": "32+"}, "g6.2xlarge"),
        ({"any_of": [{"infra": "lambda/us-east-1", "accelerators": "h100:8"}]}, "p5.48xlarge"),
        ({"instance_type": "g5.xlarge", "autostop": {"idle_minutes": 1}}, "g5.xlarge"),
        ({"accelerators": "V100:4"}, None),
        ({"accelerators": "tpu-v4-33"}, None),
        ({"accelerators": "T4", "region": "nowhere"}, None),
        ({}, None),
    ],
)
def test_resources_become_the_cheapest_stack_that_has_them(here, resources, expected):
    (here / "task.yaml").write_text(json.dumps({"resources": resources, "run": "true"}))
    made = api.init_from("task.yaml")
    assert (made.stack and read_config(here / f"stacks/Pulumi.{made.stack}.yaml").type) == expected
    assert expected or "No stack is written" in made.notes[-1]


def test_installs_become_the_environment_only_where_the_line_is_understood(here):
    setup = [
        "sudo apt-get update && sudo apt-get install -y ffmpeg",
        "uv pip install -r needs.txt",
        "pip install 'torch>=2.1' \\\n  trl",
        "pip install flash-attn --no-build-isolation",
        "pip install mamba-ssm kernels-of-mine --no-build-isolation",
    ]
    (here / "needs.txt").touch()
    (here / "task.yaml").write_text(json.dumps({"setup": "\n".join(setup), "run": "true"}))
    notes, job = api.init_from("task.yaml").notes, load_job(here / "launch.yaml").job
    assert (job.apt, job.environment) == (["ffmpeg"], str(here / "needs.txt"))
    assert job.requirements == ["torch>=2.1", "trl", "flash-attn"]
    assert f"(\n{setup[-1]}\n)" in (here / "launch-run.sh").read_text() and "kernels-of-mine" in notes[0]
