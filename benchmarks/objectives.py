"""Compares each objective under `launch run` with a script that uses trl alone: their speed and their losses."""

import json
import shlex
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.fleet import Fleet
from benchmarks.timing import Contender, in_parallel, seconds_of

_BARE = Path(__file__).with_name("bare_trl.py")
_REWARDS = "def length(completions, **_):\n    return [len(completion[0]['content']) for completion in completions]\n"
_STEPS = 30
_GENERATING = {"per_device_train_batch_size": 4, "max_completion_length": 16}
_KEYS: dict[str, dict[str, Any]] = {
    "dpo": {"args": {"per_device_train_batch_size": 2}},
    "kto": {"args": {"per_device_train_batch_size": 4}},
    "grpo": {"args": _GENERATING | {"num_generations": 4}, "rewards": ["rewards.py:length"]},
    "distill": {"args": _GENERATING, "teacher": "models/teacher"},
}
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def run(rounds: int) -> None:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        _compare_all(Fleet(Path(folder), 0), rounds)  # only for its `launch` and its variables


def _compare_all(fleet: Fleet, rounds: int) -> None:
    project = fleet.folder / "objectives"
    (project / "stacks").mkdir(parents=True)
    (project / "stacks/Pulumi.yaml").write_text("name: objectives")
    (project / "stacks/Pulumi.local.yaml").write_text("config: {'podlaunch:kind': local, 'podlaunch:hosts': 1}")
    (project / "rewards.py").write_text(_REWARDS)
    (project / _BARE.name).write_text(_BARE.read_text())
    making = {"engine": "plain", "environment": "cpu", "script": _BARE.name, "env": {"MODELS": str(project / "models")}}
    (project / "launch.yaml").write_text(json.dumps(making))
    try:
        seconds_of(Contender([fleet.launch, "run"], cwd=project), fleet.env)
        for objective in _KEYS:
            _write_job(project, objective)
            _compare(fleet, project, objective, rounds)
    finally:
        subprocess.run([fleet.launch, "down", "-y"], cwd=project, env=fleet.env, capture_output=True)


def _write_job(project: Path, objective: str) -> None:
    def turn(role: str, content: str) -> list[dict[str, str]]:
        return [{"role": role, "content": content}]

    with (project / "rows.jsonl").open("w") as file:
        for number in range(200):
            right, wrong = (turn("assistant", f"The square of {number} is {number**2 + off}.") for off in (0, 1))
            answers: dict[str, dict[str, Any]] = {
                "dpo": {"chosen": right, "rejected": wrong},
                "kto": {"completion": wrong if number % 2 else right, "label": not number % 2},
            }
            row = {"prompt": turn("user", f"What is the square of {number}?")} | answers.get(objective, {})
            file.write(json.dumps(row) + "\n")
    train = {"objective": objective, "model": "models/student", "data": "rows.jsonl", "method": "lora"}
    args = {"max_steps": _STEPS, "save_steps": 10, "logging_steps": 1, "learning_rate": 1e-3} | _KEYS[objective]["args"]
    job = {"engine": "torchrun", "env": _ONE_THREAD}
    recipe = train | _KEYS[objective] | {"args": args, "lora": {"dropout": 0}}
    (project / "launch.yaml").write_text(json.dumps(job | {"train": recipe}))


def _compare(fleet: Fleet, project: Path, objective: str, rounds: int) -> None:
    """Print a table row: podlaunch's speed in `Trainer.train()` as a multiple of trl's, and how far the losses differ.

    The two run at the same time, on a core each. A shared machine's speed can change by a fifth from one minute to the
    next, which would hide a difference of a few percent between runs that take turns.
    """
    python, variables = json.loads((project / "models/python.json").read_text())
    torchrun = [python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", _BARE.name, "launch.yaml"]
    bare = shlex.join(["env", *(f"{name}={value}" for name, value in (variables | _ONE_THREAD).items()), *torchrun])
    speeds, difference = [], 0.0
    for number in range(rounds):
        name = f"{objective}-{number}"
        both = in_parallel([shlex.join([fleet.launch, "run", "--name", name]), bare])
        seconds_of(Contender(both, cwd=project), fleet.env)
        ours = list(map(json.loads, (project / "runs" / name / "metrics.jsonl").read_text().splitlines()))
        theirs = json.loads((project / "bare.json").read_text())
        speeds.append(_values(theirs, "train_runtime")[0] / _values(ours, "train_runtime")[0])
        pairs = zip(_values(ours, "loss"), _values(theirs, "loss"), strict=True)
        difference = max(difference, *(abs(one - other) for one, other in pairs))
    spread = f"{min(speeds):.2f} to {max(speeds):.2f}"
    print(f"| {objective} | {statistics.median(speeds):.2f}x | {spread} | {difference:.2g} |", flush=True)


def _values(logs: list[dict[str, Any]], name: str) -> list[float]:
    return [record[name] for record in logs if name in record]
