"""What `plan` says of a job that does not fit, and how it orders the stacks."""

import json
import re

import pytest

from podlaunch import api
from podlaunch.sizing import history
from support.models import LLAMA_8B, LLAMA_70B, write_job

GIB = 2**30
QWEN = {"vocab_size": 151936, "head_dim": 128, "tie_word_embeddings": False}
QWEN_32B = QWEN | {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600}
QWEN_32B |= {"num_hidden_layers": 64, "num_attention_heads": 64, "num_key_value_heads": 8}
QWEN_MOE = QWEN | {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}
QWEN_MOE |= {"num_experts_per_tok": 8, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
LONG = {"max_length": 8192, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
RANK_32 = {"lora": {"r": 32, "alpha": 64}}


def with_file(**config):
    return {"strategy": {"deepspeed": {"zero_optimization": {"stage": 2}, **config}}}


def test_the_table_shows_every_shortage_by_one_rule(launch):
    write_job(launch.folder, QWEN_32B, method="lora", train=RANK_32, **LONG)
    shortages = launch("plan").stdout.partition("DEVICE MEMORY")[2].splitlines()
    rows = {cells[0]: cells[1:4] for cells in (re.split(r"  +", line) for line in shortages)}
    assert rows["g4dn"] == ["short by 1.5 GiB", "short by 94.6 GiB", "short by 23.1 GiB"]
    assert rows["g6"] == ["enough", "short by 94.6 GiB", "enough"]


def test_a_roomy_stage_comes_before_a_faster_one_that_is_nearly_full(here):
    write_job(here, QWEN_32B, method="lora", train=RANK_32, **LONG)
    plan = api.plan(stack="p5")
    assert (plan.strategy.zero_stage, plan.strategy.offload_optimizer) == (3, "none")
    assert plan.memory.device.needed / GIB == pytest.approx(23.6, abs=0.1)


@pytest.mark.parametrize(("stack", "moves_to"), [("p4d", None), ("g6", "p4d")])
def test_plain_lora_comes_before_a_dearer_stack_for_a_mixture_of_experts(here, stack, moves_to):
    write_job(here, QWEN_MOE, method="qlora", train=RANK_32, **LONG)
    first, *_, last = api.plan(stack=stack).changes
    assert (first.stack, first.overrides, last.stack) == (moves_to, ["train.method=lora"], "p5")
    assert "experts are not quantized" in first.description


def test_time_counts_in_the_ranking(here, monkeypatch):
    monkeypatch.setattr("podlaunch_payload.helper.facts.memory", lambda: 256 * GIB)
    monkeypatch.setattr("podlaunch_payload.helper.files.free_bytes", lambda _: 1000 * GIB)
    write_job(here, LLAMA_8B, method="qlora", per_device_train_batch_size=1, num_train_epochs=1000)
    fitting = [plan for plan in api.compare() if plan.fits]
    assert fitting[-1].stack == "local"
    cheapest = min(fitting[:-1], key=lambda plan: plan.cost)
    assert fitting[0].cost > cheapest.cost and fitting[0].hours < cheapest.hours


def test_one_host_is_not_described_with_each(here):
    write_job(here, LLAMA_8B, method="lora")
    described = {stack: api.plan(stack=stack).hardware for stack in ("tpu-v4-8", "tpu-v4-32", "p4d")}
    assert described["tpu-v4-8"].endswith("1 host with 4 chips") and described["p4d"].endswith("NVMe")
    assert described["tpu-v4-32"].endswith("4 hosts with 4 chips each")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", 8_030_261_248),
        ("meta-llama/llama-3.1-8b", 8_030_261_248),
        ("meta-llama/Meta-Llama-3.1-70B-Instruct", 70_553_706_496),
    ],
)
def test_a_gated_model_is_known_by_its_other_names(here, monkeypatch, name, parameters):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write_job(here, LLAMA_8B, method="lora")
    assert api.plan(stack="p5", overrides=[f"train.model={name}"]).parameters == parameters


