"""Lists a host's accelerators, and the processes that use them."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from pathlib import Path
from typing import TypedDict

_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {
    "0x0027": "v2 or v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}
_AMAZON_PCI_VENDOR = "0x1d0f"
_CHIP = re.compile(r"/dev/(accel\d+|vfio/\d+)")


class Gpu(TypedDict):
    name: str
    bytes: int
    used: int
    driver: str


def read(path: Path) -> str:
    """Return a file's stripped text, or an empty string if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _query_nvidia_smi(query: str, columns: int) -> list[list[str]]:
    """Return the rows that nvidia-smi prints for a query, or raise OSError with its message."""
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        raise OSError("nvidia-smi does not answer") from None
    if done.returncode:
        raise OSError((done.stdout + done.stderr).strip().partition("\n")[0] or "nvidia-smi fails")
    rows = [[cell.strip() for cell in line.split(",")] for line in done.stdout.splitlines() if line.strip()]
    return [(row + [""] * columns)[:columns] for row in rows]


def _bytes(mebibytes: str) -> int:
    return int(mebibytes) * 2**20 if mebibytes.isdecimal() else 0


def ask_gpus() -> list[Gpu]:
    """List the GPUs, or raise OSError if nvidia-smi fails."""
    rows = _query_nvidia_smi("--query-gpu=name,memory.total,memory.used,driver_version", 4)
    return [
        {"name": name, "bytes": _bytes(total), "used": _bytes(used), "driver": driver}
        for name, total, used, driver in rows
    ]


def gpus() -> list[Gpu]:
    """List the GPUs, or none if nvidia-smi is missing or fails."""
    try:
        return ask_gpus()
    except OSError:
        return []


def gpu_holders() -> set[int]:
    """Return the ids of the processes that compute on a GPU."""
    try:
        return {int(pid) for (pid,) in _query_nvidia_smi("--query-compute-apps=pid", 1) if pid.isdecimal()}
    except OSError:
        return set()


def efa_cards(rdma_devices: Path = Path("/sys/class/infiniband")) -> int:
    """Count the EFA cards. Their driver calls them efa_0 and so on, and udev may rename them."""
    return sum(
        card.name.startswith("efa") or read(card / "device/vendor") == _AMAZON_PCI_VENDOR
        for card in rdma_devices.glob("*")
    )


def tpu_chips(pci_devices: Path = Path("/sys/bus/pci/devices")) -> list[str]:
    """List a name for each TPU chip on the PCI bus."""
    chips = {}
    for device in pci_devices.glob("*"):
        kind = _TPU_PCI_DEVICES.get(read(device / "device")) if read(device / "vendor") == _GOOGLE_PCI_VENDOR else None
        if kind:
            # A TPU7x chip shows its two devices as two functions of one PCI address.
            chips[device.stem if kind == "7x" else device.name] = f"TPU {kind}"
    return list(chips.values())


def tpu_lock_file() -> Path:
    return Path(os.environ.get("LIBTPU_LOCK_FILE", "/tmp/libtpu_lockfile"))


def tpu_holders(lock: Path) -> set[int]:
    """Return the ids of the processes that have a TPU chip open, or libtpu's lock file open or locked."""
    return _openers(lock) | lockers(lock)


def _openers(lock: Path) -> set[int]:
    pids = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for descriptor in (folder / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if (target := os.readlink(descriptor)) == str(lock) or _CHIP.fullmatch(target):
                        pids.add(int(folder.name))
    return pids


def lockers(lock: Path) -> set[int]:
    """Return the ids of the processes that lock a file, even those of accounts whose open files cannot be listed."""
    try:
        file = lock.stat()
        lines = Path("/proc/locks").read_text().splitlines()
    except OSError:
        return set()
    file_id = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino}"
    return {int(words[-4]) for words in map(str.split, lines) if words[-3] == file_id and int(words[-4]) > 0}


def program_of(pid: int) -> str:
    """Return the first words of a process's command line. Later words are left out, since they may hold a token."""
    try:
        words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
    except OSError:
        return "unknown"
    return " ".join(words[: 3 if words[1:2] == ["-m"] else 2]).strip()[:200]
