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
from support.waiting import wait_for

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


class Project:
    """A user's folder with a LAUNCH_HOME of its own, driven through the real command line."""

    def __init__(self, root):
        self.root = root
        self.folder = root / "my project"
        self.home = root / "state"
        self.signals = root / "signals"
        for folder in (self.folder, self.signals):
            folder.mkdir()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self.env = inherited | {"LAUNCH_HOME": str(self.home), "LAUNCH_CACHE": str(SHARED_CACHE)} | NO_CLOUD
        self.env["PULUMI_HOME"] = str(root / "pulumi")
        for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED"):  # as on a laptop
            self.env.pop(name, None)
        self.command = LAUNCH
        self.sites = []
        self._spawned = []

    def __call__(self, *words, expect=0, env=None, stdin="", **options):
        done = subprocess.run(
            [*self.command, *map(str, words)],
            cwd=self.folder,
            env=self.env | (env or {}),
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
        return [checkpoint["step"] for checkpoint in self.json("checkpoints", run)]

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
                is_ours = f"{self.root}/" in " ".join([command, *process.environ().values()])
                if is_ours and naming in command and process.pid != os.getpid():
                    found.append(process)
        return found

    def kill(self, naming):
        victims = wait_for(lambda: self.processes(naming), f"a process of {naming}")
        for victim in victims:
            victim.kill()
        wait_for(lambda: not set(victims) & set(self.processes(naming)))

    def close(self):
        """Taking the stacks down must leave nothing running."""
        for process in self._spawned:
            process.kill()
            process.communicate()
        try:
            used = [path.name for path in (*self.home.glob("stacks/*/*"), *self.home.glob("adopted/*"))]
            for stack in [name for name in used if not any(self.home.glob(f"stacks/*/{name}/known.json"))]:
                self("down", "--stack", stack, "--force", "-y", expect=None)
            for site in self.sites:
                site.close()
            shutil.rmtree(self.home, ignore_errors=True)
            wait_for(lambda: not self.processes(), "every process to exit", seconds=30)
        except AssertionError as error:
            raise AssertionError(f"left running: {[process.cmdline() for process in self.processes()]}") from error
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()
