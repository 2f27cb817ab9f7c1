"""What `launch doctor` asks of one host."""

from __future__ import annotations

import hashlib
import os
import ssl
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import TypedDict

from podlaunch_payload.helper import builds, devices, files
from podlaunch_payload.helper.frames import Stream

_REACH_SECONDS = 10
_HASHED_BYTES = 32 * 2**20


class Accelerators(TypedDict):
    names: list[str]
    driver: str
    problem: str  # why the devices could not be listed
    used: int  # bytes in use on the fullest device
    holders: list[tuple[int, str]]  # the id and program of each process that uses them


def clock(_: Stream) -> float:
    return time.time()


def accelerators(_: Stream, accelerator: str) -> Accelerators:
    found: Accelerators = {"names": [], "driver": "", "problem": "", "used": 0, "holders": []}
    holders: set[int] = set()
    if accelerator == "tpu":
        found["names"], holders = devices.tpu_chips(), devices.tpu_holders(devices.tpu_lock_file())
        found["driver"] = "loaded" if [*Path("/dev").glob("accel*"), *Path("/dev").glob("vfio/[0-9]*")] else ""
    elif accelerator == "gpu":
        try:
            gpus = devices.ask_gpus()
        except OSError as error:
            gpus, found["problem"] = [], error.strerror or str(error)
        found["names"], found["used"] = [gpu["name"] for gpu in gpus], max([0, *(gpu["used"] for gpu in gpus)])
        found["driver"], holders = gpus[0]["driver"] if gpus else "", devices.gpu_holders() if gpus else set()
    return {**found, "holders": [(pid, devices.program_of(pid)) for pid in sorted(holders)]}


def writable_bytes(_: Stream, root: str) -> int:
    """It raises if the folder cannot be written."""
    probe = files.temporary_beside(Path(root) / "probe")
    probe.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        probe.write_bytes(os.urandom(4096))
    finally:
        files.remove(probe)
    return files.free_bytes(Path(root))


def try_url(_: Stream, url: str, proxies: dict[str, str], certificates: str | None = None) -> str:
    """What keeps this host from the server, if anything. Any answer but a server's error counts."""
    try:
        context = ssl.create_default_context()
        if certificates and os.path.exists(certificates):
            context.load_verify_locations(certificates)
        chosen = {**urllib.request.getproxies(), **proxies}
        handlers = (urllib.request.ProxyHandler(chosen), urllib.request.HTTPSHandler(context=context))
        request = urllib.request.Request(url, method="HEAD")
        urllib.request.build_opener(*handlers).open(request, timeout=_REACH_SECONDS).close()
    except urllib.error.HTTPError as error:
        return f"it answers {error.code}" if error.code > 501 or error.code == 407 else ""
    except Exception as error:  # http.client has errors of its own
        return str(getattr(error, "reason", error))
    return ""


def environments(stream: Stream, folder: str) -> dict[str, bool]:
    """Whether each one that was built here is still as it was built."""
    names = [mark.parent.name for mark in Path(folder).glob(f"*/{builds.READY}")]
    whole = builds.ready_environments(stream, folder, names)
    return {name: name in whole for name in names}


def computing_seconds(_: Stream) -> float:
    """The best of three, for a fixed piece of work."""
    block, times = bytes(_HASHED_BYTES), []
    for _try in range(3):
        began = time.perf_counter()
        hashlib.blake2b(block)
        times.append(time.perf_counter() - began)
    return min(times)
