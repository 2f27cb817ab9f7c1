"""Changed resumes, exports, and what is checked before a job starts. None of it needs torch."""

import json
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podlaunch import api
from podlaunch.errors import InputError
from podlaunch.runs.submit import checking
from podlaunch_payload.train import rescaling, strategy
from podlaunch_payload.train.patches import arguments as argument_patches
from podlaunch_payload.train.tasks import fetch, ops
from support.hub import Hub

SAVING = """
(OUTPUT / "checkpoint-1").mkdir()
(OUTPUT / "checkpoint-1/.done").touch()
print("version", VERSION, os.environ.get("MODE"), bool(os.environ.get("LAUNCH_RESUME_FROM")))
sys.exit(ATTEMPT < 3)
"""
MODEL = """
import json, struct
header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
(OUTPUT / "model").mkdir()
(OUTPUT / "model/model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<f", 1))
(OUTPUT / "model/config.json").write_text("{}")
(OUTPUT / "model/training_args.bin").write_text("hub_token")
"""


@pytest.fixture
def hub(launch):
    launch.sites.append(Hub())
    launch.env |= {"HF_ENDPOINT": launch.sites[-1].url, "HF_HOME": str(launch.root / "hub"), "HF_HUB_DISABLE_XET": "1"}
    launch.env.pop("HF_TOKEN", None)
    return launch.sites[-1]


def test_resume_takes_settings_and_code_only_when_asked(launch, own_hosts):
    launch.job("VERSION = 1" + SAVING)
    launch("run", expect=1)
    launch.job("VERSION = 2" + SAVING)
    assert "name cannot change" in launch("resume", "--set", "name=other", expect=2).stderr
    launch.write("stacks/Pulumi.yaml", "name: other")
    launch.write("stacks/Pulumi.three.yaml", "config: {'podlaunch:kind': local, 'podlaunch:hosts': 3}")
    said = launch("resume", "--stack", "three", expect=2).stderr
    assert "saved on 2 hosts with 2 slots, and this stack has 3 hosts" in said
    assert "[0] version 1 small True" in launch("resume", "--set", "env.MODE=small", expect=1).stdout
    done = launch("resume", "--sync")
    assert "[0] version 2 small True" in done.stdout and "still overrules the job file for env.MODE" in done.stderr
    assert "[2] version 2 small False" in launch("resume", "--step", "0", "-y", "--stack", "three").stdout


def test_a_job_that_leaves_nothing_is_warned_of_and_holds_down(launch):
    launch.job("Path(os.environ['LAUNCH_SCRATCH'], 'weights').write_text('kept')")
    said = launch("run", "--down", expect=2).stderr
    assert "warning: the job left nothing to collect" in said and "Stack local stays up" in said
    assert launch.json("status")["state"] == "succeeded" and list(launch.home.glob("stacks/**/weights"))


def test_a_gated_or_unknown_model_fails_before_any_host(launch, own_hosts, hub):
    launch.write("data.jsonl", '{"text": "a"}\n')
    for model, expected in (
        ("org/gated", "is gated. Accept its terms"),
        ("org/absent", "org/absent was not found on the Hub"),
        ("org/forbidden", "refuses org/forbidden"),
    ):
        launch.write_job({"train": {"model": model, "data": "data.jsonl"}})
        said = launch("run", "--stack", "p4d", "-y", expect=2).stderr
        assert expected in said and "secrets: [HF_TOKEN]" in said
    assert not launch.processes() and not list(launch.home.glob("stacks/*/*"))


