"""Trains and resumes cases under the start-up hook, on ranks that each have their own folders and caches."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from podlaunch import paths
from podlaunch_payload.train.rescaling import FIRST_RANKS_VARIABLE
from support.forking import UNSET_ON_A_LAPTOP
from support.project import NO_CLOUD, SCRIPTS
from support.training import FAST_IMPORTS

# These are timed, or cover only the steps since the resume.
UNREPEATABLE = ("runtime", "per_second", "step_time", "train_loss", "total_flos")


@dataclass
class Attempt:
    hosts: list[Path]

    @property
    def result(self):
        return json.loads((self.hosts[0] / "result.json").read_text())

    @property
    def logs(self):
        records = self.result["logs"]
        return [{key: value for key, value in each.items() if not key.endswith(UNREPEATABLE)} for each in records]

    @property
    def weights(self):
        (file,) = (self.hosts[0] / "model").glob("*.safetensors")
        return file.read_bytes()

    @property
    def sums(self):
        """The sum of the weights that each rank holds after training."""
        return [json.loads((host / "result.json").read_text())["sum"] for host in self.hosts]

    @property
    def output(self):
        """What the ranks printed, and the warnings that they left for their agents."""
        files = [file for host in self.hosts for file in (host / "log", *host.glob("attempt/**/*.txt"))]
        return "".join(file.read_text() for file in files)


@contextlib.contextmanager
def serving(python, cases, source=None, **variables):
    """Start scripts/forked_ranks.py for a module of cases. `source` is a folder that holds another release to use."""
    env = {name: value for name, value in os.environ.items() if name not in UNSET_ON_A_LAPTOP} | NO_CLOUD | variables
    search = [paths.payload().parent, FAST_IMPORTS, *filter(None, [source])]
    env |= {"PYTHONPATH": os.pathsep.join(map(str, search)), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PATH": f"{Path(python).parent}:{env['PATH']}"}
    command = [python, SCRIPTS / "forked_ranks.py", cases]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


def trainer_on(server, root, in_attempt=False, **common):
    """Return a function that trains a case from the start and saves at every step, or resumes an `earlier` attempt.

    With `in_attempt`, each host has an attempt's folder, as it has under an agent.
    """
    numbers = itertools.count(1)

    def train(case, earlier=None, step=None, ranks=2, without=None, expect=0):
        folder = root / f"attempt-{next(numbers)}"
        attempt = Attempt([folder / f"host-{rank}" for rank in range(ranks)])
        for host, source in itertools.product(attempt.hosts, earlier.hosts if earlier else ()):
            ignore = shutil.ignore_patterns(without) if without else None
            name = f"checkpoint-{step}"
            shutil.copytree(source / "out" / name, host / "restored" / name, ignore=ignore, dirs_exist_ok=True)
        saving = {"save_strategy": "no"} if earlier else {"save_steps": 1}
        env = {FIRST_RANKS_VARIABLE: len(earlier.hosts)} if earlier else {}
        request = {"folder": str(folder), "ranks": ranks, "env": env, "in_attempt": in_attempt}
        print(json.dumps(request | {"case": common | saving | case}), file=server.stdin, flush=True)
        codes = next(json.loads(line.split(" ", 1)[1]) for line in server.stdout if line.startswith("ended "))
        assert codes[0] == expect and (expect or not any(codes)), attempt.output
        return attempt

    return train


def assert_equal(resumed, unbroken):
    assert resumed.logs == unbroken.logs
    assert resumed.weights == unbroken.weights
    assert "not exact" not in resumed.output and "goes on without" not in resumed.output
