import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from podlaunch import paths
from support.forking import UNSET_ON_A_LAPTOP, ForkServer
from support.waiting import is_alive, wait_for

NO_CLOUD = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "TPU_SKIP_MDS_QUERY": "1",
    "LAUNCH_METADATA_URL": "off",
    "NO_GCE_CHECK": "true",
    "CLOUDSDK_CONFIG": os.devnull,
    "PULUMI_SKIP_UPDATE_CHECK": "true",
    "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
}
LAUNCH = [sys.executable, "-P", "-m", "podlaunch"]
SHARED_CACHE = paths.cache()
_NOT_INHERITED = ("LAUNCH_", "SSH_", "PULUMI_", "AWS_", "GOOGLE_", "GCLOUD_", "CLOUDSDK_")
SCRIPTS = Path(__file__).parent / "scripts"
_FORK_SERVER = ForkServer()


class Project:
    """A user's folder with a LAUNCH_HOME of its own, driven through the real command line.

    With `forks`, commands start from support/forking.py where they can, which saves the time of their imports.
    """

    def __init__(self, root, forks=False):
        self.forks = forks
        self.root = root
        self.folder = root / "my project"
        self.home = root / "state"
        self.signals = root / "signals"
        for folder in (self.folder, self.signals):
            folder.mkdir()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self.env = inherited | {"LAUNCH_HOME": str(self.home), "LAUNCH_CACHE": str(SHARED_CACHE)} | NO_CLOUD
        self.env["PULUMI_HOME"] = str(root / "pulumi")
        for name in UNSET_ON_A_LAPTOP:
            self.env.pop(name, None)
        self.command = LAUNCH
        self.sites = []
        self._spawned = []

    def __call__(self, *words, expect=0, env=None, stdin="", fork=False, **options):
        words, env = list(map(str, words)), self.env | (env or {})
        can_fork = self.command == LAUNCH and stdin == "" and options.keys() <= {"timeout"}
        forked = _FORK_SERVER.run(words, self.folder, env, **options) if can_fork and (fork or self.forks) else None
        done = forked or subprocess.run(
            [*self.command, *words],
            cwd=self.folder,
            env=env,
            input=stdin,
            capture_output=True,
            text=isinstance(stdin, str),
            start_new_session=True,
            **options,
        )
        assert expect is None or done.returncode == expect, f"{words}:\n{done.stdout}\n{done.stderr}"
        assert expect != 2 or "Traceback" not in str(done.stderr)
        return done

    def json(self, command, *words, **options):
        return json.loads(self(command, "--json", *words, **options).stdout)

    def spawn(self, *words, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [*self.command, *map(str, words)],
            cwd=self.folder,
            env=self.env,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
            **streams | options,
        )
        self._spawned.append(process)
        return process

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(content).lstrip("\n"))
        return path

    def job(self, code=None, **keys):
        """A job on Python alone. `code` can use the names in scripts/kit.py; by default it is the fast trainer."""
        shutil.copy(SCRIPTS / "kit.py", self.folder)
        source = "from kit import *\n" + textwrap.dedent(code) if code else (SCRIPTS / "counter.py").read_text()
        self.write("job.py", source)
        env = {"SIGNALS": str(self.signals), **keys.pop("env", {})}
        fields = {"name": "r", "engine": "plain", "environment": "minimal", "script": "job.py", "env": env, **keys}
        self.write_job({key: value for key, value in fields.items() if value is not None})

    def write_job(self, fields):
        (self.folder / "launch.yaml").write_text(json.dumps(fields, indent=2, ensure_ascii=False))

    def heard(self, name):
        """What a job's `tell(name, value)` said, once it has."""
        wait_for((self.signals / name).exists, f"the job to say {name}")
        return json.loads((self.signals / name).read_text())

    def allow(self, name):
        (self.signals / name).touch()

    def results(self, run="r"):
        return self.folder / "runs" / run

    def steps(self, run="r"):
        return [checkpoint["step"] for checkpoint in self.json("checkpoints", run, fork=True)]

    def wait_for_commit(self, step, run="r"):
        """Wait until the run has committed `step`, to a folder or a bucket. Unlike `steps`, this runs no command."""

        def is_committed():
            is_in_results = (self.results(run) / f"checkpoints/checkpoint-{step}").exists()
            return is_in_results or any(event["step"] == step for event in self.events("checkpoint", run))

        wait_for(is_committed, f"the commit of step {step}")

    def events(self, kind, run="r"):
        """Return the events of one kind that the run's controller has recorded so far."""
        path = self.home / "runs" / run / "events.jsonl"
        *whole_lines, _ = (path.read_bytes() if path.exists() else b"").split(b"\n")
        return [event for event in map(json.loads, whole_lines) if event["kind"] == kind]

    def progress(self, run="r"):
        """Return the run's stored progress. Polling this is much cheaper than polling `launch status`."""
        return json.loads((self.home / "runs" / run / "progress.json").read_text())

    def metrics(self, run="r"):
        return [json.loads(line) for line in (self.results(run) / "metrics.jsonl").read_text().splitlines()]

    def attempt_folder(self, worker, attempt=1, run="r"):
        pattern = f"stacks/*/local/host-{worker}/scratch/podlaunch/runs/{run}-????????/*/attempt-{attempt}"
        return wait_for(lambda: next(self.home.glob(pattern), None))

    def status_on_host(self, worker):
        return json.loads((self.attempt_folder(worker) / "status.json").read_text())

    def processes(self, naming=""):
        """The processes that this project's commands led to, known by its unique folder."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if naming not in command or process.pid == os.getpid():
                    continue
                if f"{self.root}/" in " ".join([command, *process.environ().values()]):
                    found.append(process)
        return found

    def kill(self, naming):
        victims = wait_for(lambda: self.processes(naming), f"a process of {naming}")
        for victim in victims:
            victim.kill()
        wait_for(lambda: not set(victims) & set(self.processes(naming)))

    def end_spawned(self):
        while self._spawned:
            process = self._spawned.pop()
            process.kill()
            process.communicate()

    def close(self):
        """Take the stacks down, and fail if that leaves anything running."""
        self.end_spawned()
        try:
            used = [path.name for path in (*self.home.glob("stacks/*/*"), *self.home.glob("adopted/*"))]
            for stack in [name for name in used if not any(self.home.glob(f"stacks/*/{name}/known.json"))]:
                self("down", "--stack", stack, "--force", "-y", expect=None, fork=True)
            for site in self.sites:
                site.close()
            shutil.rmtree(self.home, ignore_errors=True)
            # Watching the known processes is much cheaper than looking through all of the machine's again and again.
            exiting = self.processes()
            wait_for(lambda: not any(is_alive(each.pid) for each in exiting), "the processes to exit", seconds=30)
            wait_for(lambda: not self.processes(), "every process to exit", seconds=30)
        except AssertionError as error:
            raise AssertionError(f"left running: {[process.cmdline() for process in self.processes()]}") from error
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()
