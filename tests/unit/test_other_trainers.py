"""What is settled and refused for a job of Axolotl or LLaMA-Factory before any host is touched."""

import json
from types import SimpleNamespace

import pytest

from podlaunch import api
from podlaunch.deploy import locks
from podlaunch.spec import environment
from podlaunch_payload.train import rescaling
from podlaunch_payload.train.patches import axolotl

MODULES = {"axolotl": "axolotl.cli.train", "llamafactory": "llamafactory.launcher"}
SHARDED = "fsdp_config: {final_state_dict_type: SHARDED_STATE_DICT}"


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


@pytest.fixture
def project(here):
    (here / "data").mkdir()
    index = {"mine": {"file_name": "rows.jsonl"}, "lost": {"file_name": "gone.json"}, "hub": {"hf_hub_url": "a/b"}}
    (here / "data/dataset_info.json").write_text(json.dumps(index))
    for name in ("data/rows.jsonl", "secret.jsonl"):
        (here / name).write_text("{}\n")
    (here / ".launchignore").write_text("secret.jsonl\n")
    return here


@pytest.mark.parametrize(
    ("family", "config", "job", "said"),
    [
        ("axolotl", "seed: 1", {"args": ["confg.yaml"]}, "args.*does not exist. Did you mean 'config.yaml'"),
        ("axolotl", "seed: [1", {}, "config.yaml:1 cannot be read: expected"),
        ("axolotl", "- seed", {}, "does not hold a mapping"),
        ("axolotl", "deepspeed: deepspeed_configs/zero2.json", {}, "deepspeed: .*zero2.json does not exist"),
        ("axolotl", "datasets: [{path: data/row.jsonl}]", {}, "datasets: .*Did you mean 'rows.jsonl'"),
        ("axolotl", "test_datasets: [{path: secret.jsonl}]", {}, "Add `!secret.jsonl` to .launchignore"),
        ("axolotl", "base_model: ../model", {}, "base_model: only .* is sent to the hosts"),
        ("axolotl", "output_dir: /bucket/out", {"stack": "p4d"}, "hosts have no /bucket/out.* --output_dir=PATH in"),
        ("axolotl", "wandb_project: p", {}, "wandb_project: needs a login.*WANDB_API_KEY"),
        ("axolotl", "hub_model_id: me/m", {}, "hub_model_id: needs a login.*HF_TOKEN"),
        ("axolotl", SHARDED, {"stack": "p4d-x2"}, "config.yaml: fsdp_config.final_state_dict_type: .*share none"),
        ("llamafactory", "dataset: mine, mnie", {}, "does not describe the dataset 'mnie'"),
        ("llamafactory", "eval_dataset: lost", {}, "eval_dataset: .*gone.json does not exist"),
        ("llamafactory", "{dataset: mine, dataset_dir: d}", {}, "dataset: .*d/dataset_info.json does not exist"),
        ("llamafactory", "report_to: wandb", {}, "report_to: needs a login"),
    ],
)
def test_a_config_that_would_fail_on_the_hosts_is_refused(project, family, config, job, said):
    with pytest.raises(api.InputError, match=said):
        plan_of(project, family, config=config, **job)


@pytest.mark.parametrize(
    ("family", "config", "job"),
    [
        ("axolotl", "{base_model: gpt2, datasets: [{path: ./data}, {path: org/rows.json}, {path: json}]}", {}),
        ("axolotl", "datasets: [{path: /mnt/rows.jsonl}, {path: 's3://b/rows.jsonl'}]\ndeepspeed:\ndeepspeed:", {}),
        ("axolotl", "deepspeed: zero2.json", {"setup": "axolotl fetch deepspeed_configs"}),
        ("axolotl", "base_model: ./gone", {"args": ["config.yaml", "--base-model", "gpt2"]}),
        ("axolotl", "output_dir: /mnt/out", {}),
        ("axolotl", SHARDED, {"stack": "p4d"}),
        ("axolotl", "output_dir: /mnt/out", {"stack": "p4d", "args": ["config.yaml", "--output_dir=out"]}),
        ("axolotl", "{wandb_project: p, wandb_mode: offline}", {}),
        ("llamafactory", "report_to: wandb", {"env": {"WANDB_MODE": "offline"}}),
        ("llamafactory", "dataset: mine, hub", {}),
        ("llamafactory", "{dataset: org/rows, dataset_dir: ONLINE}", {}),
        ("llamafactory", "dataset: big", {"args": ["config.yaml", "dataset_dir={big}"], "inputs": {"big": "data"}}),
    ],
)
def test_a_config_that_may_work_is_not_refused(project, family, config, job):
    assert plan_of(project, family, config=config, **job).engine == "torchrun"


class AxolotlConfig(dict):
    """Like Axolotl's own class, this has its keys as attributes, and gives None for a missing one."""

    __getattr__, __setattr__ = dict.get, dict.__setitem__


@pytest.mark.parametrize("batch", [{"gradient_accumulation_steps": 3}, {"batch_size": 6}])
def test_axolotl_counts_its_steps_from_the_same_global_batch_on_fewer_ranks(monkeypatch, batch):
    monkeypatch.setenv(rescaling.FIRST_RANKS_VARIABLE, "4")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    module = SimpleNamespace(prepare_plugins=lambda _: None, normalize_config=lambda _: None)
    axolotl.patch_config(module)
    config = AxolotlConfig(micro_batch_size=2, **batch)
    for _ in range(2):  # the second must change nothing
        module.prepare_plugins(config)
        assert config == {"micro_batch_size": 2, "gradient_accumulation_steps": 6}
