"""Chooses and offers keys: the agent's, and key files with or without a passphrase."""

import base64
import contextlib
import io
import socket
from collections.abc import Iterator
from pathlib import Path

import paramiko
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from paramiko.agent import AgentSSH

from podlaunch.spec.cluster import Route

_PKCS8_HEADERS = (b"BEGIN PRIVATE KEY", b"BEGIN ENCRYPTED PRIVATE KEY")
_KEY_KINDS: tuple[tuple[type, type[paramiko.PKey]], ...] = (
    (rsa.RSAPrivateKey, paramiko.RSAKey),
    (ec.EllipticCurvePrivateKey, paramiko.ECDSAKey),
    (ed25519.Ed25519PrivateKey, paramiko.Ed25519Key),
)


class LockedKeyError(paramiko.AuthenticationException):
    def __init__(self, path: str) -> None:
        super().__init__(f"the key {path} needs its passphrase. Run this in a terminal, or `ssh-add {path}` first")
        self.path = path


class Keyring:
    """Unlocked keys stay in the pool's memory, and go when it exits."""

    def __init__(self) -> None:
        self._unlocked: dict[str, paramiko.PKey] = {}

    def unlock(self, path: str, passphrase: str) -> bool:
        try:
            self._unlocked[path] = _read_key(path, passphrase.encode())
        except (ValueError, TypeError, paramiko.SSHException):
            return False
        return True

    def load(self, path: str) -> paramiko.PKey:
        try:
            return self._unlocked.get(path) or _read_key(path, None)
        except (TypeError, paramiko.PasswordRequiredException) as error:
            raise LockedKeyError(path) from error


def _read_key(path: str, passphrase: bytes | None) -> paramiko.PKey:
    """Reads a private key and any certificate beside it. Raises TypeError if it needs a passphrase."""
    file = Path(path).expanduser()
    content = file.read_bytes()
    if not any(header in content for header in _PKCS8_HEADERS):
        return paramiko.PKey.from_path(path, passphrase)  # type: ignore[arg-type]
    # paramiko cannot read PKCS#8, so it is given the same key in OpenSSH's format.
    private = serialization.load_pem_private_key(content, passphrase)
    kind = next((kind for loaded, kind in _KEY_KINDS if isinstance(private, loaded)), None)
    if kind is None:
        raise paramiko.SSHException("it is not an RSA, ECDSA or Ed25519 key")
    converted = private.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    key = kind.from_private_key(io.StringIO(converted.decode()))
    if (certificate := Path(f"{file}-cert.pub")).exists():
        key.load_certificate(str(certificate))
    return key


class _Agent(AgentSSH):
    """The agent of the command that asked, which need not be the one that the pool was started with."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connect(connection)  # type: ignore[attr-defined]


class Login:
    """paramiko's `auth_strategy`. Named keys go first, since servers allow only a few tries."""

    def __init__(self, route: Route, keyring: Keyring, agent_socket: str | None, timeout: float) -> None:
        self._route = route
        self._keyring = keyring
        self._agent_socket = agent_socket if route.identity_agent is None else route.identity_agent
        self._timeout = timeout
        self._locked: list[LockedKeyError] = []
        self._tried: list[str] = []

    def authenticate(self, transport: paramiko.Transport) -> None:
        with socket.socket(socket.AF_UNIX) as agent_connection:
            for name, key in self._candidates(self._agent_keys(agent_connection)):
                self._tried.append(name)
                with contextlib.suppress(paramiko.SSHException):
                    transport.auth_publickey(self._route.user, key)
                if transport.is_authenticated():
                    return
                if not transport.is_active():
                    break
        if self._locked:
            raise self._locked[0]
        tried = f"tried {', '.join(self._tried)}" if self._tried else "no key was found to try"
        raise paramiko.AuthenticationException(
            f"login as {self._route.user} was refused ({tried}). Check User and IdentityFile in your ssh_config"
        )

    def _agent_keys(self, connection: socket.socket) -> list[paramiko.AgentKey]:
        if not self._agent_socket:
            return []
        try:
            connection.settimeout(self._timeout)
            connection.connect(self._agent_socket)
            return list(_Agent(connection).get_keys())
        except (OSError, paramiko.SSHException):
            return []

    def _candidates(self, in_agent: list[paramiko.AgentKey]) -> Iterator[tuple[str, paramiko.PKey]]:
        for path in self._route.identity_files:
            held = [key for key in in_agent if _is_pair(path, key)]
            if held:
                in_agent = [key for key in in_agent if key not in held]
                yield from ((f"{path} from the agent", key) for key in held)
            elif Path(path).is_file():
                try:
                    yield path, self._keyring.load(path)
                except LockedKeyError as locked:
                    self._locked.append(locked)
                except Exception as error:  # paramiko has no one error for a key that it cannot read
                    self._tried.append(f"{path} (unreadable: {error})")
        if not self._route.identities_only:
            yield from ((f"the agent's {key.fingerprint}", key) for key in in_agent)


def _is_pair(path: str, key: paramiko.AgentKey) -> bool:
    """By the .pub file, or by the public half that even an encrypted OpenSSH key holds in the clear."""
    with contextlib.suppress(OSError, ValueError):
        public = Path(path if path.endswith(".pub") else path + ".pub")
        if public.exists():
            return key.get_base64() in public.read_text()
        return key.asbytes() in base64.b64decode("".join(Path(path).read_text().strip().splitlines()[1:-1]))
    return False
