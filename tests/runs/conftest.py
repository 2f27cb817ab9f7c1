"""Most tests here share the hosts of the stack `local`, since starting them costs as much as a short run does.

Each test still starts with an empty project, no run, and hosts that hold nothing but podlaunch's payload. It may kill
the hosts or take them down, since the next command starts them again.
"""

import psutil
import pytest

from podlaunch_payload.helper import files
from support.package_server import serving
from support.project import Project
from support.waiting import wait_for

LOCAL = "state/stacks/podlaunch/local"
# The local hosts' servers, the pool, and the helper that the pool keeps on each host.
DAEMONS = ("podlaunch.localhosts.server", "podlaunch.ssh.pool", "zlib.decompress")


@pytest.fixture(scope="session")
def shared_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("shared-hosts")
    yield root
    Project(root).close()


@pytest.fixture
def own_hosts():
    """Ask for this to get a `launch` that shares nothing, for a test of other stacks or of how hosts start."""


@pytest.fixture
def launch(request, tmp_path, shared_root):
    # Tests with a `site` have other hosts, and the long tests freeze or damage the daemons.
    is_alone = {"own_hosts", "site"}.intersection(request.fixturenames) or request.node.get_closest_marker("long")
    project = Project(tmp_path if is_alone else shared_root, forks=True)
    yield project
    if is_alone:
        project.close()
        return
    try:
        end_all_but_the_hosts(project)
    except BaseException:
        project.close()  # so that the next test does not fail too
        raise
    finally:
        empty_all_but_the_hosts(shared_root)


@pytest.fixture
def serve(tmp_path):
    with serving(tmp_path) as start:
        yield start


def end_all_but_the_hosts(project):
    """End the project's runs, and fail if that leaves any process of theirs."""

    def others():
        return [process for process in project.processes() if not is_daemon_or_gone(process)]

    project.end_spawned()
    if others():
        for record in project.home.glob("runs/*/"):
            project("stop", record.name, "--force", expect=None)
        wait_for(lambda: not others(), "the runs' processes to exit", seconds=30)
    while project.sites:
        project.sites.pop(0).close()


def is_daemon_or_gone(process):
    try:
        command = " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return True
    return any(name in command for name in DAEMONS)


def empty_all_but_the_hosts(root):
    keep_only(root, "state")
    keep_only(root / "state", "stacks")
    for host in root.glob(f"{LOCAL}/host-*"):
        keep_only(host / "home")
        keep_only(host / "scratch", "podlaunch")
        keep_only(host / "scratch/podlaunch", "payloads")


def keep_only(folder, name=None):
    for path in list(folder.glob("*")):
        if path.name != name:
            files.remove(path)
