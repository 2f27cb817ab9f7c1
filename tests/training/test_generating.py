"""GRPO and distillation on trl's real trainers, with a tiny model."""

import contextlib
import json
import math
import shutil

import pytest

from podlaunch_payload.train.rewards import naming
from support.hub import Hub
from support.preferences import figures, train_cases
from support.prompts import recipe_for, write_rows
from support.training import losses, use_one_host, weights

pytestmark = [pytest.mark.timeout(900), pytest.mark.heavy]
long = pytest.mark.long


def assert_learns(log, name):
    """Check that four steps had gradients and different losses, and that the evaluation ran."""
    logged = figures(log)
    assert all(0 < logged[step, "grad_norm"] < math.inf for step in range(1, 5)), name
    assert len({logged[step, "loss"] for step in range(1, 5)}) > 1 and math.isfinite(logged[4, "eval_loss"]), name


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=long)])
def test_every_figure_equals_that_of_a_bare_trl_script(tiny, tmp_path, ranks):
    def case(teacher, method, shape, **args):
        return recipe_for(tmp_path, tiny.model, teacher, method, shape, **args)

    cases = {
        "grpo": case(None, "full", "turns", beta=0.1, reward_weights=[1, 0.5]),
        "grpo-text": case(None, "lora", "text", num_iterations=2, gradient_accumulation_steps=2, loss_type="dr_grpo"),
        "distill": case(tiny.wide, "full", "turns", beta=0.5),
        "distill-text": case(tiny.wide, "lora", "text", gradient_accumulation_steps=2),
    }
    for name, logs in train_cases(tiny, tmp_path, cases, ["podlaunch", "trl"], ranks).items():
        assert figures(logs["podlaunch"]) == figures(logs["trl"]), name
        assert_learns(logs["podlaunch"], name)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param([("qlora", None), ("lora", 3)], id="qlora-and-zero-3"),
        pytest.param([("full", 1), ("lora", 1), ("qlora", 1), ("full", 2), ("lora", 2)], id="zero-1-2", marks=long),
        pytest.param([("qlora", 2), ("full", 3)], id="zero-2-3", marks=long),
    ],
)
def test_each_method_trains_under_each_engine_on_two_ranks(tiny, tmp_path, settings):
    cases = {
        f"{name}-{method}-{stage}": recipe_for(tmp_path, tiny.model, teacher, method, zero_stage=stage, beta=0.5)
        for method, stage in settings
        for name, teacher in (("grpo", None), ("distill", tiny.wide))
    }
    for name, logs in train_cases(tiny, tmp_path, cases, ["podlaunch"], ranks=2).items():
        assert_learns(logs["podlaunch"], name)


def test_trls_own_rewards_are_as_listed_and_generation_stops_at_the_templates_end_token(tiny, tmp_path):
    check = """
import inspect, json, trl.rewards
def arguments(function, is_required):
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if (parameter.default is parameter.empty) == is_required]
    return [name for name in names if name not in ("completions", "solution", "log_extra", "kwargs")]
named = {name: getattr(trl.rewards, name) for name in trl.rewards.__all__}
print(json.dumps({name: [arguments(f, True), arguments(f, False)] for name, f in named.items() if callable(f)}))
"""
    listed = {name: [list(bundled.required), list(bundled.optional)] for name, bundled in naming.BUNDLED.items()}
    assert json.loads(tiny.run("-c", check).stdout) == listed

    # The template ends answers with <s>, at which the model's own settings do not stop. The bias makes it likely.
    # The second source has other columns than the first, and a reward asks for both.
    train = recipe_for(tmp_path, tiny.model, shape="string", generation_kwargs={"sequence_bias": [[[0], 5.0]]})
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    (tmp_path / "chat.jinja").write_text(template)
    (tmp_path / "ends.py").write_text(
        "def early(completion_ids, hint, facts, **kwargs):\n    return [0 in ids[:-1] for ids in completion_ids]\n"
        "def last(completion_ids, **kwargs):\n    return [ids[-1] == 0 for ids in completion_ids]\n"
    )
    write_rows(tmp_path / "more.jsonl", [{"question": "Why?", "hint": 0}, {"question": "How?", "hint": 1}])
    train["data"] = [train["data"] | {"weight": 1}, {"path": "more.jsonl", "weight": 1}]
    overlong = {"get_soft_overlong_punishment": {"max_completion_len": 6, "soft_punish_cache": 6}}
    train["rewards"] = ["ends.py:early", "ends.py:last", "think_format_reward", overlong]
    logged = figures(train_cases(tiny, tmp_path, {"stops": train}, ["podlaunch"])["stops"]["podlaunch"])
    for step in range(1, 5):
        assert logged[step, "rewards/early/mean"] == logged[step, "rewards/think_format_reward/mean"] == 0
        length = logged[step, "completions/mean_length"]
        assert logged[step, "rewards/soft_overlong_punishment_reward/mean"] == pytest.approx(-length / 6)
    assert sum(logged[step, "rewards/last/mean"] for step in range(1, 5)) > 2


