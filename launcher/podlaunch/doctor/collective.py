"""Checks an all-reduce between the devices themselves, with the library and the variables that training uses."""

import random
from collections.abc import Mapping
from dataclasses import dataclass

from podlaunch.checklist import Check
from podlaunch.deploy import bundles, variables
from podlaunch.deploy.environment_request import read_environment
from podlaunch.deploy.tasks import Tasks
from podlaunch.doctor import cluster_checks
from podlaunch.engines import allreduce
from podlaunch.engines.jax import coordinator_address
from podlaunch.engines.placement import PORTS
from podlaunch.engines.plan import Deployment
from podlaunch.errors import LaunchError
from podlaunch.progress import ignore, size_text
from podlaunch.provision import stacks
from podlaunch.spec import hardware
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.environment import FAMILIES, JAX_FAMILIES, USUAL, build_of, bundled_environments
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote, on_each, try_each
from podlaunch_payload.helper import facts, filesystem
from podlaunch_payload.train import jax, xla
from podlaunch_payload.train.tasks import messages

NAME = "device all-reduce"
_BYTES = {"cpu": 16 * 2**20, "gpu": 256 * 2**20, "tpu": 256 * 2**20}
_TIMEOUT_SECONDS = 240
# A device counts as slow only if it is at least this far behind the others.
_NOTICEABLE_SECONDS = {"cpu": 0.05, "gpu": 0.002, "tpu": 0.002}
_EFA_REMEDY = (
    "Use an image with AWS's NCCL plugin, 1.12 or later, and a security group that is open to itself both ways. To do "
    "without EFA, put `NCCL_NET: Socket` under the job's `env`."
)
# Remedies for the errors of NCCL and CUDA, by words that occur in them.
_REMEDIES = {
    "not yet initialized": "NVIDIA's Fabric Manager is not up. Run `sudo systemctl start nvidia-fabricmanager` there.",
    **dict.fromkeys(("Libfabric", "NET/OFI", "NET plugin"), f"NCCL cannot use the EFA cards. {_EFA_REMEDY}"),
}
_USUAL_REMEDY = "See that all ports are open between the hosts. A job with NCCL_DEBUG=INFO under `env` says more."

# One host's measurements, or the error that it failed with.
Outcome = messages.CollectiveReply | LaunchError


@dataclass(frozen=True)
class Trial:
    """What an all-reduce runs on."""

    library: str  # torch, torch_xla or jax
    accelerator: str  # cpu, gpu or tpu
    slots: list[int]  # the devices of each host


def examine(hosts: list[Remote], installed: list[str], *, env: dict[str, str] | None = None) -> list[Check]:
    """Run and judge the all-reduce, in whichever of the `installed` environments suits the stack best.

    `env` has a job's own variables. If they hide the accelerators, the CPUs are used, and no floor applies.
    """
    cluster, own = hosts[0].cluster, env or {}
    libraries = _libraries(cluster.accelerator)
    name = next((name for label in libraries for name in installed if name.rpartition("-")[0] == label), None)
    if name is None:
        return [Check(NAME, "skipped", f"it needs one of these environments installed: {', '.join(libraries)}")]
    label = name.rpartition("-")[0]
    pinned_variables = read_environment(label, cluster.platform).variables
    first = hosts[0]
    (library,) = first.call(filesystem.glob, folder=str(first.host.folders.environments / name), pattern="lib/python3*")
    digest, python = bundles.of_payload().digest, library.rpartition("python")[2]
    deployment = Deployment(name, "", digest, pinned_variables, python_version=python)
    return measure(hosts, Tasks(Job(env=own), deployment, variables.passed_on(cluster), [], ignore), libraries[label])


