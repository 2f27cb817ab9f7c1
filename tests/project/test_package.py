"""The installed package, `init`, shell completion and the lock files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import uv

from podlaunch import api
from podlaunch.deploy import locks
from podlaunch.deploy import uv as pinned_uv
from podlaunch.deploy.pipconfig import read_sources
from podlaunch.spec import environment
from support.waiting import require

ROOT = Path(__file__).parents[2]


def built_wheel(folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Return the URL of a repository with the working tree's files, whether or not they are committed."""
    subprocess.run(["git", "init", "-q", folder], check=True)
    git = [
        "git",
        f"--git-dir={folder}/.git",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=t@example.org",
    ]
    for words in (["add", "--all"], ["commit", "-qm", "A copy"]):
        subprocess.run([*git, *words], cwd=ROOT, check=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, pytest.param(git_url, marks=pytest.mark.heavy)])
def test_the_installed_package_runs_a_job_outside_the_checkout(launch, source):
    package, venv = source(launch.root / "package"), launch.root / "venv"
    subprocess.run([uv.find_uv_bin(), "venv", "-q", "--python", sys.executable, venv], check=True)
    install = [uv.find_uv_bin(), "pip", "install", "-q", "--python", venv, "-c", ROOT / "requirements/launcher.txt"]
    subprocess.run([*install, package], env=os.environ | read_sources().variables, check=True)

    launch.command = [venv / "bin/podlaunch"]
    launch("init")
    assert launch.json("run", "--dry-run")["environment"] == "cpu"
    launch.command = [venv / "bin/launch"]
    launch.job()
    assert launch.json("run")["state"] == "succeeded" and (launch.results() / "report.html").exists()
    assert all(str(venv) in process.cmdline()[0] for process in launch.processes("podlaunch.localhosts.server"))

    launch("down", "-y")
    (launch.root / "backend").mkdir()
    env = launch.env | {"PULUMI_BACKEND_URL": f"file://{launch.root}/backend", "PULUMI_CONFIG_PASSPHRASE": ""}
    for words in (["stack", "init", "local"], ["up", "--yes", "--skip-preview"]):
        subprocess.run([require("pulumi"), *words], cwd=launch.folder / "stacks", env=env, check=True)
    assert [str(venv) in server.cmdline()[0] for server in launch.processes("podlaunch.localhosts.server")] == [
        True
    ] * 2


def test_init_gives_each_project_hosts_of_its_own_and_overwrites_nothing(here, monkeypatch):
    scratches = []
    for place in ("one/same name", "two/same name"):
        api.init(here / place)
        monkeypatch.chdir(here / place)
        scratches.append(api.dry_run().hosts[0].env["LAUNCH_SCRATCH"])
    assert scratches[0] != scratches[1]
    with pytest.raises(api.RefusedError, match="already a project"):
        api.init()
    (here / "launch.yaml").write_text("mine")
    assert {path.parent.name for path in api.init(here)} == {"stacks", "bin"}
    assert (here / "launch.yaml").read_text() == "mine"


def test_bad_input_exits_with_2_and_touches_no_host(launch):
    launch.job("pass")
    assert "Did you mean 'local'" in launch("run", "--stack", "locl", expect=2).stderr
    assert "Did you mean 'status'" in launch("stats", expect=2).stderr
    assert "workers are 0 to 1" in launch("ssh-all", "--worker", "2", "--", "true", expect=2).stderr
    assert "hosts does not exist" in launch("adopt", "mine", "--hostfile", "hosts", expect=2).stderr
    done = launch("run", "--json", "--set", "engin=plain", expect=2)
    assert (done.stdout, done.stderr) == ("", "error: --set: engin: unknown key. Did you mean 'engine'?\n")
    assert "Traceback" in launch("run", "--debug", "--set", "engin=plain", expect=None).stderr
    assert not launch.processes() and not (launch.folder / "runs").exists()


@pytest.mark.slow
def test_no_command_imports_fabric_itself_and_help_imports_no_command():
    program = """
import sys
from podlaunch.cli import main
main.launch.main(["--help"], standalone_mode=False)
assert "pydantic" not in sys.modules
for name in main.COMMANDS:
    main.launch.main([name, "--help"], standalone_mode=False)
from podlaunch import api
for name in api.__all__:
    getattr(api, name)
slow = {"fabric", "paramiko", "asyncssh", "boto3", "pulumi", "google.auth", "transformers", "datasets"}
assert not slow & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)


def test_locks_have_hashes_no_urls_and_the_versions_that_are_wanted():
    paths = (*ROOT.glob("environments/**/*.txt"), *ROOT.glob("requirements/*.txt"))
    pins_by_file = {path.resolve(): locks.parse(path.read_text()) for path in paths}
    for path, pins in pins_by_file.items():
        assert "://" not in path.read_text()
        assert all(pin.version and pin.hashes for pin in pins)
    for folder in environment.bundled_environments().values():
        wants = environment.read_wants(folder)
        for names, lock in (
            (wants.wants, environment.LOCK),
            (wants.preferred and wants.preferred.wants, environment.PREFERRED_LOCK),
        ):
            for want in map(locks.parse_line, names or ()):
                (pin,) = [pin for pin in pins_by_file[(folder / lock).resolve()] if pin.name == want.name]
                assert want.version in ("", pin.version)
    assert f'"uv=={pinned_uv.version()}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_shell_takes_the_completion_script(launch, shell):
    script = launch.write("script", launch("completion", shell).stdout)
    subprocess.run([require(shell), "-n", script], check=True)


def test_commands_flags_stacks_and_jobs_are_completed(launch):
    launch.write("script", launch("completion", "fish").stdout)
    launch.write("mine.yaml", "")
    env = launch.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(launch.root)}

    def offered(line):
        command = [require("fish"), "--no-config", "-c", f"source script; complete -C 'launch {line}'"]
        done = subprocess.run(command, cwd=launch.folder, env=env, capture_output=True, text=True, check=True)
        assert not done.stderr
        return [each.partition("\t")[0] for each in done.stdout.splitlines()]

    assert offered("ssh-") == ["ssh-all", "ssh-config"] and offered("run --dry") == ["--dry-run"]
    assert offered("plan --stack p4") == ["p4d", "p4d-x2"] and offered("nothing --x") == []
    assert offered("run gemma3-") == ["gemma3-keras", "gemma3-lora"] and offered("run mi") == ["mine.yaml"]
