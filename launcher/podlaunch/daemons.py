"""Starts podlaunch's own background processes: the pool, controllers and local hosts."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from podlaunch.errors import InputError

_KEPT_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "TMPDIR", "LD_LIBRARY_PATH")
_KEPT_PREFIXES = ("LAUNCH_", "LC_", "PYTHON")


def spawn(
    module: str, argument: Path, log: Path, env: Mapping[str, str] | None = None, keep_open: int | None = None
) -> subprocess.Popen[bytes]:
    """Start `python -m module argument` in its own session, so that Ctrl-C and a closed terminal do not reach it.

    Its output is appended to `log`. It inherits the file descriptor `keep_open`, if one is given.
    """
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(argument)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            env=env,
            start_new_session=True,
            pass_fds=() if keep_open is None else (keep_open,),
        )
    threading.Thread(target=process.wait, daemon=True).start()  # or a long-lived caller collects zombies
    return process


def bare_environment() -> dict[str, str]:
    """Return the variables for a process that outlives the command, and so should not keep the command's secrets."""
    return {
        name: value for name, value in os.environ.items() if name in _KEPT_VARIABLES or name.startswith(_KEPT_PREFIXES)
    }


def seconds_setting(variable: str, default: float) -> float:
    """Return the number of seconds in an environment variable. Raise InputError if it is not a positive number."""
    try:
        seconds = float(os.environ.get(variable) or default)
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e7:
        raise InputError(f"{variable} is {os.environ[variable]!r}. Set it to a positive number of seconds.")
    return seconds


def idle_seconds() -> float:
    """Return how long a background process stays alive without work."""
    return seconds_setting("LAUNCH_IDLE_SECONDS", 600)


def unsaved_seconds() -> float:
    """Return how long a job may run without a checkpoint before its controller warns."""
    return seconds_setting("LAUNCH_UNSAVED_SECONDS", 1800)


def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    """Wait until `condition` holds or `seconds` have passed. The caller has to check which."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
