"""How `run:NAME` is resolved, refused and used. The earlier runs are records and stores, without hosts."""

import dataclasses
import hashlib
import json
from pathlib import Path

import pytest

from podlaunch import api
from podlaunch.deploy import links
from podlaunch.errors import InputError
from podlaunch.providers.aws import cloud as aws
from podlaunch.provision import stacks
from podlaunch.runs import job_files, models, record
from podlaunch.runs.chains import dependents, pinning, stored_models
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import Attempt, Progress
from podlaunch.runs.storage.table import storage_of
from podlaunch.runs.submit import changes, checking, fit, new_run
from podlaunch.sizing.job_inputs import JobInputs
from podlaunch.spec.jobfile import load_job
from podlaunch_payload import records
from podlaunch_payload.helper import files
from podlaunch_payload.store import commits
from podlaunch_payload.train import lineage
from support.hub import Hub, point_client_at

CONFIG = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}
WHOLE = {"config.json": json.dumps(CONFIG), "model.safetensors": "weights", "tokenizer_config.json": "{}"}


def adapter(mark="", **config):
    config = {"peft_type": "LORA", "base_model_name_or_path": "the base"} | config
    return {
        "adapter_config.json": json.dumps(config),
        "adapter_model.safetensors": mark,
        "tokenizer_config.json": "{ }",
    }


def write(folder, contents):
    for name, content in contents.items():
        files.write_atomically(folder / name, content.encode(), durable=False)


def write_job(model, job=None, **train):
    train = {"model": model, "data": "rows.jsonl", "method": "lora"} | train
    Path("launch.yaml").write_text(json.dumps({"engine": "torchrun", "train": train, **(job or {})}))


def check(name=None):
    """Check the job as a rehearsal does, which is without sizing it."""
    job_file = load_job(Path("launch.yaml"))
    return checking.check_on(job_file, stacks.describe("local"), name, Path("runs").absolute(), True)


def finish(name, model, state="succeeded"):
    """Record a run of the job, as if it had ended with these files as its model."""
    checked = check(name)
    inputs = checking.HashedInputs(job_files.bundle_inputs(checked.job), links=checked.links)
    progress = Progress(state, [Attempt(1, succeeded=state == "succeeded", collected=True)])
    checked = dataclasses.replace(checked, is_rehearsal=False)
    run = new_run.record_run(checked, checked.cluster, inputs, progress)
    prefix = commits.results_prefix(1)
    store, entries = storage_of(run).store, []
    for path, content in model.items():
        store.write(f"{commits.part_key(prefix, 0)}/model/{path}", raw := content.encode())
        entries.append(files.Entry(f"model/{path}", len(raw), hashlib.sha256(raw).hexdigest()))
    store.write(commits.manifest_key(prefix, 0), records.encode(commits.Manifest(0, 1, entries)))
    return run


def flags_of(checked):
    words = checked.plans[0].assignment.program
    return dict(word.removeprefix("--").split("=", 1) for word in words if word.startswith("--") and "=" in word)


@pytest.fixture(autouse=True)
def project(here, monkeypatch):
    monkeypatch.setenv("LAUNCH_CACHE", str(here.parent / "cache"))
    write(here / "base", WHOLE)
    write(here, {"rows.jsonl": '{"text": "words"}\n'})
    write_job("base", lora={"r": 4, "target_modules": ["q_proj", "v_proj"]})


@pytest.mark.parametrize(
    ("state", "model", "said"),
    [
        ("running", WHOLE, "has not finished yet. Wait for it with `launch attach first`"),
        ("failed", WHOLE, "has failed, so it has no model"),
        ("stopped", {}, "has stopped, so it has no model"),
        ("succeeded", {}, "saved no model"),
        ("succeeded", {"model.safetensors": ""}, "has no config.json"),
        ("succeeded", {"config.json": "{}", "model.onnx": ""}, "has no weights"),
        ("succeeded", {"adapter_config.json": "["}, "adapter_config.json is missing or damaged"),
    ],
)
def test_a_run_without_a_usable_model_is_refused_at_the_key(state, model, said):
    finish("first", model, state)
    write_job("run:first")
    with pytest.raises(InputError, match=r"train\.model") as refusal:
        check()
    assert said in str(refusal.value)


@pytest.mark.parametrize(
    ("model", "train", "said"),
    [
        ("run:firts", {}, "Did you mean 'first'"),
        ("run:", {}, "there is no run ''"),
        ("run:../first", {}, "there is no run '../first'"),
        ("run:s3://mine/runs/first", {}, "launch collect URL"),
        ("run:second", {}, "cannot start from its own model"),
        ("run:first@0123456789ab", {}, "is not the one that @0123456789ab stands for"),
        ("run:first", {"revision": "main"}, "train.revision"),
        ("run:first", {"method": "scratch"}, "random weights"),
    ],
)
def test_a_location_that_cannot_work_is_refused(model, train, said):
    finish("first", WHOLE)
    write_job(model, **train)
    with pytest.raises(InputError) as refusal:
        check("second")
    assert said in str(refusal.value)


