"""Claims this host's TPU chips. The standard library alone, since the job's environment may be the user's."""

import contextlib
import subprocess
from pathlib import Path

from podlaunch_payload.errors import Code, InputError
from podlaunch_payload.helper import devices


def claim(lock: Path) -> None:
    """A live holder is named and left alone. A dead one's lock file is removed."""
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
        # Another account's holder is hidden from us, so the file goes only if the kernel lists no lock on it.
        with contextlib.suppress(OSError):
            subprocess.run(["sudo", "-n", "rm", "-f", "--", lock], capture_output=True)
    if lock.exists():
        raise InputError(f"{lock} was left by another account's process. Remove it with `sudo rm {lock}`.")
    print(f"podlaunch: removed {lock}, which a dead process left", flush=True)
