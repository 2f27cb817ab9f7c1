"""Frees this host's TPU chips for a job. It uses only the standard library, since the environment may be the user's."""

import contextlib
import subprocess
from pathlib import Path

from podlaunch_payload.errors import Code, InputError
from podlaunch_payload.helper import devices


def claim(lock: Path) -> None:
    """Remove a TPU lock file that a dead process has left. Raise InputError if a live process holds the TPU."""
    if held := sorted(devices.tpu_holders(lock)):
        named = "; ".join(f"{pid} ({devices.program_of(pid)})" for pid in held)
        raise InputError(
            f"the TPU is already in use by process {named}. End it with `kill {held[0]}`, or wait for it. "
            f"{Code.DEVICE_BUSY.tag}"
        )
    if not lock.exists():
        return
    try:
        lock.unlink(missing_ok=True)
    except PermissionError:
        # Another account owns the file. Its processes may be hidden, but the kernel lists no lock on the file.
        with contextlib.suppress(OSError):
            subprocess.run(["sudo", "-n", "rm", "-f", "--", lock], capture_output=True)
    if lock.exists():
        raise InputError(f"{lock} was left by another account's process. Remove it with `sudo rm {lock}`.")
    print(f"podlaunch: removed {lock}, which a dead process left", flush=True)