@pytest.mark.parametrize(
    ("train", "job", "used"),
    [
        ({}, {}, "continued"),
        ({"method": "qlora"}, {}, "continued"),
        ({"lora": {}}, {}, "continued"),
        ({"lora": {"dropout": 0}}, {}, "continued"),
        ({"lora": {"r": 4, "target_modules": ["v_proj", "q_proj"], "dropout": 0}}, {}, "continued"),
        ({"lora": {"r": 8, "target_modules": ["q_proj", "v_proj"]}}, {}, "merged"),
        ({"special_tokens": ["<new>"]}, {}, "merged"),
        ({"method": "full"}, {}, "merged"),
        ({}, {"engine": "xla-spmd"}, "merged"),
    ],
)
def test_an_adapter_is_continued_only_by_a_job_that_would_train_the_same_adapter(train, job, used):
    finish("first", adapter())
    write_job("run:first", job, **train)
    checked = check()
    (origin,) = pinning.origins_of(checked.job, checked.links)
    flags = flags_of(checked)
    assert (origin.adapter, "adapter" in flags) == (used, used == "continued")
    assert flags["model-name"] == ("the base" if used == "continued" else "run:first")
    if used == "continued":
        assert (checked.job.train.lora.r, checked.job.train.lora.dropout) == (
            4,
            train.get("lora", {}).get("dropout", 0.05),
        )


def test_a_merge_that_only_the_defaults_cause_is_warned_of():
    finish("first", adapter())
    write_job("run:first", lora={"r": 4})
    (warning,) = api.plan().warnings
    assert 'leaves out settings of run first (target_modules: ["q_proj", "v_proj"])' in warning
    write_job("run:first", lora={"r": 2})
    assert api.plan().warnings == []


@pytest.mark.parametrize(("lora", "warnings"), [(None, 0), ({"r": 2}, 0), ({"dropout": 0.1}, 1)])
def test_dpo_warns_only_of_a_dropout_that_the_job_itself_sets(here, lora, warnings):
    finish("first", adapter())
    write(here, {"pairs.jsonl": '{"prompt": "Hi.", "chosen": "Yes.", "rejected": "No."}\n'})
    write_job("run:first", objective="dpo", data="pairs.jsonl", lora=lora)
    assert sum("dropout has no effect" in warning for warning in api.plan().warnings) == warnings


def test_a_resume_does_not_take_the_earlier_settings_for_those_that_equal_the_defaults():
    finish("first", adapter())
    write_job("run:first", lora={"r": 8})
    stored = Definition.load(finish("second", adapter()).folder)
    amended = changes.amend(stored, stored.cluster, ["env.MARK=1"], False, None).definition
    assert amended.job.train.lora.r == 8 and not amended.links["train.model"].is_continued


def test_a_plan_counts_the_disk_of_merged_and_extended_models(here):
    def copies(model, **train):
        write_job(model, **train)
        parts = api.plan().memory.scratch.parts
        return [parts.get(name, 0) / parts["base model"] for name in ("merged model", "extended model")]

    finish("first", adapter("first"))
    assert copies("run:first") == [0, 0]
    assert copies("run:first", special_tokens=["<new>"]) == [1, 1]
    assert copies("run:first", lora={"r": 2}) == [1, 0]
    finish("second", adapter("second"))
    assert copies("run:second") == [1, 0]
    assert copies("run:second", method="full") == [2, 0]

    names = ("model.embed_tokens", "model.layers.0.mlp.up_proj", "model.norm", "lm_head")
    index = {"weight_map": {f"{name}.weight": f"model-{shard}.safetensors" for shard, name in enumerate(names)}}
    write(here / "base", {"model.safetensors.index.json": json.dumps(index)})
    assert copies("base", special_tokens=["<new>"]) == [0, 0.5]


def test_a_long_chain_has_only_the_layers_that_make_up_its_last_model(here):
    finish("a", adapter("a"))
    for name, earlier, train in (("b", "a", {}), ("c", "b", {"lora": {"r": 2}}), ("d", "c", {})):
        write_job(f"run:{earlier}", **train)
        finish(name, adapter(name))
    write_job("run:d", method="full")
    link = check().links["train.model"]
    assert [layer.run for layer in link.layers] == ["", "b", "d"]
    assert link.came_from == ["run:c", "run:b", "run:a", str(here / "base")]

    finish("e", WHOLE)
    write_job("run:e")
    checked = check()
    assert [layer.run for layer in checked.links["train.model"].layers] == ["e"]
    assert (Path(flags_of(checked)["model-name"]) / "model.safetensors").exists()

    def warnings(name):
        return sorted(dependents.of_run(record.find_run(name)))

    assert warnings("a") == ["run b starts from the model of run a, and cannot be resumed without it"]
    assert [(line[:5], "Nor can its adapter" in line) for line in warnings("b")] == [
        ("run c", True),
        ("run d", True),
        ("run e", False),
    ]
    assert warnings("e") == []


