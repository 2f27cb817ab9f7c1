"""Keeps this machine from idling to sleep while a run on paid hosts needs its controller."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

_INHIBITORS = {
    "darwin": ["caffeinate", "-i"],
    "linux": ["systemd-inhibit", "--what=idle:sleep", "--who=podlaunch", "--why=A run is using cloud hosts"],
}


@contextlib.contextmanager
def kept_awake() -> Iterator[None]:
    """Keep this machine awake, with a helper process that runs `cat`.

    `cat` exits when our end of its input closes, so the machine can sleep again however this process dies.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, KeyError):  # a server has neither, and does not sleep
            command, nowhere = [*_INHIBITORS[sys.platform], "cat"], subprocess.DEVNULL
            held.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere))
        yield
