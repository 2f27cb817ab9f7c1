"""Scripts on older releases of transformers, accelerate, peft and trl, which are really installed."""

import json
import os

import pytest

from support.older import MIDDLE, OLDEST
from support.ranks import assert_equal, serving, trainer_on
from support.training import python_of, run_python, source_of, weights

pytestmark = [pytest.mark.timeout(900), pytest.mark.heavy]
long = pytest.mark.long

# An epoch has three steps, so steps 4 and 5 are in the middle of the second. The logs come at steps 3 and 6.
BY_EPOCH = {"eval_strategy": "epoch", "logging_steps": 5}
ACCUMULATING = {"gradient_accumulation_steps": 2, "rows": 24}
SAVING = {"save_strategy": "steps", "save_steps": 1}
BEST = {"load_best_model_at_end": True, "max_steps": 4} | SAVING


@pytest.fixture(scope="module", params=[OLDEST, pytest.param(MIDDLE, marks=long)], ids=lambda folder: folder.name)
def environment(request):
    return request.param


@pytest.fixture(scope="module")
def python(environment, tmp_path_factory):
    return python_of(environment, tmp_path_factory.mktemp("install"))


@pytest.fixture(scope="module")
def server(python):
    # TRANSFORMERS_SOURCE can name a folder that holds another release of transformers.
    with serving(python, "older_cases", os.environ.get("TRANSFORMERS_SOURCE")) as process:
        yield process


@pytest.fixture
def train(server, tmp_path):
    return trainer_on(server, tmp_path, in_attempt=True)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        pytest.param({}, [4, 8], id="Trainer"),
        pytest.param(BY_EPOCH, [3], id="Trainer-by-epoch"),
        pytest.param(BY_EPOCH | {"logging_strategy": "epoch"}, [3, 5], id="Trainer-logged-by-epoch", marks=long),
        pytest.param(ACCUMULATING | {"lora": True}, [2, 3, 4], id="Trainer-lora-accumulating", marks=long),
        pytest.param({"name": "SFT", "lora": True}, [1, 5, 8], id="SFT-lora", marks=long),
        pytest.param({"name": "DPO"}, [4], id="DPO", marks=long),
        pytest.param({"name": "DPO", "lora": True, "precompute_ref_log_probs": True}, [4], id="DPO-lora", marks=long),
    ],
)
def test_a_resumed_trainer_logs_and_learns_what_an_unbroken_one_does(train, settings, steps):
    unbroken = train(settings)
    assert "may not equal" not in unbroken.output
    for step in steps:
        resumed = train(settings, unbroken, step)
        assert_equal(resumed, unbroken)
        assert "not a single sample" not in resumed.output


@long
def test_one_rank_resumes_in_a_later_epoch(train):
    unbroken = train({"rows": 6}, ranks=1)
    assert_equal(train({"rows": 6}, unbroken, 4, ranks=1), unbroken)


def test_an_epoch_that_ends_in_a_short_step_resumes_exactly_or_is_warned_of_first(train, environment):
    settings = {"gradient_accumulation_steps": 2, "rows": 20}
    unbroken = train(settings)
    resumed = train(settings, unbroken, 4)
    if environment == MIDDLE:
        assert_equal(resumed, unbroken)
    else:
        assert "a resume may not equal an unbroken run: transformers before 4.57 loses its place" in unbroken.output
        assert "checkpoint-4 is not exact" in resumed.output and resumed.weights != unbroken.weights


@long
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("best", [1, 4])
def test_every_rank_ends_with_the_best_weights(train, best, lora):
    attempt = train(BEST | {"scores": [int(step == best) for step in (1, 2, 3, 4)], "lora": lora})
    (saved,) = (attempt.hosts[0] / f"out/checkpoint-{best}").glob("*.safetensors")
    assert attempt.weights == saved.read_bytes() and len(set(attempt.sums)) == 1


