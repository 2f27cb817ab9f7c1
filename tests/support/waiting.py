import os
import shutil
import sys
import time

import psutil
import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it uses something that only Linux has")


def wait_for(condition, what="the condition", seconds=120):
    """Return the first true value of `condition`. The deadline only keeps a broken test from hanging."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
        pause = min(1.2 * pause, 0.1)  # a long wait should not keep a core busy
    return value


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def require(program):
    """The program's path. sshd is seldom on a user's PATH, and `make test-laptop` is to do without it."""
    path = os.environ["PATH"] if os.environ.get("TESTS_USE_PATH_ALONE") else f"{os.environ['PATH']}:/usr/sbin"
    return shutil.which(program, path=path) or lacking(program)


def lacking(what):
    """The test is skipped, but under CI it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
