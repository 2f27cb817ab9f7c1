"""DoRA, rsLoRA, whole modules and new tokens, from training to a merged model."""

import json
import math
import shutil

import pytest

from support import preferences, prompts
from support.project import SCRIPTS
from support.training import losses, weights

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

TOKENS = ["<|turn|>", "<|end|>", "<answer>"]
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>a:{% endif %}"
)
EMBEDDINGS = ["embed_tokens", "lm_head"]
# Of the models, llama and gpt2 tie the head to the embedding, and gemma3-wide has spare rows in it.
VARIANTS = {
    "dora": ("llama", {"use_dora": True}, []),
    "dora-transposed": ("gpt2", {"use_dora": True, "use_rslora": True}, TOKENS),
    "rslora": ("llama", {"use_rslora": True, "modules_to_save": ["norm", "mlp"]}, []),
    "tied-head": ("llama", {"modules_to_save": ["lm_head"]}, []),
    "tied-whole": ("llama", {"modules_to_save": EMBEDDINGS}, TOKENS),
    "untied-whole": ("qwen", {"modules_to_save": EMBEDDINGS}, TOKENS),
    "tied-rows": ("llama", {}, TOKENS),
    "untied-rows": ("qwen", {}, TOKENS),
    "spare-rows": ("gemma3-wide", {}, TOKENS),
    "multimodal": ("gemma3", {"target_modules": ["o_proj"]}, TOKENS),
    "full": ("qwen", "full", TOKENS),
    "scratch": ("llama", "scratch", TOKENS),
}


def rows(count):
    return "".join(json.dumps({"prompt": f"{n}?", "completion": f"<answer>{n * 7}"}) + "\n" for n in range(count))


def test_each_variant_merges_into_the_model_that_was_trained(tmp_path, tiny):
    (tmp_path / "data.jsonl").write_text(rows(8))
    (tmp_path / "eval.jsonl").write_text(rows(1))
    (tmp_path / "turns.jinja").write_text(TEMPLATE)
    for name, (model, lora, tokens) in VARIANTS.items():
        args = {"max_steps": 4, "eval_steps": 4, "learning_rate": 0.02, "chat_template_path": "turns.jinja"}
        train = {"model": str(tiny.wide.parent / model), "special_tokens": tokens, "args": args}
        train |= {"method": lora} if isinstance(lora, str) else {"method": "lora", "lora": lora}
        train["data"] = {"path": "data.jsonl", "eval": "eval.jsonl"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"train": train}))
    printed = tiny.run(SCRIPTS / "lora_variants.py", *sorted(tmp_path.glob("*.yaml"))).stdout
    found = json.loads(printed.splitlines()[-1])

    for name, (model, _, tokens) in VARIANTS.items():
        assert found[name]["merged loss"] == pytest.approx(found[name]["trained loss"], abs=1e-4), name
        assert max(found[name]["differences"], default=0) < 1e-4, name
        assert found[name]["is tied"] == (model != "qwen"), name
        if tokens:
            assert found[name]["tokens"][-3:] == ["<answer>", "0", "<|end|>"], name
            assert found[name]["text"] == "u:0?a:<answer>0", name

    def shapes(name, part):
        return [shape for key, shape in found[name]["shapes"].items() if part in key]

    assert shapes("tied-rows", "embed_tokens") + shapes("tied-rows", "lm_head") == [[3, 32]]
    assert shapes("untied-rows", "embed_tokens") == shapes("untied-rows", "lm_head") == [[3, 32]]
    assert shapes("untied-whole", "lm_head") == [[261, 32]] and len(shapes("dora", "magnitude")) == 14
    assert json.loads((tmp_path / "rslora/model/adapter_config.json").read_text())["use_rslora"]
    assert 259 in json.loads((tmp_path / "tied-rows/merged/generation_config.json").read_text())["eos_token_id"]


@pytest.fixture(scope="module")
def untrained_cases(tmp_path_factory, tiny):
    printed = tiny.run(SCRIPTS / "lora_untrained.py", tmp_path_factory.mktemp("lora")).stdout
    return json.loads(printed.splitlines()[-1])


def test_a_tied_head_that_is_stored_too_gets_the_trained_rows(untrained_cases):
    assert untrained_cases["stored head"] == {"is tied": True, "has the rows": True}


def test_whole_modules_are_trained_in_32_bits_on_a_base_of_16(untrained_cases):
    expected = {"gradients": ["torch.float32"], "logits": "torch.bfloat16", "is tied": True, "generated": 5}
    assert untrained_cases["16 bits"] == expected


@pytest.mark.long
def test_the_reference_model_has_the_new_tokens_and_does_not_learn_them(tmp_path, tiny):
    def dpo(method, lora=None):
        train = preferences.recipe_for(tmp_path, tiny.wide.parent / "qwen", "turns", method, learning_rate=0.02)
        return train | {"special_tokens": ["It is", "No"], "lora": lora}

    cases = {
        "full": dpo("full"),
        "rows": dpo("lora"),
        "whole": dpo("lora", {"modules_to_save": EMBEDDINGS, "use_dora": True}),
    }
    cases["grpo"] = prompts.recipe_for(tmp_path, tiny.wide, method="full", beta=0.1) | {"special_tokens": ["What is"]}
    logs = {
        name: preferences.figures(log["podlaunch"])
        for name, log in preferences.train_cases(tiny, tmp_path, cases, ["podlaunch"]).items()
    }
    assert logs.pop("grpo")[1, "kl"] == pytest.approx(0, abs=1e-6)
    # A reward is beta times the log ratio, so this recovers the reference model's log-probability.
    references = [log[4, "eval_logps/chosen"] - log[4, "eval_rewards/chosen"] / 0.1 for log in logs.values()]
    assert references == pytest.approx([references[0]] * 3, abs=1e-3)
    for log in logs.values():
        assert log[1, "loss"] == pytest.approx(math.log(2), abs=1e-5) and log[4, "eval_loss"] < 0.6


@pytest.mark.parametrize(
    ("method", "zero_stage", "lora"),
    [
        ("lora", 2, {"use_dora": True}),
        pytest.param("lora", 3, {"use_dora": True, "modules_to_save": EMBEDDINGS}, marks=pytest.mark.long),
        pytest.param("qlora", None, {"use_dora": True, "modules_to_save": ["norm"]}, marks=pytest.mark.long),
        pytest.param("full", 3, None, marks=pytest.mark.long),
    ],
)
def test_new_tokens_resume_exactly_and_are_exported(launch, recipe, method, zero_stage, lora):
    launch.write("turns.jinja", TEMPLATE)
    train = {"lora": lora, "special_tokens": TOKENS, "ask": ["1?"]}
    engine = "deepspeed" if zero_stage else "torchrun"
    recipe(method, engine, zero_stage, train=train, max_steps=7, chat_template_path="turns.jinja")
    launch("run")
    unbroken = losses(launch), weights(launch)
    shutil.rmtree(launch.results() / "model")
    launch("resume", "--step", "5", "-y")
    assert (losses(launch), weights(launch)) == unbroken
    assert (launch.results() / "answers.jsonl").exists() and not list(launch.home.rglob("extended-model"))

    launch("export", "--to", "merged", *(["--merge"] if lora else []))
    assert json.loads((launch.folder / "merged/config.json").read_text())["vocab_size"] == 261
    assert len({path.stat().st_mode for path in (launch.folder / "merged").iterdir()}) == 1
