"""A saved model has the template and the end token that it was trained with, and its base's other settings."""

import json
import shutil

import pytest

from support.training import OWN_TEMPLATE, OWN_TOKENS, assert_generates_as_trained, losses, weights

pytestmark = [pytest.mark.timeout(900), pytest.mark.heavy, pytest.mark.long]

OWN = OWN_TOKENS | {"max_steps": 2, "save_steps": 1}


def read(path):
    return json.loads(path.read_text())


def test_a_full_model_and_its_checkpoints(launch, recipe, tiny):
    launch.write("mine.jinja", OWN_TEMPLATE)
    recipe("full", "torchrun", assistant_only_loss=True, **OWN)
    said = launch("run").stdout
    model = launch.results() / "model"
    assert_generates_as_trained(model)
    base, saved = read(tiny.model / "config.json"), read(model / "config.json")
    changed = {name for name in base | saved if base.get(name) != saved.get(name)}
    assert changed == {"eos_token_id", "pad_token_id"} and all(f"config.json's {name} is" in said for name in changed)
    # Four rows of "What is N?=It is M.<s>". The plain template would give 40 tokens a row.
    assert 4 * 20 <= launch.metrics()[0]["num_tokens"] <= 4 * 23

    launch("export", "r", "--to", "early", "--step", "1")
    assert_generates_as_trained(launch.folder / "early")

    unbroken = losses(launch), weights(launch)
    launch.write("mine.jinja", OWN_TEMPLATE.replace("'='", "':'"))
    assert "chat_template_path has changed" in launch("resume", "--step", "1", "--sync", "-y", expect=2).stderr
    (launch.folder / "mine.jinja").unlink()
    shutil.rmtree(model)
    launch("resume", "--step", "1", "-y")
    assert (losses(launch), weights(launch)) == unbroken
    assert_generates_as_trained(model)


def test_an_adapters_checkpoint_merges_into_a_model_that_stops_as_trained(launch, recipe):
    launch.write("mine.jinja", OWN_TEMPLATE)
    recipe("lora", "torchrun", **OWN)
    launch("run")
    launch("export", "r", "--to", "merged", "--merge", "--step", "1")
    assert_generates_as_trained(launch.folder / "merged")
