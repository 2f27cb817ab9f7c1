"""The variables that a job and its tasks get on a host, and those that must never reach a cloud host."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from podlaunch import api, paths
from podlaunch.deploy import variables
from podlaunch.deploy.tasks import Tasks
from podlaunch.engines.plan import Deployment
from podlaunch.progress import ignore
from podlaunch.provision import stacks
from podlaunch.spec.cluster import Cluster, Host, Route
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Completed
from podlaunch_payload.agent.jobenv import job_environment
from podlaunch_payload.agent.protocol import AgentSecrets, HostAssignment, Peer
from podlaunch_payload.helper import devices, facts
from support.project import NO_CLOUD

IMAGE = "/opt/amazon/ofi-nccl/lib:/usr/local/cuda/lib64"
# What keeps tests and local hosts quiet, or off the accelerators.
QUIETING = {*NO_CLOUD, "TF_CPP_MIN_LOG_LEVEL", "CUDA_VISIBLE_DEVICES", "HF_HUB_OFFLINE", "CPU_NUM_DEVICES"}
QUIETING |= {"JAX_NUM_CPU_DEVICES", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME", "XLA_FLAGS", "https_proxy"}
QUIETING -= {"HF_HUB_DISABLE_TELEMETRY"}  # off on every host, as the manual says


class ThisMachine:
    """A host whose commands run here, with the account's variables under the given ones, as the helper has it."""

    worker, label = 0, "worker 0"

    def __init__(self, root, hosts=1):
        self.host = Host("h", "i", Route("", 22, ""), None, "127.0.0.1", "m", str(root), str(root / "cache"))
        self.cluster = Cluster("s", "ec2", "", [self.host] * hosts, "gpu")
        self.environment = self.host.folders.environments / "mine"
        self.packages = self.environment / "lib/python3.12/site-packages"
        for library in ("cu13/lib/libcudart.so.13", "cudnn/lib/libcudnn.so.9"):
            (self.packages / "nvidia" / library).parent.mkdir(parents=True)
            (self.packages / "nvidia" / library).write_text(library)
        (self.environment / "bin").mkdir()
        (self.environment / "bin/python").symlink_to(sys.executable)
        self.host.folders.payload("p").parent.mkdir(parents=True)
        self.host.folders.payload("p").symlink_to(paths.payload().parent)

    def run(self, command, stdin=b"", env=None, **_):
        if command[-1].endswith(".tasks.show"):
            return Completed(0, False, json.dumps(os.environ | env).encode(), b"")
        done = subprocess.run(command, input=stdin, env=os.environ | (env or {}), capture_output=True)
        return Completed(done.returncode, False, done.stdout, done.stderr)

    def of_a_task(self, own):
        tasks = Tasks(Job(env=own), Deployment("mine", "", "p"), {}, [], ignore)
        return json.loads(tasks.run(self, "show", failing="failed"))

    def of_a_job(self, own):
        peers = [Peer("127.0.0.1", 1)] * len(self.cluster.hosts)
        order = HostAssignment("r-1", 1, 0, peers, 1, [], [], own, str(self.environment / "bin"), [], "")
        return job_environment(order, AgentSecrets("", {}, []))


@pytest.fixture(params=["of_a_job", pytest.param("of_a_task", marks=pytest.mark.slow)])
def kind(request):
    return request.param


