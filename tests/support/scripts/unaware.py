"""A trainer that knows nothing of podlaunch's checkpoints. $STYLE says how it saves, and $DIES_IN in which save.

Each file of a save has the step on both of its lines, so a save that is half written, or a mix of two, fails to load.
"""

import shutil

from kit import ATTEMPT, SIGNALS, WORKER, Path, os, signal, sys, tell, time

STYLE, DIES_IN, LAST = os.environ["STYLE"], int(os.environ.get("DIES_IN", "0")), 3
HOSTS = range(int(os.environ["LAUNCH_NUM_WORKERS"]))
SAVER = HOSTS[-1]  # rank 0 need not be on worker 0


def write(path, step):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w") as file:
        print(step, file=file, flush=True)
        if (step, ATTEMPT, WORKER) == (DIES_IN, 1, SAVER) and "dataset" not in path:
            os.kill(os.getpid(), signal.SIGKILL)
        print(step, file=file)


def barrier(name):
    tell(f"{name}-{ATTEMPT}-{WORKER}")
    while not all((SIGNALS / f"{name}-{ATTEMPT}-{worker}").exists() for worker in HOSTS):
        time.sleep(0.02)


def save(step):
    if STYLE == "overwritten" and WORKER == SAVER:  # as EasyLM does
        write("out/dataset.pkl", step)
        write("out/state", step)
    elif STYLE == "renamed" and WORKER == SAVER:
        write("out/state.tmp", step)
        os.replace("out/state.tmp", "out/state")
    elif STYLE == "one marker":
        write(f"out/last/rank-{WORKER}", step)
        barrier(f"saved-{step}")
        if WORKER == SAVER:
            Path("out/last/.complete").touch()
    elif STYLE in ("own markers", "ranks"):
        write(f"out/step-{step}/rank-{WORKER}", step)
        if STYLE == "own markers":
            Path(f"out/step-{step}/.complete").touch()
        shutil.rmtree(f"out/step-{step - 2}", ignore_errors=True)


def load(path):
    files = sorted(file for file in (path if path.is_dir() else path.parent).iterdir() if file.name != ".complete")
    lines = [line for file in files for line in file.read_text().splitlines()]
    assert lines == lines[:1] * 2 * len(files), lines
    tell(f"loaded-{ATTEMPT}-{WORKER}", [int(lines[0]), [str(file.relative_to(Path.cwd())) for file in files]])
    return int(lines[0])


for step in range(load(Path(sys.argv[1])) + 1 if sys.argv[1:] else 1, LAST + 1):
    while "GATED" in os.environ and ATTEMPT == 1 and not (SIGNALS / f"step-{step}").exists():
        print("training", step)
        time.sleep(0.1)
    barrier(f"trained-{step}")
    save(step)
    time.sleep(float(os.environ.get("STEP_SECONDS", "0")))
