"""A rank's speed and peak memory, which go into every record of the metrics that has a loss."""

import collections
import os
import resource
import statistics
import sys
import threading
import time

_REMEMBERED_STEPS = 200
_NAMES_IN_TORCH_XLA = {
    "bytes_in_use": "bytes_used",
    "peak_bytes_in_use": "peak_bytes_used",
    "bytes_limit": "bytes_limit",
}
_has_failed = threading.Event()


class StepClock:
    def __init__(self) -> None:
        self._seconds: collections.deque[float] = collections.deque(maxlen=_REMEMBERED_STEPS)
        self._began = 0.0
        self._is_warm = False

    def begin(self) -> None:
        self._began = time.monotonic()

    def end(self) -> None:
        """The first step, which compiles and allocates, is left out."""
        if self._is_warm:
            self._seconds.append(time.monotonic() - self._began)
        self._is_warm = True

    def usual(self) -> float | None:
        return round(statistics.median(self._seconds), 4) if self._seconds else None


def peak_memory() -> int | None:
    """Returns the peak bytes of this rank's device, or None if unknown. For a processor, they are the process's."""
    if stats := device_stats():
        return stats.get("peak_bytes_in_use")
    if os.environ.get("PJRT_DEVICE") == "TPU" or _has_failed.is_set():
        return None
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        outside_torch = total - free - torch.cuda.memory_reserved()
        return int(torch.cuda.max_memory_allocated() + outside_torch)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def device_stats() -> dict[str, int]:
    """Returns the memory figures of an accelerator under XLA, by JAX's names. Empty for any other device."""
    if _has_failed.is_set():
        return {}
    try:
        return _ask_xla()
    except RuntimeError as error:  # a figure is not worth a run, but its absence must not go unexplained
        _has_failed.set()
        reason = str(error).partition("\n")[0]
        print(f"podlaunch: the device's memory cannot be read: {reason}", file=sys.stderr)
        return {}


def _ask_xla() -> dict[str, int]:
    if "LAUNCH_JAX_PLATFORM" in os.environ and (jax := sys.modules.get("jax")):
        return dict(jax.local_devices()[0].memory_stats() or {})
    if os.environ.get("PJRT_DEVICE") != "TPU" or "torch_xla" not in sys.modules:
        return {}
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    # Under SPMD, torch_xla maps every device's name to its one virtual device, for which it refuses to answer.
    if xr.is_spmd():
        return {}
    found = xm.get_memory_info(sys.modules["torch_xla"].device())
    return {ours: int(found[theirs]) for ours, theirs in _NAMES_IN_TORCH_XLA.items() if theirs in found}
