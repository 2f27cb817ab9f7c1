"""Runs one command on many hosts, each of which gets the same standard input."""

import json
import os
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from podlaunch.errors import LaunchError
from podlaunch.spec.cluster import Cluster
from podlaunch.ssh.remote import CallOptions, Remote, remotes, try_each
from podlaunch.ssh.session import POOL_GONE, Session
from podlaunch_payload import records
from podlaunch_payload.helper import activity, commands
from podlaunch_payload.helper.frames import CHUNK, Frame, Kind, Stream

ReadInput = Callable[[int], bytes]
OnWorkerOutput = Callable[[int, bytes, bool], None]  # the worker, the bytes, and whether they are standard error

# Past its timeout a host ends the command itself. This is how much longer we wait for its report.
_TIMEOUT_SLACK_SECONDS = 6


@dataclass(frozen=True)
class HostResult:
    """How a command ended on one host. `exit_code` is None if the host could not be reached, and `error` says why."""

    worker: int
    host: str
    exit_code: int | None
    stdout: bytes = b""
    stderr: bytes = b""
    timed_out: bool = False
    error: str | None = None


class SharedInput:
    """Standard input for several hosts.

    It is read as fast as the fastest host takes it and spooled to a file, so that a slow host delays no other.
    """

    def __init__(self, read: ReadInput) -> None:
        self._read = read
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (feeders may outlive the command)
        self._size = 0
        self._ended = False
        self._reading = threading.Lock()

    def feed(self, stream: Stream) -> None:
        """Send the whole input to one host's call."""
        offset = 0
        while (block := self._block_at(offset)) and stream.send(block):
            offset += len(block)
        stream.send_control(Kind.END_OF_DATA)

    def _block_at(self, offset: int) -> bytes:
        while offset >= self._size and not self._ended:
            # Wait only briefly: the holder of the lock may be blocked on more input after spooling what we need.
            if self._reading.acquire(timeout=0.02):
                try:
                    if offset >= self._size and not self._ended:
                        self._read_more()
                finally:
                    self._reading.release()
        return os.pread(self._spool.fileno(), min(CHUNK, self._size - offset), offset)

    def _read_more(self) -> None:
        block = self._read(CHUNK)
        self._ended = not block
        while block:
            written = self._spool.write(block)
            self._size += written
            block = block[written:]


def worker_variables(remote: Remote) -> dict[str, str]:
    """Return the environment variables that tell a command which worker it runs on."""
    return {
        "LAUNCH_WORKER": str(remote.worker),
        "LAUNCH_NUM_WORKERS": str(len(remote.cluster.hosts)),
        "LAUNCH_SCRATCH": remote.host.scratch,
    }


def run_everywhere(
    hosts: list[Remote],
    command: str | list[str],
    timeout: float | None,
    read_input: ReadInput | None,
    on_output: OnWorkerOutput | None,
) -> list[HostResult]:
    """Run a command on all hosts at once. With `on_output`, output is passed on as it arrives and is not kept."""
    shared = SharedInput(read_input) if read_input else None
    output = {(remote.worker, is_error): bytearray() for remote in hosts for is_error in (False, True)}
    deliver = on_output or (lambda worker, data, is_error: output[worker, is_error].extend(data))

    def run(remote: Remote) -> commands.Exit:
        if timeout:
            remote.call(activity.ping)  # so that connecting does not count towards the timeout
        options = CallOptions(
            lambda data, is_error: deliver(remote.worker, data, is_error),
            shared.feed if shared else None,
            within=timeout + _TIMEOUT_SLACK_SECONDS if timeout else None,
        )
        env = worker_variables(remote)
        return remote.call_with(options, commands.run, command, env, timeout=timeout, with_input=bool(shared))

    return [
        _result(remote, outcome, bytes(output[remote.worker, False]), bytes(output[remote.worker, True]))
        for remote, outcome in zip(hosts, try_each(hosts, run), strict=True)
    ]


def results_of(cluster_record: bytes, workers: list[int], endings: dict[int, tuple[int, bytes]]) -> list[HostResult]:
    """Return the results of a command that the pool ran for the fast path of `ssh-all`.

    `endings` has the kind and body of each worker's last frame.
    """

    def outcome(remote: Remote) -> Any:
        kind, body = endings.get(remote.worker, (Kind.FAULT, json.dumps(POOL_GONE).encode()))
        return remote.result_of(Frame(kind, 0, body))

    hosts = remotes(Session(), records.decode(Cluster, cluster_record, "the pool"), workers)
    return list(map(_result, hosts, try_each(hosts, outcome)))


def _result(
    remote: Remote, outcome: commands.Exit | LaunchError, stdout: bytes = b"", stderr: bytes = b""
) -> HostResult:
    identity = (remote.worker, remote.host.name)
    if isinstance(outcome, LaunchError):
        return HostResult(*identity, None, stdout, stderr, error=str(outcome))
    return HostResult(*identity, outcome["exit_code"], stdout, stderr, outcome["timed_out"])
