"""Opens Fabric connections along a route: directly, through a ProxyCommand, or through jump hosts."""

import collections
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fabric
import paramiko

from podlaunch.spec.cluster import Route
from podlaunch.ssh.hostkeys import Pin
from podlaunch.ssh.login import Keyring, LockedKeyError, Login
from podlaunch.ssh.pool_messages import Caller
from podlaunch.ssh.transport import make_transport

# sshd starts to drop logins when ten are pending.
_MAX_PENDING_LOGINS = 8
_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}

OnClose = Callable[[Callable[[], object]], None]


@dataclass
class _SharedJump:
    """A connection to a jump host, shared by all the hosts behind it and closed when the last of them closes."""

    opening: threading.Lock = field(default_factory=threading.Lock)
    closers: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    transport: paramiko.Transport | None = None
    failure: Exception | None = None
    users: int = 0


class Dialer:
    """Opens SSH connections, and holds what they share: unlocked keys and connections to jump hosts."""

    def __init__(self) -> None:
        self.keyring = Keyring()
        self._config = fabric.Config(lazy=True, ssh_config=paramiko.SSHConfig())
        self._lock = threading.Lock()
        self._jumps: dict[tuple[Route, Path], _SharedJump] = {}
        self._login_slots: dict[str, threading.Semaphore] = collections.defaultdict(
            lambda: threading.Semaphore(_MAX_PENDING_LOGINS)
        )

    def open(self, route: Route, pin: Pin, pins: Path, caller: Caller, on_close: OnClose) -> paramiko.Transport:
        """Connect to a host, check its key against `pin`, and log in. `pins` is the folder of the jump hosts' pins.

        Whatever is opened on the way is registered with `on_close`, whether or not this succeeds.
        """
        timeout = route.connect_timeout or caller.timeout
        with self._lock:
            login_slot = self._login_slots[route.endpoint]
        with login_slot:
            if route.proxy_command:
                carrier, proxy_errors = _run_proxy(route.proxy_command, caller, on_close)
            else:
                carrier, proxy_errors = self._open_carrier(route, pins, caller, on_close), lambda: ""
            try:
                return self._log_in(route, pin, carrier, caller, timeout, on_close)
            except (paramiko.SSHException, OSError, EOFError) as error:
                if isinstance(error, paramiko.AuthenticationException):
                    raise
                if errors := proxy_errors():
                    raise ConnectionError(f"its ProxyCommand said: {errors}") from error
                # paramiko reports a silent server in several ways, and has no error class for it.
                if isinstance(error, EOFError) or "banner" in str(error) or "No existing session" in str(error):
                    raise ConnectionError(f"no SSH server answered within {timeout:g} s") from error
                raise

    def _open_carrier(self, route: Route, pins: Path, caller: Caller, on_close: OnClose) -> Any:
        """Return a socket to the host's SSH port, or a channel to that port through its jump host."""
        timeout = route.connect_timeout or caller.timeout
        if route.jump is None:
            direct = _connect(route, timeout)
            on_close(direct.close)
            direct.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return direct
        key = (route.jump, pins)
        jump = self._share_jump(key, caller, on_close)
        assert jump.transport
        try:
            target = (route.address, route.port)
            return jump.transport.open_channel("direct-tcpip", target, ("", 0), window_size=1 << 24, timeout=timeout)
        except (paramiko.SSHException, OSError, EOFError) as error:
            if not isinstance(error, paramiko.ChannelException):
                self._forget_jump(key, jump)  # it may be frozen; its current users will time out by themselves
            raise ConnectionError(f"jump host {route.jump.address} cannot reach it: {error}") from error

    def _share_jump(self, key: tuple[Route, Path], caller: Caller, on_close: OnClose) -> _SharedJump:
        """Return a connection to a jump host, which is opened only if there is no working one already."""
        route, pins = key
        with self._lock:
            jump = self._jumps.get(key)
            if jump is None or jump.failure or (jump.transport and not jump.transport.is_active()):
                jump = self._jumps[key] = _SharedJump()
            jump.users += 1
        on_close(lambda: self._release_jump(key, jump))

        def keep(close: Callable[[], object]) -> None:
            jump.closers.callback(close)

        with jump.opening:
            if jump.transport is None and jump.failure is None:
                try:
                    jump.transport = self.open(route, Pin(pins, route.endpoint, route), pins, caller, keep)
                except LockedKeyError as error:
                    jump.failure = error
                except (paramiko.SSHException, OSError) as error:
                    jump.failure = type(error)(f"jump host {route.address}:{route.port}: {error}")
        if jump.failure:
            raise jump.failure
        return jump

    def _forget_jump(self, key: tuple[Route, Path], jump: _SharedJump) -> None:
        with self._lock:
            if self._jumps.get(key) is jump:
                del self._jumps[key]

    def _release_jump(self, key: tuple[Route, Path], jump: _SharedJump) -> None:
        with self._lock:
            jump.users -= 1
            if jump.users:
                return
            if self._jumps.get(key) is jump:
                del self._jumps[key]
        jump.closers.close()

    def _log_in(
        self, route: Route, pin: Pin, carrier: Any, caller: Caller, timeout: float, on_close: OnClose
    ) -> paramiko.Transport:
        def transport_for_pin(carrier: Any, **options: Any) -> paramiko.Transport:
            transport = make_transport(carrier, **options)
            security = transport.get_security_options()
            security.key_types = pin.key_types(tuple(security.key_types))
            return transport

        with self._lock:  # Fabric's configuration is not thread-safe
            connection = fabric.Connection(
                route.address, route.user, route.port, self._config, gateway=False, forward_agent=False
            )
        connection.connect_kwargs = {
            "sock": carrier,
            "transport_factory": transport_for_pin,
            "auth_strategy": Login(route, self.keyring, caller.environ.get("SSH_AUTH_SOCK"), timeout),
            **dict.fromkeys(("timeout", "banner_timeout", "auth_timeout", "channel_timeout"), timeout),
        }
        on_close(connection.client.close)
        connection.client.set_missing_host_key_policy(pin)
        connection.open()
        transport: paramiko.Transport = connection.transport
        pin.remember(transport.get_remote_server_key())
        return transport


