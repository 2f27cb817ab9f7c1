"""Checks of a single host: its accelerators, clock, disk and internet access."""

import os
import time
import urllib.parse
from collections.abc import Iterator

from podlaunch.checklist import Check, Outcome
from podlaunch.deploy.pipconfig import PackageSources
from podlaunch.errors import HostError
from podlaunch.progress import size_text
from podlaunch.ssh.remote import Remote
from podlaunch_payload.helper import files, health

LEAST_DRIVER = 580  # for the CUDA of the `cuda` environment
_ENOUGH_FREE_BYTES = 20 * 10**9
# In seconds. Buckets refuse a request that is signed by a clock that is 15 minutes off.
_TOLERABLE_SKEW, _FATAL_SKEW = 30, 900
_IDLE_GPU_BYTES = 2**30


def accelerators(remote: Remote, own_runs: set[str] | None = None) -> Iterator[Check]:
    """Check a host's devices, their driver, and which processes hold them. `own_runs` are live on the host."""
    accelerator, worker, slots = remote.cluster.accelerator, remote.worker, remote.host.slots
    if accelerator == "cpu":
        yield Check("devices", "passed", "processors only", worker=worker)
        return
    state = remote.call(health.accelerators, accelerator=accelerator)
    names, reboot = state["names"], "Reboot the host; if that does not help, replace it."
    if state["problem"]:
        remedy = f"Install NVIDIA's driver {LEAST_DRIVER} or later, and reboot the host."
        yield Check("driver", "failed", f"nvidia-smi fails: {state['problem']}", remedy, worker)
        return
    if len(names) < slots:
        yield Check("devices", "failed", f"it shows {len(names)} of its {slots} {accelerator.upper()}s", reboot, worker)
        return
    yield Check("devices", "passed", f"{len(names)} x {', '.join(sorted(set(names)))}", worker=worker)
    yield _driver(accelerator, state["driver"], worker)
    holders = "; ".join(f"process {pid} ({program})" for pid, program in state["holders"])
    if own_runs:
        yield Check("device holders", "passed", f"run {', '.join(sorted(own_runs))}", worker=worker)
    elif holders:
        remedy = f"Wait for it, or end it with `kill {state['holders'][0][0]}` on that host."
        yield Check("device holders", "failed", f"held by {holders}", remedy, worker)
    elif state["used"] > _IDLE_GPU_BYTES:
        detail = f"{size_text(state['used'])} of a GPU is used by a process that this account cannot see"
        yield Check("device holders", "warning", detail, "Look for it with `sudo nvidia-smi`.", worker)
    else:
        yield Check("device holders", "passed", "nobody", worker=worker)


def _driver(accelerator: str, version: str, worker: int) -> Check:
    if accelerator == "tpu" and not version:
        return Check("driver", "failed", "the chips have no device files", "Use a TPU runtime, and reboot.", worker)
    major = version.partition(".")[0]
    if major.isdecimal() and int(major) < LEAST_DRIVER:
        detail = f"NVIDIA's is {version}, and the `cuda` environment needs {LEAST_DRIVER}"
        return Check("driver", "failed", detail, "Upgrade it, or give the job an environment of your own.", worker)
    return Check("driver", "passed", version or "loaded", worker=worker)


def clock(remote: Remote) -> Check:
    """Check a host's clock against this machine's."""
    before = time.time()
    theirs = remote.call(health.clock)
    # The host read its clock at some time during the call, so only a reading outside that interval counts.
    skew = max(theirs - time.time(), 0) or min(theirs - before, 0)
    if abs(skew) < _TOLERABLE_SKEW:
        return Check("clock", "passed", f"within {_TOLERABLE_SKEW} s of this machine's", worker=remote.worker)
    detail = f"{abs(skew):,.0f} s {'ahead of' if skew > 0 else 'behind'} this machine's"
    status: Outcome = "failed" if abs(skew) > _FATAL_SKEW else "warning"
    return Check("clock", status, detail, "Run `sudo timedatectl set-ntp true` on whichever is wrong.", remote.worker)


def disk(remote: Remote) -> Check:
    """Check that a host's scratch disk is writable and has free space."""
    root, worker = remote.host.folders.root, remote.worker
    try:
        free = remote.call(health.writable_bytes, root=str(root))
    except HostError as error:
        remedy = "Mount the scratch disk, free some space on it, or fix its owner."
        return Check("scratch disk", "failed", f"{root} cannot be written ({error.cause})", remedy, worker)
    detail = f"{size_text(free)} free under {root}"
    if free >= _ENOUGH_FREE_BYTES:
        return Check("scratch disk", "passed", detail, worker=worker)
    status: Outcome = "failed" if free < files.LEAST_FREE_BYTES else "warning"
    return Check("scratch disk", status, detail, "Free some space there; `launch rm` deletes old runs.", worker)


def servers(remote: Remote, sources: PackageSources) -> Iterator[Check]:
    """Check that a host can reach the package index and the Hugging Face Hub."""
    from huggingface_hub.constants import ENDPOINT
    from pip._internal.models.index import PyPI

    index = None if sources.no_index else sources.index or PyPI.simple_url
    is_here = remote.cluster.is_this_machine
    for name, url, stage in (("package index", index, "environment"), ("Hub", ENDPOINT, "model")):
        if not url or not url.startswith("http"):
            yield Check(name, "skipped", "packages come from folders", worker=remote.worker)
            continue
        parts = urllib.parse.urlsplit(url)
        server = parts.netloc.rpartition("@")[2]  # without the user and password
        proxies = {scheme: os.environ.get(f"{scheme}_proxy") for scheme in ("http", "https") if is_here}
        if sources.proxy and stage == "environment":  # pip's proxy applies only to packages
            proxies = dict.fromkeys(("http", "https"), sources.proxy)
        problem = remote.call(
            health.try_url,
            url=parts._replace(netloc=server).geturl(),
            proxies={scheme: proxy for scheme, proxy in proxies.items() if proxy},
            certificates=sources.cert,
        )
        remedy = f"Give the host internet access, or add `stage: [{stage}]` to the job."
        if problem:
            yield Check(name, "failed", f"{server} is out of reach: {problem}", remedy, remote.worker)
        else:
            yield Check(name, "passed", f"{server} answers", worker=remote.worker)
