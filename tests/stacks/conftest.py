import json
import subprocess

import pytest

from podlaunch import api
from podlaunch.provision.stacks import cloud_workspace
from support.clouds.mocks import forget_google_login, run_program
from support.waiting import require


def add_settings(folder, stack, settings):
    path = folder / f"stacks/Pulumi.{stack}.yaml"
    keys = {key if ":" in key else f"podlaunch:{key}": value for key, value in settings.items()}
    kept = [line for line in path.read_text().splitlines() if line.strip().rpartition(": ")[0] not in keys]
    path.write_text("\n".join([*kept, *(f"  {key}: {json.dumps(value)}" for key, value in keys.items()), ""]))


@pytest.fixture
def configure(cloud, launch, monkeypatch):
    """Points this process at the stand-in clouds. Adds settings to a bundled stack's file, and gives its workspace."""
    for name, value in (cloud.variables | {"LAUNCH_HOME": str(launch.home)}).items():
        monkeypatch.setenv(name, value)
    api.init(launch.folder)
    monkeypatch.chdir(launch.folder / "stacks")
    forget_google_login()

    def add(stack, **settings):
        add_settings(launch.folder, stack, settings)
        return cloud_workspace(stack)

    return add


@pytest.fixture
def declare(configure, launch, monkeypatch):
    """Runs a bundled stack's program under Pulumi's mocks, with settings added to its file."""

    def run(stack, workers=4, **settings):
        add_settings(launch.folder, stack, settings)
        return run_program(stack, monkeypatch, workers)

    return run


class Stacks:
    """A project after `launch init`, whose stacks the real Pulumi engine brings up in the stand-in clouds."""

    def __init__(self, launch, cloud):
        self.launch, self.cloud = launch, cloud
        launch("init")
        launch.job("print('hello from', WORKER, 'of', os.environ['LAUNCH_NUM_WORKERS']); (OUTPUT / 'done').touch()")
        for path in launch.folder.glob("stacks/Pulumi.*.yaml"):
            if "local" not in path.name:
                self.set(path.name.split(".")[1], ssh_port=cloud.port)

    def set(self, stack, **settings):
        add_settings(self.launch.folder, stack, settings)

    def up(self, stack, *flags, **options):
        return self.launch("up", "--stack", stack, "-y", *flags, **options)

    def down(self, stack, *flags, **options):
        return self.launch("down", "--stack", stack, "-y", *flags, **options)

    def ssh(self, stack, line="true", **options):
        return self.launch("ssh-all", "--stack", stack, "--", line, **options)

    def pulumi(self, *words, expect=0, passphrase=""):
        """The stock CLI, which knows nothing of podlaunch's Python."""
        env = self.launch.env | {"PULUMI_CONFIG_PASSPHRASE": passphrase}
        folder = self.launch.folder / "stacks"
        done = subprocess.run(["pulumi", *words], cwd=folder, env=env, input="", capture_output=True, text=True)
        assert (done.returncode == 0) == (expect == 0), done.stdout + done.stderr
        return done.stdout + done.stderr

    def log_in(self):
        (self.launch.root / "backend").mkdir()
        self.pulumi("login", f"file://{self.launch.root}/backend")

    def is_empty(self):
        cloud = self.cloud
        return not (cloud.provider.resources or cloud.live_hosts() or cloud.google.nodes or cloud.google.requests)


@pytest.fixture
def stacks(launch, cloud):
    require("pulumi")
    return Stacks(launch, cloud)
