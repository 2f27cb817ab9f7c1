"""Measures the time that `launch run` adds: before a script starts, during training, and for logs and checkpoints."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import uv

from benchmarks.commands import WAYS
from benchmarks.fleet import SEPARATE, Fleet
from benchmarks.timing import US, Contender, in_parallel, report, seconds_of, shell
from benchmarks.transfers import edit, write_tree

_PIN = "six==1.17.0"
_STAMP = """import os, sys, time
open(os.path.join(sys.argv[1], str(os.getpid())), "w").write(repr(time.time()))
"""
_LOUD = """import sys, time
began, (kind, amount) = time.time(), sys.argv[1:3]
if kind == "lines":
    for _ in range(int(amount) * 100):
        sys.stdout.write(("x" * 99 + "\\n") * 100)
else:
    for update in range(int(amount) * 10_000):
        sys.stderr.write(f"\\r{update} steps")
        if update % 100 == 0:
            time.sleep(max(0, began + update / 10_000 - time.time()))
open(sys.argv[3], "w").write(repr(time.time() - began))
"""
_SAVING = """import os, pathlib, sys, time
for step in range(1, int(sys.argv[1]) + 1):
    folder = pathlib.Path(os.environ["LAUNCH_OUTPUT_DIR"], f"checkpoint-{step}")
    folder.mkdir()
    (folder / "state").write_text(str(step))
    (folder / ".done").touch()
    time.sleep(0.2)