def measure(hosts: list[Remote], tasks: Tasks, library: str) -> list[Check]:
    """Run and judge the all-reduce, with `library` in the environment of `tasks`."""
    own = tasks.job.env
    trial = trial_of(hosts, library, tasks.deployment.variables | own)
    if sum(trial.slots) < 2:
        return [Check(NAME, "skipped", "there is one device")]
    if trial.library == "torch_xla" and trial.accelerator == "cpu":
        return [Check(NAME, "skipped", "XLA's CPU device has no link between hosts")]
    payload = bundles.of_payload()
    on_each(hosts, lambda remote: bundles.place_payload(remote, payload))
    outcomes = dict(zip((remote.worker for remote in hosts), run(hosts, tasks, trial), strict=True))
    return judge(hosts[0].cluster, trial, outcomes, own)


def _libraries(accelerator: str) -> dict[str, str]:
    """Return the bundled environments for an accelerator, the usual one first, each with its library."""
    builds = {build_of(family, accelerator): "jax" if family in JAX_FAMILIES else "torch" for family in FAMILIES}
    bundled = {name: library for name, library in builds.items() if name in bundled_environments()}
    return {USUAL[accelerator]: "torch_xla" if accelerator == "tpu" else "torch"} | bundled


def trial_of(hosts: list[Remote], library: str, job_variables: Mapping[str, str]) -> Trial:
    """Return the devices that a job computes on. `job_variables` include those of its environment."""
    cluster, slots = hosts[0].cluster, [remote.host.slots for remote in hosts]
    visible = job_variables.get("CUDA_VISIBLE_DEVICES") if cluster.accelerator == "gpu" else None
    switch = {"torch": "DS_ACCELERATOR", "torch_xla": "PJRT_DEVICE", "jax": "JAX_PLATFORMS"}[library]
    if cluster.accelerator == "cpu" or visible in ("", "-1") or job_variables.get(switch, "").lower() == "cpu":
        return Trial(library, "cpu", slots)
    if visible:
        slots = [min(count, len(visible.split(","))) for count in slots]
    per_slot = hardware.devices_per_chip(cluster.device_name)
    return Trial(library, cluster.accelerator, [count * per_slot for count in slots])


def run(hosts: list[Remote], tasks: Tasks, trial: Trial) -> list[Outcome]:
    """Run the all-reduce on all hosts at once."""
    address = hosts[0].host.private_address
    (port,) = hosts[0].call(facts.free_ports, address=address, candidates=random.sample(PORTS, 50), count=1)

    def take_part(remote: Remote) -> messages.CollectiveReply:
        place = hosts.index(remote)
        request: messages.CollectiveRequest = {
            "library": trial.library,
            "kind": trial.accelerator,
            "bytes": _BYTES[trial.accelerator],
            "address": remote.host.private_address,
            "ranks": sum(trial.slots),
            "slots": trial.slots[place],
            "first_rank": sum(trial.slots[:place]),
        }
        env = _rendezvous_variables(hosts, place, port, trial, tasks.variables(remote))
        # A device's plugin may come from the job's own path.
        folders = (tasks.deployment.payload_variables(remote.host)["PYTHONPATH"], tasks.job.env.get("PYTHONPATH"))
        env["PYTHONPATH"] = ":".join(filter(None, folders))
        return tasks.call(remote, messages.COLLECTIVE, request, "failed", timeout=_TIMEOUT_SECONDS, env=env)

    return try_each(hosts, take_part)


def _rendezvous_variables(
    hosts: list[Remote], place: int, port: int, trial: Trial, job_variables: dict[str, str]
) -> dict[str, str]:
    """Return the variables through which the host at index `place` finds the others, as an engine would set them."""
    addresses, devices = [remote.host.private_address for remote in hosts], str(sum(trial.slots))
    env = {"LAUNCH_WORKER": str(place), "LAUNCH_NUM_WORKERS": str(len(hosts)), "LAUNCH_HOSTS": ",".join(addresses)}
    if trial.accelerator == "gpu":
        env["NCCL_DEBUG"] = job_variables.get("NCCL_DEBUG", "WARN")  # without it, NCCL's errors give no cause
    if trial.library == "torch":
        return env | {"MASTER_ADDR": addresses[0], "MASTER_PORT": str(port)}
    if trial.library == "torch_xla":
        env |= {xla.MODE_VARIABLE: xla.SPMD, xla.DEVICES_VARIABLE: devices, xla.PORT_VARIABLE: str(port)}
        return env | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    env |= {
        jax.COORDINATOR_VARIABLE: coordinator_address(addresses[0], port),
        jax.PLATFORM_VARIABLE: trial.accelerator,
        jax.DEVICES_VARIABLE: devices,
    }
    if trial.accelerator == "cpu":
        return env | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(trial.slots[place])}
    return env | {"JAX_PLATFORMS": job_variables.get("JAX_PLATFORMS", "")}


