"""The manual, the schema and the examples are held to the product."""

import json
import re
import runpy
import shlex
from pathlib import Path

import click
import jsonschema
import pytest
from ruamel.yaml import YAML

from podlaunch import api
from podlaunch.cli import main
from podlaunch.deploy.frameworks import FRAMEWORKS
from podlaunch.spec.job import Job
from podlaunch.spec.jobfile import recipes
from podlaunch.spec.outputs import ClusterOutput
from podlaunch.spec.stack import read_config
from podlaunch.spec.stackconfig import Ec2Config, TpuConfig, key_of
from podlaunch_payload.yamlfile import Document

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def headings(page):
    titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def assert_is_a_job(path):
    jsonschema.validate(YAML(typ="safe").load(path), api.job_schema())
    Document(path, lambda keys: keys[:1] in (("args",), ("env",))).load().validate(Job)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_resolve_its_commands_parse_and_its_jobs_validate(page, tmp_path):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        assert (linked := page.parent / (target or page.name)).exists()
        assert not anchor or anchor in headings(linked), (target, anchor)
    for line in re.findall(r"(?m)^launch ([^>\n]*)", text):
        name, *words = shlex.split(line, comments=True)
        main.launch.get_command(click.Context(main.launch), name).make_context(name, words)
    for block in re.findall(r"(?s)```yaml\n(?!config:)(.*?)```", text):
        (tmp_path / "job.yaml").write_text(block)
        assert_is_a_job(tmp_path / "job.yaml")


def test_every_key_of_a_stack_is_documented_and_the_examples_are_valid(tmp_path):
    text = (ROOT / "docs/stacks.md").read_text()
    keys = {key_of(key).removeprefix("podlaunch:") for model in (TpuConfig, Ec2Config) for key in model.model_fields}
    assert not {key for key in keys if f"`{key}`" not in text}
    assert not {key for key in ClusterOutput.model_fields if f"`{key}`" not in (ROOT / "docs/clouds.md").read_text()}
    for block in re.findall(r"(?s)```yaml\n(config:.*?)```", text):
        (tmp_path / "Pulumi.example.yaml").write_text(block)
        assert read_config(tmp_path / "Pulumi.example.yaml").kind in ("tpu", "ec2")


def test_every_command_and_public_function_is_documented_and_the_job_reference_is_current():
    assert not {name for name in main.COMMANDS if f"`{name}" not in (ROOT / "docs/commands.md").read_text()}
    assert not {
        name for name in api.__all__ if name.islower() and f"`{name}`" not in (ROOT / "docs/python.md").read_text()
    }
    page = (ROOT / "docs/jobs.md").read_text()
    assert "| `train.lora.r` | `8` |" in page
    assert runpy.run_path(str(ROOT / "tools/reference.py"))["with_table"](page) == page, "run `make docs`"


def test_the_schema_takes_every_bundled_job_and_no_slip(here):
    api.init()
    assert (here / "launch.yaml").read_text().startswith("# yaml-language-server: $schema=launch.schema.json\n")
    jsonschema.Draft202012Validator.check_schema(schema := json.loads((here / "launch.schema.json").read_text()))
    for path in (*recipes().values(), *ROOT.glob("examples/*/launch.yaml")):
        assert_is_a_job(path)
    train = {"model": "m", "data": "d"}
    for slip in (
        {},
        {"script": "a", "engin": "plain"},
        {"script": "a", "train": train},
        {"script": "a", "engine": "x"},
    ):
        assert not jsonschema.Draft202012Validator(schema).is_valid(slip)
    assert not jsonschema.Draft202012Validator(schema).is_valid({"train": train | {"args": {"max_steps": "many"}}})


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
def test_the_table_of_frameworks_has_the_releases_that_a_plan_calls_tested(framework):
    section = (ROOT / "docs/scripts.md").read_text().partition("## Frameworks and versions")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in section.splitlines() if line.startswith("|")]
    (row,) = [row for row in rows if row[0].lstrip("[").startswith(framework.name)]
    assert row[2] == ", ".join(framework.tested)
