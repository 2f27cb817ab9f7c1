"""How an all-reduce's timings are judged. The all-reduce itself runs in test_doctor.py and beside each library."""

from types import SimpleNamespace

import pytest

from podlaunch import api
from podlaunch.doctor import collective
from podlaunch.engines.allreduce import FLOOR_VARIABLE
from podlaunch.errors import InputError, LaunchError
from podlaunch.provision import stacks

# At a bus bandwidth of 1 GB a second, 256 MiB over 16 ranks.
SECONDS_AT_ONE = 2**28 * 2 * 15 / 16 / 1e9


def hosts_of(stack):
    cluster = stacks.describe(stack)
    return [SimpleNamespace(cluster=cluster, host=host) for host in cluster.hosts]


def judged(speed, cards=4, own=None, is_right=True):
    rank = {"computing": 0.01, "seconds": SECONDS_AT_ONE / speed, "is_right": is_right}
    outcomes = {worker: {"ranks": [rank] * 8, "efa_cards": cards} for worker in (0, 1)}
    (check,) = collective.judge(
        stacks.describe("p4d-x2"), collective.Trial("torch", "gpu", [8, 8]), outcomes, own or {}
    )
    return check


@pytest.mark.parametrize(
    ("speed", "cards", "own", "status"),
    [
        (40, 4, {}, "passed"),
        (3, 4, {}, "failed"),
        (3, 0, {}, "passed"),
        (3, 4, {FLOOR_VARIABLE: "0"}, "passed"),
        (40, 4, {FLOOR_VARIABLE: "50"}, "failed"),
    ],
)
def test_hosts_with_efa_cards_fail_at_the_speed_of_tcp(here, speed, cards, own, status):
    check = judged(speed, cards, own)
    assert check.status == status and f"{speed:.2f} GB/s" in check.detail
    assert ("NCCL may be using TCP" in check.remedy) == (status == "failed")


def test_wrong_sums_fail_at_any_speed(here):
    assert (judged(40, is_right=False).status, judged(40, is_right=False).detail) == ("failed", "its sums are wrong")


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("Error 802: system not yet initialized", "nvidia-fabricmanager"),
        ("NCCL WARN Error: network Libfabric not found.", "NCCL_NET: Socket"),
        ("Connection timed out", "all ports are open"),
    ],
)
def test_a_failure_gets_the_remedy_for_its_cause(here, error, remedy):
    outcomes = {0: {"ranks": [], "efa_cards": 4}, 1: LaunchError(error)}
    (check,) = collective.judge(stacks.describe("p4d-x2"), collective.Trial("torch", "gpu", [8, 8]), outcomes, {})
    assert (check.status, check.worker) == ("failed", 1) and remedy in check.remedy


@pytest.mark.parametrize(
    ("stack", "library", "variables", "kind", "slots"),
    [
        ("p4d-x2", "torch", {}, "gpu", [8, 8]),
        ("p4d-x2", "torch", {"CUDA_VISIBLE_DEVICES": "0,1"}, "gpu", [2, 2]),
        ("p4d-x2", "torch", {"CUDA_VISIBLE_DEVICES": ""}, "cpu", [8, 8]),
        ("p4d", "jax", {"JAX_PLATFORMS": "cpu"}, "cpu", [8]),
        ("tpu-v3-8", "torch_xla", {"PJRT_DEVICE": "TPU"}, "tpu", [8]),
    ],
)
def test_the_devices_that_take_part_are_those_of_the_job(here, stack, library, variables, kind, slots):
    assert collective.trial_of(hosts_of(stack), library, variables) == collective.Trial(library, kind, slots)


@pytest.mark.parametrize("floor", ["fast", "-1", "nan", ""])
def test_a_floor_that_is_no_speed_is_refused_before_any_host(here, floor):
    (here / "job.py").touch()
    (here / "launch.yaml").write_text(f"{{script: job.py, env: {{{FLOOR_VARIABLE}: '{floor}'}}}}")
    with pytest.raises(InputError, match=f"env.{FLOOR_VARIABLE}: .* is not a speed"):
        api.dry_run(stack="p4d-x2")
