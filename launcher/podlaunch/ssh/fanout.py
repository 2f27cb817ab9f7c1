"""One command on many hosts, each of which gets the same standard input."""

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

# Past its timeout a host ends the command itself. This is how much longer we wait to hear so.
_TIMEOUT_SLACK_SECONDS = 6


@dataclass(frozen=True)
class HostResult:
    """`exit_code` is None when the host could not be reached; `error` then says why."""

    worker: int
    host: str
    exit_code: int | None
    stdout: bytes = b""
    stderr: bytes = b""
    timed_out: bool = False
    error: str | None = None


class SharedInput:
    """Read as fast as the quickest host takes it, and spooled, so that a slow host holds up no other."""

    def __init__(self, read: ReadInput) -> None:
        self._read = read
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (feeders may outlive the command)
        self._size = 0
        self._ended = False
        self._reading = threading.Lock()

    def feed(self, stream: Stream) -> None:
        offset = 0
        while (block := self._block_at(offset)) and stream.send(block):
            offset += len(block)
        stream.tell(Kind.END_OF_DATA)

    def _block_at(self, offset: int) -> bytes:
        while offset >= self._size and not self._ended:
            # Briefly, since the holder may be waiting for more input while there is some for us.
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
    """With `on_output`, output is handed over as it comes and not kept."""
    shared = SharedInput(read_input) if read_input else None
    kept = {(remote.worker, is_error): bytearray() for remote in hosts for is_error in (False, True)}
    deliver = on_output or (lambda worker, data, is_error: kept[worker, is_error].extend(data))

    def run(remote: Remote) -> commands.Exit:
        if timeout:
            remote.call(activity.ping)  # connecting is not the command's time
        options = CallOptions(
            lambda data, is_error: deliver(remote.worker, data, is_error),
            shared.feed if shared else None,
            within=timeout + _TIMEOUT_SLACK_SECONDS if timeout else None,
        )
        env = worker_variables(remote)
        return remote.call_with(options, commands.run, command, env, timeout=timeout, with_input=bool(shared))

    return [
        _result(remote, outcome, bytes(kept[remote.worker, False]), bytes(kept[remote.worker, True]))
        for remote, outcome in zip(hosts, try_each(hosts, run), strict=True)
    ]


def results_of(cluster_record: bytes, workers: list[int], endings: dict[int, tuple[int, bytes]]) -> list[HostResult]:
    """Of a command that the pool ran by its shortcut. `endings` are the kind and body of each worker's last frame."""

    def outcome(remote: Remote) -> Any:
        kind, body = endings.get(remote.worker, (Kind.FAULT, json.dumps(POOL_GONE).encode()))
        return remote.result_of(Frame(kind, 0, body))

    hosts = remotes(Session(), records.decode(Cluster, cluster_record, "the pool"), workers)
    return list(map(_result, hosts, try_each(hosts, outcome)))


def _result(
    remote: Remote, outcome: commands.Exit | LaunchError, stdout: bytes = b"", stderr: bytes = b""
) -> HostResult:
    who = (remote.worker, remote.host.name)
    if isinstance(outcome, LaunchError):
        return HostResult(*who, None, stdout, stderr, error=str(outcome))
    return HostResult(*who, outcome["exit_code"], stdout, stderr, outcome["timed_out"])
