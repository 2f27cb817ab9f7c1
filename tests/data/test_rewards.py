"""How a job names its rewards, and their trial on this machine, which runs in a real process."""

import json
import math
import re
import sys
from types import SimpleNamespace

import pytest

from podlaunch import api
from podlaunch.deploy.environment_request import read_environment
from podlaunch.errors import InputError
from podlaunch.runs.submit import reward_checks
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.train.patches import samples
from podlaunch_payload.train.rewards import trial
from podlaunch_payload.train.rewards.naming import Reward
from support.preferences import said
from support.waiting import is_alive, wait_for

ROWS = [{"prompt": f"What is {number} + 1?", "answer": number + 1} for number in range(8)]
WORKS = "def f(completions, answer, **kwargs):\n    return [1 / wanted for wanted in answer]\n"


@pytest.fixture
def job(save):
    save("model/config.json", "{}")

    def write(source=WORKS, rewards=("r.py:f",), rows=ROWS, train=None, overrides=(), **top):
        save("r.py", source)
        save("d.jsonl", rows)
        train = {"objective": "grpo", "model": "model", "data": "d.jsonl", "rewards": rewards, **(train or {})}
        return load_job(save("launch.yaml", json.dumps({"train": train, **top})), overrides)

    return write


def check(job_file):
    environment = read_environment("cpu", "linux-x86_64").plus(job_file.job.requirements)
    return reward_checks.check(job_file, environment, "")


def test_every_way_to_name_a_reward(job):
    names = ["r.py:f", {"r.py": "g"}, {"r.py:f": {"k": 1}}, "trl.rewards.think_format_reward"]
    names += ["get_repetition_penalty_reward", {"function": "h", "file": "r.py"}]
    assert [(reward.file, reward.function, reward.args) for reward in job(rewards=names).job.train.rewards] == [
        ("r.py", "f", {}),
        ("r.py", "g", {}),
        ("r.py", "f", {"k": 1}),
        (None, "think_format_reward", {}),
        (None, "get_repetition_penalty_reward", {}),
        ("r.py", "h", {}),
    ]
    assert job(rewards="r.py:f").job.train.rewards == [Reward(function="f", file="r.py")]


@pytest.mark.parametrize("value", ["mine.py:f", "[mine.py:f, think_format_reward]"])
def test_a_reward_on_the_command_line_is_found_from_the_current_folder(job, save, here, monkeypatch, value):
    mine = save("../elsewhere/mine.py", WORKS).resolve()
    monkeypatch.chdir(mine.parent)
    assert job(overrides=[f"train.rewards={value}"]).job.train.rewards[0].file == str(mine)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        (["r.py"], "name the function too"),
        (["s.py:f"], r"s\.py"),
        (["r.py:a-b"], "is not FILE:FUNCTION"),
        (["acuracy_reward"], "Did you mean 'accuracy_reward'"),
        (["get_soft_overlong_punishment"], "needs arguments.*max_completion_len: N, soft_punish_cache: N"),
        ([{"get_repetition_penalty_reward": {"ngram": 2}}], "Did you mean 'ngram_size'"),
        ([{"get_repetition_penalty_reward": {"max_penalty": 1}}], "0 or less"),
        ([{"r.py:f": {"prompts": 1}}], "trl itself passes 'prompts'"),
        (["r.py:f", "./r.py:f"], "listed twice"),
    ],
)
def test_a_wrong_name_is_refused_when_the_job_is_read(job, rewards, expected):
    with pytest.raises(InputError, match=rf"launch\.yaml:1: train\.rewards.*{expected}"):
        job(rewards=rewards)


def test_trls_rewards_need_their_package_and_their_column(job):
    job(rewards=["accuracy_reward"])
    with pytest.raises(InputError, match=r"requirements: \[math-verify\]"):
        api.dry_run()
    with pytest.raises(InputError, match="no column 'solution'"):
        check(job(rewards=["accuracy_reward"]))
    assert check(job(rewards=["accuracy_reward"], rows=[{"prompt": "q", "solution": "1"}])) == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch\ndef f(:\n", r"r\.py:2: SyntaxError.*\n  def f\(:"),
        ("import torch\ndef g(**kwargs): ...", "has no function 'f'"),
        ("import torch\ndef f(completions, answers, **kwargs): ...", "no column 'answers'. Did you mean 'answer'"),
        ("def f(completion, **kwargs): ...", "called `completions`"),
    ],
)
def test_faults_of_the_source_are_found_without_importing_it(job, source, expected):
    with pytest.raises(InputError, match=rf"train\.rewards: r\.py:f: .*{expected}"):
        check(job(source))


