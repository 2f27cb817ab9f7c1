"""Logs in with keys and certificates, from the SSH agent or from files with or without a passphrase."""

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
from paramiko.pkey import PublicBlob

from podlaunch.spec.cluster import Route
from podlaunch.ssh import certificates
from podlaunch.ssh.certificates import Certificate

_KEY_KINDS: tuple[tuple[type, type[paramiko.PKey]], ...] = (
    (rsa.RSAPrivateKey, paramiko.RSAKey),
    (ec.EllipticCurvePrivateKey, paramiko.ECDSAKey),
    (ed25519.Ed25519PrivateKey, paramiko.Ed25519Key),
)


class LockedKeyError(paramiko.AuthenticationException):
    """A key file needs its passphrase."""

    def __init__(self, path: str) -> None:
        super().__init__(f"the key {path} needs its passphrase. Run this in a terminal, or `ssh-add {path}` first")
        self.path = path


class Keyring:
    """Loads key files. Unlocked keys stay in the pool's memory until it exits."""

    def __init__(self) -> None:
        self._unlocked: dict[str, paramiko.PKey] = {}

    def unlock(self, path: str, passphrase: str) -> bool:
        """Decrypt a key and keep it. Return False if the passphrase is wrong."""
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
    """Read a private key in OpenSSH, PEM or PKCS#8 format. Raise TypeError if it needs a passphrase."""
    content = Path(path).expanduser().read_bytes()
    is_openssh = b"BEGIN OPENSSH PRIVATE KEY" in content
    load = serialization.load_ssh_private_key if is_openssh else serialization.load_pem_private_key
    private = load(content, passphrase)
    kind = next((kind for loaded, kind in _KEY_KINDS if isinstance(private, loaded)), None)
    if kind is None:
        raise paramiko.SSHException("it is not an RSA, ECDSA or Ed25519 key")
    # paramiko cannot read PKCS#8, and fails on a key that has a damaged certificate beside it, so it gets a plain copy.
    is_ed25519 = kind is paramiko.Ed25519Key
    form = serialization.PrivateFormat.OpenSSH if is_ed25519 else serialization.PrivateFormat.TraditionalOpenSSL
    converted = private.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())
    return kind.from_private_key(io.StringIO(converted.decode()))


