"""Measures a rank's speed and peak memory, which are added to every metrics record that has a loss."""

import collections
import os
import resource
import statistics
import sys
import threading
import time

_RECENT_STEPS = 200
_NAMES_IN_TORCH_XLA = {
    "bytes_in_use": "bytes_used",
    "peak_bytes_in_use": "peak_bytes_used",
    "bytes_limit": "bytes_limit",
}
_has_failed = threading.Event()


class StepClock:
    """Times training steps."""

    def __init__(self) -> None:
        self._seconds: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self._began = 0.0
        self._is_warm = False

    def begin(self) -> None:
        self._began = time.monotonic()

    def end(self) -> None:
        """Record the time of the step that has ended, unless it is the first, which also compiles and allocates."""
        if self._is_warm:
            self._seconds.append(time.monotonic() - self._began)
        self._is_warm = True

    def median_seconds(self) -> float | None:
        """Return the median seconds of the recent steps."""
        return round(statistics.median(self._seconds), 4) if self._seconds else None


def peak_memory() -> int | None:
    """Return the peak bytes used on this rank's device, or None if unknown. On a CPU, return the process's peak."""
    if stats := device_stats():
        return stats.get("peak_bytes_in_use")
    if os.environ.get("PJRT_DEVICE") == "TPU" or _has_failed.is_set():
        return None
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        outside_torch = total - free - torch.cuda.memory_reserved()
        return int(torch.cuda.max_memory_allocated() + outside_torch)
    # macOS counts bytes here, and Linux kibibytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def device_stats() -> dict[str, int]:
    """Return the memory figures of an accelerator under XLA, with JAX's keys. For other devices, return none."""
    if _has_failed.is_set():
        return {}
    try:
        return _query_xla()
    except RuntimeError as error:  # the run goes on without the figures, and says once why they are missing
        _has_failed.set()
        reason = str(error).partition("\n")[0]
        print(f"podlaunch: the device's memory cannot be read: {reason}", file=sys.stderr)
        return {}


def _query_xla() -> dict[str, int]:
    if "LAUNCH_JAX_PLATFORM" in os.environ and (jax := sys.modules.get("jax")):
        return dict(jax.local_devices()[0].memory_stats() or {})
    if os.environ.get("PJRT_DEVICE") != "TPU" or "torch_xla" not in sys.modules:
        return {}
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    # Under SPMD, torch_xla maps every device's name to its one virtual device, for which it refuses to answer.
    if xr.is_spmd():
        return {}
    info = xm.get_memory_info(sys.modules["torch_xla"].device())
    return {jax_name: int(info[xla_name]) for jax_name, xla_name in _NAMES_IN_TORCH_XLA.items() if xla_name in info}
