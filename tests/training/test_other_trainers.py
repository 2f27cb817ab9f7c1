"""The examples of Axolotl and LLaMA-Factory on two hosts with separate folders, with tiny models."""

import json
import shutil
from pathlib import Path

import psutil
import pytest
from ruamel.yaml import YAML

from support.project import SCRIPTS
from support.training import losses, make_models, use_one_host
from support.waiting import wait_for

pytestmark = [pytest.mark.heavy, pytest.mark.long, pytest.mark.timeout(1800)]
EXAMPLES = Path(__file__).parents[2] / "examples"
UNREPEATABLE = ("time", "seconds", "per_second", "per_gpu", "peak_memory", "train_loss", "total_flos")
ACTS = ("train", "save", "kill", "resume", "compare", "export", "reload")
AUTO = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return make_models(tmp_path_factory.mktemp("chat"), "tiny_chat_models.py", "llamafactory") / "output"


def copy_example(launch, example, zero_stage=None, **changes):
    """Copy an example with changes to its config. None removes a key."""
    shutil.copytree(EXAMPLES / example, launch.folder, dirs_exist_ok=True)
    if zero_stage:
        zero = {"stage": zero_stage, "stage3_gather_16bit_weights_on_model_save": True}
        launch.write("zero.json", json.dumps(AUTO | {"zero_optimization": zero}))
        changes["deepspeed"] = "zero.json"
    job, config = (YAML(typ="safe").load(launch.folder / name) for name in ("launch.yaml", "config.yaml"))
    with (launch.folder / "config.yaml").open("w") as file:
        YAML().dump({key: value for key, value in (config | changes).items() if value is not None}, file)
    env = {"PYTHONPATH": str(SCRIPTS.parent / "held"), "HOLD": "-1", "SIGNALS": str(launch.signals)}
    env["NUMBA_DISABLE_JIT"] = "1"  # compiling Axolotl's packing takes longer than all the training
    launch.write_job(job | {"name": "r", "env": env})


def assert_recovers_exactly(launch, saved, held):
    """Kill a rank at the step `held`, and compare the restarted run with an unbroken one."""
    launch("run", "--name", "unbroken")
    launch("run", "-d", "--set", f"env.HOLD={held}", "--set", "limits.max_restarts=1")
    wait_for((launch.signals / "attempt-1").exists, "the held step", seconds=600)
    launch.wait_for_commit(saved)
    psutil.Process(launch.heard("attempt-1")["pid"]).kill()
    launch("attach")

    def logs(run):
        records = launch.metrics(run)
        return [{key: value for key, value in each.items() if not key.endswith(UNREPEATABLE)} for each in records]

    def weights(run):
        return {path.name: path.read_bytes() for path in (launch.results(run) / "model").glob("*.safetensors")}

    assert launch.progress()["attempts"][1]["resumed_step"] == saved
    assert losses(launch)[-1][0] > held and logs("r") == logs("unbroken")
    assert weights("r") and weights("r") == weights("unbroken")
    assert (launch.results() / "model/tokenizer.json").exists()
    assert not launch.events("warning", "unbroken")


def collected(launch):
    return {path.name for path in (launch.results("unbroken") / "output").rglob("*") if path.is_file()}


def test_axolotl_recovers_exactly_with_packing_in_its_second_epoch(launch, models):
    packing = {"sample_packing": True, "sequence_len": 384, "eval_sample_packing": False}
    schedule = {"saves_per_epoch": None, "save_steps": 2, "val_set_size": 2, "eval_steps": 2}
    copy_example(launch, "axolotl", base_model=str(models / "text"), **packing, **schedule)
    assert_recovers_exactly(launch, saved=6, held=7)
    # Neither the tokenized rows, nor the second host's copy of the adapter.
    assert collected(launch) == {"debug.log", "initial_config.json"}
    launch("generate", "r", "Hello", "--max-new-tokens", 2)
    launch("export", "r", "--to", "merged", "--merge")
    assert (launch.folder / "merged/model.safetensors").exists()


def test_axolotl_recovers_a_whole_model_under_zero_3(launch, models):
    whole = dict.fromkeys(("adapter", "lora_r", "lora_alpha", "lora_dropout", "lora_target_linear"))
    copy_example(launch, "axolotl", 3, base_model=str(models / "text"), num_epochs=1, **whole)
    assert_recovers_exactly(launch, saved=6, held=7)


def test_an_axolotl_config_for_gpus_is_rehearsed_on_cpus_and_publishes_nothing(launch, models):
    for_gpus = {"flash_attention": True, "attn_implementation": None, "bf16": True, "tf32": True}
    for_gpus |= {"plugins": ["axolotl.integrations.liger.LigerPlugin"], "liger_rms_norm": True}
    for_gpus |= {"optimizer": "paged_adamw_8bit", "gradient_accumulation_steps": 4, "sample_packing": True}
    for_gpus |= {"adapter": "qlora", "load_in_4bit": True, "loss_watchdog_threshold": 5.0, "loss_watchdog_patience": 1}
    publishing = {"hub_model_id": "nobody/nothing", "wandb_project": "nothing"}  # either would fail without a login
    copy_example(launch, "axolotl", base_model=str(models / "text"), **for_gpus, **publishing)
    checks = launch.json("rehearse", "--set", "env.HF_HUB_OFFLINE=1")["checks"]
    assert {check["status"] for check in checks if check["name"] in ACTS} == {"passed"}, checks


def test_llamafactory_is_rehearsed_with_a_whole_model_under_zero_2(launch, models):
    changes = {"finetuning_type": "full", "overwrite_output_dir": True, "bf16": True, "flash_attn": "fa2"}
    copy_example(launch, "llamafactory", 2, model_name_or_path=str(models / "text"), **changes)
    checks = launch.json("rehearse")["checks"]
    assert {check["status"] for check in checks if check["name"] in ACTS} == {"passed"}, checks


def test_a_reward_model_of_llamafactory_recovers_with_its_value_head(launch, models):
    use_one_host(launch)
    stage = {"stage": "rm", "num_train_epochs": 1}
    copy_example(launch, "llamafactory", model_name_or_path=str(models / "text"), **stage)
    pairs = [{"instruction": f"{number} + 1?", "chosen": str(number + 1), "rejected": "0"} for number in range(8)]
    launch.write("data/pairs.json", json.dumps(pairs))
    columns = {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}
    index = {"workshop": {"file_name": "pairs.json", "ranking": True, "columns": columns}}
    launch.write("data/dataset_info.json", json.dumps(index))
    assert_recovers_exactly(launch, saved=5, held=7)
    assert (launch.results() / "model/value_head.safetensors").exists()


def test_a_vision_model_recovers_exactly_and_keeps_its_processor(launch, models):
    copy_example(launch, "vision", model_name_or_path=str(models / "vision"), num_train_epochs=2)
    assert_recovers_exactly(launch, saved=10, held=12)
    assert (launch.results() / "model/processor_config.json").exists()
    launch("generate", "r", "Hello", "--max-new-tokens", 2)
    launch("export", "r", "--to", "merged", "--merge")
    assert {"model.safetensors", "processor_config.json"} <= {
        path.name for path in (launch.folder / "merged").iterdir()
    }
