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


def job_environment(order: HostAssignment, confidences: AgentSecrets) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    # gloo otherwise listens on whatever the host's name resolves to, which peers often cannot reach.
    if interface := interface_of(order.peers[order.worker].address):
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
    if order.ranks > 1:
        env.setdefault("OMP_NUM_THREADS", str(max(1, (psutil.cpu_count(logical=False) or 1) // order.ranks)))
    given = confidences.env | order.env
    env |= given | hostenv.variables(Path(order.path_first).parent, given, len(order.peers))
    env["PATH"] = f"{order.path_first}:{env['PATH']}"
    env[MASKED_NAMES] = " ".join(confidences.masked)
    env[processes.MARKER] = order.marker
    return env


def interface_of(address: str) -> str | None:
    wanted = ipaddress.ip_address(socket.getaddrinfo(address, None)[0][4][0])
    # Only 127.0.0.1 is listed for the loopback interface, which answers on the whole range.
    listed = "127.0.0.1" if wanted.is_loopback else str(wanted)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(found.address == listed for found in addresses):
            return interface
    return None
