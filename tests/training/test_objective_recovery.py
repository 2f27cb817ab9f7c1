"""Each objective that has state beyond Trainer's, interrupted on two hosts and compared with an unbroken run."""

import json

import psutil
import pytest

from support.project import SCRIPTS
from support.training import weights
from support.waiting import wait_for

pytestmark = [pytest.mark.timeout(1500), pytest.mark.heavy]

# An epoch has four steps, and the only save before the last step is in the second epoch, between two logs.
SAVED, HELD = 5, 6
COMMON = {"max_steps": 9, "save_steps": SAVED, "logging_steps": 4, "eval_steps": 3, "learning_rate": 3e-3}
MOVING = {"sync_ref_model": True, "ref_model_sync_steps": 2, "beta": 0.1}
PRECOMPUTED = {"precompute_ref_log_probs": True}
SAMPLING = {"max_completion_length": 4}
REUSED = SAMPLING | {"num_generations": 2, "steps_per_generation": 2, "num_iterations": 2}
REWARD = "def token_sum(completion_ids, **_):\n    return [float(sum(ids) % 5) for ids in completion_ids]\n"
UNREPEATABLE = ("time", "seconds", "per_second", "peak_memory", "train_loss", "total_flos")


def row_for(objective, number):
    prompt, right, wrong = f"{number} + 1 =", f" {number + 1}", f" {number * 7}?"
    return {
        "dpo": {"prompt": prompt, "chosen": right, "rejected": wrong},
        "kto": {"prompt": prompt, "completion": right if number % 2 else wrong, "label": bool(number % 2)},
    }.get(objective, {"prompt": prompt})


def write_job(launch, tiny, objective, method, zero_stage, args):
    rows = [row_for(objective, number) for number in range(8 if objective == "grpo" else 20)]
    launch.write("data.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    launch.write("rewards.py", REWARD)
    own_keys = {"grpo": {"rewards": ["rewards.py:token_sum"]}, "distill": {"teacher": str(tiny.wide)}}
    train = own_keys.get(objective, {}) | {
        "objective": objective,
        "model": str(tiny.model),
        "data": {"path": "data.jsonl", "eval": 4},
        "method": method,
        "strategy": {"zero_stage": zero_stage} if zero_stage else None,
        "args": COMMON | {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2} | args,
    }
    env = {"PYTHONPATH": str(SCRIPTS.parent / "held"), "HOLD": "-1", "SIGNALS": str(launch.signals)}
    engine = "deepspeed" if zero_stage else "torchrun"
    launch.write_job({"name": "r", "engine": engine, "train": train, "env": env, "limits": {"max_restarts": 1}})


def start_and_hold(launch):
    """Finish the run `unbroken`. Then take the run `r` to the step `HELD`, and return a rank's process."""
    launch("run", "--name", "unbroken")
    launch("run", "-d", "--set", f"env.HOLD={HELD}")
    wait_for((launch.signals / "attempt-1").exists, "the held step", seconds=600)
    launch.wait_for_commit(SAVED)
    return psutil.Process(launch.heard("attempt-1")["pid"])


def assert_ends_as_unbroken(launch):
    def logs(run):
        records = launch.metrics(run)
        return [{key: value for key, value in each.items() if not key.endswith(UNREPEATABLE)} for each in records]

    assert launch.json("status", "r")["attempt"] == 2
    assert [record["step"] for record in logs("r") if "loss" in record] == [4, 8]
    assert logs("r") == logs("unbroken")
    assert weights(launch) == weights(launch, "unbroken")
    assert not [event for event in launch.events("warning") if "not exact" in event["message"]]


@pytest.mark.long
@pytest.mark.parametrize(
    ("objective", "method", "zero_stage", "args"),
    [
        pytest.param("dpo", "full", 3, MOVING, id="dpo-deepspeed"),
        pytest.param("dpo", "qlora", None, PRECOMPUTED, id="dpo-torchrun"),
        pytest.param("kto", "lora", 2, PRECOMPUTED, id="kto-deepspeed"),
        pytest.param("grpo", "full", 2, REUSED | MOVING, id="grpo-deepspeed"),
        pytest.param("distill", "lora", None, SAMPLING, id="distill-torchrun"),
    ],
)
def test_a_run_with_a_killed_rank_ends_as_an_unbroken_one(launch, tiny, objective, method, zero_stage, args):
    write_job(launch, tiny, objective, method, zero_stage, args)
    start_and_hold(launch).kill()
    launch("attach", "r")
    assert_ends_as_unbroken(launch)
    log = (launch.results() / "logs/worker-0.log").read_text()
    assert ("log-probabilities of 16 rows come from the checkpoint" in log) == (args == PRECOMPUTED)


def test_grpo_that_is_stopped_between_two_generations_ends_as_an_unbroken_run(launch, tiny):
    write_job(launch, tiny, "grpo", "full", None, REUSED | MOVING)
    start_and_hold(launch)
    launch("stop", "r")
    assert launch.steps() == [SAVED, HELD]
    for worker in (0, 1):
        part = launch.results() / f"store/attempt-1/step-{HELD}/worker-{worker}/podlaunch_state"
        added = {path.name for path in part.iterdir()} - {"logs.json"}
        assert added == {f"rollouts-{worker}.pt", f"reference-{worker}-of-2.safetensors"}
    launch("resume", "r")
    assert_ends_as_unbroken(launch)
    launch("export", "r", "--step", HELD, "--to", "exported")
    assert [path.name for path in (launch.folder / "exported").rglob("*.safetensors")] == ["model.safetensors"]