def test_a_model_is_exported_to_a_folder_a_bucket_and_the_hub_also_from_its_host(launch, cloud, hub):
    launch.job(MODEL)
    launch("run")
    assert launch.json("export", "--to", "copy")["files"] == 2
    assert (launch.folder / "copy/config.json").stat().st_nlink == 1
    assert "is not empty" in launch("export", "--to", "copy", expect=2).stderr
    launch.write("copy/adapter_config.json", "{}")
    launch.write("copy/notes.md", "mine")
    launch("export", "--to", "copy", "--overwrite")
    assert {path.name for path in (launch.folder / "copy").iterdir()} == {
        "config.json",
        "model.safetensors",
        "notes.md",
    }
    assert "no adapter" in launch("export", "--to", "other", "--merge", expect=2).stderr

    s3 = cloud.amazon.client("s3")
    s3.create_bucket(Bucket="models")
    s3.put_object(Bucket="models", Key="a b/adapter_config.json", Body=b"{}")
    launch("export", "r", "--to", "s3://models/a b/", "--overwrite")
    assert [each["Key"] for each in s3.list_objects_v2(Bucket="models")["Contents"]] == [
        "a b/config.json",
        "a b/model.safetensors",
    ]
    assert "is not empty" in launch("export", "--to", "s3://models/a b", expect=2).stderr
    launch("export", "--to", "gs://models/tuned")
    assert cloud.storage.get("gs://models/tuned/config.json") == b"{}"

    assert "needs a token" in launch("export", "--to", "hf://me/tuned", expect=2).stderr
    launch.env["HF_TOKEN"] = "made-up-token"
    launch("export", "--to", "hf://me/tuned")
    assert hub.repositories["me/tuned"]["private"] and len(hub.repositories["me/tuned"]["files"]) == 2
    hub.repositories["me/tuned"]["files"].append("adapter_config.json")
    launch("export", "--to", "hf://me/tuned", "--overwrite")
    assert hub.repositories["me/tuned"]["files"] == ["config.json", "model.safetensors"]
    hub.repositories["me/open"] = {"private": False, "files": []}
    assert "is public" in launch("export", "--to", "hf://me/open", expect=2).stderr

    # A model that is not on this machine is exported from its host.
    shutil.rmtree(launch.results() / "model")
    assert launch.json("export", "--to", "fetched")["files"] == 2
    assert {path.name for path in (launch.folder / "fetched").iterdir()} == {"config.json", "model.safetensors"}


@pytest.mark.heavy
def test_a_checkpoint_is_not_given_to_a_job_that_was_changed_to_start_over(launch):
    launch.job("VERSION = 1" + SAVING)
    launch("run", expect=1)
    launch("resume", "--step", "0", "-y", "--set", "setup=false", expect=1)
    assert "changed with --step 0 after checkpoint 1" in launch("resume", "--set", "setup=true", expect=2).stderr
    assert "[0] version 1 None False" in launch("resume", "--step", "0", "-y", "--set", "setup=true").stdout


def test_a_path_given_with_set_starts_at_the_current_folder(here, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    (here / "mine.jsonl").write_text('{"text": "a"}\n')
    (host,) = api.dry_run("llama-8b-qlora", "g6", overrides=["train.data=mine.jsonl"]).hosts
    assert any("/mine.jsonl" in content for content in host.files.values())
    with pytest.raises(InputError, match=r"Did you mean .*mine\.jsonl"):
        api.dry_run("llama-8b-qlora", "g6", overrides=["train.data=mien.jsonl"])


def test_arguments_that_are_made_again_are_rescaled_once(monkeypatch):
    monkeypatch.setenv(rescaling.FIRST_RANKS_VARIABLE, "8")
    monkeypatch.setenv("WORLD_SIZE", "16")
    arguments = SimpleNamespace(per_device_train_batch_size=1, gradient_accumulation_steps=4)
    for _ in range(2):
        argument_patches._keep_global_batch(arguments)
        assert arguments.gradient_accumulation_steps == 2


def test_half_a_download_is_no_model(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "one", "b": "two"}}))
    for shard in ("one", "two"):
        assert not fetch.has_weights(tmp_path)
        (tmp_path / shard).touch()
    assert fetch.has_weights(tmp_path)


