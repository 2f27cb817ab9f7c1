"""What a stack's hosts have, as far as sizing goes."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from podlaunch.spec import hardware
from podlaunch.spec.cluster import Cluster, HostCapacity
from podlaunch.spec.stackconfig import AnyConfig, Ec2Config, TpuConfig
from podlaunch_payload.helper import devices, facts, files

GIB, GB = 2**30, 10**9
# Of the boot disk's 100 GiB, beside the image.
_TPU_FREE_DISK = 85 * GIB
_CORE_FLOPS = 100e9
_UNKNOWN_GPU = hardware.Gpu(100, 8)


@dataclass(frozen=True)
class Machines:
    """`room` is of one host. Rates are in operations or bytes a second."""

    kind: str  # cpu, gpu or tpu
    device: str
    hosts: int
    devices_per_host: int
    room: HostCapacity
    flops: float
    link: float  # between two devices, by the slowest way that a step's traffic takes
    disk_rate: float = 0.5 * GB
    has_bf16: bool = True
    is_one_machine: bool = False  # its hosts share this machine's memory and disk
    is_rented: bool = False

    @property
    def devices(self) -> int:
        return self.hosts * self.devices_per_host


def of_stack(cluster: Cluster, config: AnyConfig | None, kind: str, ranks: int) -> Machines:
    """`kind` is what the job computes on, which may leave accelerators idle. `config` is a cloud stack's."""
    hosts = len(cluster.hosts)
    each, name = max(1, ranks // hosts), cluster.device_name
    room, network, disk_rate = cluster.room, 1.0 * GB, 0.5 * GB
    if isinstance(config, Ec2Config):
        row = config.instance_type
        room = HostCapacity(
            hardware.gpu_bytes_of(row), row.ram_gib * GIB, row.nvme_disks * row.nvme_gb * GB, row.vcpus // 2
        )
        network = config.efa_cards * (10 if row.efa_cards > 1 else 4) * GB or GB
        disk_rate = row.nvme_disks * (1.5 if row.nvme_gb >= 900 else 0.3) * GB
    elif cluster.is_this_machine:
        gpus = devices.gpus() if kind == "gpu" else []
        name, free = gpus[0]["name"] if gpus else "", files.free_bytes(Path(cluster.hosts[0].scratch))
        room = HostCapacity(min((gpu["bytes"] for gpu in gpus), default=0), facts.memory(), free, facts.cores())
    if not isinstance(config, Ec2Config):  # the figure is nvidia-smi's
        room = dataclasses.replace(room, device=hardware.without_drivers_share(room.device))
    known = Machines("cpu", "CPU", hosts, each, room, 0, network, disk_rate, True, cluster.is_this_machine)
    known = dataclasses.replace(known, is_rented=config is not None)
    if kind == "gpu":
        gpu = hardware.find_gpu(name) or _UNKNOWN_GPU
        link = min(gpu.link_gbps * GB, network) if hosts > 1 else gpu.link_gbps * GB
        return dataclasses.replace(
            known, kind=kind, device=name or "GPU", flops=gpu.tflops * 1e12, link=link, has_bf16=gpu.has_bf16
        )
    if cluster.accelerator == "tpu":
        known = _with_tpu(known, name, config if isinstance(config, TpuConfig) else None)
    return known if kind == "tpu" else _on_processors(known)


def _with_tpu(known: Machines, name: str, config: TpuConfig | None) -> Machines:
    known = dataclasses.replace(known, kind="tpu", device=name or "TPU", flops=100e12, link=50 * GB)
    try:
        pod = hardware.find_slice(name.removeprefix("TPU "))
    except ValueError:
        return known
    generation, in_memory = pod.generation, (config and config.scratch_memory_gb) or 0
    scratch = ((config and config.scratch_disk_gb) or in_memory) * GB or known.room.scratch or _TPU_FREE_DISK
    room = HostCapacity(
        generation.hbm_gib * GIB // generation.devices_per_chip, (pod.ram_gb - in_memory) * GB, scratch, 48
    )
    flops = hardware.CHIP_TFLOPS[generation.prefix] * 1e12 / generation.devices_per_chip
    return dataclasses.replace(known, room=room, flops=flops)


def _on_processors(known: Machines) -> Machines:
    """A rank's device is its share of the host."""
    sharing = known.devices if known.is_one_machine else known.devices_per_host
    room = dataclasses.replace(known.room, device=known.room.memory // sharing)
    flops = _CORE_FLOPS * max(1, room.cores) / sharing
    return dataclasses.replace(known, kind="cpu", device="CPU", room=room, flops=flops, link=min(known.link, GB))
