"""Users' requirements are locked for the hosts' own system, before the hosts are made."""

import platform
import shutil
import sys
from pathlib import Path

import pytest

from podlaunch.deploy import locks, resolving
from podlaunch.deploy.environment_request import EnvironmentRequest, Variant, read_environment
from podlaunch.deploy.hostsystem import HostSystem
from podlaunch.errors import InputError
from podlaunch.progress import ignore
from podlaunch.runs.definition import Definition
from podlaunch.runs.submit import checking
from support.waiting import linux_only
from support.wheels import make_wheel

OWN_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def wheels(here, monkeypatch):
    """The only source of packages."""
    (folder := here.parent / "wheels").mkdir()
    for name, value in {"PIP_CONFIG_FILE": "/dev/null", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder.as_uri()}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("LAUNCH_CACHE", str(here.parent / "cache"))
    return folder


def weigh(folder, stack, requirement):
    """Returns the locks that are there afterwards, by their names."""
    (folder / "job.py").touch()
    (folder / "launch.yaml").write_text(f"{{script: job.py, engine: plain, requirements: ['{requirement}']}}")
    checking.prepare_inputs(checking.check(None, stack, None, []), None)
    made = folder.parent.glob("cache/locks/*/*.txt")
    return {path.stem: [pin.requirement for pin in locks.parse(path.read_text())] for path in made}


@pytest.mark.parametrize(
    ("stack", "expected"), [("tpu-v4-32", {"3.11-2.35": ["runtime==2"]}), ("p4d", {"3.12-2.39": ["runtime==4"]})]
)
@pytest.mark.slow
def test_a_cloud_stack_that_is_down_gets_the_newest_release_that_its_image_can_run(here, wheels, stack, expected):
    make_wheel(wheels, "runtime", "1", tag="py3-none-manylinux_2_28_x86_64")
    make_wheel(wheels, "runtime", "2", tag="cp311-cp311-manylinux_2_31_x86_64")
    make_wheel(wheels, "runtime", "3", tag="cp311-cp311-manylinux_2_39_x86_64")
    make_wheel(wheels, "runtime", "4", tag="cp312-cp312-manylinux_2_39_x86_64")
    assert weigh(here, stack, "runtime") == expected


@pytest.mark.slow
def test_requirements_that_cannot_be_locked_are_refused_before_hosts_are_made(here, wheels):
    make_wheel(wheels, "runtime", "1", tag="py3-none-manylinux_2_39_x86_64")
    with pytest.raises(
        InputError, match=r"(?s)cannot be locked .* Python 3.11 on linux-x86_64 with glibc 2.35.*runtime"
    ):
        weigh(here, "tpu-v4-32", "runtime")


@pytest.mark.heavy
def test_requirements_that_a_resume_adds_are_locked_before_hosts_are_made(launch, own_hosts):
    launch.job("raise SystemExit(1)")
    launch("run", expect=1)
    words = ["resume", "--stack", "p4d", "--set", "requirements=[absent]"]
    assert "cannot be locked" in launch(*words, env={"PIP_NO_INDEX": "1"}, expect=2).stderr


@pytest.mark.slow
def test_an_image_of_the_users_own_may_be_either_ubuntu(here, wheels):
    (here / "stacks").mkdir()
    (here / "stacks/Pulumi.yaml").write_text("name: mine")
    settings = "'podlaunch:kind': ec2, 'podlaunch:type': g4dn.xlarge, 'podlaunch:ami': ami-0123456789abcdef0"
    (here / "stacks/Pulumi.own.yaml").write_text(f"config: {{{settings}, 'aws:region': us-east-1}}")
    make_wheel(wheels, "runtime", "1", tag="cp311-cp311-manylinux_2_31_x86_64")
    assert weigh(here, "own", "runtime") == {"3.11-2.35": ["runtime==1"]}
    with pytest.raises(InputError, match="cannot be locked"):
        weigh(here, "own", "runtim")


@pytest.mark.parametrize(("macos", "expected"), [(13, "1"), (14, "2"), (26, "2")])
@pytest.mark.slow
def test_a_mac_gets_the_wheels_of_its_own_macos(wheels, macos, expected):
    make_wheel(wheels, "tensors", "1", tag="py3-none-macosx_11_0_arm64")
    make_wheel(wheels, "tensors", "2", tag="py3-none-macosx_14_0_arm64")
    wanted = EnvironmentRequest("own", ["3.11"], [Variant("")], ["tensors"])
    lock = resolving.resolve(wanted, wanted.variants[0], "3.11", HostSystem("darwin-arm64", (macos, 0)), [], ignore)
    assert locks.parse(lock)[0].version == expected


