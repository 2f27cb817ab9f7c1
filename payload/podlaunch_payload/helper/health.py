"""The checks that `launch doctor` runs on one host."""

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

_URL_TIMEOUT_SECONDS = 10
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
    """Describe the host's accelerators of this kind, their driver, and the processes that use them."""
    result: Accelerators = {"names": [], "driver": "", "problem": "", "used": 0, "holders": []}
    holders: set[int] = set()
    if accelerator == "tpu":
        result["names"], holders = devices.tpu_chips(), devices.tpu_holders(devices.tpu_lock_file())
        result["driver"] = "loaded" if [*Path("/dev").glob("accel*"), *Path("/dev").glob("vfio/[0-9]*")] else ""
    elif accelerator == "gpu":
        try:
            gpus = devices.ask_gpus()
        except OSError as error:
            gpus, result["problem"] = [], error.strerror or str(error)
        if gpus:
            result["names"], result["used"] = [gpu["name"] for gpu in gpus], max(gpu["used"] for gpu in gpus)
            result["driver"], holders = gpus[0]["driver"], devices.gpu_holders()
    return {**result, "holders": [(pid, devices.program_of(pid)) for pid in sorted(holders)]}


def writable_bytes(_: Stream, root: str) -> int:
    """Return the free bytes under `root`, or raise OSError if a file cannot be written there."""
    probe = files.temporary_beside(Path(root) / "probe")
    probe.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        probe.write_bytes(os.urandom(4096))
    finally:
        files.remove(probe)
    return files.free_bytes(Path(root))


def try_url(_: Stream, url: str, proxies: dict[str, str], certificates: str | None = None) -> str:
    """Return why this host cannot reach a server, or an empty string if it can.

    An answer such as 404 counts as reached.
    """
    try:
        context = ssl.create_default_context()
        if certificates and os.path.exists(certificates):
            context.load_verify_locations(certificates)
        all_proxies = {**urllib.request.getproxies(), **proxies}
        handlers = (urllib.request.ProxyHandler(all_proxies), urllib.request.HTTPSHandler(context=context))
        request = urllib.request.Request(url, method="HEAD")
        urllib.request.build_opener(*handlers).open(request, timeout=_URL_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        # 501 only means that the server has no HEAD method. 407 comes from a proxy that wants a login.
        return f"it answers {error.code}" if error.code > 501 or error.code == 407 else ""
    except Exception as error:  # http.client has errors of its own
        return str(getattr(error, "reason", error))
    return ""


def environments(stream: Stream, folder: str) -> dict[str, bool]:
    """Return, for each environment that was built in `folder`, whether it is unchanged since."""
    names = [mark.parent.name for mark in Path(folder).glob(f"*/{builds.READY}")]
    ready = builds.ready_environments(stream, folder, names)
    return {name: name in ready for name in names}


def computing_seconds(_: Stream) -> float:
    """Return the shortest of three times for a fixed amount of work on the processor."""
    block, times = bytes(_HASHED_BYTES), []
    for _try in range(3):
        began = time.perf_counter()
        hashlib.blake2b(block)
        times.append(time.perf_counter() - began)
    return min(times)
