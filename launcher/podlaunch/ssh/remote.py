"""Calls a host's helper, and does the same work on many hosts at once."""

import io
import json
import queue
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, Unpack, cast

from podlaunch.errors import HostError, LaunchError, UnreachableError
from podlaunch.spec.cluster import Cluster, Host
from podlaunch.ssh.session import ClosedError, Operation, Session, request_for
from podlaunch_payload.helper import commands, filesystem
from podlaunch_payload.helper.frames import Fault, Frame, Kind, LockedKeyFault, Stream

P = ParamSpec("P")
T = TypeVar("T")
OnOutput = Callable[[bytes, bool], object]  # the bytes, and whether they are standard error

# A host whose disk hangs still sends heartbeats, so reading its files needs a time limit of its own.
_PEEK_SECONDS = 300
_CANCEL_SECONDS = 6
_ADVICE = {"ENOSPC": " Free some space there.", "EDQUOT": " Free some space there.", "EACCES": " Check its owner."}


class LoginRefusedError(UnreachableError):
    """The host refused the login. Trying again will not help until the user changes something."""


class _LockedKeyError(LoginRefusedError):
    def __init__(self, message: str, key: str) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Completed:
    """The exit code and output of a command."""

    exit_code: int
    timed_out: bool
    stdout: bytes
    stderr: bytes

    @property
    def text(self) -> str:
        return (self.stdout + self.stderr).decode(errors="replace").strip()


class CallOptions(NamedTuple):
    """What a call needs besides its arguments: where its output goes, its input, and a time limit."""

    on_output: OnOutput | None = None
    feed: Callable[[Stream], None] | None = None  # sends the call's input, from a thread of its own
    within: float | None = None  # seconds to wait for the result


class Pending(NamedTuple, Generic[T]):
    """A call that has begun, and whose result will be a `T`."""

    stream: Stream


