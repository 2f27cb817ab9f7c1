"""A clock for long waits. Unlike the wall clock it cannot be set, and unlike time.monotonic it runs during sleep."""

import functools
import subprocess
import sys
import time
from pathlib import Path


def uptime() -> float:
    """Return the seconds since this machine started, the same in every process."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.clock_gettime(time.CLOCK_MONOTONIC)  # which on macOS includes sleep


@functools.cache
def boot_id() -> str:
    """Return a name that changes when this machine restarts, or "" if it does not tell."""
    try:
        if sys.platform == "linux":
            return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"], text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def seconds_since(boot: str, uptime_then: float, wall_time_then: float) -> float:
    """Return the time since a recorded moment, by the wall clock only if this machine has restarted since."""
    if boot and boot == boot_id():
        return uptime() - uptime_then
    return max(0.0, time.time() - wall_time_then)
