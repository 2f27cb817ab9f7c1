"""The fast path of `ssh-all` acts as the full command does, and never uses an outdated host or old code."""

import json
import shutil
import signal
import sys
from pathlib import Path

import platformdirs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import podlaunch
import podlaunch_payload
from podlaunch import home
from podlaunch.cli import fast_ssh_all
from podlaunch.cli.commands import ssh_all
from support.quick import is_quick, warm
from support.waiting import is_alive, wait_for

WORDS = ["-s", "--stack", "--stack=a", "-w", "--worker=", "-n", "-ns", "--", "--json", "a", "0", "", "-", "a b", "-x"]


@pytest.fixture
def shared(shared):
    """The fast path runs before most modules are imported, so these commands must start in a new process."""
    shared.forks = False
    return shared


@given(st.lists(st.sampled_from(WORDS), max_size=6))
def test_the_fast_path_parses_arguments_as_click_does(words):
    if found := fast_ssh_all.parse(["-n", *words]):
        full = ssh_all.command.make_context("ssh-all", ["-n", *words]).params
        assert found == (full["stack"], "all" if full["workers"] is None else full["workers"], list(full["words"]))
        assert not (full["as_json"] or full["fold"] or full["timeout"])


@pytest.mark.parametrize("named", [None, "", "/elsewhere"])
def test_the_home_is_where_the_platform_has_it(monkeypatch, named):
    monkeypatch.delenv("LAUNCH_HOME", raising=False)
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    if named is not None:
        monkeypatch.setenv("XDG_STATE_HOME", named)
    assert home.home_folder() == platformdirs.user_state_dir("podlaunch")


@pytest.mark.slow
def test_output_arguments_and_exit_codes_are_exact(shared):
    warm(shared)
    lines = shared("ssh-all", "-n", "-w", "1", "--", "seq", "2000000").stdout.splitlines()
    assert lines == [f"[1] {number}" for number in range(1, 2_000_001)]
    words = ["two words", "", "$HOME", "line\nbreak", "안녕", "-n"]
    echoed = shared(
        "ssh-all", "-n", "-w", "0", "python3", "-c", "import json,sys;print(json.dumps(sys.argv[1:]))", *words
    )
    assert json.loads(echoed.stdout.removeprefix("[0] ")) == words
    failed = shared("ssh-all", "-n", "echo once >> count; printf $LAUNCH_WORKER >&2; exit $LAUNCH_WORKER", expect=1)
    assert sorted(failed.stderr.splitlines()) == ["[0] 0", "[1] 1", "[1] exit code 1"]
    assert shared("ssh-all", "--fold", "cat count").stdout == "[0-1]\nonce\n"
    assert shared("ssh-all", "-w", "0", "cat", stdin="piped").stdout == "[0] piped\n"
    assert "the workers are 0 to 1" in shared("ssh-all", "-n", "-w", "2", "true", expect=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("how", ["interrupt", "kill", "close", "pool"])
def test_however_it_ends_so_do_the_commands(shared, how):
    warm(shared)
    process = shared.spawn("ssh-all", "echo pid $$; while sleep .1; do echo; done")
    pids = set()
    while len(pids) < 2:
        pids |= set(process.stdout.readline().split()[2:])
    if sys.platform == "linux":  # macOS does not show a process's maps
        assert not any("pydantic" in region.path for region in shared.processes("ssh-all")[0].memory_maps())
    if how == "close":
        process.stdout.close()
    elif how == "pool":
        shared.kill("podlaunch.ssh.pool")
    else:
        process.send_signal(signal.SIGINT if how == "interrupt" else signal.SIGKILL)
    assert process.wait() == {"interrupt": 130, "kill": -9, "close": 141, "pool": 3}[how]
    assert how != "interrupt" or not any(map(is_alive, pids))
    assert how != "pool" or process.stderr.read().count("pool went away") == 2
    wait_for(lambda: not any(map(is_alive, pids)))
    process.stdout = None
    shared("ssh-all", "-n", "true")


def test_a_changed_stack_is_read_again(launch, site):
    warm(launch)
    launch.write("stacks/Pulumi.yaml", "name: podlaunch")
    launch.write("stacks/Pulumi.local.yaml", "config: {'podlaunch:kind': local, 'podlaunch:hosts': 1}")
    assert launch("ssh-all", "-n", "echo").stdout == "[0] \n"
    warm(launch)
    launch.write("stacks/Pulumi.local.yaml", "config: {'podlaunch:kind': local, 'podlaunch:hosts': 3}")
    assert len(launch("ssh-all", "-n", "echo").stdout.splitlines()) == 3

    old, new = site.server(), site.server()
    site.adopt(site.name("old", old))
    warm(launch, "-s", "site")
    site.adopt(site.name("new", new), flags=["-y"])
    assert launch("ssh-all", "-n", "-s", "site", "echo $HOME").stdout == f"[0] {new.home}\n"
    warm(launch, "-s", "site")
    new.stop()
    assert "worker 0 (new) is unreachable" in launch("ssh-all", "-n", "-s", "site", "true", expect=3).stderr


def test_new_code_gets_a_pool_of_its_own(launch):
    for package in (podlaunch, podlaunch_payload):
        shutil.copytree(Path(package.__file__).parent, launch.root / "code" / package.__name__)
    for name in ("stacks", "environments"):
        shutil.copytree(podlaunch.paths.bundled(name), launch.root / "code/podlaunch/bundled" / name)
    launch.env["PYTHONPATH"] = str(launch.root / "code")
    warm(launch)
    helper = launch.root / "code/podlaunch_payload/helper/commands.py"
    helper.write_text(helper.read_text().replace("LAUNCH_COMMAND_ID", "LAUNCH_UPGRADED"))
    assert not is_quick(launch)
    assert launch("ssh-all", "-n", "env").stdout.count("LAUNCH_UPGRADED=") == 2
