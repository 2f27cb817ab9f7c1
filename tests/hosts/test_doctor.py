"""`launch doctor`, and the checks before a run."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from werkzeug import Response
from werkzeug.serving import make_server

from podlaunch.doctor import cluster_checks, host
from podlaunch_payload.helper import network_checks
from support.models import LLAMA_8B, write_job
from support.project import SCRIPTS
from support.sshd import free_port
from support.wheels import make_wheel

NVIDIA_SMI = """#!/bin/sh
state=$(dirname "$0")
[ -e "$state/broken" ] && { echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18; }
case $1 in --query-gpu=*) cat "$state/gpus" ;; *) cat "$state/holders" ;; esac
"""


@pytest.fixture
def doctor(launch):
    """Return a function that runs `launch doctor`, and returns each check's status and detail by name and worker.

    The index and the Hub are one server on loopback, which refuses every token. The cache is empty.
    """
    server = make_server("127.0.0.1", 0, Response(status=401), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    url = f"http://127.0.0.1:{server.port}"
    own = {"HF_ENDPOINT": url, "PIP_INDEX_URL": url, "HF_TOKEN": "", "LAUNCH_CACHE": str(launch.root / "cache")}

    def run(*words, expect=0, **env):
        checks = launch.json("doctor", *words, expect=expect, env=own | env)["checks"]
        assert all(check["remedy"] for check in checks if check["status"] in ("failed", "warning"))
        return {(check["name"], check["worker"]): (check["status"], check["detail"]) for check in checks}

    yield run
    server.shutdown()
    server.server_close()


@pytest.fixture
def gpus(site):
    tools = site.folder / "bin"
    tools.mkdir()
    (tools / "nvidia-smi").write_text(NVIDIA_SMI)
    (tools / "nvidia-smi").chmod(0o755)
    (tools / "gpus").write_text("NVIDIA L4, 23034, 0, 580.65.06\n" * 2)
    (tools / "holders").touch()
    site.adopt_new(1, path=f"{tools}:/usr/bin:/bin")
    return tools


def test_this_machine_is_checked_for_both_clouds(doctor, cloud):
    found = doctor()
    assert found["AWS credentials", None] == ("passed", "account 123456789012")
    assert found["Google Cloud credentials", None][0] == "passed" and found["Hub token", None][0] == "warning"
    assert doctor(expect=1, HF_TOKEN="made-up")["Hub token", None] == ("failed", "the Hub refuses HF_TOKEN")


def test_missing_credentials_fail_only_the_stack_that_needs_them(doctor, launch):
    assert doctor()["AWS credentials", None][0] == "warning"
    found = doctor("--stack", "g6", expect=1)
    assert (found["AWS credentials", None][0], found["hosts", None][0]) == ("failed", "skipped")
    assert ("Google Cloud credentials", None) not in found


def test_sound_hosts_pass_and_an_unreachable_index_is_named(doctor):
    found = doctor("--stack", "local")
    for name in ("SSH", "devices", "clock", "package index", "Hub"):
        assert found[name, 0][0] == found[name, 1][0] == "passed"
    assert found["rendezvous", None][0] == found["all-reduce", None][0] == "passed"
    found = doctor("--stack", "local", expect=1, PIP_INDEX_URL=f"http://me:hunter2@127.0.0.1:{free_port()}/simple")
    assert found["package index", 1][0] == "failed" and "hunter2" not in str(found)


@pytest.mark.heavy
def test_a_dead_host_hides_no_other_and_a_changed_environment_shows(doctor, launch, site):
    servers = site.adopt_new(3)
    launch.job("pass")
    launch("run", "--stack", "site")
    assert "minimal-" in doctor("--stack", "site")["environment", None][1]
    next(servers[1].home.glob(".cache/podlaunch/environments/minimal-*/lib/*/site-packages")).joinpath("x.py").touch()
    servers[2].stop()
    found = doctor("--stack", "site", expect=1)
    assert found["SSH", 2][0] == "failed" and found["all-reduce", None][0] == "passed"
    assert "changed by hand" in found["environment", 1][1] and ("environment", 0) not in found
    for server in servers:
        server.stop()
    doctor("--stack", "site", expect=3)


def test_devices_their_driver_and_their_holders(doctor, launch, gpus):
    assert doctor("--stack", "site")["devices", 0] == ("passed", "2 x NVIDIA L4")
    write_job(launch.folder, LLAMA_8B)
    available = launch.json("plan", "--stack", "site", expect=1)["memory"]["device"]["available"]
    assert 21.9 < available / 2**30 <= 22.03  # torch sees 22.03 GiB of the 22.49 that nvidia-smi gives
    (gpus / "holders").write_text("1\n")
    assert "held by process 1 (" in doctor("--stack", "site", expect=1)["device holders", 0][1]
    (gpus / "gpus").write_text("NVIDIA L4, 23034, 0, 535.1\n" * 2)
    assert "NVIDIA's is 535.1" in doctor("--stack", "site", expect=1)["driver", 0][1]
    (gpus / "broken").touch()
    assert "version mismatch" in doctor("--stack", "site", expect=1)["driver", 0][1]


def test_a_lost_gpu_ends_a_run_before_anything_is_installed(launch, gpus, site):
    (gpus / "gpus").write_text("NVIDIA L4, 23034, 0, 580.65.06\n")
    launch.job("pass", environment="cuda")
    assert "it shows 1 of its 2 GPUs" in launch("run", "--stack", "site", expect=2).stderr
    assert not list(site.folder.glob("*/home/.cache/podlaunch/environments/*"))


@pytest.mark.heavy
@pytest.mark.long
def test_gpus_must_all_reduce_before_the_job_starts_and_are_tried_once(launch, gpus):
    wheels = launch.root / "wheels"
    make_wheel(wheels, "torch", "99", source=(SCRIPTS / "fake_torch.py").read_text())
    launch.env["PIP_FIND_LINKS"] = str(wheels)
    launch.write("requirements.txt", "torch==99")
    launch.job("tell('started', os.environ['PYTHONHASHSEED'])", environment="requirements.txt")

    def run(setting, expect):
        return launch("run", "--stack", "site", "--set", "name=null", "--set", setting, expect=expect).stderr

    assert "nvidia-fabricmanager" in run("env.NCCL_FAKE_ERROR=system not yet initialized", expect=1)
    assert not (launch.signals / "started").exists()
    assert "over 2 devices" in run("env.NCCL_FAKE_SECONDS=0.01", expect=0)
    assert "all-reduce" not in run("env.NCCL_FAKE_SECONDS=0.01", expect=0)
    _, passed = map(json.loads, (launch.signals / "all-reduces").read_text().splitlines())
    assert (passed["request"]["kind"], passed["env"]["PYTHONHASHSEED"]) == ("gpu", launch.heard("started"))


def test_a_closed_port_is_reported():
    assert "refused" in network_checks.try_connect(None, "127.0.0.1", free_port(), 5)


@pytest.mark.parametrize("count", [2, 3, 5])
def test_the_ring_sums_what_every_host_has(count):
    tokens = [f"token-{place}" for place in range(count)]
    ports = [network_checks.listen(None, token, "127.0.0.1", [free_port(), free_port()]) for token in tokens]
    network_checks.try_connect(None, "127.0.0.1", ports[0], 5)

    def take_part(place):
        after = (place + 1) % count
        return network_checks.time_ring(
            None, tokens[place], tokens[after], "127.0.0.1", ports[after], place, count, 10_000
        )

    with ThreadPoolExecutor(count) as threads:
        assert [result["is_right"] for result in threads.map(take_part, range(count))] == [True] * count
    for token in tokens:
        network_checks.stop_listening(None, token)


@pytest.mark.parametrize(
    ("seconds", "named"),
    [([0.01, 0.5, 0.5, 0.01], [2]), ([0.5, 0.01, 0.01, 0.5], [0]), ([0.01, 0.5, 0.01], [1]), ([0.01, 0.04, 0.03], [])],
)
def test_the_host_between_two_slow_links_is_named(seconds, named):
    assert [check.worker for check in cluster_checks.judge_links(list(range(len(seconds))), seconds)] == named


def test_a_host_that_computes_slowly_is_named_also_among_two():
    assert cluster_checks.slow_workers({0: 0.1, 1: 0.4}) == {1: pytest.approx(4)}
    assert cluster_checks.slow_workers({0: 0.1, 1: 0.11, 2: 0.2}) == cluster_checks.slow_workers({0: 1}) == {}


@pytest.mark.parametrize(("ahead", "status"), [(1, "passed"), (-120, "warning"), (3600, "failed")])
def test_a_clock_that_is_off(monkeypatch, ahead, status):
    monkeypatch.setattr(host.time, "time", lambda: 1000)
    remote = type("Remote", (), {"worker": 0, "call": lambda *_: 1000 + ahead})()
    assert host.clock(remote).status == status
