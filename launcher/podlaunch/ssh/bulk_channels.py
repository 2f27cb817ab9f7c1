"""Opens more channels to a helper, for large data. Where forwarding is forbidden, the one channel does."""

import contextlib
import queue
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import paramiko

from podlaunch.ssh.session import request_for
from podlaunch_payload.helper.bulk_channels import accept_lanes
from podlaunch_payload.helper.frames import Frame, Kind

_LANES = 12

Reply = Callable[[Frame], None]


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
