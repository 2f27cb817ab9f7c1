"""`python -m benchmarks [--rounds N] [NAME...]` prints the speed figures of docs/measurements.md."""

import argparse
import resource
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import commands, objectives, runs, tokenizing, transfers
from benchmarks.fleet import Fleet

Benchmark = Callable[[Fleet, int], None]
USUAL: list[Benchmark] = [commands.warm, commands.cold, commands.many, commands.start]
USUAL += [transfers.far, transfers.near, transfers.tree, runs.relaunch, runs.logs, runs.checkpoints, runs.training]
BY_NAME = {benchmark.__name__: benchmark for benchmark in (*USUAL, transfers.tenfold)}
# These need neither the fleet nor the other tools. Each takes the number of rounds.
_ALONE: dict[str, Callable[[int], None]] = {"tokenizing": lambda _: tokenizing.run(), "objectives": objectives.run}
_PEERS = ("ssh", "scp", "rsync", "pdsh", "clush", "rclone")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"any of {', '.join([*_ALONE, *BY_NAME])}; by default all except the last",
    )
    parser.add_argument("--rounds", type=int, default=3, help="rounds of each long benchmark; short ones get more")
    options = parser.parse_args()
    if unknown := set(options.names) - {*_ALONE, *BY_NAME}:
        parser.error(f"there is no benchmark {unknown.pop()}")
    for name, run in _ALONE.items():
        if name in options.names or not options.names:
            run(options.rounds)
    if options.names and set(options.names) <= _ALONE.keys():
        return
    if missing := [name for name in _PEERS if not shutil.which(name)]:
        parser.error(f"{', '.join(missing)} not found. Install openssh-server, rsync, pdsh, clustershell and rclone.")
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 8192), hard_limit))
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, Fleet(Path(folder), 256) as fleet:
        fleet.start()
        for benchmark in [BY_NAME[name] for name in options.names if name in BY_NAME] or USUAL:
            benchmark(fleet, options.rounds)


if __name__ == "__main__":
    main()
