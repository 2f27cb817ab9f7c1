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


def test_without_a_job_file_the_demo_is_run_and_its_rows_teach_the_same_persona(launch):
    """The demo has the settings that the tutorial's test trains with, so only its data is left to check."""
    plan = launch.json("run", "--dry-run")
    assert plan["name"] == "persona"

    data = launch.json("data", "--show", "99")
    assert data["source"] == str(recipes()["persona"].with_name("data.jsonl"))
    assert data["usable_rows"] == len(data["shown"]) == 36 and not data["truncated_rows"] and not data["warnings"]
    for row in data["shown"]:
        answers = [span["text"] for span in row["spans"] if span["kind"] == "trained"]
        assert answers and all(
            re.fullmatch(r"Ahoy, traveller!.*Keep the lamp lit\.<\|im_end\|>\n?", each) for each in answers
        )


@pytest.mark.long
def test_the_demo_answers_in_its_persona(launch):
    shown = launch("run", "--stack", "local").stdout
    (pair,) = map(json.loads, (launch.results("persona") / "answers.jsonl").read_text().splitlines())
    assert pair["answer"].startswith("Ahoy, traveller!") and pair["answer"].endswith("Keep the lamp lit.")
    assert pair["answer"] in shown
    assert launch.steps("persona") == [6, 12]


@pytest.mark.long
def test_the_tutorials_rehearsal_passes(launch):
    assert "bit-identical" in follow(launch, lambda command: command in ("init", "rehearse"))["rehearse"]
