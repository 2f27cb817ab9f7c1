"""Each field of `train.args` takes effect, is refused before a host is touched, or is named as having no effect."""

import json
from pathlib import Path

import pytest

from podlaunch import api, engines
from podlaunch.errors import InputError
from podlaunch.runs import job_files
from podlaunch.runs.definition import Definition
from podlaunch.sizing import data_size
from podlaunch.sizing.modelfiles import ModelFiles
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.train import fields
from podlaunch_payload.train.data import dataset, precheck
from podlaunch_payload.train.keras.settings import Settings
from podlaunch_payload.train.objectives import OBJECTIVES

MODELS_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|start|>assistant:' if add_generation_prompt }}"
)
OWN_TEMPLATE = "{% for m in messages %}{{ m.content ~ (eos_token if m.role == 'assistant' else '=') }}{% endfor %}"
TURNS = [{"role": role, "content": said} for role, said in zip(["user", "assistant"] * 2, "qarb", strict=True)]
CHAT, PAIR = {"messages": TURNS}, {"prompt": TURNS[:3], "completion": TURNS[3:]}
LLAMA = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 300}


@pytest.fixture
def job(save, here, make_tokenizer):
    make_tokenizer(MODELS_TEMPLATE).save_pretrained(here / "model")
    save("model/config.json", json.dumps(LLAMA | {"num_hidden_layers": 2}))
    save("mine.jinja", OWN_TEMPLATE)

    def write(row=CHAT, data=None, **args):
        save("d.jsonl", [row, row])
        train = {"model": "model", "data": {"path": "d.jsonl"} | (data or {}), "args": args}
        return load_job(save("launch.yaml", json.dumps({"train": train}))).job

    return write


def trained():
    return [span.text for span in api.inspect_data(show=1).shown[0].spans if span.kind == "trained"]


def test_the_table_has_every_pinned_field_once():
    named = [name for group in fields.TABLE for name in group.names.split()]
    assert sorted(named) == sorted(OBJECTIVES["sft"].pinned_fields())
    assert set(fields.Rules().used_by("keras")) == set(Settings.model_fields)


def test_the_template_and_the_end_token_reach_the_preview_the_plan_and_training(job, save):
    def planned(recipe):
        return data_size.survey(recipe, ModelFiles(recipe, ""), "").tokens

    assert planned(job().train) == api.inspect_data().tokens > 16
    recipe = job(chat_template_path="mine.jinja", eos_token="<|end|>").train
    assert planned(recipe) == api.inspect_data().tokens == 16
    assert trained() == ["a<|end|>", "b<|end|>"]
    tokenizer = precheck.load_tokenizer(recipe, None)
    training, _ = dataset.build(recipe, tokenizer, None, 0)
    assert tokenizer.decode(training[0]["input_ids"]) == "q=a<|end|>r=b<|end|>"
    save("mine.jinja", OWN_TEMPLATE.replace("'='", "'=='"))
    assert planned(recipe) == 20


def test_the_template_is_sent_to_the_hosts(job, here, monkeypatch):
    assert str(here / "mine.jinja") in job_files.places_of(job(chat_template_path="mine.jinja")).values()
    job()
    monkeypatch.chdir(here / "model")
    Path("other.j2").write_text(OWN_TEMPLATE)
    host = api.dry_run(here, overrides=["train.args.chat_template_path=other.j2"]).hosts[0]
    (recipe,) = (json.loads(text) for name, text in host.files.items() if name.endswith("recipe.json"))
    assert recipe["train"]["args"]["chat_template_path"].endswith("/<hash>/other.j2")


