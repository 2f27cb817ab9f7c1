import os
import subprocess

import pytest

from podlaunch_payload.helper import files
from support.project import Project
from support.waiting import require, wait_for


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("shared"), forks=True)
    yield project
    project.close()


@pytest.fixture
def shared(module_project):
    """Like `launch`, but the module's tests share the local hosts and the pool, which are slow to start.

    The project's folder and the hosts' home folders start empty.
    """
    yield module_project
    homes = module_project.home.glob("stacks/*/local/host-*/home")
    for folder in (module_project.folder, module_project.signals, *homes):
        for path in folder.iterdir():
            files.remove(path)


@pytest.fixture
def agent():
    """Start an empty ssh-agent, and return the path of its socket."""
    path = f"/tmp/podlaunch-test-agent-{os.getpid()}"  # a test's own folder can be too long for a socket's path
    process = subprocess.Popen([require("ssh-agent"), "-D", "-a", path], stdout=subprocess.DEVNULL)
    wait_for(lambda: os.path.exists(path))
    yield path
    process.terminate()
    process.wait()
