"""What tests of stopping share: a job that waits, and ways to put a run's processes in a bad state."""

import contextlib
import os

import psutil

from support.project import Project

WAIT = 'tell(f"pid-{ATTEMPT}-{WORKER}", os.getpid()); pause("go")'


def waiting_job(launch, *flags, code=WAIT, workers=2, **keys):
    """Start a job that waits until `go` is allowed, and return the ids of its processes."""
    launch.job(code, **keys)
    launch("run", "-d", *flags)
    return [launch.heard(f"pid-1-{worker}") for worker in range(workers)]


def freeze(processes):
    assert processes
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()


def in_every_python(launch, source):
    """Run `source` at the start of each of podlaunch's processes on this machine, from now on."""
    (folder := launch.root / "startup").mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(source)
    launch.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def other_machine(launch, cloud=None):
    (launch.root / "other").mkdir()
    launch.sites.insert(0, other := Project(launch.root / "other", launch.forks))
    other.env |= cloud.variables if cloud else {}
    return other
