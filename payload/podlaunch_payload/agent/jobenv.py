"""The variables that a job starts with."""

import ipaddress
import os
import socket
from pathlib import Path

import psutil

from podlaunch_payload.agent import hostenv, processes
from podlaunch_payload.agent.masking import MASKED_NAMES
from podlaunch_payload.agent.protocol import AgentSecrets, HostAssignment

# An account's start-up files may set these, and they would lead the job out of its pinned environment.
_NOT_INHERITED = ("PYTHON", "CONDA_", "VIRTUAL_ENV", "SSH_", "LAUNCH_")


def job_environment(assignment: HostAssignment, secrets: AgentSecrets) -> dict[str, str]:
    """Return the job's variables: the account's, then the job's own, then those that podlaunch sets."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    # gloo otherwise listens on whatever the host's name resolves to, which peers often cannot reach.
    if interface := interface_of(assignment.peers[assignment.worker].address):
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
    if assignment.ranks > 1:
        env.setdefault("OMP_NUM_THREADS", str(max(1, (psutil.cpu_count(logical=False) or 1) // assignment.ranks)))
    given = secrets.env | assignment.env
    env |= given | hostenv.variables(Path(assignment.path_first).parent, given, len(assignment.peers))
    env["PATH"] = f"{assignment.path_first}:{env['PATH']}"
    env[MASKED_NAMES] = " ".join(secrets.masked)
    env[processes.MARKER] = assignment.marker
    return env


def interface_of(address: str) -> str | None:
    """Return the name of this host's network interface that has the address, or None."""
    resolved = ipaddress.ip_address(socket.getaddrinfo(address, None)[0][4][0])
    # Only 127.0.0.1 is listed for the loopback interface, which answers on the whole range.
    listed = "127.0.0.1" if resolved.is_loopback else str(resolved)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == listed for entry in addresses):
            return interface
    return None
