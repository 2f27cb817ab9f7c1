"""The scripts that make and CI run."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from podlaunch.deploy import locks
from podlaunch.deploy.pipconfig import PackageSources
from support.waiting import require
from support.wheels import make_wheel

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
HASHES = (f"--hash=sha256:{'0' * 64}",)


def test_the_shell_scripts_pass_shellcheck():
    scripts = [ROOT / ".ci/run", *ROOT.glob("tools/*.sh"), *ROOT.glob("tests/**/*.sh")]
    done = subprocess.run([require("shellcheck"), *scripts], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_tests_that_the_laptop_script_names_exist():
    named = re.findall(r"(tests/[\w/]+\.py)(?:::(\w+))?", (ROOT / "tools/laptop.sh").read_text())
    assert named
    for file, function in named:
        source = (ROOT / file).read_text()
        assert not function or f"def {function}(" in source, f"{file} has no {function}"


@pytest.mark.parametrize(("system", "machine", "words"), [("darwin", "x86_64", "Intel Macs"), ("msys", "AMD64", "WSL")])
def test_make_tells_an_unsupported_system_so_before_it_installs(tmp_path, system, machine, words):
    pretence = f"import platform, sys; sys.platform = {system!r}; platform.machine = lambda: {machine!r}"
    (tmp_path / "sitecustomize.py").write_text(pretence)
    for name in ("Makefile", "tools"):
        (tmp_path / name).symlink_to(ROOT / name)
    command = [require("make"), "--no-print-directory", f'PYTHON=PYTHONPATH=. "{sys.executable}"', ".venv/bin/python"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and words in done.stderr.splitlines()[0] and not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(
    ("requirement", "platforms", "offers_libtpu", "code", "expected"),
    [
        ("anywhere==1", [], True, 0, "darwin-arm64 with macOS 14: the 1 locks"),
        ("intel==1", [], True, 1, "FAILED: lock, Python 3.12 on linux-aarch64"),
        ("intel==1", ["linux-x86_64"], True, 0, "darwin-arm64 with macOS 14: the 0 locks"),
        ("recent==1", ["darwin"], True, 1, "FAILED: lock, Python 3.12 on darwin-arm64"),
        ("libtpu==2", [], False, 0, "NOT CHECKED: libtpu in lock"),
        ("libtpu==2", [], True, 1, "FAILED: lock"),
    ],
)
def test_a_lock_is_checked_on_the_systems_that_it_claims(
    tmp_path, monkeypatch, capsys, requirement, platforms, offers_libtpu, code, expected
):
    monkeypatch.setenv("LAUNCH_CACHE", str(tmp_path / "cache"))
    make_wheel(tmp_path, "anywhere", "1")
    make_wheel(tmp_path, "intel", "1", tag="py3-none-manylinux_2_28_x86_64")
    make_wheel(tmp_path, "recent", "1", tag="py3-none-macosx_15_0_arm64")
    if offers_libtpu:
        make_wheel(tmp_path, "libtpu", "1")
    tool = runpy.run_path(str(ROOT / "tools/check_locks.py"))
    lock = tool["Lock"]("lock", [locks.Pin(requirement, hashes=HASHES)], ["3.12"], platforms)
    assert tool["check"]([lock], [], PackageSources(no_index=True, find_links=[tmp_path.as_uri()])) == code
    assert expected in capsys.readouterr().out
