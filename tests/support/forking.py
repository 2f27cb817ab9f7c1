"""Runs `launch` in a fork of a server that has already imported it, since imports are most of what a command costs.

The command still has its own process, session, folder, variables, output and exit code, and the daemons that it starts
are ordinary processes. A fork cannot show what a command imports, and `ps` shows the server's arguments for it.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

# Python reads these variables as it starts, so a fork has them as the server had them.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_")
# No module here may import a library that starts threads, or that reads its variables as it is imported.
_PRELOADED_PACKAGES = ("podlaunch.api", "podlaunch.cli")
UNSET_ON_A_LAPTOP = ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


class ForkServer:
    """Starts the server when it is first needed. The server runs one command at a time."""

    def __init__(self):
        self._env = {name: value for name, value in _read_at_start(os.environ).items() if name not in UNSET_ON_A_LAPTOP}
        self._process = None
        self._in_use = threading.Lock()
        atexit.register(self._stop)

    def run(self, words, folder, env, timeout=None):
        """Return the finished command, or None if it needs a new process. SIGALRM ends it after `timeout` seconds."""
        is_safe = sys.platform == "linux"  # macOS's own libraries can crash in a fork
        if not is_safe or _read_at_start(env) != self._env or not self._in_use.acquire(blocking=False):
            return None
        try:
            with tempfile.TemporaryDirectory() as temporary:
                outputs = [f"{temporary}/stdout", f"{temporary}/stderr"]
                variables = {name: os.fspath(value) for name, value in env.items()}
                code = self._ask([words, str(folder), variables, outputs, timeout or 0])
                return subprocess.CompletedProcess(words, code, *(Path(path).read_text() for path in outputs))
        finally:
            self._in_use.release()

    def _ask(self, request):
        if not self._process:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            command = [sys.executable, "-P", __file__]
            self._process = subprocess.Popen(command, cwd="/", env=self._env, text=True, **pipes)
        pid = None
        try:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            pid = int(self._process.stdout.readline())
            return int(self._process.stdout.readline())
        except BaseException:  # such as the test's timeout. The server's late answer must not reach the next command
            if pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._stop()
            raise

    def _stop(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _serve():
    """For each request on stdin, print the id of the command's process and then its exit code."""
    for package in map(importlib.import_module, _PRELOADED_PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    gc.freeze()  # or each fork's first collection copies all the memory
    with open(os.dup(0)) as requests:
        for request in requests:
            if not (pid := os.fork()):
                _become_the_command(*json.loads(request))
            print(pid, flush=True)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def _become_the_command(words, folder, env, outputs, timeout):
    from podlaunch.cli import entry

    os.setsid()
    for descriptor, path in enumerate([os.devnull, *outputs]):
        with open(path, "a" if descriptor else "r") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    sys.argv[1:] = words
    entry.main()
    raise AssertionError("launch returned, and did not exit")


if __name__ == "__main__":
    _serve()
