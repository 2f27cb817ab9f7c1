"""Reads OpenSSH certificates of users and hosts, and explains why one would be rejected."""

import base64
import datetime
import fnmatch
import time
from dataclasses import dataclass

import paramiko
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

TYPE_SUFFIX = "-cert-v01@openssh.com"


@dataclass(frozen=True)
class Certificate:
    """A parsed certificate. `blob`, `key` and `authority` are in SSH's wire format."""

    blob: bytes
    parsed: serialization.SSHCertificate

    @property
    def key(self) -> bytes:
        return _wire_format(self.parsed.public_key())

    @property
    def authority(self) -> bytes:
        return _wire_format(self.parsed.signature_key())

    def problem_for_user(self, user: str) -> str | None:
        """Return why this certificate would not log `user` in, or None if no reason is known."""
        if self.parsed.type is not serialization.SSHCertificateType.USER:
            return "it is a host's certificate"
        return self._time_problem() or (None if user in self._principals else self._principal_problem(user))

    def problem_for_host(self, host: str) -> str | None:
        """Return why this certificate does not identify `host`, or None if it does."""
        if self.parsed.type is not serialization.SSHCertificateType.HOST:
            return "it is a user's certificate"
        try:
            self.parsed.verify_cert_signature()
        except (InvalidSignature, UnsupportedAlgorithm, ValueError):
            return "its signature is not valid"
        is_named = any(fnmatch.fnmatchcase(host.lower(), principal) for principal in self._principals)
        return self._time_problem() or (None if is_named else self._principal_problem(host))

    @property
    def _principals(self) -> list[str]:
        return [principal.decode(errors="replace") for principal in self.parsed.valid_principals]

    def _principal_problem(self, name: str) -> str | None:
        """Explain that the certificate is not for `name`, or return None if it lists no one and so is for anyone."""
        return f"it is for {', '.join(self._principals)}, and not for {name}" if self._principals else None

    def _time_problem(self) -> str | None:
        if time.time() >= self.parsed.valid_before:
            return f"it expired at {_date(self.parsed.valid_before)}"
        if time.time() < self.parsed.valid_after:
            return "it is not valid yet"
        return None


def parse(blob: bytes) -> Certificate | None:
    """Read a certificate in the wire format. Return None for anything else, such as a plain key."""
    try:
        parsed = serialization.load_ssh_public_identity(f"{type_of(blob)} ".encode() + base64.b64encode(blob))
    except (ValueError, UnsupportedAlgorithm):
        return None
    return Certificate(blob, parsed) if isinstance(parsed, serialization.SSHCertificate) else None


def type_of(blob: bytes) -> str:
    """Return the name that a key or a certificate in the wire format starts with, such as `ssh-ed25519`."""
    return paramiko.Message(blob).get_text()


def _wire_format(key: serialization.SSHCertPublicKeyTypes) -> bytes:
    line = key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    return base64.b64decode(line.split()[1])


def _date(seconds: int) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%d %H:%M} UTC"