def test_any_environments_nvidia_wheels_come_before_the_images_libraries(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("LD_LIBRARY_PATH", IMAGE)
    host = ThisMachine(tmp_path)
    wheels = f"{host.packages}/nvidia/cu13/lib:{host.packages}/nvidia/cudnn/lib"
    assert getattr(host, kind)({})["LD_LIBRARY_PATH"] == f"{wheels}:{IMAGE}"
    own = {"LD_LIBRARY_PATH": f"/mine:{host.packages}/nvidia/cu13/lib"}
    assert getattr(host, kind)(own)["LD_LIBRARY_PATH"] == f"/mine:{wheels}:{IMAGE}"


def test_the_efa_plugin_finds_an_unversioned_cuda_runtime(tmp_path, kind):
    host = ThisMachine(tmp_path)
    getattr(host, kind)({})
    assert (host.packages / "nvidia/cu13/lib/libcudart.so").read_text() == "cu13/lib/libcudart.so.13"


def test_only_the_job_can_preload_a_library(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("LD_PRELOAD", "libtcmalloc.so.4")
    host = ThisMachine(tmp_path)
    assert not getattr(host, kind)({}).get("LD_PRELOAD")
    assert getattr(host, kind)({"LD_PRELOAD": "libmine.so"})["LD_PRELOAD"] == "libmine.so"


def test_every_host_hashes_strings_alike(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    host = ThisMachine(tmp_path)
    assert getattr(host, kind)({})["PYTHONHASHSEED"] == "0"
    assert getattr(host, kind)({"PYTHONHASHSEED": "7"})["PYTHONHASHSEED"] == "7"


@pytest.mark.parametrize(("gib", "own", "expected"), [(16, None, None), (400, None, "1"), (400, "0", "0")])
def test_fast_downloads_are_for_hosts_with_much_memory(tmp_path, monkeypatch, gib, own, expected):
    monkeypatch.delenv("HF_XET_HIGH_PERFORMANCE", raising=False)
    monkeypatch.setattr(facts, "memory", lambda: gib * 2**30)
    given = {"HF_XET_HIGH_PERFORMANCE": own} if own else {}
    assert ThisMachine(tmp_path).of_a_job(given).get("HF_XET_HIGH_PERFORMANCE") == expected


def test_the_users_choice_of_fast_downloads_is_passed_on(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_XET_HIGH_PERFORMANCE", "0")
    assert variables.passed_on(ThisMachine(tmp_path).cluster)["HF_XET_HIGH_PERFORMANCE"] == "0"


@pytest.mark.parametrize(
    ("hosts", "cards", "own", "expected"),
    [(2, 4, {}, "Libfabric"), (2, 0, {}, None), (1, 4, {}, None), (2, 4, {"NCCL_NET": "Socket"}, "Socket")],
)
def test_nccl_may_not_fall_back_from_efa_to_tcp(tmp_path, monkeypatch, hosts, cards, own, expected):
    monkeypatch.setattr(devices, "efa_cards", lambda: cards)
    assert ThisMachine(tmp_path, hosts).of_a_job(own).get("NCCL_NET") == expected


def test_efa_cards_are_told_from_other_rdma_cards(tmp_path):
    for name, vendor in (("rdmap16s27", "0x1d0f"), ("mlx5_0", "0x15b3")):
        (tmp_path / name / "device").mkdir(parents=True)
        (tmp_path / name / "device/vendor").write_text(f"{vendor}\n")
    (tmp_path / "efa_0").mkdir()
    assert devices.efa_cards(tmp_path) == 2


@pytest.mark.parametrize(
    ("stack", "job"),
    [
        ("tpu-v4-32", {"engine": "xla-spmd"}),
        ("tpu-v3-8", {"engine": "xla-spawn"}),
        *(("tpu-v6e-16", {"environment": family}) for family in ("jax", "keras", "easydel", "easylm", "gemma")),
        *(("p4d-x2", {"engine": engine}) for engine in ("deepspeed", "torchrun", "plain", "jax")),
        ("g6", {"environment": "keras"}),
    ],
)
def test_nothing_that_quiets_tests_or_local_hosts_reaches_a_cloud_host(here, monkeypatch, stack, job):
    for name in ("HF_HUB_OFFLINE", "https_proxy"):
        monkeypatch.setenv(name, "1")
    (here / "job.py").touch()
    (here / "launch.yaml").write_text(json.dumps({"script": "job.py", **job}))
    cluster, sent = stacks.describe(stack), []

    def run(command, stdin=b"", env=None, **_):
        sent.append(env)
        return Completed(0, False, b"{}", b"")

    remote = SimpleNamespace(host=cluster.hosts[0], cluster=cluster, worker=0, run=run)
    Tasks(Job(), Deployment("e", "", "p"), variables.passed_on(cluster), [], ignore).run(remote, "fetch", failing="")
    orders = [variables.passed_on(cluster) | host.env for host in api.dry_run(stack=stack).hosts]
    assert not QUIETING & {name for env in (*orders, *sent) for name in env}
    for env in orders:
        assert "cpu" not in (env.get(name, "").lower() for name in ("JAX_PLATFORMS", "PJRT_DEVICE", "DS_ACCELERATOR"))


@pytest.mark.parametrize(("chips", "is_skipped"), [([], True), (["TPU v4"] * 4, False)])
def test_local_hosts_on_a_tpu_vm_may_ask_for_the_chips_version(here, monkeypatch, chips, is_skipped):
    """Where it sees chips, `import torch_xla` takes their version from the metadata server, or else fails."""
    monkeypatch.setattr(devices, "tpu_chips", lambda: chips)
    assert ("TPU_SKIP_MDS_QUERY" in variables.passed_on(stacks.describe("local"))) == is_skipped


@pytest.mark.parametrize(("stack", "is_set"), [("tpu-v4-32", True), ("p4d", True), ("p4d-x2", False)])
def test_jax_has_a_compile_cache_that_outlives_the_attempt(here, stack, is_set):
    (here / "job.py").touch()
    (here / "launch.yaml").write_text("{script: job.py, engine: jax}")
    for host in api.dry_run(stack=stack).hosts:
        folder = host.env.get("JAX_COMPILATION_CACHE_DIR")
        assert bool(folder) == is_set and "runs" not in Path(folder or "").parts
