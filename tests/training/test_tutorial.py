"""Follows docs/tutorial.md as written. tests/project/test_manual.py checks that its cloud commands parse."""

import json
import re
import shlex
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from podlaunch.spec.jobfile import DEFAULT_RECIPE, recipes

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
LOCAL_PART, _ = (Path(__file__).parents[2] / "docs/tutorial.md").read_text().split("\n## Train on a cloud\n")
BLOCK = re.compile(r"(?ms)(?:Save this as `([^`]+)`:\n\n)?^```(\w+)\n(.*?)^```$")


def follow(launch, is_wanted):
    """Write the tutorial's files and run its wanted commands, in order. Return each command's stdout by its name."""
    printed = {}
    for file_name, language, content in BLOCK.findall(LOCAL_PART):
        if file_name:
            launch.write(file_name, content)
        elif language == "sh":
            for line in content.splitlines():
                program, command, *words = shlex.split(line, comments=True)
                assert program == "launch"
                if is_wanted(command):
                    printed[command] = launch(command, *words).stdout
    return printed


def test_the_tutorial_leads_from_a_data_file_to_a_model_that_answers_in_its_persona(launch):
    printed = follow(launch, lambda command: command != "rehearse")

    (pair,) = map(json.loads, (launch.results("keeper") / "answers.jsonl").read_text().splitlines())
    for answer in (pair["answer"], printed["generate"].strip()):
        assert answer.startswith("Ahoy, traveller!") and answer.endswith("Keep the lamp lit.")
    assert pair["answer"] in printed["run"]
    assert launch.steps("keeper") == [6, 12]
    assert (launch.folder / "keeper-model/model.safetensors").exists()
    assert not (launch.folder / "keeper-model/adapter_config.json").exists()

    # The tutorial has the settings of `make demo`, so this test covers those too.
    yaml = YAML(typ="safe")
    job, demo = yaml.load(launch.folder / "launch.yaml"), yaml.load(recipes()[DEFAULT_RECIPE])
    job["name"], job["train"]["data"] = demo["name"], demo["train"]["data"]
    assert job == demo


@pytest.mark.long
def test_the_tutorials_rehearsal_passes(launch):
    assert "bit-identical" in follow(launch, lambda command: command in ("init", "rehearse"))["rehearse"]