@pytest.mark.parametrize(
    ("stack", "config", "job", "expected"),
    [
        ("tpu-v4-8", QWEN_32B, LONG | {"method": "qlora"}, "tune with LoRA, and cut rows"),
        ("p4d", LLAMA_70B, LONG | {"optim": "adafactor"}, "use AdamW"),
        ("g6", LLAMA_70B, LONG | {"per_device_train_batch_size": 64}, "run it on stack"),
        (
            "g4dn",
            LLAMA_8B,
            {"method": "qlora", "max_length": 2048, "train": with_file()},
            "at a time on a device, with the same global batch$",
        ),
        ("p4d", LLAMA_8B, {"method": "lora", "train": with_file(train_batch_size=4096)}, "same global batch$"),
        ("p4d", LLAMA_8B, {"train": with_file(train_micro_batch_size_per_gpu=512)}, "in place of the DeepSpeed file"),
        ("g4dn", LLAMA_8B, {"method": "qlora", "train": with_file(bf16={"enabled": True})}, "compute in fp16"),
        ("tpu-v4-32", LLAMA_8B, {"train": with_file(train_micro_batch_size_per_gpu=1)}, "the stack's own engine"),
    ],
)
def test_every_piece_of_advice_makes_the_job_fit(here, stack, config, job, expected):
    write_job(here, config, rows=8, **job)
    plan = api.plan(stack=stack)
    assert plan.fits is False and re.search(expected, plan.changes[0].description)
    for change in plan.changes:
        assert api.plan(stack=change.stack or stack, overrides=change.overrides).fits, change


def test_advice_that_leaves_out_a_deepspeed_file_keeps_its_numbers(here):
    optimizer = {"type": "AdamW", "params": {"lr": 3e-6}}
    write_job(here, LLAMA_70B, train=with_file(train_batch_size=32, optimizer=optimizer), max_length=2048)
    (change, *_) = api.plan(stack="p4d").changes
    assert "train.args.learning_rate=3e-06" in change.overrides and "and its optimizer" in change.description
    assert api.plan(stack="p4d", overrides=change.overrides).global_batch == 32


def test_a_tight_fit_comes_with_a_change_that_gives_it_room(here):
    write_job(here, LLAMA_70B, train={"strategy": {"offload_optimizer": "nvme"}}, **LONG | {"max_length": 7168})
    plan = api.plan(stack="p4d")
    changed = api.plan(stack="p4d", overrides=plan.changes[0].overrides)
    assert (plan.tight, changed.fits, changed.tight) == (True, True, False)


@pytest.mark.parametrize(("stored_as", "method"), [("bitsandbytes", "full"), ("mxfp4", "qlora")])
def test_a_method_that_quantized_weights_rule_out_is_refused(here, stored_as, method):
    write_job(here, LLAMA_8B | {"quantization_config": {"quant_method": stored_as}}, method=method)
    with pytest.raises(api.InputError, match="Set `method: lora`"):
        api.dry_run(stack="p4d")
    assert api.dry_run(stack="p4d", overrides=["train.method=lora"]).engine == "deepspeed"


def test_a_run_is_measured_whatever_else_its_job_wrote(tmp_path):
    junk = ["[" * 2000, '{"peak_memory": Infinity}', '{"step_seconds": NaN}', '{"step_seconds": -1}']
    (tmp_path / "metrics").write_text("\n".join([json.dumps({"peak_memory": 5, "step_seconds": 2}), *junk]))
    assert history.measure(tmp_path / "metrics") == history.Measurement(5, 2, None)


@pytest.mark.parametrize("args", [{"auto_find_batch_size": True}, {"optim": "adamw_torch_8bit"}])
def test_no_strategy_is_chosen_that_an_argument_rules_out(here, args):
    write_job(here, LLAMA_70B, rows=8, **LONG | args)
    chosen = api.plan(stack="p4d-x2").strategy
    assert chosen.zero_stage < 3 if "auto_find_batch_size" in args else chosen.offload_optimizer == "none"
