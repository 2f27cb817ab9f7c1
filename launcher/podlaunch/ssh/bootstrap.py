"""Starts the helper over an SSH connection, whatever the login shell is and whatever its start-up files do."""

import base64
import functools
import json
import time
import zlib

import paramiko

from podlaunch import paths
from podlaunch.ssh.transport import Packets
from podlaunch_payload.helper import stage0

_NO_PYTHON = b"podlaunch-found-no-python"
_WINDOW_BYTES = 64 * 1024 * 1024
_RESEND_SECONDS = 1.0
_PYTHONS = "python3 /usr/bin/python3 /usr/local/bin/python3 python3.13 python3.12 python3.11 python3.9 python"


@functools.cache
def _command() -> str:
    """Return the shell command that finds Python 3.8 or later and runs `stage0` with it.

    The script is one single-quoted word with no backslash, newline or `!`, so sh, csh and fish all read it alike.
    """
    program = base64.b64encode(zlib.compress((paths.payload() / "helper/stage0.py").read_bytes())).decode()
    is_new_enough = '"$p" -ISc "import sys;sys.exit(sys.hexversion<0x3080000)" </dev/null 2>/dev/null'
    start = f'exec "$p" -ISc "import base64,sys,zlib;exec(zlib.decompress(base64.b64decode(sys.argv[1])))" {program}'
    # In two pieces, so that a shell which traces its commands does not print the word itself.
    report_failure = f"printf %s%s {_NO_PYTHON[:9].decode()} {_NO_PYTHON[9:].decode()}"
    return f"exec /bin/sh -c 'for p in {_PYTHONS}; do {is_new_enough} && {start}; done; {report_failure}'"


@functools.cache
def _sources() -> bytes:
    """Return the line that gives `stage0` the source of every module of the helper."""
    modules = {
        f"podlaunch_payload.helper.{path.stem}": path.read_text() for path in paths.payload().glob("helper/*.py")
    }
    # Empty, so that the helper imports nothing from outside its own package.
    modules |= {"podlaunch_payload": "", "podlaunch_payload.helper": ""}
    return b"\n" + stage0.SOURCES_FOLLOW + json.dumps(modules).encode() + b"\n"


def start_helper(transport: paramiko.Transport, timeout: float) -> paramiko.Channel:
    """Start the helper on a host, and return the channel that carries its frames."""
    channel = transport.open_session(window_size=_WINDOW_BYTES, max_packet_size=1 << 17, timeout=timeout)
    channel.in_buffer = Packets()
    channel.exec_command(_command())
    deadline = time.monotonic() + 2 * timeout
    _wait_for(channel, stage0.GREETING, deadline, resend=True)
    channel.settimeout(timeout)
    channel.sendall(_sources())
    _wait_for(channel, stage0.READY, deadline + timeout, resend=False)
    channel.settimeout(timeout)
    return channel


def drain_errors(channel: paramiko.Channel) -> bytes:
    """Read what is waiting on standard error, and return its end. Left unread, it would fill the channel's window."""
    errors = b""
    while channel.recv_stderr_ready():
        errors = (errors + channel.recv_stderr(1 << 16))[-2000:]
    return errors


def _wait_for(channel: paramiko.Channel, marker: bytes, deadline: float, resend: bool) -> None:
    """Read until the host prints `marker`. With `resend`, also keep sending the command on standard input."""
    stdout, errors, sent_at = b"", b"", time.monotonic()
    channel.settimeout(0.2)
    while time.monotonic() < deadline:
        try:
            received = channel.recv(1 << 16)
        except TimeoutError:
            received = None
        stdout = stdout[-2000:] + (received or b"")
        errors = errors[-2000:] + drain_errors(channel)
        if marker in stdout:
            return
        if _NO_PYTHON in stdout:
            raise paramiko.AuthenticationException("it has no Python 3.8 or later. Install python3 there")
        if received == b"":
            break
        if resend and time.monotonic() - sent_at > _RESEND_SECONDS:
            # A start-up file may be waiting for a line, or have swapped in a shell that reads commands here.
            channel.send(_command().encode() + b"\n")
            sent_at = time.monotonic()
    output = (stdout + errors).decode(errors="replace").strip()[-600:]
    raise paramiko.AuthenticationException(
        f"its login shell did not run our command{f' and said: {output}' if output else ''}. "
        "Check that `ssh HOST true` works"
    )
