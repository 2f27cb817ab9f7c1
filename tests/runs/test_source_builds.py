"""Packages whose build imports torch are built once, beside the lock. The `torch` here is a wheel of one line."""

import re
import shutil
import uuid

import pytest

from podlaunch.deploy import locks, resolving
from podlaunch.errors import InputError
from podlaunch.runs.submit import checking
from support.package_server import PASSWORD, commit
from support.source_packages import make_sdist, make_source
from support.waiting import require
from support.wheels import make_wheel

SHOW = "tell(os.environ['LAUNCH_RUN'] + os.environ['LAUNCH_WORKER'], {{n: __import__(n).BUILT for n in {}}})"


class Packages:
    """A folder of packages with a torch, and the log of the builds."""

    def __init__(self, root):
        self.links, self.log = root / "links", root / "builds.log"
        self.log.touch()
        make_wheel(self.links, "torch", "2.13.0")
        make_wheel(self.links, "ninja", "1")
        self.options = f"--no-index\n--find-links {self.links}\n"

    def sdist(self, name, **options):
        return make_sdist(self.links, name, self.log, **options)

    def new_builds(self):
        names = sorted(self.log.read_text().split())
        self.log.write_text("")
        return names


@pytest.fixture
def packages(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_CACHE", str(tmp_path / "cache"))
    return Packages(tmp_path)


@pytest.fixture
def no_other_packages(monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)


@pytest.fixture
def alone(launch, own_hosts, packages):
    """A project whose machine has a cache of its own."""
    launch.env["LAUNCH_CACHE"] = str(launch.root / "cache")
    return launch


def before_billing(folder, packages, lines, stack="p4d"):
    """Does what `launch run` does before it makes hosts. Returns the lock, and the warnings about builds."""
    (folder / "job.py").touch()
    (folder / "requirements.txt").write_text(packages.options + lines)
    (folder / "launch.yaml").write_text("{script: job.py, engine: plain, environment: requirements.txt}")
    checked, events = checking.check(None, stack, None, []), []
    checking.prepare_inputs(checked, None, events.append)
    (lock,) = resolving.every_kept(checked.environment, checked.environment.variants[0], "3.12", "linux-x86_64")
    return {pin.name: pin for pin in locks.parse(lock)}, [each.message for each in events if " will " in each.message]


@pytest.mark.heavy
def test_each_package_is_built_once_for_all_hosts_and_runs_until_its_key_changes(alone, site, packages):
    packages.sdist("flash_attn", metadata="2.1")  # known by its name
    packages.sdist("fused")  # it locks, and fails on the hosts
    make_source(alone.folder / "ours", "ours", packages.log, imports="fused", requires=["fused"])
    make_wheel(packages.links, "unrelated", "1")
    lines = f"{packages.options}flash-attn\nfused --config-settings speed=high\n./ours\n"
    alone.write("requirements.txt", lines)
    alone.job(SHOW.format(["flash_attn", "fused", "ours"]), environment="requirements.txt", env={"FUSED_MODE": "a"})
    hosts = site.adopt_new(2)

    done = alone("run", "--stack", "site")
    first = alone.heard("r0")
    assert packages.new_builds() == ["flash_attn", "fused", "ours"] and first == alone.heard("r1")
    assert (first["fused"]["against"], first["fused"]["mode"]) == ("2.13.0", "a") and int(first["fused"]["jobs"]) >= 1
    assert first["fused"]["settings"] == {"speed": "high"}
    assert "Building fused on worker 0" in done.stderr and "Traceback" not in done.stderr

    for host in hosts:
        shutil.rmtree(host.home / ".cache/podlaunch/uv-cache")
    alone.write("requirements.txt", f"{lines}unrelated")
    alone("run", "--stack", "site", "--set", "env.WANDB_PROJECT=other", "--set", "env.FLASH_ATTN_MODE=b")
    second = alone.heard("r-21")
    assert packages.new_builds() == ["flash_attn"] and second["flash_attn"]["mode"] == "b"
    assert (second["fused"], second["ours"]) == (first["fused"], first["ours"])


@pytest.mark.heavy
def test_another_machine_takes_the_wheel_from_the_bucket_and_a_failed_build_shows_the_compilers_error(
    alone, cloud, packages
):
    compile_it = "__import__('subprocess').run(['cc', '-c', 'kernel.c'], check=True)"
    packages.sdist("fused")
    packages.sdist("broken", also=compile_it, files={"kernel.c": "int main() { return undeclared; }"})
    alone.write("requirements.txt", f"{packages.options}fused --no-build-isolation")
    store = cloud.storage.make("s3://mine/runs")
    alone.job(SHOW.format(["fused"]), environment="requirements.txt", checkpoints={"store": store})
    alone("run")
    alone("rm", "r", "-y")
    for folder in (*alone.root.glob("cache/environments/own-*/"), alone.root / "cache/built-wheels"):
        shutil.rmtree(folder)
    alone("run", "--name", "again")
    assert packages.new_builds() == ["fused"] and alone.heard("again1") == alone.heard("r0")

    require("cc")
    said = " ".join(alone("run", "--set", "requirements=[broken --no-build-isolation]", expect=1).stderr.split())
    assert "could not build broken: kernel.c:1:21: error:" in said and "package index" not in said
    assert "CalledProcessError" in next(alone.root.glob("cache/built-wheels/broken-*/build.log")).read_text()


@pytest.mark.heavy
@pytest.mark.long
def test_staging_a_renamed_wheel_and_a_package_for_gpus_on_hosts_without_any(alone, packages):
    packages.sdist("fused", metadata="2.1")
    packages.sdist("flash_attn", files={"kernel.cu": ""})
    make_wheel(alone.folder, "named", "1", source="BUILT = 'elsewhere'")
    wheel = alone.folder / "named-1.post1+cu13torch2.13cxx11abiTRUE-py3-none-any.whl"
    (alone.folder / "named-1-py3-none-any.whl").rename(wheel)
    alone.write("requirements.txt", f"{packages.options}fused\nflash-attn")
    keys = {"environment": "requirements.txt", "requirements": [wheel.name], "stage": ["environment"]}
    alone.job(SHOW.format(["fused", "named"]), **keys)
    said = " ".join(alone("run").stderr.split())
    assert packages.new_builds() == ["fused"] and alone.heard("r1")["named"] == "elsewhere"
    assert "flash-attn is not installed: it needs NVIDIA GPUs" in said
    assert (alone.home / "runs/r/code/job.py").exists() and not list(alone.home.glob("runs/r/code/*.whl"))


@pytest.mark.heavy
@pytest.mark.long
def test_a_cpp_extension_is_compiled_against_the_real_torch(launch, own_hosts, tmp_path):
    require("c++")
    version = uuid.uuid4().time_low  # the tests' shared cache has the lock and the wheel of any earlier version
    (project := tmp_path / f"doubling-{version}").mkdir()
    (project / "setup.py").write_text(
        "from setuptools import setup\nfrom torch.utils.cpp_extension import BuildExtension, CppExtension\n"
        f"setup(name='doubling', version='{version}', ext_modules=[CppExtension('doubling', ['op.cpp'], "
        "extra_compile_args=['-O0', '-g0'])], cmdclass={'build_ext': BuildExtension})"
    )
    (project / "op.cpp").write_text(
        "#include <ATen/ops/add.h>\n#include <torch/csrc/utils/pybind.h>\n"
        'PYBIND11_MODULE(doubling, module) { module.def("twice", [](at::Tensor x) { return at::add(x, x); }); }'
    )
    links = shutil.make_archive(tmp_path / "links" / project.name, "gztar", tmp_path, project.name).rpartition("/")[0]
    launch.env["PIP_FIND_LINKS"] = f"{launch.env.get('PIP_FIND_LINKS', '')} {links}"
    launch.write("env/wants.toml", 'python = ["3.11"]\nwants = ["torch==2.13.0"]')
    code = "import torch, doubling; tell(os.environ['LAUNCH_WORKER'], doubling.twice(torch.tensor(21)).item())"
    launch.job(code, environment="env", requirements=[f"doubling=={version} --no-build-isolation"])
    said = launch("run").stderr
    assert (launch.heard("0"), launch.heard("1"), said.count("Building doubling")) == (42, 42, 1)


@pytest.mark.heavy
@pytest.mark.usefixtures("no_other_packages")
def test_a_machine_without_torch_locks_them_and_announces_the_builds_before_hosts_are_made(
    here, packages, serve, monkeypatch
):
    make_wheel(packages.links, "einops", "1")
    packages.sdist("flash_attn", metadata="2.1", requires=["torch", "einops"])
    commit(make_source(here.parent / "served/private/kernels", "apex", packages.log), "v1")
    monkeypatch.setenv("TOKEN", PASSWORD)
    repository = f"git+http://me:${{TOKEN}}@{serve()}/private/kernels/.git"
    lock, notices = before_billing(here, packages, f"flash-attn\n{repository}@v1")
    assert sorted(lock) == ["apex", "einops", "flash-attn", "torch"] and lock["flash-attn"].hashes
    assert re.fullmatch(re.escape(repository) + "@[0-9a-f]{40}", lock["apex"].url)
    kept = [path for path in here.parent.glob("cache/source-packages/**/*") if path.is_file()]
    assert kept and not any(PASSWORD.encode() in path.read_bytes() for path in kept)
    assert [(notice.split()[0], "an hour" in notice) for notice in sorted(notices)] == [("apex", 0), ("flash-attn", 1)]
    assert packages.new_builds() == []


@pytest.mark.heavy
@pytest.mark.usefixtures("no_other_packages")
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("needy", "the build of needy imports absent, which the job's packages do not have"),
        ("apex", "apex is built against torch, which the job lacks"),
        (f"torch\napex==1 --hash=sha256:{'0' * 64}", "does not have the hash that the lock gives it"),
        ("torch\nlinked", r"linked==1\+cu12torch2.4 was built for torch 2.4, and the job has torch 2.13"),
    ],
)
def test_what_cannot_work_is_refused_before_hosts_are_made(here, packages, line, expected):
    packages.sdist("needy", metadata="2.1", imports="absent")
    packages.sdist("apex", requires=[])
    make_wheel(packages.links, "linked", "1+cu12torch2.4")
    with pytest.raises(InputError, match=expected):
        before_billing(here, packages, line)
