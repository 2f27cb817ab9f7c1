"""A job's model comes from the Hub, through the real client and a stand-in that fails as the Hub does."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api

from podlaunch.errors import InputError
from podlaunch.runs import models
from podlaunch.runs.submit import checking
from podlaunch.sizing.modelfiles import ModelFiles
from podlaunch.spec.job import Job
from podlaunch_payload.train.tasks import fetch
from support.hub import Hub
from support.models import LLAMA_8B, write_job

MODEL = "org/small"
SMALL_FILES = {"config.json": '{"version": 1}', "tokenizer.json": "words"}
FILES = SMALL_FILES | {"model.safetensors": "weights"}
FOR_EVER = 10_000


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client reads its variables once, so its settings are changed in place. Pauses are noted and not made."""
    hub = Hub()
    hub.pauses = []
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(time, "sleep", hub.pauses.append)
    yield hub
    hub.close()


def job_of(method="lora"):
    return Job.model_validate({"train": {"model": MODEL, "data": {"path": "org/rows"}, "method": method}})


def contents(folder):
    return {path.name: path.read_text() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("request_pattern", "status", "times", "after"),
    [
        ("HEAD .*config.json", 429, 1, 0),
        ("HEAD .*config.json", 502, 10, 0),
        ("GET .*/tree/", 503, 20, 0),
        ("GET .*/tree/", 503, 20, 1),  # the client's own listing, after which it passes off what it has as the whole
        ("GET .*config.json", 500, 1, 0),
        ("GET .*safetensors", 502, 3, 0),
    ],
)
def test_a_download_rides_out_passing_errors(hub, request_pattern, status, times, after):
    commit = hub.publish(MODEL, FILES)
    hub.fail(request_pattern, status, times, after)
    answer = fetch.main([MODEL])
    assert answer["revision"] == commit and contents(answer["folder"]) == FILES and hub.pauses


@pytest.mark.slow
def test_a_download_outwaits_the_rate_limits_window_and_then_says_so_in_one_line(hub, tmp_path):
    hub.publish(MODEL, FILES)
    hub.fail("", 429, FOR_EVER)
    program = f"""if 1:
        import atexit, runpy, time
        time.sleep = (pauses := []).append
        atexit.register(lambda: print(sum(pauses)))
        runpy.run_module({fetch.__name__!r}, run_name="__main__")"""
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
    done = subprocess.run([sys.executable, "-c", program, MODEL], env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "429" in done.stderr.splitlines()[-1] and "launch resume" in done.stderr.splitlines()[-1]
    assert 300 < float(done.stdout.splitlines()[-1]) < 600


def test_a_refusal_is_not_waited_out(hub):
    with pytest.raises(InputError, match="is gated"):
        fetch.download("org/gated", None)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("trouble", ["errors", "gone", "offline"])
def test_without_the_hub_a_host_finds_the_model_that_it_fetched_before(hub, monkeypatch, trouble):
    hub.publish(MODEL, FILES)
    first = fetch.main([MODEL, fetch.main(["--resolve", MODEL])["revision"]])
    if trouble == "errors":
        hub.fail("", 502, FOR_EVER)
    elif trouble == "gone":
        hub.close()
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch.main([MODEL, fetch.main(["--resolve", MODEL])["revision"]]) == first
    assert sum(hub.pauses) < 20


@pytest.mark.parametrize("flags", [[], ["--no-weights"]])
def test_a_cached_config_is_not_taken_for_the_model(hub, flags):
    hub.publish(MODEL, FILES)
    commit = fetch.main(["--resolve", MODEL])["revision"]
    hub.fail("", 502, 8)
    assert contents(fetch.main([*flags, MODEL, commit])["folder"]) == (SMALL_FILES if flags else FILES)


def test_the_check_before_a_run_rides_out_an_error_and_warns_of_lasting_ones(hub):
    hub.publish(MODEL, FILES)
    events = []
    hub.fail("HEAD", 429)
    models.check_access(job_of(), events.append)
    assert not events
    hub.fail("HEAD", 502, FOR_EVER)
    models.check_access(job_of(), events.append)
    assert "502" in events[0].message and sum(hub.pauses) < 20


@pytest.mark.parametrize(
    "held", ["model-Q4_K_M.gguf", "onnx/model.onnx", "adapter_model.safetensors", "consolidated.safetensors"]
)
def test_a_model_without_usable_weights_is_refused_unless_it_is_trained_from_scratch(hub, held):
    hub.publish(MODEL, SMALL_FILES | {held: "weights"})
    for attempt in (lambda: models.check_access(job_of(), print), lambda: fetch.download(MODEL, None)):
        with pytest.raises(InputError, match=f"has no weights that transformers can train, only {held}"):
            attempt()
    models.check_access(job_of("scratch"), print)
    assert contents(fetch.download(MODEL, None, with_weights=False)) == SMALL_FILES


def test_a_folder_without_weights_is_refused_before_hosts_are_made(here):
    def weigh(*overrides):
        return checking.prepare_inputs(checking.check(None, "p4d", None, overrides), None)

    write_job(here, LLAMA_8B, rows=1, words=1, method="lora")
    (here / "model/model.gguf").touch()
    with pytest.raises(InputError, match=r"has no weights .* only model\.gguf"):
        weigh()
    assert weigh("train.method=scratch").inputs
    (here / "model/pytorch_model.bin").touch()
    assert weigh().inputs


def test_an_adapter_does_not_hide_the_weights_beside_it():
    assert fetch.needed(["adapter_model.safetensors", "pytorch_model.bin"]) == ["pytorch_model.bin"]


def test_a_plan_reads_the_branch_as_it_is_now_or_else_as_it_was_last_seen(hub):
    def read():
        files = ModelFiles(job_of().train, "")
        return files.find("tokenizer.json").read_text(), files.config()["version"]

    hub.publish(MODEL, FILES)
    assert read() == ("words", 1)
    hub.publish(MODEL, {"config.json": json.dumps({"version": 2}), "tokenizer.json": "more words"})
    assert read() == ("more words", 2)
    hub.close()
    assert read() == ("more words", 2) and not hub.pauses
