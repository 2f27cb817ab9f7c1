"""Runs contenders in turn, and reports the medians of their whole processes' wall time."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

US = "launch"


@dataclass(frozen=True)
class Contender:
    """A command to time. `before` prepares each run and `check` verifies it, and neither is timed."""

    command: Sequence[str]
    before: Callable[[], object] = lambda: None
    check: Callable[[], bool] = lambda: True
    cwd: Path | None = None


def seconds_of(contender: Contender, env: Mapping[str, str]) -> float:
    contender.before()
    os.sync()
    began = time.perf_counter()
    done = subprocess.run(contender.command, env=env, cwd=contender.cwd, stdin=subprocess.DEVNULL, capture_output=True)
    seconds = time.perf_counter() - began
    if done.returncode or not contender.check():
        raise SystemExit(f"{' '.join(contender.command)[:300]} failed:\n{done.stderr.decode()[-2000:]}")
    return seconds


def race(what: str, contenders: Mapping[str, Contender], env: Mapping[str, str], rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(seconds_of(contender, env))
    report(what, {name: statistics.median(samples) for name, samples in times.items()})


def report(what: str, medians: Mapping[str, float]) -> None:
    """Print a table row. Each ratio is the other tool's time over podlaunch's, so above 1 podlaunch is faster."""
    ours = medians[US]
    peers = "; ".join(
        f"{name} {seconds:.3g} s ({seconds / ours:.2g}x)" for name, seconds in medians.items() if name != US
    )
    print(f"| {what} | {ours:.3g} s | {peers} |", flush=True)


def shell(line: str) -> list[str]:
    return ["sh", "-c", line]


def in_parallel(lines: list[str]) -> list[str]:
    """Return a command that runs the shell lines at the same time, and fails if any of them fails."""
    return shell(
        "".join(f'({line}) & all="$all $!"; ' for line in lines) + "for one in $all; do wait $one || exit 1; done"
    )