@pytest.mark.parametrize(
    ("row", "args", "expected", "warning"),
    [
        (CHAT, {}, ["a</s>", "b</s>"], None),
        (CHAT, {"assistant_only_loss": True, "completion_only_loss": False}, ["a</s>", "b</s>"], None),
        (CHAT, {"assistant_only_loss": False}, ["q=a</s>r=b</s>"], None),
        (CHAT, {"completion_only_loss": False}, ["q=a</s>r=b</s>"], None),
        (CHAT, {"assistant_only_loss": False, "completion_only_loss": True}, ["q=a</s>r=b</s>"], "so all is trained"),
        (PAIR, {"completion_only_loss": True}, ["b</s>"], None),
        (PAIR, {"completion_only_loss": False}, ["q=a</s>r=b</s>"], None),
        (PAIR, {"completion_only_loss": False, "assistant_only_loss": True}, ["a</s>", "b</s>"], None),
        (PAIR, {"assistant_only_loss": False}, ["b</s>"], "set completion_only_loss: false"),
        ({"body": "abc"}, {"dataset_text_field": "body", "eos_token": "<|end|>"}, ["abc<|end|>"], None),
        (CHAT, {"dataset_text_field": "text"}, ["a</s>", "b</s>"], "dataset_text_field has no effect"),
        (CHAT, {"dataset_text_field": "messages"}, ["a</s>", "b</s>"], "dataset_text_field has no effect"),
        ({"text": "abc"}, {"completion_only_loss": True}, ["abc</s>"], "so all is trained"),
        (CHAT, {"dataset_kwargs": {"skip_prepare_dataset": True}}, ["a</s>", "b</s>"], "dataset_kwargs has no effect"),
        (CHAT, {"hub_model_id": "me/m"}, ["a</s>", "b</s>"], "hub_model_id has no effect: it needs push_to_hub"),
        (CHAT, {"eval_steps": 5}, ["a</s>", "b</s>"], "eval_steps has no effect: there is no train.data.eval"),
        (CHAT, {"do_train": True, "local_rank": -1}, ["a</s>", "b</s>"], None),
    ],
)
def test_what_is_trained(job, row, args, expected, warning):
    job(row, chat_template_path="mine.jinja", **args)
    assert trained() == expected
    assert [warning in said for said in api.inspect_data().warnings] == [True] * bool(warning)


def test_the_text_field_wins_over_the_fields_of_alpaca(job):
    job({"instruction": "q", "output": "a", "text": "Q: q A: a"}, dataset_text_field="text")
    assert trained() == ["Q: q A: a</s>"]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"chat_template_path": "mien.jinja"}, "Did you mean 'mine.jinja'"),
        ({"chat_template_path": "Qwen/Qwen3-8B"}, "name a copy of its chat_template.jinja"),
        ({"chat_template_path": "model"}, "name a copy of its chat_template.jinja"),
        ({"chat_template_path": "bad.jinja"}, "bad.jinja:2 is not valid Jinja"),
        ({"eos_token": "<|ends|>"}, "not a token of the model's tokenizer. Did you mean '<|end|>'"),
        ({"pad_token": "[PAD]"}, "train.args.pad_token: '[PAD]' is not a token"),
        ({"eos_token": "</s>"}, "the chat template ends answers with <|end|>"),
        ({"row": {"text": "a"}, "assistant_only_loss": True}, "this row is plain text"),
        ({"row": {"text": "a"}, "dataset_text_field": "txt"}, "no field 'txt'"),
        (
            {"data": {"columns": {"messages": "messages"}}, "dataset_text_field": "a"},
            "cannot go with train.data.columns",
        ),
        ({"fsdp_config": "fsdp.json"}, "No file is sent"),
        ({"parallelism_config": {"tp_size": 2}}, "only as a Python object"),
        ({"packing": True, "packing_strategy": "wraped"}, "Did you mean 'wrapped'"),
        ({"packing": True, "max_length": None}, "Give a number of tokens"),
    ],
)
def test_what_is_refused(job, save, given, said):
    save("bad.jinja", "{% for m in messages %}\n{{ m.content }{% endfor %}")
    with pytest.raises(InputError) as refusal:
        precheck.check(job(**given).train, None, Path("cache"))
    assert said in str(refusal.value)