@pytest.mark.parametrize(("stack", "method", "offload"), [("p4d", "full", "nvme"), ("g4dn", "qlora", None)])
def test_a_gpu_stack_has_its_own_recipe_and_the_cuda_environment(here, monkeypatch, stack, method, offload):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    (host,) = (plan := api.dry_run(stack=stack)).hosts
    (recipe,) = [json.loads(content)["train"] for path, content in host.files.items() if path.endswith("recipe.json")]
    assert (plan.environment, recipe["method"]) == ("cuda", method)
    assert (recipe["strategy"] or {}).get("offload_optimizer") == offload
    assert host.env["CUDA_HOME"].startswith(host.env["LAUNCH_ENVIRONMENT"])
    assert host.env["HF_HUB_CACHE"].startswith(host.env["LAUNCH_SCRATCH"])


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ({"strategy": {"zero_stage": 2, "offload_optimizer": "nvme"}}, "nvme needs ZeRO stage 3"),
        ({"strategy": {"zero_stage": 1, "offload_param": "cpu"}}, "cpu needs ZeRO stage 3"),
        ({"strategy": {"zero_stage": 3}, "method": "qlora"}, "cannot shard 4-bit"),
        ({"strategy": {"deepspeed": "broken.json"}}, "broken.json:2: not valid JSON"),
        ({"strategy": {"deepspeed": {"zero_optimization": 3}}}, "not a DeepSpeed configuration"),
        ({"strategy": {"deepspeed": {}, "zero_stage": 3}}, "Remove the other keys"),
    ],
)
def test_a_strategy_that_cannot_work_is_refused(here, train, expected):
    (here / "broken.json").write_text('{"a": 1,\n"b"}')
    (here / "launch.yaml").write_text(json.dumps({"train": {"model": "org/name", "data": "org/rows", **train}}))
    with pytest.raises(InputError, match=expected):
        api.dry_run()


def test_a_folder_that_is_no_checkpoint_is_refused(launch):
    launch.job()
    launch.write("old/checkpoint-7/trainer_state.json", '{"global_step": 7}')
    assert "Did you mean" in launch("run", "--resume-from", "old", expect=2).stderr
    assert "no optimizer state" in launch("run", "--resume-from", "old/checkpoint-7", expect=2).stderr


@given(st.integers(1, 16), st.integers(1, 16), st.integers(1, 16), st.integers(1, 16))
def test_the_global_batch_is_kept_or_refused(per_device, accumulation, before, now):
    whole = per_device * accumulation * before
    if whole % now:
        with pytest.raises(InputError, match=f"set for {before} ranks, cannot be shared among {now}"):
            rescaling.rescale(per_device, accumulation, before, now)
    else:
        size, steps = rescaling.rescale(per_device, accumulation, before, now)
        assert size * steps * now == whole and size <= per_device


@pytest.mark.parametrize(
    ("batch", "accumulation", "generation", "ranks", "expected"),
    [(2, 2, 0, 4, (2, 1)), (2, 2, 1, 4, (1, 2)), (2, 2, 3, 1, (2, 4)), (3, 2, 1, 4, (3, 1))],
)
def test_a_rescaled_batch_divides_the_rollouts_if_the_ranks_do(batch, accumulation, generation, ranks, expected):
    assert rescaling.rescale(batch, accumulation, 2, ranks, generation) == expected


def test_a_checkpoint_of_other_ranks_gets_a_warning_before_hosts_are_made(here):
    (here / "job.py").touch()
    (here / "launch.yaml").write_text("{script: job.py, engine: torchrun}")
    (checkpoint := here / "checkpoint-2").mkdir()
    (checkpoint / "trainer_state.json").write_text('{"global_step": 2}')
    (checkpoint / "optimizer.pt").touch()
    checked, warned = checking.check(None, "local", None, []), []
    for rank in range(3):
        (checkpoint / f"rng_state_{rank}.pth").touch()
        events = []
        checking.prepare_inputs(checked, checkpoint, events.append)
        warned.append(any("will not equal an unbroken run's" in event.message for event in events))
    assert warned == [True, False, True]


def test_ops_follow_the_strategy_and_a_missing_compiler_or_libaio_is_named(tmp_path, monkeypatch):
    assert strategy.ops_for(strategy.Strategy().config()) == []
    assert strategy.ops_for(strategy.Strategy(offload_optimizer="nvme").config()) == ["cpu_adam", "async_io"]
    monkeypatch.setenv("CXX", "false")
    assert "libaio-dev" in ops.missing_packages(["async_io"]) and "libaio-dev" not in ops.missing_packages(["cpu_adam"])
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    assert ops.missing_packages(["cpu_adam"]) == {"g++": "a C++ compiler"}


def test_a_models_weights_are_downloaded_once():
    names = [
        "config.json",
        "model-1.safetensors",
        "pytorch_model.bin",
        "original/consolidated.00.pth",
        "onnx/config.json",
    ]
    assert fetch.needed([*names, "consolidated.safetensors"]) == ["model-1.safetensors", "config.json"]
    assert fetch.needed(["pytorch_model.bin", "training_args.bin"]) == ["pytorch_model.bin"]
