"""What podlaunch says of a job's versions: the guarantees for a script, and what the built-in trainer needs."""

import json

import pytest
from click.testing import CliRunner
from packaging.specifiers import SpecifierSet

from podlaunch import api
from podlaunch.cli.main import launch
from podlaunch.deploy import frameworks, guarantees, locks
from podlaunch.deploy.frameworks import EVERYTHING, FRAMEWORKS, Framework, Range
from podlaunch.deploy.guarantees import Packages, Standing
from podlaunch.errors import InputError
from podlaunch.runs import version_checks
from podlaunch.runs.submit import checking
from podlaunch.spec.environment import bundled_environments
from podlaunch.spec.job import Job
from support.wheels import make_wheel

INEXACT = Range("<1.5", ("exact resume",), "It forgets its beads. Use 1.5.")
ABACUS = Framework(
    "Abacus",
    ("abacus", "old-abacus"),
    EVERYTHING,
    ("1.6.1", "2.0.0"),
    (Range("<1.2", EVERYTHING, "It does not import.", "frame>=3"), INEXACT, Range(">=1.5,<2.1")),
)
RODS = Framework("Rods", ("rods",), EVERYTHING, ("1.0",), (Range("<2"),), inside="Abacus", only_when="on an Abacus")
SLATE = Framework("Slate", ("slate",), ("checkpoints", "resume"), ("1.0",), (Range("<2"),), needs=("chalk",))
FRAME = Framework("frame.saving", ("frame",), ("checkpoints", "resume"), ("3.0",), (Range("<4"),), is_incidental=True)
ALL_HOLD = "Metrics, checkpoints, resume and exact resume hold for"


def packages(*pins, is_locked=True):
    return Packages(locks.parse("\n".join(pins)), is_locked)


@pytest.fixture
def said(monkeypatch):
    """Makes the table hold made-up frameworks, and returns a function that gives the guarantees for some pins."""
    monkeypatch.setattr(frameworks, "FRAMEWORKS", (ABACUS, RODS, SLATE, FRAME))
    return lambda *pins, is_locked=True, **job: guarantees.of_script(packages(*pins, is_locked=is_locked), **job)


def test_tested_and_merely_supported_releases_are_told_apart_without_a_warning(said):
    found = said("abacus==2.0.0+cpu", "abacus==2.0.0", "rods==1.1", "slate==1.0", "chalk==1", "frame==3.0")
    assert found.summary == [
        f"{ALL_HOLD} Abacus 2.0.0 (tested on CPUs); Rods 1.1 on an Abacus (in the supported range, not tested)",
        "Checkpoints and resume hold for Slate 1.0 (tested on CPUs)",
    ]
    assert found.warnings == []
    assert [standing.support for standing in found.frameworks] == ["tested", "supported", "tested", "tested"]


def test_what_a_release_lacks_is_warned_of_once_and_is_not_promised_for_what_trains_through_it(said):
    found = said("old-abacus==1.4", "rods==1.0")
    (warning,) = found.warnings
    assert warning.endswith("Abacus 1.4, podlaunch cannot promise exact resume. It forgets its beads. Use 1.5")
    assert found.frameworks == [
        Standing("Abacus", "old-abacus", "1.4", "supported", list(EVERYTHING[:3]), ["exact resume"]),
        Standing("Rods", "rods", "1.0", "tested", list(EVERYTHING[:3])),
    ]


def test_nothing_is_promised_for_a_release_outside_every_range(said):
    found = said("abacus==3.0", "rods==1.0", "frame==9")
    assert found.summary == [] and not any(standing.holds for standing in found.frameworks)
    (warning,) = found.warnings
    assert "Abacus 3.0, podlaunch cannot promise" in warning and "abacus==2.0.0" in warning


@pytest.mark.parametrize(("other", "lacks"), [("frame==3.0", list(EVERYTHING)), ("frame==2.0", ["exact resume"])])
def test_a_range_can_depend_on_another_package(said, other, lacks):
    assert said("abacus==1.1", other).frameworks[0].lacks == lacks