def test_a_failed_grpo_run_has_samples_and_resumes_with_a_corrected_reward(launch, tiny):
    use_one_host(launch)
    train = recipe_for(launch.folder, tiny.model, shape="string", save_steps=2)
    train["rewards"].append("late.py:fails")
    reward = "fails = lambda prompts, trainer_state, **_: [1 / ({} - trainer_state.global_step)] * len(prompts)"
    launch.write("late.py", reward.format(2))
    launch.write_job({"name": "r", "engine": "torchrun", "limits": {"max_restarts": 0}, "train": train})
    assert "ZeroDivisionError" in launch("run", expect=1).stdout
    assert [record["step"] for record in launch.metrics() if "samples" in record] == [1, 2]

    launch.write("late.py", reward.format(9))
    launch("resume", "--sync", "-y")
    samples = {record["step"]: record["samples"] for record in launch.metrics() if "samples" in record}
    best, worst = samples[4]
    assert list(samples) == [1, 2, 3, 4] and best["prompt"] == worst["prompt"] and best["prompt"].startswith("What is")
    assert (
        best["reward"] > worst["reward"]
        and best["advantage"] > 0
        and best["rewards"]["fails"] == pytest.approx(1 / 6, 1e-4)
    )
    assert "eval_reward" in launch.metrics()[-2] | launch.metrics()[-1]


@long
@pytest.mark.parametrize("stage", [[], ["model"]])
def test_a_teacher_on_the_hub_keeps_its_commit_when_the_run_resumes(launch, tiny, stage):
    def files_of(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    use_one_host(launch)
    with contextlib.closing(Hub()) as hub:
        launch.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(launch.root / "hub"), "HF_HUB_DISABLE_XET": "1"}
        train = recipe_for(launch.folder, tiny.model, "org/teacher", save_steps=2) | {"ask": ["What is 8?"]}
        launch.write_job({"name": "r", "engine": "torchrun", "stage": stage, "train": train})
        assert "train.teacher: " in launch("run", expect=2).stderr
        hub.publish("org/teacher", files_of(tiny.wide))
        launch("run")
        assert json.loads((launch.results() / "answers.jsonl").read_text())["question"] == "What is 8?"
        unbroken = losses(launch), weights(launch)

        hub.publish("org/teacher", files_of(tiny.model))
        shutil.rmtree(launch.results() / "model")
        launch("resume", "--step", "2", "-y")
        assert (losses(launch), weights(launch)) == unbroken


@long
@pytest.mark.parametrize("objective", ["grpo", "distill"])
def test_a_rehearsal_shrinks_the_generation_and_the_teacher_and_has_something_to_learn(launch, tiny, objective):
    teacher = None
    if objective == "distill":  # the same config as the model's, and no weights
        teacher = shutil.copytree(tiny.model, launch.folder / "teacher", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {} if teacher else {"num_generations": 6, "generation_batch_size": 48}
    train = recipe_for(launch.folder, tiny.model, teacher, max_completion_length=1500, **sizes)
    del train["args"]["per_device_eval_batch_size"]
    launch.write_job({"train": train | ({} if teacher else {"rewards": ["think_format_reward"]})})
    checks = {check["name"]: check for check in launch.json("rehearse")["checks"]}
    assert {checks[name]["status"] for name in ("train", "resume", "compare", "export", "reload")} == {"passed"}