def test_an_adapter_with_new_tokens_is_merged_and_its_tokens_are_in_the_config_that_is_sized():
    tokenizer = {"tokenizer.json": json.dumps({"added_tokens": [{"id": 10}]})}
    finish("first", adapter(trainable_token_indices=[9, 10]) | tokenizer)
    write_job("run:first")
    checked = check()
    small = links.small_files_folder(checked.job.train.model)
    assert not checked.links["train.model"].is_continued and checked.job.train.lora is None
    assert json.loads((small / "config.json").read_text())["vocab_size"] == 11
    assert sorted(path.name for path in small.iterdir()) == ["config.json", "tokenizer.json", "tokenizer_config.json"]


def test_an_adapter_that_the_hosts_could_not_merge_is_refused(here):
    finish("first", adapter(use_dora=True))
    write_job("run:first", {"engine": "jax"})
    with pytest.raises(InputError, match=r"has no peft for that\. `launch export first --merge"):
        check()
    job_file, found = pinning.pin(load_job(Path("launch.yaml")))
    assert "has no peft" in fit.on_stack(job_file, "local", JobInputs(job_file.job.train, "", found), False).reasons[0]
    write(here / "base", {"config.json": json.dumps(CONFIG | {"quantization_config": {"quant_method": "gptq"}})})
    write_job("run:first")
    with pytest.raises(
        InputError, match=r"the base model of an earlier run, and .*config\.json is missing or has changed"
    ):
        check()
    write_job("base")
    finish("quantized", adapter())
    write_job("run:quantized", lora={"r": 2})
    with pytest.raises(InputError, match="cannot be merged, since its base model is stored quantized"):
        check()


@pytest.mark.slow
def test_a_base_on_the_hub_stays_at_the_revision_that_the_earlier_run_had(here, monkeypatch, request):
    request.addfinalizer((hub := Hub()).close)
    point_client_at(hub.url, here.parent / "hub", monkeypatch)
    old = hub.publish("some/base", WHOLE)
    hub.publish("some/base", WHOLE | {"config.json": "{}"})
    write_job("some/base")
    records.save(finish("first", adapter()).base_model, models.Fetched("some/base", old, 7))
    write_job("run:first", {"stage": ["model"]})
    checked = check()
    assert checked.links["train.model"].hub == links.HubModel("some/base", old, 7)
    assert api.plan().parameters and not any("safetensors" in line for line in hub.requests)

    staged = pinning.with_hub_staged(checked.job, checked.links)["train.model"]
    assert staged.hub is None and Path(staged.layers[0].parts[0].root).name == old
    assert staged.location == checked.job.train.model


@pytest.mark.heavy
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_the_checks_read_no_weights_from_a_bucket_and_notice_that_it_is_gone(cloud, monkeypatch, scheme):
    for name, value in cloud.variables.items():
        monkeypatch.setenv(name, value)
    bucket = cloud.storage.make(f"{scheme}://chained")
    write_job("base", {"checkpoints": {"store": f"{bucket}/runs"}})
    finish("first", WHOLE)
    write_job("run:first")
    cloud.storage.requests.clear()
    assert api.plan().parameters and api.dry_run().hosts
    reads = [line.partition("?")[0] for line in cloud.storage.requests]
    assert any(line.endswith("config.json") for line in reads) and not any("safetensors" in line for line in reads)

    finish("second", adapter())
    link = check().links["train.model"]
    assert "Nor can its adapter be used" in dependents.of_bucket(bucket)[0]
    storage_of(record.find_run("first")).store.delete("")
    cloud.storage.backend.delete_bucket("chained")
    aws._region_of.cache_clear()  # as in a new command
    with pytest.raises(InputError, match="Run first or its bucket may have been removed"):
        stored_models.require(link, "train.model", "")


def test_a_tokenizer_is_taken_whole_from_the_last_folder_that_has_one(here):
    write(here / "base", {"added_tokens.json": "", "generation_config.json": "", "modeling.py": ""})
    write(here / "one", adapter() | {"chat_template.jinja": "", "generation_config.json": "", "config.json": ""})
    write(here / "two", {"adapter_config.json": ""})
    found = lineage.companions(here / "base", [here / "one", here / "two"])
    assert {name: path.parent.name for name, path in found.items()} == {
        **dict.fromkeys(("config.json", "modeling.py"), "base"),
        **dict.fromkeys(("tokenizer_config.json", "chat_template.jinja", "generation_config.json"), "one"),
    }