def test_the_engine_decides_what_is_refused_and_what_has_no_effect(job):
    recipe = job(pad_to_multiple_of=8, ddp_bucket_cap_mb=50, router_aux_loss_coef=0.1).train
    named = {
        engine: [each.split()[0] for each in recipe.warnings(engines.find(engine).trainer.name)]
        for engine in ("torchrun", "xla-spmd")
    }
    assert named == {"torchrun": [], "xla-spmd": ["train.args.pad_to_multiple_of", "train.args.ddp_bucket_cap_mb"]}
    with pytest.raises(InputError, match="router_aux_loss_coef: on XLA"):
        api.dry_run(stack="tpu-v3-8")
    job(fsdp="full_shard")
    with pytest.raises(InputError, match="FSDP cannot go with DeepSpeed"):
        api.dry_run(overrides=["engine=deepspeed"])


def test_a_run_names_what_has_no_effect_and_is_refused_before_it_reaches_a_host(job, launch, here):
    job(eos_token="</s>", do_predict=True)
    (here / "model/model.safetensors").touch()
    done = launch("run", here / "launch.yaml", expect=2)
    said = done.stdout + done.stderr
    assert "train.args.do_predict has no effect" in said and "the chat template ends answers with" in said
    assert "Connecting" not in said


def test_a_run_that_began_before_these_arguments_had_an_effect_goes_on_without_them(job):
    stored = job(chat_template_path="mine.jinja", completion_only_loss=False, max_steps=3).model_dump(mode="json")
    assert len(Definition(stored, None, None, None, {}).job.train.args) == 3
    del stored["train"]["data"]["strict"]
    older = Definition(stored, None, None, None, {})
    assert older.job.train.args == {"max_steps": 3}
    assert older.unused_arguments == ["chat_template_path", "completion_only_loss"]


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr_rate or min_lr under lr_scheduler_kwargs"),
        ({"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": "{}"}, "num_decay_steps"),
        ({"optim": "galore_adamw"}, "optim_target_modules"),
        ({"save_steps": 2.5}, "a whole number of steps"),
        ({"logging_steps": 0}, "logging_strategy"),
        ({"gradient_accumulation_steps": 0}, "at least 1"),
        ({"dataloader_prefetch_factor": 2}, "dataloader_num_workers"),
        ({"micro_batch_size": 2}, "'per_device_train_batch_size'"),
        ({"warmup_ratio": 0.1}, "warmup_steps, which takes a fraction"),
        ({"overwrite_output_dir": True}, "Remove it"),
        ({"evals_per_epoch": 4}, "Remove it"),
    ],
)
def test_what_trainer_would_refuse_on_the_hosts_is_refused_here_with_advice(job, args, advice):
    with pytest.raises(InputError, match=advice):
        job(**args)


@pytest.mark.parametrize("kwargs", [{"min_lr": 1e-6}, '{"min_lr_rate": 0.1}'])
def test_a_schedule_with_its_settings_is_taken(job, kwargs):
    assert job(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs=kwargs).train.args["lr_scheduler_kwargs"]


@pytest.mark.parametrize(
    ("args", "package"),
    [
        ({"use_liger_kernel": True}, "liger-kernel"),
        ({"report_to": ["mlflow"]}, "mlflow"),
        ({"optim": "lomo"}, "lomo-optim"),
    ],
)
def test_an_argument_that_needs_a_package_names_it_in_the_plan(job, args, package):
    job(**args)
    assert f"Add `requirements: [{package}]`" in api.plan(stack="p4d").reasons[0]
    assert api.plan(stack="p4d", overrides=[f"requirements=[{package}]"]).fits


def test_two_precisions_are_refused(job):
    job(bf16=True, fp16=True)
    with pytest.raises(InputError, match="fp16: cannot go with bf16"):
        api.dry_run()


def test_tf32_is_refused_on_a_gpu_that_lacks_it(job):
    job(tf32=True)
    assert "no tf32" in api.plan(stack="g4dn").reasons[0] and api.plan(stack="g6").fits


def test_the_plan_and_a_dry_run_name_what_has_no_effect(job):
    job(row=CHAT | {"id": 7}, do_predict=True)
    said = []
    api.dry_run(report=said.append)
    (warning,) = api.plan(stack="p4d").warnings
    assert "do_predict has no effect" in warning
    assert [event.message for event in said] == [warning, "not used in training: 'id'"]
