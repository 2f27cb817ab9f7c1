"""A saved model has the template and the end token that it was trained with, and its base's other settings."""

import json
import shutil

import pytest

from support.training import losses, weights

pytestmark = [pytest.mark.timeout(900), pytest.mark.heavy]

TEMPLATE = "{% for m in messages %}{{ m.content ~ (eos_token if m.role == 'assistant' else '=') }}{% endfor %}"
OWN = {"chat_template_path": "mine.jinja", "eos_token": "<s>", "max_steps": 2, "save_steps": 1}


def read(path):
    return json.loads(path.read_text())


def check_generates_as_trained(folder):
    assert (folder / "chat_template.jinja").read_text() == TEMPLATE
    assert read(folder / "tokenizer_config.json")["eos_token"] == "<s>"
    assert sorted(read(folder / "generation_config.json")["eos_token_id"]) == [0, 1]
    assert read(folder / "config.json")["use_cache"] is True


@pytest.mark.long
def test_a_full_model_and_its_checkpoints(launch, recipe, tiny):
    launch.write("mine.jinja", TEMPLATE)
    recipe("full", "torchrun", assistant_only_loss=True, **OWN)
    said = launch("run").stdout
    model = launch.results() / "model"
    check_generates_as_trained(model)
    base, saved = read(tiny.model / "config.json"), read(model / "config.json")
    changed = {name for name in base | saved if base.get(name) != saved.get(name)}
    assert changed == {"eos_token_id", "pad_token_id"} and all(f"config.json's {name} is" in said for name in changed)
    # Four rows of "What is N?=It is M.<s>". The plain template would give 40 tokens a row.
    assert 4 * 20 <= launch.metrics()[0]["num_tokens"] <= 4 * 23

    launch("export", "r", "--to", "early", "--step", "1")
    check_generates_as_trained(launch.folder / "early")

    unbroken = losses(launch), weights(launch)
    launch.write("mine.jinja", TEMPLATE.replace("'='", "':'"))
    assert "chat_template_path has changed" in launch("resume", "--step", "1", "--sync", "-y", expect=2).stderr
    (launch.folder / "mine.jinja").unlink()
    shutil.rmtree(model)
    launch("resume", "--step", "1", "-y")
    assert (losses(launch), weights(launch)) == unbroken
    check_generates_as_trained(model)


@pytest.mark.long
def test_an_adapters_checkpoint_merges_into_a_model_that_stops_as_trained(launch, recipe):
    launch.write("mine.jinja", TEMPLATE)
    recipe("lora", "torchrun", **OWN)
    launch("run")
    launch("export", "r", "--to", "merged", "--merge", "--step", "1")
    check_generates_as_trained(launch.folder / "merged")