class _Agent(AgentSSH):
    """The agent of the command that asked, which need not be the one that the pool was started with."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connect(connection)  # type: ignore[attr-defined]


class _Offer(paramiko.PKey):
    """A public key or a certificate to show to the server, with the private key that signs for it."""

    def __init__(self, label: str, blob: bytes, signer: paramiko.PKey) -> None:
        self.label = label
        self.public_blob = PublicBlob(certificates.type_of(blob), blob)
        self._signer = signer

    def sign_ssh_data(self, data: bytes, algorithm: str | None = None) -> paramiko.Message:
        return self._signer.sign_ssh_data(data, algorithm)


class Login:
    """paramiko's `auth_strategy`. Named keys go first, since servers allow only a few tries."""

    def __init__(self, route: Route, keyring: Keyring, agent_socket: str | None, timeout: float) -> None:
        self._route = route
        self._keyring = keyring
        self._agent_socket = agent_socket if route.identity_agent is None else route.identity_agent
        self._timeout = timeout
        self._locked: list[LockedKeyError] = []
        self._tried: list[str] = []
        self._problems: list[str] = []  # what is known to be wrong, as opposed to a key that was merely refused

    def authenticate(self, transport: paramiko.Transport) -> None:
        """Offer keys until the server accepts one, or raise an error that says what was tried and why it failed."""
        with socket.socket(socket.AF_UNIX) as agent_connection:
            for offer in self._offers(self._agent_keys(agent_connection)):
                self._tried.append(offer.label)
                with contextlib.suppress(paramiko.SSHException):
                    self._try(transport, offer)
                if transport.is_authenticated():
                    return
                if not transport.is_active():
                    break
            else:
                self._note_other_methods(transport)
        if self._locked:
            raise self._locked[0]
        tried = f"tried {', '.join(self._tried)}" if self._tried else "no key was found to try"
        advice = ". ".join(dict.fromkeys(self._problems)) or "Check User and IdentityFile in your ssh_config"
        raise paramiko.AuthenticationException(f"login as {self._route.user} was refused ({tried}). {advice}")

    def _try(self, transport: paramiko.Transport, offer: _Offer) -> None:
        if methods := transport.auth_publickey(self._route.user, offer):
            self._problems.append(
                f"The host accepted {offer.label} and then asked for {' or '.join(methods)}. podlaunch logs in with "
                "keys and certificates only, so ask for an account that needs no more"
            )

    def _note_other_methods(self, transport: paramiko.Transport) -> None:
        """Ask the server which login methods it allows, in case it does not take keys."""
        if self._problems:
            return
        try:
            transport.auth_none(self._route.user)
        except paramiko.BadAuthenticationType as refusal:
            if "publickey" not in refusal.allowed_types:
                self._problems.append(
                    f"The host takes only {' or '.join(refusal.allowed_types)}, and podlaunch logs in with keys and "
                    "certificates only. Turn on PubkeyAuthentication in its sshd_config"
                )
            elif "gssapi-with-mic" in refusal.allowed_types:
                self._tried.append("but not Kerberos: podlaunch does not use GSSAPIAuthentication")
        except paramiko.SSHException:
            pass

    def _agent_keys(self, connection: socket.socket) -> list[paramiko.AgentKey]:
        if not self._agent_socket:
            return []
        try:
            connection.settimeout(self._timeout)
            connection.connect(self._agent_socket)
            keys = list(_Agent(connection).get_keys())
        except (OSError, paramiko.SSHException):
            if self._route.identity_agent:
                self._problems.append(f"No agent answers at the IdentityAgent {self._agent_socket}. Start it")
            return []
        for key in keys:
            # paramiko would ask the agent to sign with a certificate's bare key, which the agent need not hold.
            if key.name.endswith(certificates.TYPE_SUFFIX):
                key.inner_key = None  # type: ignore[attr-defined]
        return keys

    def _offers(self, in_agent: list[paramiko.AgentKey]) -> Iterator[_Offer]:
        """Yield each key's certificates and then the key itself, as ssh does. Nothing is offered twice."""
        by_name = self._certificates(in_agent)
        unpaired, offered = dict(by_name), set()
        for label, public, signer, is_named in self._keys(in_agent):
            matching = {name: certificate for name, certificate in by_name.items() if certificate.key == public}
            may_offer = is_named or not self._route.identities_only
            if not may_offer and not matching.keys() & set(self._route.certificate_files):
                continue
            for name, certificate in matching.items():
                unpaired.pop(name, None)
                if certificate.blob not in offered:
                    offered.add(certificate.blob)
                    # It is offered anyway: the server may map principals to users, or have another clock.
                    if problem := certificate.problem_for_user(self._route.user):
                        self._problems.append(f"The certificate {name} may be the cause: {problem}. Get a new one")
                    yield _Offer(f"the certificate {name}", certificate.blob, signer)
            if may_offer and signer.asbytes() not in offered:
                offered.add(signer.asbytes())
                yield _Offer(label, signer.asbytes(), signer)
        self._problems += [
            f"No private key was found for the CertificateFile {name}. Name it with IdentityFile, or `ssh-add` it"
            for name in unpaired
            if name in self._route.certificate_files
        ]

    def _certificates(self, in_agent: list[paramiko.AgentKey]) -> dict[str, Certificate]:
        """Return the certificates by their names in messages.

        They are read at every login, since they are often renewed.
        """
        by_name: dict[str, Certificate] = {}
        beside_keys = [f"{_private_path(path)}-cert.pub" for path in self._route.identity_files]
        for path in (*self._route.certificate_files, *beside_keys):
            if certificate := certificates.parse(_read_public(path)):
                by_name[path] = certificate
            elif path in self._route.certificate_files:
                fault = "is not an OpenSSH certificate" if Path(path).exists() else "does not exist"
                self._problems.append(f"The CertificateFile {path} {fault}. Get a new one")
        for number, key in enumerate(in_agent, 1):
            if certificate := certificates.parse(key.blob):
                by_name[f"number {number} in the agent"] = certificate
        return by_name

    def _keys(self, in_agent: list[paramiko.AgentKey]) -> Iterator[tuple[str, bytes, paramiko.PKey, bool]]:
        """Yield each key's label, its public half, its signer, and whether an IdentityFile names it."""
        agent_keys = [(_public_half(key.blob), key) for key in in_agent]
        for path in self._route.identity_files:
            held = [(public, key) for public, key in agent_keys if _is_pair(path, public)]
            yield from ((f"{path} from the agent", public, key, True) for public, key in held)
            if all(public != key.blob for public, key in held) and (key_in_file := self._load(_private_path(path))):
                yield path, key_in_file.asbytes(), key_in_file, True
        yield from ((f"the agent's {key.fingerprint}", public, key, False) for public, key in agent_keys)

    def _load(self, path: str) -> paramiko.PKey | None:
        if not Path(path).is_file():
            return None
        try:
            return self._keyring.load(path)
        except LockedKeyError as locked:
            self._locked.append(locked)
        except Exception as error:  # paramiko has no single error class for a key that it cannot read
            if _read_public(f"{path}.pub")[4:].startswith(b"sk-"):
                self._problems.append(f"{path} is on a security key, which needs an agent. Run `ssh-add {path}`")
            else:
                self._tried.append(f"{path} (unreadable: {error})")
        return None


def _private_path(identity_file: str) -> str:
    """Return the path of the private key. IdentityFile may also name a key's public half or its certificate."""
    return identity_file.removesuffix("-cert.pub").removesuffix(".pub")


def _read_public(path: str) -> bytes:
    """Return the key or certificate in a .pub file, in the wire format, or nothing if it cannot be read."""
    try:
        return base64.b64decode(Path(path).read_text().split()[1])
    except (OSError, ValueError, IndexError):
        return b""


def _public_half(blob: bytes) -> bytes:
    certificate = certificates.parse(blob)
    return certificate.key if certificate else blob


def _is_pair(path: str, public: bytes) -> bool:
    """Return whether the key file at `path` belongs to a public key.

    This compares the .pub file, or else the public half that even an encrypted OpenSSH key holds in the clear.
    """
    if in_file := _read_public(path if path.endswith(".pub") else f"{path}.pub"):
        return public == _public_half(in_file)
    with contextlib.suppress(OSError, ValueError):
        return public in base64.b64decode("".join(Path(path).read_text().strip().splitlines()[1:-1]))
    return False