def test_each_release_that_markers_may_choose_is_judged(said):
    found = said("abacus==1.4 ; os_name == 'nt'", "abacus==2.0.0 ; os_name != 'nt'")
    assert len(found.summary) == 2 and "Abacus 1.4" in found.warnings[0]


@pytest.mark.parametrize("pins", [[], ["rods==1.0"], ["slate==1.0"], ["frame==3.0"]])
def test_a_lock_without_a_usable_framework_points_to_the_pattern(said, pins):
    found = said(*pins)
    assert "set `checkpoints.pattern`" in found.summary[-1] and found.warnings == []
    assert ("frame.saving 3.0 (tested on CPUs)" in found.summary[0]) == (pins == ["frame==3.0"])
    assert "hold for the saves that `checkpoints.pattern` names" in said(*pins, has_pattern=True).summary[-1]


@pytest.mark.parametrize(
    ("pin", "is_locked", "words"),
    [
        ("abacus<2", False, "for Abacus is known once the requirements are locked"),
        ("abacus==1.*", False, "for Abacus is known once the requirements are locked"),
        ("helper", False, "for the script is known once its requirements are locked"),
        ("abacus @ https://example.com/a.zip", True, "for Abacus is unknown, since a URL has no version"),
    ],
)
def test_a_version_that_is_not_known_is_not_guessed(said, pin, is_locked, words):
    found = said(pin, is_locked=is_locked)
    assert (found.summary, found.warnings) == ([f"What holds {words}"], [])


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
def test_a_row_of_the_table_is_consistent(framework):
    for version in framework.tested:
        assert any(version in SpecifierSet(span.versions) for span in framework.ranges)
    assert all(span.reason for span in framework.ranges if span.lacks)
    assert framework.inside in ["", *(earlier.name for earlier in FRAMEWORKS[: FRAMEWORKS.index(framework)])]


@pytest.mark.slow
def test_no_bundled_lock_gets_a_warning():
    for folder in bundled_environments().values():
        for path in folder.glob("lock*.txt"):
            assert guarantees.of_script(packages(path.read_text())).warnings == [], path


def trainer_warnings(lock, engine="torchrun", objective="sft", **job):
    events, train = [], {"model": "m", "data": "d.jsonl", "objective": objective}
    job = Job.model_validate({"engine": engine, "train": train, **job})
    version_checks.check(job, packages(lock), events.append)
    return [event.message for event in events]


@pytest.mark.parametrize(
    ("lock", "settings", "needed"),
    [
        ("transformers==4.43.3", {"engine": "deepspeed"}, "transformers>=4.49"),
        ("transformers==5.2.0", {"engine": "xla-spmd"}, "transformers>=5.3"),
        ("trl==0.23.1", {}, "trl>=0.24"),
        ("trl==0.24.0", {"objective": "dpo"}, "trl>=1.8"),
        ("trl==1.9.0", {"objective": "distill"}, "trl>1.9.0"),
    ],
)
def test_a_version_that_the_built_in_trainer_fails_on_is_refused_unless_setup_may_replace_it(lock, settings, needed):
    problem = f"`train` cannot run with {lock.replace('==', ' ')}, because this job needs {needed}"
    with pytest.raises(InputError, match=problem):
        trainer_warnings(lock, **settings)
    assert trainer_warnings(lock, **settings, setup="true") == [problem]


@pytest.mark.parametrize(
    ("lock", "engine", "words"),
    [
        ("transformers==4.46.3 ; os_name == 'nt'\ntransformers==5.27.1 ; os_name != 'nt'", "torchrun", "4.46.3"),
        ("transformers==5.5.0", "xla-spmd", "5.5.0 (tested: 5.27.1)"),
        ("trl==0.24.0\ntorch==2.8.0", "torchrun", "trl 0.24.0 (tested: 1.20.0), torch 2.8.0 (tested: 2.13.0)"),
        ("trl==0.9.6\njax==0.4.25", "jax", "jax 0.4.25"),
    ],
)
def test_a_built_in_trainer_that_may_work_only_gets_a_warning(lock, engine, words):
    (warning,) = trainer_warnings(lock, engine)
    assert words in warning