def _connect(route: Route, timeout: float) -> socket.socket:
    """Open a TCP connection to the first of the host's addresses that answers, within the route's AddressFamily."""
    source = (route.bind_address, 0) if route.bind_address else None
    family = _FAMILIES.get(route.address_family, socket.AF_UNSPEC)
    *earlier, last = socket.getaddrinfo(route.address, route.port, family, socket.SOCK_STREAM)

    def connect(address: Any) -> socket.socket:
        host, _ = socket.getnameinfo(address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)  # keeps an IPv6 scope
        return socket.create_connection((host, route.port), timeout, source)

    for *_, address in earlier:
        with contextlib.suppress(OSError):
            return connect(address)
    return connect(last[-1])


def _run_proxy(command: str, caller: Caller, on_close: OnClose) -> tuple[socket.socket, Callable[[], str]]:
    """Start a ProxyCommand, and return a socket to it and a function that reads its standard error.

    The command runs in a shell, as with OpenSSH. paramiko's own class uses no shell, and spins when the command exits.
    """
    ours, theirs = socket.socketpair()
    errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the connection)
    with theirs:
        process = subprocess.Popen(
            ["/bin/sh", "-c", command],
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=errors,
            env=caller.environ,
            cwd=Path.home() if Path.home().is_dir() else "/",
            start_new_session=True,
        )

    def close() -> None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        ours.close()
        errors.close()

    on_close(close)
    return ours, lambda: os.pread(errors.fileno(), 2000, 0).decode(errors="replace").strip()
