"""Describes a host: its platform, addresses, devices, memory and disks."""

from __future__ import annotations

import contextlib
import fcntl
import os
import platform
import shutil
import socket
import struct
from pathlib import Path
from typing import TypedDict

from podlaunch_payload.helper import devices
from podlaunch_payload.helper.devices import read
from podlaunch_payload.helper.frames import Stream

DISK_TYPES = {"ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs"}
SYSTEM_MOUNTS = ("/boot/", "/snap/", "/var/", "/etc/", "/usr/", "/run/", "/proc/", "/sys/", "/dev/")
SIOCGIFADDR = 0x8915


class Facts(TypedDict):
    home: str
    hostname: str
    platform: str
    network_id: str
    ssh_address: str | None  # the host's own address in this SSH connection
    route_address: str | None  # its address on the interface of its default route
    gpus: list[str]
    gpu_bytes: int  # the memory of its smallest GPU
    tpu_chips: list[str]
    memory: int
    cores: int
    disks: dict[str, int]  # free bytes, by mount point


def collect_facts(_: Stream) -> Facts:
    home, gpus = Path.home(), devices.gpus()
    connection = os.environ.get("SSH_CONNECTION", "").split()
    return {
        "home": str(home),
        "hostname": socket.gethostname(),
        "platform": platform_name(),
        "network_id": _network_id(),
        "ssh_address": connection[2] if len(connection) == 4 else None,
        "route_address": _default_route_address(),
        "gpus": [gpu["name"] for gpu in gpus],
        "gpu_bytes": min((gpu["bytes"] for gpu in gpus), default=0),
        "tpu_chips": devices.tpu_chips(),
        "memory": memory(),
        "cores": cores(),
        "disks": writable_disks(read(Path("/proc/mounts")), home),
    }


def platform_name() -> str:
    return f"{platform.system()}-{platform.machine()}".lower()


def free_ports(_: Stream, address: str, candidates: list[int], count: int) -> list[int]:
    """Return the first `count` candidates that are free for both TCP and UDP on this host's `address`."""
    family = socket.getaddrinfo(address, None)[0][0]
    ports: list[int] = []
    problem = OSError("no free port")
    for port in candidates:
        try:
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                with socket.socket(family, kind) as probe:
                    probe.bind((address, port))
        except OSError as error:
            problem = error
            continue
        ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError(f"cannot listen on {address}: {problem}")


def memory() -> int:
    """Return the host's memory in bytes, or its container's limit if that is lower."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = (read(Path("/sys/fs/cgroup", name)) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    return min([total, *(int(limit) for limit in limits if limit.isdecimal())])


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def writable_disks(mounts: str, home: Path) -> dict[str, int]:
    """Return the free bytes in the home folder, and on each other local disk that this account can write to."""
    disks = {str(home): shutil.disk_usage(home).free}
    for line in mounts.splitlines():
        _, escaped, kind = line.split()[:3]
        point = escaped.replace("\\040", " ")
        if kind not in DISK_TYPES or point == "/" or (point + "/").startswith(SYSTEM_MOUNTS):
            continue
        if os.path.isdir(point) and os.access(point, os.W_OK) and os.stat(point).st_dev != home.stat().st_dev:
            disks[point] = shutil.disk_usage(point).free
    return disks


def _network_id() -> str:
    """Return a string that is equal on two hosts exactly when they share a loopback interface."""
    try:
        return read(Path("/proc/sys/kernel/random/boot_id")) + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def _default_route_address() -> str | None:
    for route in (line.split() for line in read(Path("/proc/net/route")).splitlines()):
        if route[1] == "00000000":
            with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                request = struct.pack("256s", route[0].encode())
                return socket.inet_ntoa(fcntl.ioctl(probe, SIOCGIFADDR, request)[20:24])
    return None
