import json
import shutil

import pytest

from support.models import GATED
from support.project import SCRIPTS
from support.sshd import free_port

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]
ACTS = ("train", "save", "kill", "resume", "compare", "export", "reload")


def rehearse(launch, *words, expect=0):
    checks = launch.json("rehearse", *words, expect=expect)["checks"]
    assert expect or {check["status"] for check in checks if check["name"] in ACTS} == {"passed"}, checks
    return {check["name"]: check for check in checks}


def without_weights(launch, tiny, config):
    shutil.copytree(tiny.model, launch.folder / "base", ignore=shutil.ignore_patterns("*.safetensors", "gener*"))
    (launch.folder / "base/config.json").write_text(json.dumps(config))
    rows = [{"prompt": f"What is {number}?", "completion": f"It is {number * 7}."} for number in range(300)]
    launch.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return ["--set", "train.model=base", "--set", "train.data={path: rows.jsonl, eval: 0.1}"]


@pytest.mark.long
def test_qlora_on_8b_is_rehearsed_from_its_config_alone(launch, tiny):
    config = GATED["meta-llama/Llama-3.1-8B-Instruct"] | {"vocab_size": 1024}
    checks = rehearse(launch, "--stack", "g4dn", *without_weights(launch, tiny, config))
    assert [checks[name]["status"] for name in ("fit", "secrets", "evaluate")] == ["passed", "warning", "passed"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("stack", "model"),
    [
        ("p4d", "meta-llama/Llama-3.1-70B-Instruct"),
        ("tpu-v4-32", "google/gemma-3-4b-pt"),
        ("tpu-v3-8", None),
        ("local", None),
    ],
)
def test_the_other_bundled_recipes_pass(launch, tiny, stack, model):
    changes = without_weights(launch, tiny, GATED[model] if model else {})
    rehearse(launch, "--stack", stack, *([] if stack == "local" else changes if model else changes[2:]))


@pytest.mark.long
def test_a_bad_lora_target_and_a_misspelt_argument_are_caught(launch, recipe):
    recipe(engine="torchrun", train={"lora": {"target_modules": ["q_proj", "v_prj"]}})
    checks = rehearse(launch, "--stack", "g6", expect=1)
    assert all("no layer 'v_prj'. Did you mean 'v_proj'" in checks[name]["detail"] for name in ("fit", "train"))
    recipe(learning_rat=1e-3)
    assert "Did you mean 'learning_rate'" in launch("rehearse", expect=2).stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "name"),
    [("", None), ("argument", "train"), ("save", "save"), ("evaluate", "evaluate"), ("state", "compare")],
)
def test_a_trainer_script_is_shrunk_and_its_faults_are_caught(launch, tiny, fault, name):
    without_weights(launch, tiny, GATED["meta-llama/Llama-3.1-70B-Instruct"] | {"vocab_size": 1024})
    shutil.copy(SCRIPTS / "faulty_trainer.py", launch.folder)
    launch.write_job({"script": "faulty_trainer.py", "engine": "torchrun", "args": ["base", fault]})
    checks = rehearse(launch, "--stack", "g6", expect=int(bool(fault)))
    assert [check["name"] for check in checks.values() if check["status"] == "failed"] == [name] * bool(fault)


@pytest.mark.long
def test_trls_own_script_finds_the_tokenizer_of_the_model_that_was_shrunk(launch, tiny):
    without_weights(launch, tiny, GATED["meta-llama/Llama-3.1-70B-Instruct"] | {"vocab_size": 1024})
    (launch.folder / "rows").mkdir()
    (launch.folder / "rows.jsonl").rename(launch.folder / "rows/train.jsonl")
    args = ["--model_name_or_path", "base", "--dataset_name", "rows", "--output_dir", "out", "--use_peft"]
    launch.write_job({"engine": "torchrun", "module": "trl.scripts.sft", "args": args})
    rehearse(launch, "--stack", "g6")


def test_the_doctor_times_an_all_reduce_with_torch(launch, tiny):
    offline = {"PIP_NO_INDEX": "1", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_TOKEN": ""}
    checks = launch.json("doctor", "--stack", "local", expect=1, env=offline)["checks"]
    assert {check["name"] for check in checks if check["status"] == "failed"} == {"Hub"}
    assert "over 2 devices in" in next(check["detail"] for check in checks if check["name"] == "device all-reduce")