class Remote:
    """One host of a cluster, reached through a session."""

    def __init__(self, session: Session, cluster: Cluster, worker: int) -> None:
        self.session = session
        self.cluster = cluster
        self.worker = worker
        self.host = cluster.hosts[worker]
        self.label = cluster.label(worker)
        # Only what connecting needs, since the pool keeps one connection for each distinct value of this.
        login = Host("", self.host.instance_id, self.host.route, self.host.host_key)
        self.target = json.dumps([login, cluster.state_folder], default=vars)

    def begin(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Pending[T]:
        """Start a call without waiting for it. Pass what this returns to `finish`."""
        return Pending(self.session.begin(self.target, request_for(operation, *args, **kwargs)))

    def finish(self, call: Pending[T], on_output: OnOutput | None = None, within: float | None = None) -> T:
        """Wait for a call's result. Silence from the host ends the wait even without `within`."""
        stream = call.stream
        deadline = None if within is None else time.monotonic() + within
        try:
            while True:
                frame = stream.receive(None if deadline is None else max(0, deadline - time.monotonic()))
                if frame.kind in (Kind.RESULT, Kind.FAULT):
                    result: T = self.result_of(frame)
                    return result
                if on_output:
                    on_output(frame.body, frame.kind == Kind.ERROR_DATA)
        except queue.Empty:
            raise UnreachableError(f"{self.label} is unreachable: no answer within {within:g} s.") from None
        finally:
            if not stream.ended.is_set():
                stream.send_control(Kind.CANCEL)

    def result_of(self, frame: Frame) -> Any:
        """Return the value in a call's last frame, or raise the error that its fault stands for."""
        if frame.kind == Kind.RESULT:
            return frame.value()
        fault: Fault = frame.value()
        cause, message = fault["cause"], fault["message"].rstrip(".")
        if self.session.is_closed:
            raise ClosedError
        if cause == "locked":
            raise _LockedKeyError(f"{self.label}: {message}.", cast(LockedKeyFault, fault)["key"])
        if cause == "refused":
            raise LoginRefusedError(f"{self.label}: {message}.")
        if cause == "unreachable":
            route = self.host.route
            raise UnreachableError(
                f"{self.label} is unreachable: {message}. Check that you can reach {route.address}:{route.port}."
            )
        raise HostError(f"{self.label}: {message}.{_ADVICE.get(cause, '')}", cause)

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run one of the helper's functions on the host, and return its result."""
        return self.call_with(CallOptions(), operation, *args, **kwargs)

    def call_with(self, options: CallOptions, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run one of the helper's functions as `call` does, with input, output or a time limit."""
        # If a key needs its passphrase, the user is asked and the call is repeated, once for each key.
        unlocked: set[str] = set()
        while True:
            call = self.begin(operation, *args, **kwargs)
            if options.feed:
                threading.Thread(target=options.feed, args=(call.stream,), daemon=True).start()
            try:
                return self.finish(call, options.on_output, options.within)
            except _LockedKeyError as locked:
                if locked.key in unlocked or not self.session.unlock(locked.key):
                    raise
                unlocked.add(locked.key)

    def free_bytes(self, folder: str | Path) -> int:
        return self.call(filesystem.space, root=str(folder), sizes={})["free"]

    def write(self, contents: dict[str, str]) -> None:
        """Write text files on the host, each atomically. `contents` is keyed by path."""
        self.call(filesystem.write, contents=contents)

    def peek(self, offsets: list[tuple[Path, int]], limit: int, lock: Path | None = None) -> tuple[list[bytes], bool]:
        """Return up to `limit` bytes of each file past its offset, and whether `lock` was held just before."""
        received = io.BytesIO()
        options = CallOptions(lambda data, _: received.write(data), within=_PEEK_SECONDS)
        starts = [(str(path), offset) for path, offset in offsets]
        result = self.call_with(options, filesystem.peek, str(lock) if lock else None, starts, limit)
        received.seek(0)
        return [received.read(length) for length in result["lengths"]], result["held"]

    def run(
        self,
        command: str | list[str],
        stdin: bytes = b"",
        on_output: OnOutput | None = None,
        **options: Unpack[commands.Options],
    ) -> Completed:
        """Run a command and return all of its output, which therefore should be small."""
        output = {False: bytearray(), True: bytearray()}

        def keep(data: bytes, is_error: bool) -> None:
            output[is_error].extend(data)
            if on_output:
                on_output(data, is_error)

        feed = (lambda stream: stream.send_input(io.BytesIO(stdin).read)) if stdin else None
        result = self.call_with(CallOptions(keep, feed), commands.run, command, with_input=bool(stdin), **options)
        return Completed(result["exit_code"], result["timed_out"], bytes(output[False]), bytes(output[True]))


def remotes(session: Session, cluster: Cluster, workers: Iterable[int] | None = None) -> list[Remote]:
    """Return the given workers of a cluster, or all of them."""
    return [Remote(session, cluster, worker) for worker in (cluster.workers() if workers is None else workers)]


def try_each(hosts: list[Remote], work: Callable[[Remote], T]) -> list[T | LaunchError]:
    """Do the work on all hosts at once, and return each host's result or its LaunchError."""
    outcomes: dict[int, Any] = {}

    def attempt(index: int) -> None:
        try:
            outcomes[index] = work(hosts[index])
        except BaseException as error:
            outcomes[index] = error

    threads = [threading.Thread(target=attempt, args=(index,), daemon=True) for index in range(len(hosts))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except KeyboardInterrupt:
        # Return only when the hosts have ended their commands, or had the time to.
        hosts[0].session.cancel_all()
        deadline = time.monotonic() + _CANCEL_SECONDS
        while len(outcomes) < len(hosts) and time.monotonic() < deadline:
            time.sleep(0.02)
        raise
    for outcome in outcomes.values():
        if isinstance(outcome, BaseException) and not isinstance(outcome, LaunchError):
            raise outcome
    return [outcomes[index] for index in range(len(hosts))]


def on_each(hosts: list[Remote], work: Callable[[Remote], T]) -> list[T]:
    """Do the work on all hosts at once, and raise the first failure.

    If that failure is an unreachable host, its message lists all the unreachable hosts.
    """
    outcomes = try_each(hosts, work)
    failures = [outcome for outcome in outcomes if isinstance(outcome, LaunchError)]
    if not failures:
        return [outcome for outcome in outcomes if not isinstance(outcome, LaunchError)]
    if isinstance(failures[0], UnreachableError):
        failures[0].args = ("\n".join(str(failure) for failure in failures if isinstance(failure, UnreachableError)),)
    raise failures[0]


def run_concurrently(*works: Callable[[], object]) -> None:
    """Run functions concurrently, so that their round trips overlap. Raise the failure of the earliest in the list."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    with ThreadPoolExecutor(len(works)) as threads:
        for future in [threads.submit(work) for work in works]:
            future.result()