@pytest.mark.parametrize(("more", "expected"), [([], "2"), (["torch==2+cpu"], "2+cpu")])
@pytest.mark.heavy
def test_a_requirement_keeps_the_environments_build_of_torch_unless_the_job_names_another(wheels, more, expected):
    base = make_wheel(wheels, "torch", "2")
    make_wheel(wheels, "torch", "2+cpu"), make_wheel(wheels, "kernels", "1", ["torch"])
    wanted = EnvironmentRequest("cuda", ["3.11"], [Variant(base)], ["kernels", *more])
    lock = resolving.resolve(wanted, wanted.variants[0], "3.11", HostSystem("linux-x86_64", (2, 35)), [], ignore)
    assert locks.parse(lock)[1].version == expected


@linux_only
@pytest.mark.heavy
def test_hosts_reuse_the_lock_that_was_made_for_their_image_unless_their_glibc_is_older(launch, own_hosts, wheels):
    launch.env |= {"PIP_FIND_LINKS": wheels.as_uri(), "LAUNCH_CACHE": str(launch.root / "cache")}
    for name in ("PIP_NO_INDEX", "PIP_CONFIG_FILE"):
        launch.env.pop(name, None)
    getconf = launch.write("../tools/getconf", '#!/bin/sh\ncat "$0.answer"\n')
    getconf.chmod(0o755)
    launch.env["PATH"] = f"{getconf.parent}:{launch.env['PATH']}"
    launch.write("env/wants.toml", f'python = ["{OWN_PYTHON}"]\nwants = ["tinylib"]')
    launch.job("import tinylib; tell(os.environ['LAUNCH_RUN'], tinylib.VERSION)", environment="env")
    machine = platform.machine()
    make_wheel(wheels, "tinylib", "1", tag=f"py3-none-manylinux_2_17_{machine}")
    make_wheel(wheels, "tinylib", "2", tag=f"py3-none-manylinux_2_31_{machine}")
    wanted = read_environment(str(launch.folder / "env"), f"linux-{machine}")
    resolving.resolve(wanted, wanted.variants[0], OWN_PYTHON, HostSystem(f"linux-{machine}", (2, 35)), [], ignore)

    getconf.with_suffix(".answer").write_text("glibc 2.36\n")
    assert "Locking" not in launch("run").stderr
    shutil.rmtree(next(launch.root.glob("cache/environments/env-*/")))
    getconf.with_suffix(".answer").write_text("glibc 2.28\n")
    assert "Locking" in launch("run").stderr
    assert (launch.heard("r"), launch.heard("r-2")) == ("2", "1")


@pytest.mark.parametrize(
    ("system", "environment", "expected"),
    [
        (HostSystem("linux-x86_64", (2, 31)), "tpu", "torch_xla needs glibc 2.35 .* has glibc 2.31"),
        (HostSystem("darwin-x86_64", (15, 1)), "cpu", "no build for Intel Macs"),
        (HostSystem("darwin-arm64", (13, 6)), "cpu", "needs macOS 14 .* has macOS 13"),
        (HostSystem("linux-x86_64", (2, 35)), "tpu", None),
        (HostSystem("linux-x86_64", (2, 31)), "cpu", None),
        (HostSystem("darwin-arm64", (14, 0)), "cpu", None),
        (HostSystem("darwin-x86_64", (13, 0)), "agent", None),
    ],
)
def test_a_system_that_is_too_old_for_a_package_is_told_so_in_one_line(system, environment, expected):
    lock = read_environment(environment, system.platform).variants[-1].lock
    if expected is None:
        assert system.check_can_run(lock, "the host") is None
    else:
        with pytest.raises(InputError, match=f"^[^\n]*{expected}[^\n]*$"):
            system.check_can_run(lock, "the host")


def test_the_python_is_chosen_for_the_small_build_of_torch():
    wanted = read_environment("cpu", "linux-x86_64")
    small, default = wanted.variants
    for on_the_host in ("3.12", "3.13", "3.14"):
        assert wanted.choose_python(small, on_the_host.__eq__) == "3.11"
        assert wanted.choose_python(default, on_the_host.__eq__) == on_the_host
    assert len(read_environment("cpu", "linux-aarch64").variants) == 1


def test_a_stored_run_keeps_its_environment_when_a_release_only_allows_more_pythons():
    stored = Definition.load(next(Path(__file__).parents[1].glob("project/format-1/**/definition.json")).parent).wanted
    assert read_environment(stored.label, "linux-x86_64").is_satisfied_by(stored)
    today = read_environment("cpu", "linux-x86_64")
    variants = [Variant(variant.lock, variant.trial, variant.torch_backend) for variant in today.variants]
    earlier = EnvironmentRequest(
        "cpu", ["3.11", "3.12", "3.13"], variants, imports=today.imports, variables=today.variables
    )
    assert today.is_satisfied_by(earlier)
    assert not today.plus(["more"]).is_satisfied_by(earlier) and not earlier.is_satisfied_by(today)