def judge(cluster: Cluster, trial: Trial, outcomes: dict[int, Outcome], own: Mapping[str, str]) -> list[Check]:
    """Turn each worker's outcome into checks. `own` has the job's own variables."""
    failed = {worker: str(error).strip() for worker, error in outcomes.items() if isinstance(error, LaunchError)}
    if failed:
        return [Check(NAME, "failed", output, _remedy_for(output), worker) for worker, output in failed.items()]
    results = {worker: result for worker, result in outcomes.items() if not isinstance(result, LaunchError)}
    all_ranks = [rank for result in results.values() for rank in result["ranks"]]
    if not all_ranks:
        return [Check(NAME, "skipped", "the environment's torch was built without CUDA")]
    if not all(rank["is_right"] for rank in all_ranks):
        return [Check(NAME, "failed", "its sums are wrong", "A device or a link alters data. Replace the hosts.")]
    size, ranks, seconds = _BYTES[trial.accelerator], sum(trial.slots), max(rank["seconds"] for rank in all_ranks)
    took = f"{size_text(size)} over {ranks} devices in {seconds * 1e3:,.1f} ms"
    if trial.accelerator == "gpu":
        cards = min(result["efa_cards"] for result in results.values())
        speed = allreduce.bus_bandwidth(size, ranks, seconds)
        checks = [_against_floor(cluster, len(results), cards, speed, took, own)]
    else:
        checks = [Check(NAME, "passed", took)]
    slowest = {worker: max(rank["computing"] for rank in result["ranks"]) for worker, result in results.items()}
    return checks + [
        Check(NAME, "warning", f"it is slow: a device takes {factor:.0f} times as long", cluster_checks.REPLACE, worker)
        for worker, factor in cluster_checks.slow_workers(slowest, _NOTICEABLE_SECONDS[trial.accelerator]).items()
    ]


def _remedy_for(error: str) -> str:
    return next((remedy for words, remedy in _REMEDIES.items() if words in error), _USUAL_REMEDY)


def _against_floor(
    cluster: Cluster, hosts: int, efa_cards: int, speed: float, took: str, own: Mapping[str, str]
) -> Check:
    """Judge a measured bus bandwidth against the job's own floor, or else the default for the hardware."""
    given = allreduce.own_floor(own)
    floor = allreduce.default_floor(cluster.device_name, hosts, efa_cards) if given is None else given
    detail = f"{took}: a bus bandwidth of {speed:,.2f} GB/s, where the floor is {floor:g}"
    if speed >= floor:
        return Check(NAME, "passed", detail)
    if hosts > 1 and efa_cards:
        cause = f"NCCL may be using TCP. {_EFA_REMEDY}"
    else:
        cause = "Look at the links with `nvidia-smi topo -m`, and at the job's NCCL_* variables."
    remedy = f"{cause} To accept this speed, put `{allreduce.FLOOR_VARIABLE}: 0` under `env`."
    # The same GPUs are also sold without NVLink, so a low speed is a failure only where the links are known.
    host_kind = stacks.host_kind_of(cluster)
    is_certain = given is not None or (host_kind is not None and host_kind.has_known_gpu_links)
    return Check(NAME, "failed" if is_certain else "warning", detail, remedy)