@long
def test_a_resume_keeps_the_best_score_and_the_patience_without_the_best_checkpoint(train):
    settings = BEST | {"scores": [5, 1, 2, 3, 4, 4], "patience": 3, "max_steps": 6}
    unbroken = train(settings)
    resumed = train(settings | {"save_total_limit": 1}, unbroken, 2)
    assert resumed.logs == unbroken.logs and resumed.logs[-1]["step"] == 4


@pytest.mark.parametrize(
    ("fault", "lost"),
    [
        pytest.param("rename_logs", "Trainer's metrics", marks=long),
        ("change_waiting", "committed checkpoints, so a restart begins at step 0"),
        ("block_second_host", "committing its checkpoints"),
    ],
)
def test_a_hook_that_fails_is_given_up_with_one_warning_and_all_ranks_finish(train, fault, lost):
    attempt = train({"fault": fault, "max_steps": 3})
    assert attempt.output.count("the job goes on without") == 1 and f"goes on without {lost}" in attempt.output
    assert attempt.logs[-1]["step"] == 3


@long
def test_an_exception_in_the_scripts_own_callback_ends_the_job(train):
    settings = BY_EPOCH | {"max_steps": 4}
    for earlier in (None, train(settings)):
        failed = train(settings | {"fault": "fail_in_the_script"}, earlier, 3, expect=1)
        assert "no attribute 'no_such_field'" in failed.output and "goes on without" not in failed.output


@long
def test_a_model_is_loaded_and_asked_in_the_scripts_own_environment(train, python):
    model = train({"name": "SFT", "max_steps": 1}, ranks=1).hosts[0] / "model"
    request = {"model": str(model), "base": None, "revision": None, "four_bit": False, "trust_remote_code": False}
    request |= {"questions": ["1 2"], "max_new_tokens": 3}
    program = f"from podlaunch_payload.train.tasks import generate; print(*generate.main({request!r}))"
    answer = run_python(python, "-c", program, env={}).stdout.splitlines()[-1]
    assert answer.replace(" ", "").isdigit()


def test_killed_ranks_on_two_hosts_end_with_the_model_of_an_unbroken_run(launch, environment):
    """The first stage is a Trainer that loads its best checkpoint, and the second is trl's SFTTrainer with LoRA."""
    keys = {"environment": str(environment), "env": {"PLAN": "{}"}, "limits": {"max_restarts": 2}}
    launch.job(source_of("older_cases.py"), engine="torchrun", **keys)
    launch("run", "--name", "unbroken")
    unbroken_sums = {path.name: path.read_text() for path in launch.signals.glob("sum-*")}
    assert len(unbroken_sums) == 4 and len(set(unbroken_sums.values())) == 2
    for signal in launch.signals.iterdir():
        signal.unlink()

    # Each kill is a stage, its step, and the run's last checkpoint before that.
    kills = [("Trainer", 5, 4), ("SFT", 5, 11)] if environment == MIDDLE else [("SFT", 5, 11)]
    plan = {attempt: kill[:2] for attempt, kill in enumerate(kills, 1)}
    running = launch.spawn("run", "--json", "--set", f"env.PLAN={json.dumps(plan)}")
    for attempt, (_, _, committed) in enumerate(kills, 1):
        launch.wait_for_commit(committed)
        launch.allow(f"kill-{attempt}")
    output, errors = running.communicate()
    last = len(kills) + 1
    assert running.returncode == 0, errors
    assert json.loads(output)["attempt"] == last and "goes on without" not in output and "not exact" not in output

    assert sorted(path.name for path in launch.signals.glob(f"trained-{last}-*")) == [
        f"trained-{last}-SFT-{step}" for step in (5, 6, 7, 8)
    ]
    assert {path.name: path.read_text() for path in launch.signals.glob("sum-*")} == unbroken_sums
    assert weights(launch) == weights(launch, "unbroken")
    assert curve(launch) == curve(launch, "unbroken") != []
    assert [(each["step"], each["stage"]) for each in launch.json("checkpoints") if each["best"]] == [(2, 1)]


def curve(launch, run="r"):
    return [(record.get("stage"), record["step"], record["loss"]) for record in launch.metrics(run) if "loss" in record]
