"""Checks the network between hosts: whether they can connect, and how long an all-reduce around a ring takes."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from typing import TypedDict

from podlaunch_payload.helper import facts
from podlaunch_payload.helper.frames import Stream

_TIMEOUT_SECONDS = 20
_LISTEN_SECONDS = 120
_VALUE_BYTES = 4
_listeners: dict[str, socket.socket] = {}


class RingTimes(TypedDict):
    link_seconds: float
    seconds: float
    is_right: bool  # whether the all-reduce gave the right sums


def listen(stream: Stream, token: str, address: str, candidates: list[int]) -> int:
    """Listen on the first free port of `candidates`, and return it. `token` names the listener in later calls."""
    (port,) = facts.free_ports(stream, address, candidates, 1)
    family = socket.getaddrinfo(address, None)[0][0]
    _listeners[token] = socket.create_server((address, port), family=family, backlog=1024)
    # In case the launcher goes away before it calls `stop_listening`.
    timer = threading.Timer(_LISTEN_SECONDS, stop_listening, (stream, token))
    timer.daemon = True
    timer.start()
    return port


def stop_listening(_: Stream, token: str) -> None:
    listener = _listeners.pop(token, None)
    if listener:
        listener.close()


def try_connect(_: Stream, address: str, port: int, seconds: float) -> str:
    """Return why a TCP connection cannot be opened, or an empty string if it can."""
    try:
        socket.create_connection((address, port), seconds).close()
    except OSError as error:
        return error.strerror or str(error)
    return ""


def time_ring(
    _: Stream, token: str, next_token: str, address: str, port: int, rank: int, count: int, size: int
) -> RingTimes:
    """Time `size` bytes to the next host, and then an all-reduce of as many bytes, whose sums are checked."""
    with socket.create_connection((address, port), _TIMEOUT_SECONDS) as onward:
        onward.sendall(next_token.encode())
        with _accept(token) as backward:
            for link in (onward, backward):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link_seconds = min(_time_link(onward, backward, size) for _try in range(3))
            began = time.perf_counter()
            is_right = _all_reduce(onward, backward, rank, count, max(1, size // count // _VALUE_BYTES))
    return {"link_seconds": link_seconds, "seconds": time.perf_counter() - began, "is_right": is_right}


def _accept(token: str) -> socket.socket:
    """Return the connection that starts with `token`. Those that `try_connect` left in the queue are dropped."""
    listener = _listeners[token]
    listener.settimeout(_TIMEOUT_SECONDS)
    while True:
        connection = listener.accept()[0]
        connection.settimeout(_TIMEOUT_SECONDS)
        with contextlib.suppress(OSError):
            if _receive(connection, len(token)) == token.encode():
                return connection
        connection.close()


def _receive(link: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        received = link.recv_into(rest)
        if not received:
            raise ConnectionError("its neighbour hung up")
        rest = rest[received:]
    return data


def _time_link(onward: socket.socket, backward: socket.socket, size: int) -> float:
    """Return the seconds that `size` bytes take to reach the next host.

    The clock starts once that host is reading, so that a slow link further along the ring does not count.
    """

    def receive_block() -> None:
        with contextlib.suppress(OSError):  # the neighbour's own call reports the failure
            backward.sendall(b"?")
            _receive(backward, size)
            backward.sendall(b"!")

    receiver = threading.Thread(target=receive_block, daemon=True)
    receiver.start()
    _receive(onward, 1)
    began = time.perf_counter()
    onward.sendall(bytes(size))
    _receive(onward, 1)
    seconds = time.perf_counter() - began
    receiver.join()
    return seconds


def _all_reduce(onward: socket.socket, backward: socket.socket, rank: int, count: int, values: int) -> bool:
    """Run a ring all-reduce, and return whether its sums are right.

    A chunk's values are added as one long integer. Each value is wide enough that no sum carries into the next.
    """

    def filled(value: int) -> bytes:
        return value.to_bytes(_VALUE_BYTES, "big") * values

    def send(chunk: bytes) -> None:
        with contextlib.suppress(OSError):
            onward.sendall(chunk)

    chunks = [filled(rank + 1)] * count
    for step in range(2 * (count - 1)):
        sending = threading.Thread(target=send, args=(chunks[(rank - step) % count],), daemon=True)
        sending.start()
        index, received = (rank - step - 1) % count, bytes(_receive(backward, values * _VALUE_BYTES))
        if step < count - 1:
            total = int.from_bytes(chunks[index], "big") + int.from_bytes(received, "big")
            received = total.to_bytes(values * _VALUE_BYTES, "big")
        chunks[index] = received
        sending.join()
    return chunks == [filled(count * (count + 1) // 2)] * count