"""


def _project(fleet: Fleet, name: str, source: str, **job: Any) -> Path:
    (folder := fleet.folder / name).mkdir(exist_ok=True)
    (folder / "job.py").write_text(source)
    (folder / "launch.yaml").write_text(json.dumps({"script": "job.py", "engine": "plain", **job}))
    return folder


def relaunch(fleet: Fleet, rounds: int) -> None:
    (stamps := fleet.folder / "stamps").mkdir()
    project = _project(fleet, "edited", _STAMP, args=[str(stamps)], requirements=[_PIN])
    edited = write_tree(project, 200)
    for way in WAYS:
        names, ssh = fleet.names(way, SEPARATE), f"ssh -F {fleet.warm_config}"
        fleet.warm_masters(names)
        ours = Contender([fleet.launch, "run", "--stack", fleet.stack(way, SEPARATE)], cwd=project)
        seconds_of(ours, fleet.env)
        (built,) = {path.name for path in fleet.home(0).glob(".cache/podlaunch/environments/minimal-*/")}
        there = f"$HOME/.cache/podlaunch/environments/{built}"
        (pins := fleet.folder / "pins.txt").write_text(_PIN)
        pdsh = f"PDSH_SSH_ARGS='-F {fleet.warm_config} %h' pdsh -S -R ssh -w {way}-[0-{SEPARATE - 1}]"
        copies = [
            f"exec rsync -a --exclude runs -e '{ssh}' {project}/ {name}:{fleet.home(k)}/code"
            for k, name in enumerate(names)
        ]
        steps = [in_parallel(copies)[2], f"{pdsh} '{uv.find_uv_bin()} pip sync -q --offline --python {there} {pins}'"]
        theirs = Contender(shell(" && ".join([*steps, f"{pdsh} '{there}/bin/python $HOME/code/job.py {stamps}'"])))
        seconds_of(theirs, fleet.env)
        times: dict[str, list[float]] = {US: [], "rsync, uv and pdsh": []}
        for _ in range(rounds + 2):
            for name, contender in zip(times, (ours, theirs), strict=True):
                edit(edited)
                times[name].append(_until_stamped(contender, fleet, stamps))
        report(
            f"edit, and run until the first line on {SEPARATE} hosts, {WAYS[way]}",
            {k: statistics.median(v) for k, v in times.items()},
        )
        fleet.cool()


def _until_stamped(contender: Contender, fleet: Fleet, stamps: Path) -> float:
    for stamp in stamps.iterdir():
        stamp.unlink()
    os.sync()
    began = time.time()
    seconds_of(contender, fleet.env)
    return max(float(stamp.read_text()) for stamp in stamps.iterdir()) - began


def logs(fleet: Fleet, _: int) -> None:
    stack, took = fleet.stack("near", 1), fleet.folder / "took"
    for kind, amount in (("lines", 0), ("lines", 100), ("lines", 1000), ("bars", 5)):
        project = _project(fleet, "loud", _LOUD, args=[kind, str(amount), str(took)])
        with (fleet.folder / "bare.log").open("wb") as file:
            subprocess.run(
                [sys.executable, "-u", project / "job.py", kind, str(amount), took],
                stdout=file,
                stderr=file,
                check=True,
            )
        bare, began = float(took.read_text()), time.perf_counter()
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        following = subprocess.Popen([fleet.launch, "run", "-s", stack], cwd=project, env=fleet.env, **quiet)
        peak = os.wait4(following.pid, 0)[2].ru_maxrss / 1e3
        what = f"{amount} MB of log" if kind == "lines" else f"10,000 updates a second for {amount} s"
        job = f"the job takes {float(took.read_text()):.3g} s, and {bare:.3g} s writing to a file"
        print(f"| follow {what} | {time.perf_counter() - began:.3g} s, {peak:.0f} MB | {job} |", flush=True)


def checkpoints(fleet: Fleet, _: int) -> None:
    for count in (20, 200):
        project = _project(fleet, "saving", _SAVING, args=[str(count)], checkpoints={"keep": count})
        running = seconds_of(Contender([fleet.launch, "run", "-s", fleet.stack("near", 2)], cwd=project), fleet.env)
        listed = subprocess.run([fleet.launch, "checkpoints", "--json"], env=fleet.env, capture_output=True, check=True)
        verifying = seconds_of(Contender([fleet.launch, "checkpoints", "--verify"]), fleet.env)
        summary = f"{len(json.loads(listed.stdout))} committed; `checkpoints --verify` takes {verifying:.2g} s"
        print(f"| {count} checkpoints on 2 hosts, five a second, all kept | {running:.3g} s | {summary} |", flush=True)


def training(fleet: Fleet, rounds: int) -> None:
    """Compare training under `launch run` and under bare `deepspeed`.

    The job has one host and one thread, so that a second core stands in for the machine that `launch` runs on.
    """
    took = fleet.folder / "took"
    source = Path(__file__).with_name("trainer.py").read_text()
    variables = {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "TOOK": str(took)}
    project = _project(fleet, "training", source, engine="deepspeed", env=variables)
    (project / "stacks").mkdir()
    (project / "stacks/Pulumi.yaml").write_text("name: bench")
    (project / "stacks/Pulumi.local.yaml").write_text("config: {'podlaunch:kind': local, 'podlaunch:hosts': 1}")
    ours = Contender([fleet.launch, "run"], cwd=project)
    try:
        seconds_of(Contender([*ours.command, "--set", "env.STEPS=1"], cwd=project), fleet.env)
        recorded = json.loads(took.read_text())
        folder = Path(recorded["python"]).parent
        bare = ["env", *(f"{name}={value}" for name, value in (variables | recorded["env"]).items())]
        theirs = Contender([*bare, str(folder / "deepspeed"), "--num_gpus=1", "--no_local_rank", "job.py"], cwd=project)
        whole: dict[str, list[float]] = {US: [], "`deepspeed`": []}
        steps: dict[str, list[float]] = {name: [] for name in whole}
        computing: dict[str, list[float]] = {name: [] for name in whole}
        for _ in range(rounds):
            for name, contender in zip(whole, (ours, theirs), strict=True):
                whole[name].append(seconds_of(contender, fleet.env))
                steps[name].append(json.loads(took.read_text())["seconds"])
                computing[name].append(json.loads(took.read_text())["computing"])
        for what, times in (
            ("`Trainer.train()`", steps),
            ("its processor time", computing),
            ("the whole process", whole),
        ):
            report(
                f"100 steps with a save every 20, {what}",
                {name: statistics.median(each) for name, each in times.items()},
            )
    finally:
        subprocess.run([fleet.launch, "down", "-y"], cwd=project, env=fleet.env, capture_output=True)
