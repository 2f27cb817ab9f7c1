"""Finds or installs the Pulumi CLI, and runs it so that it can be stopped together with its plugins.

The Automation API would run the same commands, but cannot interrupt them, and a queued TPU waits for hours.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from podlaunch import paths
from podlaunch.errors import LaunchError, RefusedError
from podlaunch_payload import records

INSTALL_PAGE = "https://www.pulumi.com/docs/install/"
# The first signal lets calls under way end, the second abandons them.
_SIGNAL_WAIT_SECONDS = (8, 4)
_EVENTS = "pulumi-events.jsonl"

OnEvent = Callable[[dict[str, Any]], None]


class PulumiMissingError(RefusedError):
    """The Pulumi CLI is not installed. `install_pulumi` installs it."""


@dataclass(frozen=True)
class Running:
    pid: int
    started: float  # for earlier releases, which know the process by it


def install_folder() -> Path:
    return paths.home() / "pulumi-cli"


def find() -> str:
    """Return the path of the Pulumi CLI. Raises PulumiMissingError if there is none."""
    places = [os.environ.get("PATH", ""), str(install_folder() / "bin"), str(Path.home() / ".pulumi/bin")]
    if path := shutil.which("pulumi", path=os.pathsep.join(places)):
        return os.path.abspath(path)
    raise PulumiMissingError(f"cloud stacks need the Pulumi CLI, which is not installed. See {INSTALL_PAGE}")


def install() -> str:
    """Install the CLI with Pulumi's own installer, at the version of its SDK, and return its path."""
    from pulumi.automation import PulumiCommand

    try:
        return PulumiCommand.install(root=str(install_folder())).command
    except (OSError, subprocess.CalledProcessError) as error:
        raise LaunchError(f"Pulumi could not be installed: {error}. Install it yourself: {INSTALL_PAGE}") from None


def run_watched(command: list[str], folder: Path, env: Mapping[str, str], files: Path, on_event: OnEvent) -> int:
    """Run a Pulumi command, pass each of its events to `on_event`, and return its exit code.

    While nothing happens, `on_event` gets an empty event ten times a second. The output goes to `files/pulumi.log`, so
    that it outlives a closed terminal.
    """
    events, running = files / _EVENTS, files / "pulumi-process.json"
    events.write_bytes(b"")
    with (files / "pulumi.log").open("wb") as log, events.open("rb") as stream:
        process = subprocess.Popen(
            [*command, "--event-log", str(events)],
            cwd=folder,
            env={**env, "PULUMI_DEBUG_COMMANDS": "true"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            records.save(running, Running(process.pid, psutil.Process(process.pid).create_time()), durable=False)
            for line in _lines(stream.readline, lambda: process.poll() is not None):
                on_event(json.loads(line))
        finally:
            end_leftover(files)
            process.wait()
    return process.returncode


def end_leftover(files: Path) -> bool:
    """Stop the Pulumi that was last started for this stack, with its plugins. Returns False if it had exited."""
    running = records.load_if_present(Running, files / "pulumi-process.json")
    try:
        pulumi = psutil.Process(running.pid) if running else None
        # Its command line tells it from a process that has reused its id. A start time moves when the clock is set.
        if not pulumi or str(files / _EVENTS) not in pulumi.cmdline():
            return False
        processes = [pulumi, *pulumi.children(recursive=True)]
    except psutil.Error:
        return False
    try:
        for seconds in _SIGNAL_WAIT_SECONDS:
            with contextlib.suppress(psutil.Error):
                pulumi.send_signal(signal.SIGINT)
            deadline = time.monotonic() + seconds
            while is_alive(pulumi.pid) and time.monotonic() < deadline:
                time.sleep(0.05)
    finally:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
    return True


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _lines(read_line: Callable[[], bytes], has_ended: Callable[[], bool]) -> Iterator[bytes]:
    """Yield the complete lines of a growing file until its writer has ended, and `{}` whenever there is no new line."""
    partial = b""
    while True:
        # Asked before reading, so that nothing written just before the end is missed.
        is_final_read = has_ended()
        while piece := read_line():
            partial += piece
            if partial.endswith(b"\n"):
                yield partial
                partial = b""
        if is_final_read:
            return
        yield b"{}"
        time.sleep(0.1)
