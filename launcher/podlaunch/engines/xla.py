"""torch_xla's two ways to use a pod: a process on each chip, or one on each host that sees all devices as one."""

import dataclasses

from podlaunch.engines.placement import Launch, Placement
from podlaunch.errors import InputError
from podlaunch.spec import hardware
from podlaunch.spec.cluster import Cluster
from podlaunch_payload.train.xla import DEVICES_VARIABLE, MODE_VARIABLE, PORT_VARIABLE, SPAWN, SPMD

NAMES = (SPAWN, SPMD)
_CPU_DEVICES = "CPU_NUM_DEVICES"


def spawn(place: Placement) -> Launch:
    # The two devices of a v2 or v3 chip are threads of one process. Those of a TPU7x each take a process.
    per_chip = 2 if hardware.is_tpu7x(place.cluster.device_name) else 1
    return _launch(place, SPAWN, place.slots * per_chip)


def spmd(place: Placement) -> Launch:
    return _launch(place, SPMD, 1)


def _launch(place: Placement, mode: str, processes: int) -> Launch:
    cluster, host = place.cluster, place.cluster.hosts[place.worker]
    place.insist_on_even_slots(mode)
    env = {
        MODE_VARIABLE: mode,
        DEVICES_VARIABLE: str(devices_of(cluster)),
        PORT_VARIABLE: str(place.rendezvous_port),
        "XLA_PERSISTENT_CACHE_PATH": str(host.folders.ops(place.environment) / mode),
    }
    # `hosts_used` takes the device's name away where a job leaves the stack's TPUs idle.
    if cluster.accelerator != "tpu" or not cluster.device_name:
        env[_CPU_DEVICES] = str(place.slots if mode == SPMD else 1)
        env["TF_CPP_MIN_LOG_LEVEL"] = "2"  # each compilation for the CPU would warn of XLA's own future
    return Launch(
        command=[place.python, "-P", "-m", "podlaunch_payload.train.xla.spawner", str(processes), *place.rank_command],
        ranks=processes,
        env=env,
        interpreter_flags=["-P", "-m", "podlaunch_payload.train.xla.start"],
    )


def devices_of(cluster: Cluster) -> int:
    return sum(host.slots for host in cluster.hosts) * hardware.devices_per_chip(cluster.device_name)


def hosts_used(cluster: Cluster, engine: str, variables: dict[str, str]) -> Cluster:
    """XLA's CPU device has no link between processes, so the first host stands for the whole stack."""
    if variables.get("PJRT_DEVICE", "TPU" if cluster.accelerator == "tpu" else "CPU") != "CPU":
        return cluster
    count = variables.get(_CPU_DEVICES, str(sum(host.slots for host in cluster.hosts) if engine == SPMD else 1))
    if not count.isdecimal() or int(count) < 1 or (engine == SPAWN and int(count) > 1):
        allowed = f"1, or use engine: {SPMD}" if engine == SPAWN else "a whole number from 1"
        raise InputError(f"env.{_CPU_DEVICES}: {engine} cannot run on {count!r:.40} CPU devices. Give {allowed}.")
    first = dataclasses.replace(cluster.hosts[0], slots=int(count))
    return dataclasses.replace(cluster, hosts=[first], device_name="")