@pytest.mark.parametrize(
    ("source", "prompt", "expected"),
    [
        ("f = lambda completions, **kwargs: [float(c) for c in completions]", "q", "ValueError.*d:1 and the made-up"),
        ("f = lambda completions, **kwargs: [c[-1] == '.' for c in completions]", "q", "made-up completion ''"),
        ("f = lambda completions: [1]", "q", r"end the function's parameters with \*\*kwargs"),
        ("def f(**kwargs):\n    return kwargs['answr']", "q", r"Did you mean 'answer'\?\n  .*:2: return kwargs"),
        ("f = lambda completions, **_: [c[0]['content'] for c in completions]", "q", "is a string too"),
        ("f = lambda completions, **_: [c.strip() for c in completions]", said("user", "q"), r"completion\[0\]"),
        ("f = lambda **_: 1.0", "q", "returned 1.0, which is not a list"),
        ("f = lambda **_: [1.0]", "q", "returned 1 values for 3 completions"),
        ("f = lambda completions, **_: completions", "q", "returned 'Let me think"),
        ("f = lambda **_: [0, float('nan'), 0]", "q", "returned nan for d:1 and the made-up completion '42'"),
        ("f = lambda **_: [0, 0, float('inf')]", "q", "returned inf"),
        ("raise SystemExit(3)", "q", r"cannot be imported: SystemExit: 3\.\n  .*:1: raise"),
        ("class f: ...", "q", "is a class"),
        ("async def f(**_): return [True, None, 2]", "q", "^$"),
        ("f = lambda completions, trainer_state, **_: (trainer_state.global_step for _ in completions)", "q", "^$"),
    ],
)
def test_the_outcome_of_calling_a_function(tmp_path, monkeypatch, source, prompt, expected):
    monkeypatch.setattr("sys.path", list(sys.path))
    file = tmp_path / "my-rewards.py"
    file.write_text(source)
    reward = Reward(function="f", file=str(file))
    request = trial.Request([reward], [{"prompt": prompt, "answer": 1}], ["d:1"], 3, 0, [str(tmp_path)], [])
    assert re.search(expected, trial.try_reward(reward, request).problem)


@pytest.mark.heavy
def test_a_reward_gets_its_siblings_its_files_and_only_the_listed_secrets(job, save, monkeypatch):
    save("helpers/scale.py", "import os\nFACTOR = int(open('factor.txt').read()) + len(os.environ['JUDGE_KEY'])")
    save("factor.txt", "2")
    monkeypatch.setenv("JUDGE_KEY", "hush-hush")
    source = "from helpers.scale import FACTOR\nprint('{')\n" + WORKS
    save("deep/r.py", source)
    assert check(job(source, ["r.py:f", "deep/r.py:f"], secrets=["JUDGE_KEY"])) == []
    with pytest.raises(InputError, match=r"KeyError: 'JUDGE_KEY'.\n  .*/project/helpers/scale\.py:2: FACTOR"):
        check(job(source))
    save(".launchignore", "helpers")
    with pytest.raises(InputError, match="imports helpers, which the hosts would not get"):
        check(job(source))


@pytest.mark.heavy
def test_a_late_row_of_another_kind_is_tried_too(job):
    with pytest.raises(InputError, match=r"TypeError.*d\.jsonl:801 and"):
        check(job(rows=[*ROWS * 100, {"prompt": "q", "answer": None}]))


@pytest.mark.heavy
def test_a_package_is_judged_by_what_the_hosts_have(job):
    assert "r.py:f was not tried, since it imports torch" in check(job("import torch\n" + WORKS))[0]
    assert "was not tried" in check(job("import fuzzy\n" + WORKS, requirements=["the-fuzzy"]))[0]
    with pytest.raises(InputError, match="imports paramiko, which the hosts' environment lacks"):  # this Python has it
        check(job("import paramiko\n" + WORKS))


@pytest.mark.heavy
def test_a_reward_that_hangs_or_dies_is_reported_and_leaves_no_process(job, tmp_path):
    source = f"""import subprocess, threading
open({str(tmp_path / "pid")!r}, "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
def f(**kwargs):
    threading.Event().wait()
"""
    with pytest.raises(InputError, match=r"did not finish within 2 seconds.*\n  .*r\.py:4: threading"):
        check(job(source, train={"reward_trial_seconds": 2}))
    wait_for(lambda: not is_alive(int((tmp_path / "pid").read_text())))
    with pytest.raises(InputError, match=r"ended its process with status 7\.\n  last words"):
        check(job("import os\ndef f(**kwargs):\n    print('last words')\n    os._exit(7)"))


def test_a_column_that_no_reward_names_gets_a_warning(job, save):
    save("helper.py", "def level(kwargs): return kwargs['level']")
    rows = [{"question": "q", "answer": 1, "level": 2, "passage": "p", "id": 3}]
    unused, skipped = check(job("import helper\n" + WORKS, rows=rows, train={"reward_trial_seconds": 0}))
    assert "column 'id', 'passage'," in unused and "{context: passage}" in unused
    assert "were not tried" in skipped


def trainer_at(step, max_steps=1000, completions=("a", "b" * 5000 + "end", "c", "d")):
    """Return the attributes that trl's GRPOTrainer has after it has scored two groups of two completions."""
    rewards = {"exact": [0.0, 1.0, math.nan, 0.0], "short": [1.0, 0.0, math.nan, math.inf]}
    prompts = [said("user", "q")] * 2 + [said("system", "s") + said("user", "r")] * 2
    return SimpleNamespace(
        _logs={"prompt": prompts, "completion": completions, "rewards": rewards, "advantages": [-1, 1, 0.0, -0.5]},
        num_generations=2,
        reward_func_names=list(rewards),
        reward_weights=SimpleNamespace(tolist=lambda: [2.0, 0.5]),
        state=SimpleNamespace(global_step=step, max_steps=max_steps, logging_steps=3),
    )


def test_samples_are_the_best_and_the_worst_of_a_group_and_are_bounded():
    best, worst, unscored, infinite = samples.for_record(trainer_at(3))
    assert worst == {
        "prompt": "q",
        "completion": "a",
        "rewards": {"exact": 0, "short": 1},
        "reward": 0.5,
        "advantage": -1,
    }
    assert len(best["completion"]) <= 2000 and best["completion"].endswith("end") and best["reward"] == 2
    assert unscored["prompt"] == "system: s\nuser: r" and unscored["reward"] is infinite["reward"] is None
    steps = [step for step in range(3, 1001, 3) if samples.for_record(trainer_at(step))]
    assert (steps[0], steps[-1]) == (3, 999) and 50 < len(steps) <= 102
    assert samples.for_record(SimpleNamespace()) == []
