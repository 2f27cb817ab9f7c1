import itertools
import json

import pytest

from podlaunch.engines.deepspeed import DeepSpeed, zero
from podlaunch.sizing import adapters, state_bytes
from podlaunch.sizing.counting import shape_of
from podlaunch.sizing.data_size import DataSize
from podlaunch.sizing.decoders import FAMILIES
from podlaunch.sizing.host_specs import HostSpecs
from podlaunch.sizing.workload import Workload
from podlaunch.spec.cluster import HostCapacity
from podlaunch_payload.train.recipe import Recipe
from support.models import GEMMA, GPT2_2B, LLAMA_8B, LLAMA_70B
from support.project import SCRIPTS
from support.prompts import recipe_for
from support.training import use_one_host

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

FEW = {"num_hidden_layers": 4, "pad_token_id": None}
OTHERWISE = {"hidden_size": 96, "num_attention_heads": 6, "intermediate_size": 200, "vocab_size": 1001}
VARIED = {"num_key_value_heads": 2, "attention_bias": True, "tie_word_embeddings": True, "mlp_bias": True}
TOWER = {"num_hidden_layers": 2}
CONFIGS = [
    *({"model_type": name} | FEW for name in FAMILIES),
    *({"model_type": name} | FEW | OTHERWISE | VARIED for name in FAMILIES if name not in ("gpt2", "gpt_neox", "phi")),
    {"model_type": "gpt2", "n_inner": 100, "n_layer": 2, "tie_word_embeddings": False},
    {"model_type": "gpt_neox", "attention_bias": False} | FEW,
    {"model_type": "llama", "head_dim": 48} | FEW,
    {"model_type": "qwen3_moe", "mlp_only_layers": [1], "decoder_sparse_step": 2, "num_local_experts": 5} | FEW,
    {"model_type": "qwen2_moe", "qkv_bias": False} | FEW,
    {"model_type": "deepseek_v3", "q_lora_rank": None, "n_shared_experts": 2, "first_k_dense_replace": 1} | FEW,
    GEMMA,
    {"model_type": "gemma3", "text_config": FEW, "vision_config": TOWER},
    {"model_type": "llava", "text_config": FEW, "vision_config": TOWER, "vision_feature_layer": [-1, -2]},
    {"model_type": "llava", "text_config": FEW | {"tie_word_embeddings": True}, "vision_config": TOWER},
    {"model_type": "mistral3", "text_config": FEW, "vision_config": TOWER},
    {"model_type": "mistral3", "text_config": FEW, "vision_config": TOWER, "tie_word_embeddings": False},
]
SMALL = {"model_type": "llama"} | FEW | OTHERWISE
# Configs, with options of peft's.
VARIANTS = [
    (SMALL, {"use_dora": True, "modules_to_save": ["mlp", "embed_tokens"]}),
    (SMALL | VARIED, {"modules_to_save": ["lm_head", "embed_tokens"], "ensure_weight_tying": True}),
    (SMALL | VARIED, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
    (SMALL | VARIED, {"trainable_token_indices": [5, 6]}),
    (SMALL, {"trainable_token_indices": {"embed_tokens": [5, 6], "lm_head": [5, 6]}}),
]
MODELS = [shape_of(config) for config in (LLAMA_70B, LLAMA_8B, GEMMA, GPT2_2B)]
SHARDINGS = [zero(2), zero(2, "cpu"), zero(3), zero(3, "cpu"), zero(3, "cpu", "cpu")]
GRID = list(itertools.product(MODELS, (1, 4, 8), (1, 2, 16), SHARDINGS))


@pytest.fixture(scope="module")
def reference(tiny, tmp_path_factory):
    grid = [
        (model.parameters, model.largest_module, gpus, hosts, sharding.zero_stage, *(each == "cpu" for each in places))
        for model, gpus, hosts, sharding in GRID
        for places in [(sharding.offload_optimizer, sharding.offload_param)]
    ]
    asked = tmp_path_factory.mktemp("reference") / "asked.json"
    asked.write_text(json.dumps({"configs": CONFIGS, "grid": grid, "variants": VARIANTS}))
    return json.loads(tiny.run(SCRIPTS / "reference_sizes.py", asked).stdout.splitlines()[-1])


def test_counts_are_those_of_transformers_and_peft(reference):
    wrong = []
    for config, expected in zip(CONFIGS, reference[0], strict=True):
        model = shape_of(config)
        counted = [model.parameters, model.largest_module, adapters.adapted(model, 4, "all-linear", False).parameters]
        wrong += [(config, counted, expected)] * (counted != expected)
    assert not wrong, "\n".join(map(str, wrong))


def test_what_an_adapter_trains_is_counted_as_peft_counts_it(reference):
    for (config, options), expected in zip(VARIANTS, reference[2], strict=True):
        lora = {"r": 4} | {name: options[name] for name in options.keys() & {"use_dora", "modules_to_save"}}
        tokens = ["<a>", "<b>"] if "trainable_token_indices" in options else []
        recipe = Recipe(model="any", data="any", method="lora", lora=lora, special_tokens=tokens)
        assert adapters.of_recipe(shape_of(config), recipe, False).parameters == expected, options


def test_model_states_are_those_of_deepspeeds_estimator(reference):
    recipe = Recipe(model="any", data="any")
    for (model, gpus, hosts, sharding), expected in zip(GRID, reference[1], strict=True):
        machines = HostSpecs("gpu", "any", hosts, gpus, HostCapacity(), 1, 1)
        held = state_bytes.of(Workload(recipe, DeepSpeed(), model, DataSize(), machines), sharding)
        assert [held.host, held.weights + held.gradients + held.optimizer] == pytest.approx(expected, rel=1e-6)


@pytest.mark.long
def test_a_run_records_its_peak_and_speed_and_the_next_plan_uses_them(launch, recipe):
    recipe(max_steps=-1, num_train_epochs=1)
    before = launch.json("plan", "--stack", "local")
    assert "Strategy: ZeRO-2" in launch("run").stderr
    last = [record for record in launch.metrics() if "loss" in record][-1]
    assert (before["steps"], before["measured_in"]) == (last["step"], None)
    assert before["tokens"] == pytest.approx(last["num_tokens"], rel=0.05)
    account = json.loads((launch.results() / "sizing.json").read_text())
    assert account["estimated"]["peak_memory"] == before["memory"]["device"]["needed"]
    assert account["measured"]["peak_memory"] == pytest.approx(account["estimated"]["peak_memory"], rel=0.5)
    after = launch.json("plan", "--stack", "local")
    assert after["measured_in"] == "r"
    assert after["step_seconds"][0] < account["measured"]["step_seconds"] < after["step_seconds"][1]
    assert launch.json("plan", "--stack", "g6")["measured_in"] is None


@pytest.mark.long
@pytest.mark.parametrize("objective", ["grpo", "distill"])
def test_a_run_that_generates_has_the_planned_steps_tokens_and_checkpoint(launch, tiny, objective):
    use_one_host(launch)
    args = {"max_steps": -1, "num_train_epochs": 1, "gradient_accumulation_steps": 2, "save_steps": 1000}
    args |= {"eval_strategy": "no", "generation_kwargs": {"min_new_tokens": 6}}
    if objective == "grpo":  # 18 prompts give 3 rounds of 5, and each round lasts for 10 batches
        args |= {"steps_per_generation": 5, "num_iterations": 2, "beta": 0.04, "sync_ref_model": True}
    train = recipe_for(launch.folder, tiny.wide, tiny.model if objective == "distill" else None, "full", **args)
    launch.write_job({"name": "r", "engine": "torchrun", "train": train})
    plan = launch.json("plan", "--stack", "local")
    launch("run")
    last = [record for record in launch.metrics() if "loss" in record][-1]
    assert plan["steps"] == last["step"] == {"grpo": 15, "distill": 2}[objective]
    assert plan["tokens"] == pytest.approx(max(record.get("num_tokens", 0) for record in launch.metrics()), rel=0.05)
    checkpoint = launch.results() / f"checkpoints/checkpoint-{last['step']}"
    saved = sum(file.stat().st_size for file in checkpoint.rglob("*") if file.is_file())
    assert plan["checkpoint_bytes"] == pytest.approx(saved, rel=0.05)
