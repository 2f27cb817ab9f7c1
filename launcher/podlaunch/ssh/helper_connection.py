"""The pool's connection to one host's helper, shared by every call to that host."""

import contextlib
import itertools
import math
import queue
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import paramiko

from podlaunch.spec.cluster import Host
from podlaunch.ssh import bootstrap, config
from podlaunch.ssh.dialer import Dialer
from podlaunch.ssh.hostkeys import Pin, pins_of
from podlaunch.ssh.login import LockedKeyError
from podlaunch.ssh.pool_messages import Caller
from podlaunch.ssh.session import request_for
from podlaunch_payload.helper.bulk_channels import accept_lanes
from podlaunch_payload.helper.frames import Fault, Frame, FrameReader, FrameWriter, Kind, LockedKeyFault

_LANES_AFTER_BYTES = 3 * 2**20
_WIDE_ENOUGH = 8 * 2**20
_LANES = 12

Reply = Callable[[Frame], None]


class Link:
    """Takes calls at once, and sends them when it has connected."""

    def __init__(self, host: Host, state_folder: Path, dialer: Dialer, caller: Caller) -> None:
        self.state_folder = state_folder
        self._host = host
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._replies: dict[int, Reply] = {}
        self._closers: list[Callable[[], object]] = []
        self._fault: Fault | None = None
        self._channel: paramiko.Channel | None = None
        self._settled = threading.Event()
        self._timeout = host.route.connect_timeout or caller.timeout
        self._lanes: list[paramiko.Channel] = []
        self._lanes_due: float = _LANES_AFTER_BYTES
        self._turns = itertools.count()
        self._writer = FrameWriter(self._send, divert=self._divert)
        threading.Thread(target=self._live, args=(dialer, caller), daemon=True).start()

    @property
    def is_usable(self) -> bool:
        return self._fault is None

    @property
    def is_connected(self) -> bool:
        return self._channel is not None and self.is_usable

    def begin(self, request: bytes, reply: Reply) -> int:
        with self._lock:
            number = next(self._numbers)
            if self._fault is None:
                self._replies[number] = reply
                self._writer.put(Frame(Kind.CALL, number, request))
                return number
        reply(Frame.of(Kind.FAULT, number, self._fault))
        return number

    def forward(self, frame: Frame) -> None:
        self._writer.put(frame)

    def close(self, message: str) -> None:
        """Close the connection, and fail its calls with `message` as the reason why the host is unreachable."""
        self._fail(Fault(cause="unreachable", message=message))

    def _fail(self, fault: Fault) -> None:
        with self._lock:
            self._fault = self._fault or fault
            replies, self._replies = self._replies, {}
            closers, self._closers = self._closers, []
        # Callers hear first, since closing a frozen connection can take a while.
        for number, reply in replies.items():
            reply(Frame.of(Kind.FAULT, number, self._fault))
        self._settled.set()
        self._writer.close()
        for closer in reversed(closers):
            with contextlib.suppress(Exception):
                closer()

    def _on_close(self, closer: Callable[[], object]) -> None:
        with self._lock:
            self._closers.append(closer)

    def _send(self, data: bytes) -> None:
        self._settled.wait()
        assert self._channel
        self._send_on(self._channel, data)

    def _divert(self, frame: Frame) -> Frame:
        if self._lanes:
            lane = next(self._turns) % len(self._lanes)
            try:
                self._send_on(self._lanes[lane], frame.body)
            except (OSError, EOFError, paramiko.SSHException):
                self.close("the connection was closed")
            return Frame.of(Kind.IN_LANE, frame.call, [lane, len(frame.body)])
        self._lanes_due -= len(frame.body)
        if self._lanes_due < 0 and self._channel:
            self._lanes_due = math.inf
            threading.Thread(target=self._widen, args=(self._channel,), daemon=True).start()
        return frame

    def _widen(self, channel: paramiko.Channel) -> None:
        if channel.out_window_size < _WIDE_ENOUGH:
            self._lanes = open_lanes(channel.get_transport(), self.begin, self.forward, self._timeout)

    def _send_on(self, channel: paramiko.Channel, data: bytes) -> None:
        remaining = memoryview(data)
        while remaining and self.is_usable:
            # A slow link is not a dead one: the reader decides that, by the helper's heartbeats.
            with contextlib.suppress(TimeoutError):
                if not (sent := channel.send(bytes(remaining[:32768]))):
                    raise ConnectionError("the connection was closed")
                remaining = remaining[sent:]

    def _live(self, dialer: Dialer, caller: Caller) -> None:
        timeout = self._timeout
        try:
            self._relay(self._connect(dialer, caller, timeout))
        except LockedKeyError as error:
            self._fail(LockedKeyFault(cause="locked", message=str(error), key=error.path))
        except paramiko.AuthenticationException as error:
            self._fail(Fault(cause="refused", message=self._explained(str(error))))
        except TimeoutError:
            self.close(self._explained(f"no answer for {timeout:g} s"))
        except Exception as error:  # whatever it is, the callers must hear of it
            self.close(self._explained(getattr(error, "strerror", None) or str(error) or type(error).__name__))

    def _explained(self, failure: str) -> str:
        """Adds the ssh_config settings that were not used to a failure to log in, since they may be its cause."""
        unused = [] if self._channel else config.unused_settings(self._host.route)
        if not unused:
            return failure
        return f"{failure.rstrip('.')}. Your ssh_config also sets {', '.join(unused)}, which podlaunch does not use"

    def _connect(self, dialer: Dialer, caller: Caller, timeout: float) -> paramiko.Channel:
        # A few of paramiko's waits, and name look-ups, have no deadline of their own.
        watchdog = threading.Timer(6 * timeout, self.close, [f"no answer for {6 * timeout:g} s"])
        watchdog.daemon = True
        watchdog.start()
        try:
            host, pins = self._host, pins_of(self.state_folder)
            pin = Pin(pins, host.instance_id, host.route, host.host_key)
            transport = dialer.open(host.route, pin, pins, caller, self._on_close)
            self._channel = bootstrap.start_helper(transport, timeout)
        finally:
            watchdog.cancel()
        self._settled.set()
        return self._channel

    def _relay(self, channel: paramiko.Channel) -> None:
        def receive(size: int) -> bytes:
            bootstrap.drain_errors(channel)
            return channel.recv(size) if self.is_usable else b""

        reader = FrameReader(receive)
        while True:
            frame = reader.read()
            with self._lock:
                is_last = frame.kind in (Kind.RESULT, Kind.FAULT)
                reply = self._replies.pop(frame.call, None) if is_last else self._replies.get(frame.call)
            if reply:
                reply(frame)


def open_lanes(
    transport: paramiko.Transport, begin: Callable[[bytes, Reply], int], forward: Reply, timeout: float
) -> list[paramiko.Channel]:
    """None, unless the helper says that it holds the other end of each."""
    tokens, lanes = [secrets.token_hex(16) for _ in range(_LANES)], dict[str, paramiko.Channel]()
    answers: queue.SimpleQueue[Frame] = queue.SimpleQueue()
    call = begin(request_for(accept_lanes, tokens), answers.put)

    def open_one(token: str) -> None:
        lanes[token] = transport.open_channel("direct-tcpip", ("127.0.0.1", port), ("", 0), timeout=timeout)
        lanes[token].settimeout(timeout)
        lanes[token].sendall(token.encode())

    with contextlib.suppress(paramiko.SSHException, OSError, EOFError, ValueError):
        port = int(answers.get().body)
        with ThreadPoolExecutor(_LANES) as threads:
            list(threads.map(open_one, tokens))
        if answers.get().value() is True:
            return [lanes[token] for token in tokens]
    forward(Frame(Kind.CANCEL, call))
    for lane in lanes.values():
        with contextlib.suppress(OSError, EOFError):
            lane.close()
    return []