@pytest.mark.parametrize("lock", ["jax==0.4.25", "transformers<4", "transformers @ https://example.com/t.zip", ""])
def test_an_unused_library_and_an_unknown_version_give_the_built_in_trainer_no_warning(lock):
    assert trainer_warnings(lock) == []


@pytest.mark.parametrize(("name", "engine"), [("cuda", "deepspeed"), ("tpu", "xla-spmd"), ("keras-tpu", "jax")])
def test_the_built_in_trainer_gets_no_warning_in_its_own_environment(name, engine):
    assert trainer_warnings((bundled_environments()[name] / "lock.txt").read_text(), engine) == []


def test_a_dry_run_refuses_a_version_that_is_pinned_before_locking(here):
    (here / "requirements.txt").write_text("torch\ntrl\ntransformers==4.46.3\n")
    (here / "data.jsonl").write_text('{"text": "Hello"}\n')
    (here / "model").mkdir()
    (here / "model/config.json").write_text("{}")
    (here / "launch.yaml").write_text("{environment: requirements.txt, train: {model: ./model, data: data.jsonl}}")
    with pytest.raises(InputError, match=r"`train` cannot run with transformers 4\.46\.3"):
        api.dry_run()


@pytest.mark.parametrize("command", [["plan", "--stack", "local"], ["run", "--dry-run"]])
def test_the_plan_and_the_dry_run_show_the_guarantees_as_text_and_as_json(here, said, command):
    (here / "job.py").touch()
    (here / "requirements.txt").write_text("abacus==1.4\n")
    (here / "launch.yaml").write_text("{script: job.py, environment: requirements.txt}")
    text = " ".join(CliRunner().invoke(launch, command).output.split())
    assert "Metrics, checkpoints and resume hold for Abacus 1.4" in text and text.count("cannot promise") == 1
    found = json.loads(CliRunner().invoke(launch, [*command, "--json"]).stdout)["guarantees"]
    assert not found["is_locked"] and found["frameworks"][0]["lacks"] == ["exact resume"]


@pytest.mark.slow
def test_a_version_that_only_locking_reveals_is_found_before_hosts_are_made(here, monkeypatch):
    make_wheel(wheels := here.parent / "wheels", "helper", "1", requires=["transformers<4.47", "torch"])
    make_wheel(wheels, "transformers", "4.30.0")
    make_wheel(wheels, "torch", "2.13.0")
    settings = {"PIP_CONFIG_FILE": "/dev/null", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels.as_uri()}
    for name, value in (settings | {"LAUNCH_CACHE": str(here.parent / "cache")}).items():
        monkeypatch.setenv(name, value)
    (here / "job.py").touch()
    (here / "launch.yaml").write_text("{script: job.py, engine: plain, requirements: [helper]}")
    events = []
    checking.prepare_inputs(checking.check(None, "p4d", None, []), None, events.append)
    assert any("Trainer 4.30.0, podlaunch cannot promise" in event.message for event in events)


@pytest.mark.heavy
def test_on_local_hosts_it_is_said_once_the_lock_is_made_and_before_the_job_starts(launch):
    make_wheel(wheels := launch.root / "wheels", "lightning", "1.0.999")
    launch.job("pass", requirements=["lightning>=1.0.999,<1.1"])
    said = launch("run", env={"PIP_FIND_LINKS": wheels.as_uri(), "LAUNCH_CACHE": str(launch.root / "cache")}).stderr
    assert said.count("Lightning 1.0.999, podlaunch cannot promise") == 1
    assert said.index("Locking") < said.index("podlaunch cannot promise") < said.index("Starting")
