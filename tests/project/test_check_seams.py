"""tools/check_seams.py finds shared code that tells variants apart, and ignores code that only looks alike."""

import importlib.util
import re
from pathlib import Path

import pytest

SHARED_FILE = "launcher/podlaunch/runs/example.py"


@pytest.fixture(scope="module")
def tool():
    spec = importlib.util.spec_from_file_location("check_seams", Path(__file__).parents[2] / "tools/check_seams.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def check(tool, tmp_path, monkeypatch, capsys):
    """Return a function that adds a file to an empty tree, runs the tool, and returns its exit code and lines."""
    monkeypatch.setattr(tool, "ROOT", tmp_path)

    def run(source, name=SHARED_FILE):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
        return tool.main(), capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize(
    ("source", "seam"),
    [
        ('job.engine == "jax"', "engine"),
        ('"plain" != chosen_engine', "engine"),
        ('engine in ("deepspeed", "torchrun")', "engine"),
        ("job.engine == SPMD", "engine"),
        ("job.engine == DEFAULT_ENGINE", "engine"),
        ('job.engine.startswith("xla")', "engine"),
        ('match job.engine:\n    case "jax": pass', "engine"),
        ('{"deepspeed": 1, "torchrun": 2}', "engine"),
        ('cluster.kind == "adopted"', "source of a stack"),
        ("isinstance(config, stackconfig.LocalConfig)", "source of a stack"),
        ('config.kind != "tpu"', "kind of host"),
        ("isinstance(config, Other | Ec2Config)", "kind of host"),
        ('url.scheme == "s3"', "cloud"),
        ("isinstance(config, (Other, GoogleConfig))", "cloud"),
        ("isinstance(store, BucketStore)", "run storage"),
        ("if run.bucket: pass", "run storage"),
        ("if url := self._run.bucket: pass", "run storage"),
        ("while header.bucket: pass", "run storage"),
        ("a if run.bucket else b", "run storage"),
        ("a and deployment.store", "run storage"),
        ("not run.bucket", "run storage"),
        ("run.bucket is None", "run storage"),
        ("[run for run in runs if run.bucket]", "run storage"),
        ('train.objective == "sft"', "objective"),
    ],
)
def test_a_leak_is_reported_with_its_place_and_its_seam(check, source, seam):
    code, (finding, advice) = check(f"import os\n{source}\n")
    assert code == 1 and "docs/contributing.md" in advice
    assert finding.startswith(f"{SHARED_FILE}:2: `") and finding.endswith(f"` depends on the {seam}")


@pytest.mark.parametrize(
    "source",
    [
        "ENGINES[job.engine].launch(placement)",
        "job.engine == earlier.engine",
        "job.engine is None",
        'package == "deepspeed"',
        'cluster.accelerator == "tpu"',
        'event.kind == "phase"',
        "frame.kind == Kind.RESULT",
        'url.scheme == "https"',
        'module.startswith("jax")',
        'job.engine.startswith("-")',
        'match event.kind:\n    case "phase": pass',
        'match package:\n    case "jax": pass',
        '{"jax": 1}',
        '{"jax": 1, "numpy": 2}',
        "isinstance(config, CloudConfig)",
        "upload(run.bucket)",
        "if config.bucket: pass",
        "if run.bucket_name: pass",
        '# job.engine == "jax"',
    ],
)
def test_code_that_only_looks_like_a_leak_passes(check, source):
    assert check(source) == (0, [])


@pytest.mark.parametrize(
    ("name", "source", "code"),
    [
        ("launcher/podlaunch/engines/xla.py", 'engine == "xla-spmd"', 0),
        ("launcher/podlaunch/providers/aws/example.py", 'kind == "ec2"', 0),
        ("launcher/podlaunch/engines/xla.py", 'kind == "ec2"', 1),
        ("launcher/podlaunch/engines/plan.py", 'engine == "xla-spmd"', 1),
        ("payload/podlaunch_payload/example.py", 'engine == "xla-spmd"', 1),
        ("stacks/podlaunch_stacks/example.py", 'kind == "ec2"', 1),
        ("tests/test_example.py", 'kind == "ec2"', 0),
    ],
)
def test_only_a_seams_own_files_may_tell_its_variants_apart(check, name, source, code):
    assert check(source, name)[0] == code


def test_every_leak_of_every_file_is_reported(check):
    other = "stacks/podlaunch_stacks/example.py"
    check('kind == "ec2"', other)
    code, (*findings, _advice) = check('def f():\n    if engine == "jax":\n        return scheme == "s3"\n')
    assert code == 1
    assert findings == [
        f"{SHARED_FILE}:2: `engine == 'jax'` depends on the engine",
        f"{SHARED_FILE}:3: `scheme == 's3'` depends on the cloud",
        f"{other}:1: `kind == 'ec2'` depends on the kind of host",
    ]


def test_every_class_that_the_tool_names_exists(tool):
    """If a class were renamed, the tool would stop finding its uses and still pass."""
    sources = [path.read_text() for folder in tool.SOURCES for path in (tool.ROOT / folder).rglob("*.py")]
    defined = set(re.findall(r"(?m)^class (\w+)", "\n".join(sources)))
    assert not {name for seam in tool.SEAMS for name in seam.classes} - defined


def test_every_file_that_the_tool_names_exists(tool):
    names = [*tool.SOURCES, *(home for seam in tool.SEAMS for home in seam.homes)]
    assert not [name for name in names if not (tool.ROOT / name).exists()]
