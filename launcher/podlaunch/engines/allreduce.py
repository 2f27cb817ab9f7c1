"""The floor for an all-reduce between GPUs: the lowest speed at which their links count as healthy."""

import math
from collections.abc import Mapping

from podlaunch.errors import InputError
from podlaunch.spec import hardware

FLOOR_VARIABLE = "PODLAUNCH_ALL_REDUCE_FLOOR"
# Floors are bus bandwidths, as nccl-tests defines them, in GB a second. Each is far below what healthy hosts reach, and
# is meant to catch a fallback to a slower link. Two to four p4d hosts are reported at 30 to 57 over their 4 cards.
_FLOOR_PER_EFA_CARD = 2.0
_TCP_FLOOR = 0.1
_FLOOR_SHARE_OF_LINK_SPEED = 1 / 8
_UNKNOWN_GPU_FLOOR = 0.5


def is_off(job_variables: Mapping[str, str]) -> bool:
    """Return whether the job turns off the all-reduce check before its first attempt."""
    return job_variables.get(FLOOR_VARIABLE, "").lower() == "off"


def own_floor(job_variables: Mapping[str, str]) -> float | None:
    """Return the floor that the job sets, or None. Raise InputError if the value is not a speed."""
    if FLOOR_VARIABLE not in job_variables:
        return None
    if is_off(job_variables):
        return 0
    try:
        floor = float(job_variables[FLOOR_VARIABLE])
    except ValueError:
        floor = math.nan
    if not 0 <= floor < math.inf:
        raise InputError(
            f"env.{FLOOR_VARIABLE}: {job_variables[FLOOR_VARIABLE]!r:.40} is not a speed. Give GB a second, as in 2.5, "
            "or `off` to leave the all-reduce out."
        )
    return floor


def default_floor(device_name: str, hosts: int, efa_cards: int) -> float:
    """Return the default floor for this hardware. `efa_cards` is the number that NCCL may use on one host."""
    gpu = hardware.find_gpu(device_name)
    within_a_host = gpu.link_gbps * _FLOOR_SHARE_OF_LINK_SPEED if gpu else _UNKNOWN_GPU_FLOOR
    if hosts == 1:
        return within_a_host
    return min(within_a_host, efa_cards * _FLOOR_PER_EFA_CARD if efa_cards else _TCP_FLOOR)


def bus_bandwidth(size: int, ranks: int, seconds: float) -> float:
    """Return the GB a second that each link carried in an all-reduce of `size` bytes."""
    # In a ring, each rank sends all but its own share of the data twice: once to sum it, and once to distribute it.
    return size * 2 * (ranks - 1) / ranks / seconds / 1e9
