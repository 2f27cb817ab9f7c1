"""Converts a task's `resources` into a stack's settings."""

import re
from typing import Any

from podlaunch.spec import hardware
from podlaunch.spec.stackconfig import KINDS, key_of

_SUPPORTED = "accelerators accelerator_args instance_type infra cloud region zone use_spot labels autostop cpus memory"
_UNSUPPORTED = {
    "ports": "no port is opened to the internet; use `launch forward`",
    "image_id": "hosts use the cloud's image. Add the packages that the task needs from its image to `requirements`",
    "disk_size": "scratch space is the instance's NVMe disks, or a TPU's `scratch_disk_gb`",
    "job_recovery": "recovery is always on; see `limits.max_restarts`",
}
_ALIASES = {"gpus": "accelerators", "spot_recovery": "job_recovery"}
# SkyPilot tells these two apart by name, and the catalogue by their memory.
_GPU_MIB = {"A100": 40960, "A100-80GB": 81920}


class UnmatchedError(Exception):
    """No type of host in the catalogue has the resources that the task asks for."""


def stack_of(resources: dict[str, Any], nodes: int, notes: list[str]) -> dict[str, Any]:
    """Return the settings of a stack with these resources, by their keys in a stack file.

    Raises UnmatchedError if no host has them, or ValueError for a setting that is not valid.
    """
    resources = {_ALIASES.get(name, name): value for name, value in _first_choice(resources, notes).items()}
    for name in sorted(resources.keys() - _SUPPORTED.split()):
        notes.append(f"resources.{name}: {_UNSUPPORTED.get(name, 'podlaunch has no such setting')}")
    infra = [part if part != "*" else "" for part in str(resources.get("infra") or "").split("/")]
    cloud, region, zone = (
        str(resources.get(name) or part)
        for name, part in zip(("cloud", "region", "zone"), [*infra, "", ""], strict=False)
    )
    name, count = _accelerator(resources.get("accelerators"), notes)
    is_tpu = name.lower().startswith("tpu-")
    if is_tpu or resources.get("instance_type") in list(hardware.INSTANCE_TYPES):
        unused = ("cpus", "memory", "instance_type" if is_tpu else "accelerators")
        notes += [f"resources.{key}: not used, since the type of host decides it" for key in unused if key in resources]
    if not is_tpu and "accelerator_args" in resources:
        notes.append("resources.accelerator_args: not used, since they are for TPUs")
    if is_tpu:
        fields = _tpu(name[4:].lower(), resources, nodes, region, notes)
    else:
        fields = {
            "kind": "ec2",
            "type": _instance_type(name, count, resources, notes),
            "hosts": nodes,
            "region": region,
        }
    ours = "gcp" if is_tpu else "aws"
    if cloud and cloud.lower() != ours:
        notes.append(f"resources: podlaunch has such hosts on {ours}, and not on {cloud}; the region is left open")
        zone = fields["region"] = ""
    fields |= {"zones": [zone] if zone else fields.get("zones"), "tags": resources.get("labels")}
    if str(resources.get("use_spot")).lower() in ("true", "yes", "on"):
        fields["capacity"] = "spot"
    fields = {key: value for key, value in fields.items() if value} | _idle(resources.get("autostop"), notes)
    KINDS[fields["kind"]].model_validate(fields).check()
    return {key_of(key): value for key, value in fields.items()}


def _first_choice(resources: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Return the resources with the first of any alternatives applied, and without empty values."""
    for key in ("any_of", "ordered"):
        choices = resources.get(key)
        if isinstance(choices, list) and choices and isinstance(choices[0], dict):
            notes.append(f"resources.{key}: a stack is one kind of host, so the first is taken")
            resources = {name: value for name, value in resources.items() if name != key} | choices[0]
    return {name: value for name, value in resources.items() if value not in (None, "", "null", "~")}


def _accelerator(given: Any, notes: list[str]) -> tuple[str, int]:
    """Return the name and count of the first accelerator, from `A100:8`, `{A100: 8}` or a list."""
    if isinstance(given, dict):
        given = [f"{name}:{count}" if count else name for name, count in given.items()]
    choices = given if isinstance(given, list) else [given or ""]
    if len(choices) > 1:
        notes.append("resources.accelerators: a stack is one kind of host, so the first is taken")
    name, _, count = str(choices[0] if choices else "").partition(":")
    return name.strip(), _minimum(count) or 1


def _minimum(amount: Any) -> int:
    """Return the whole number in an amount such as `8+` or `32GB`, or 0 if there is none."""
    match = re.fullmatch(r"\s*(\d{1,6})(\.\d+)?\s*(GB?)?\+?\s*", str(amount), re.IGNORECASE)
    return int(match[1]) if match else 0


def _tpu(name: str, resources: dict[str, Any], nodes: int, region: str, notes: list[str]) -> dict[str, Any]:
    if nodes > 1:
        notes.append("num_nodes: a stack is one TPU slice; choose a larger type")
    if resources.get("accelerator_args"):
        notes.append("resources.accelerator_args: the type's own runtime is used; see `runtime` in the stack file")
    zones = [zone for zone in hardware.find_slice(name).zones if region and hardware.region_of(zone) == region]
    if region and not zones and not resources.get("zone"):
        notes.append(f"resources: no zone of {region} is known to have {name}; set `zones` in the stack file")
    return {"kind": "tpu", "type": name, "zones": zones}


def _instance_type(gpu: str, count: int, resources: dict[str, Any], notes: list[str]) -> str:
    """Return the EC2 type that the task names, or else the cheapest that has its GPUs, processors and memory."""
    if (named := str(resources.get("instance_type"))) in hardware.INSTANCE_TYPES:
        return named
    if "instance_type" in resources:
        notes.append(f"resources.instance_type: {named} is not in the catalogue")
    if not gpu:
        raise UnmatchedError("the task names no accelerator that podlaunch rents")
    cpus, memory, model = _minimum(resources.get("cpus")), _minimum(resources.get("memory")), gpu.upper()
    candidates = [
        row
        for row in hardware.INSTANCE_TYPES.values()
        if (row.gpu, row.gpus) == (model.removesuffix("-80GB"), count)
        and row.gpu_mib == _GPU_MIB.get(model, row.gpu_mib)
        and row.vcpus >= cpus
        and row.ram_gib >= memory
    ]
    if not candidates:
        also = " with enough processors and memory" if cpus or memory else ""
        raise UnmatchedError(f"no EC2 type in the catalogue has {count} x {gpu}{also}")
    return min(candidates, key=lambda row: row.price or float("inf")).name


def _idle(autostop: Any, notes: list[str]) -> dict[str, Any]:
    """Return the stack setting that corresponds to SkyPilot's `autostop`."""
    if autostop is None:
        return {}
    if str(autostop).lower() == "false":
        notes.append("resources.autostop: idle hosts are still deleted; see `idle_minutes` in the stack file")
        return {}
    minutes = str(autostop.get("idle_minutes") if isinstance(autostop, dict) else autostop)
    match = re.fullmatch(r"([0-9]{1,6})([mhd]?)", minutes)
    idle = max(5, int(match[1]) * {"h": 60, "d": 1440}.get(match[2], 1)) if match else 30
    notes.append(f"resources.autostop: hosts are deleted, and not stopped, after {idle} idle minutes")
    return {"idle_minutes": idle}
