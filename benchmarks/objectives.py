"""Compares each objective under `launch run` with a script that uses trl alone: their speed and their losses."""

import json
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.fleet import Fleet
from benchmarks.timing import Contender, seconds_of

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
    """Print a table row: podlaunch's speed as a multiple of trl's, and how far the losses differ.

    The cores of a shared machine change their speed by a fifth, each on its own, which would hide a difference of a few
    percent. So both ranks run at the same time on one core, and their processor time is compared.
    """
    python, variables = json.loads((project / "models/python.json").read_text())
    torchrun = [python, "-u", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    speeds, difference = [], 0.0
    for number in range(rounds):
        name = f"{objective}-{number}"
        with ThreadPoolExecutor() as pool:
            our_run = pool.submit(_steps_time, [fleet.launch, "run", "--name", name], project, fleet.env, "recipe.json")
            bare_env = {**fleet.env, **variables, **_ONE_THREAD}
            bare_run = pool.submit(
                _steps_time, [*torchrun, _BARE.name, "launch.yaml"], project, bare_env, "launch.yaml"
            )
        speeds.append(bare_run.result() / our_run.result())
        ours = list(map(json.loads, (project / "runs" / name / "metrics.jsonl").read_text().splitlines()))
        theirs = json.loads((project / "bare.json").read_text())
        pairs = zip(_values(ours, "loss"), _values(theirs, "loss"), strict=True)
        difference = max(difference, *(abs(one - other) for one, other in pairs))
    print(f"| {objective} | {statistics.median(speeds):.2f}x | {difference:.2g} |", flush=True)


def _steps_time(command: list[str], project: Path, env: dict[str, str], job_file: str) -> float:
    """Run a command, and return the processor time of its rank from the end of the first step to that of the last."""
    printed = project / f"{job_file}.log"
    with printed.open("w") as log, subprocess.Popen(command, cwd=project, env=env, stdout=log, stderr=log) as process:
        while not (rank := _rank_of(project, job_file)):
            _pause(process, printed)
        rank.cpu_affinity([min(rank.cpu_affinity())])
        # `launch run` prints a step some time after its end, so podlaunch's steps are read from its rank's metrics.
        steps, times = Path(rank.environ().get("LAUNCH_METRICS", printed)), []
        for count in (1, _STEPS):
            while not steps.exists() or steps.read_text().count("grad_norm") < count:
                _pause(process, printed)
            times.append(sum(rank.cpu_times()[:2]))
    return float(times[1] - times[0])


def _rank_of(project: Path, job_file: str) -> psutil.Process | None:
    """Return the rank that trains on `job_file` in the benchmark's folder, once it has started."""
    for process in psutil.process_iter(["cmdline", "cwd"]):
        words, folder = process.info["cmdline"] or [], process.info["cwd"] or ""
        is_rank = "torch.distributed.run" not in words and any(word.endswith(job_file) for word in words)
        if is_rank and folder.startswith(str(project.parent)):
            return process
    return None


def _pause(process: "subprocess.Popen[bytes]", printed: Path) -> None:
    if process.poll() is not None:
        raise SystemExit(f"{process.args!r} ended early:\n{printed.read_text()[-2000:]}")
    time.sleep(0.05)


def _values(logs: list[dict[str, Any]], name: str) -> list[float]:
    return [record[name] for record in logs if name in record]
