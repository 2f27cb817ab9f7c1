"""`train.special_tokens` and the rest of `train.lora`, as far as they are checked before any host is made."""

import json

import pytest

from podlaunch import api
from podlaunch.engines.deepspeed import DeepSpeed
from podlaunch.errors import InputError
from podlaunch.runs import models
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.train.data import precheck
from support.models import LLAMA_8B

TOKENS = ["<|turn|>", "<|over|>", "<answer>"]
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}<|over|>{% endfor %}{{ '<|turn|>' if add_generation_prompt }}"
WHOLE = {"modules_to_save": ["embed_tokens", "lm_head"]}


@pytest.fixture
def job(save, here, make_tokenizer):
    make_tokenizer(None).save_pretrained(here / "model")
    save("model/config.json", json.dumps(LLAMA_8B))
    save("turns.jinja", TEMPLATE)
    save("d.jsonl", [{"prompt": "q", "completion": "<answer>a"}] * 2)

    def write(engine=None, **keys):
        train = {"model": "model", "data": "d.jsonl", "method": "lora", "special_tokens": TOKENS}
        train["args"] = {"chat_template_path": "turns.jinja"}
        return load_job(save("launch.yaml", json.dumps({"engine": engine, "train": train | keys}))).job

    return write


def test_each_is_one_token_in_the_plan_and_the_preview(job):
    job()
    assert api.plan(stack="p4d").tokens == 3 * 2 * 7
    summary = api.inspect_data()
    assert [(span.text, span.tokens) for span in summary.shown[0].spans][1] == ("<answer>a<|over|>", 3)
    assert not summary.warnings
    job(special_tokens=TOKENS[:2])
    assert api.plan(stack="p4d").tokens == 3 * 2 * (6 + len("<answer>"))


def test_decoding_hides_only_the_tokens_that_frame_a_turn(job):
    tokenizer = precheck.load_tokenizer(job().train, None)
    assert tokenizer.decode(tokenizer.convert_tokens_to_ids(TOKENS), skip_special_tokens=True) == "<answer>"


def test_the_plan_counts_what_is_trained(job):
    def planned(**keys):
        job("deepspeed", **keys)
        return api.plan(stack="g6")

    plain, rows, whole = planned(special_tokens=[]), planned(), planned(lora=WHOLE)
    assert rows.trained_parameters - plain.trained_parameters == 2 * 3 * 4096
    assert whole.trained_parameters - plain.trained_parameters == 2 * 128256 * 4096
    assert plain.memory.device.needed < planned(special_tokens=[], lora={"use_dora": True}).memory.device.needed


def test_zero_3_is_a_choice_only_for_whole_embeddings(job):
    def highest_stage(**keys):
        return max(sharding.zero_stage for sharding in DeepSpeed().shardings(job(**keys).train, "gpu"))

    assert (highest_stage(), highest_stage(lora=WHOLE), highest_stage(method="full")) == (2, 3, 3)


@pytest.mark.parametrize(
    ("engine", "stack", "keys", "said"),
    [
        (None, "p4d", {"special_tokens": ["<a>", "<a>"]}, "'<a>' is listed twice"),
        (None, "p4d", {"special_tokens": [" "]}, "token 1 is empty"),
        (None, "p4d", {"strategy": {"zero_stage": 3}}, r"single rows.*modules_to_save: \[embed_tokens, lm_head\]"),
        (None, "p4d", {"lora": {"modules_to_save": "lm_head"}}, "both the embedding and the head"),
        (None, "p4d", {"lora": {"modules_to_save": ["mpl"]}}, "has no module 'mpl'.*'mlp'"),
        (None, "p4d", {"lora": {"target_modules": ["embed_tokens"]}}, "Leave the embedding out"),
        (None, "p4d", {"special_tokens": [], "lora": {"target_modules": ["q_proj", "lm_head"]}}, "Remove lm_head"),
        (None, "p4d", {"special_tokens": [], "lora": {"target_modules": ".*(q_proj|head)"}}, "Remove lm_head"),
        (None, "tpu-v4-8", {}, "XLA shards the embedding"),
        ("jax", "tpu-v4-8", {}, "Keras trainer cannot train embeddings"),
        ("jax", "tpu-v4-8", {"lora": {"use_rslora": True}}, "only plain LoRA"),
    ],
)
def test_what_cannot_work_is_refused(job, engine, stack, keys, said):
    with pytest.raises(InputError, match=said):
        job(engine, **keys)
        api.dry_run(stack=stack)


def test_a_pattern_that_leaves_the_head_out_may_name_it(job):
    job(lora={"target_modules": "(?!lm_head).*_proj"})
    assert api.dry_run(stack="p4d").hosts


def test_a_model_with_an_embedding_for_each_layer_cannot_take_tokens(job, save):
    save("model/config.json", json.dumps(LLAMA_8B | {"hidden_size_per_layer_input": 256}))
    job()
    with pytest.raises(InputError, match="second embedding"):
        api.dry_run(stack="p4d")


def test_a_model_in_pickles_cannot_take_tokens(job):
    plain, with_tokens = job(special_tokens=[]).train, job().train
    models.check_folder(plain, plain.models()[0], ["pytorch_model.bin"])
    with pytest.raises(InputError, match="only to a model in safetensors files"):
        models.check_folder(with_tokens, with_tokens.models()[0], ["pytorch_model.bin"])
