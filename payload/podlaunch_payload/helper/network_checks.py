"""Connections between hosts: whether they can be made, and a timed all-reduce around a ring of them."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from typing import TypedDict

from podlaunch_payload.helper import facts
from podlaunch_payload.helper.frames import Stream

_PATIENCE_SECONDS = 20
_FORGOTTEN_SECONDS = 120
_LANE_BYTES = 4
_listeners: dict[str, socket.socket] = {}


class RingTimes(TypedDict):
    link_seconds: float
    seconds: float
    is_right: bool  # whether the all-reduce gave the right sums


def listen(stream: Stream, token: str, address: str, candidates: list[int]) -> int:
    (port,) = facts.free_ports(stream, address, candidates, 1)
    family = socket.getaddrinfo(address, None)[0][0]
    _listeners[token] = socket.create_server((address, port), family=family, backlog=1024)
    forget = threading.Timer(_FORGOTTEN_SECONDS, stop_listening, (stream, token))
    forget.daemon = True
    forget.start()
    return port


def stop_listening(_: Stream, token: str) -> None:
    listener = _listeners.pop(token, None)
    if listener:
        listener.close()


def try_connect(_: Stream, address: str, port: int, seconds: float) -> str:
    """What went wrong, if anything."""
    try:
        socket.create_connection((address, port), seconds).close()
    except OSError as error:
        return error.strerror or str(error)
    return ""


def time_ring(
    _: Stream, token: str, next_token: str, address: str, port: int, place: int, count: int, size: int
) -> RingTimes:
    """Times `size` bytes to the next host, and then an all-reduce of as many, whose sums are checked."""
    with socket.create_connection((address, port), _PATIENCE_SECONDS) as onward:
        onward.sendall(next_token.encode())
        with _accept(token) as backward:
            for link in (onward, backward):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link_seconds = min(_time_link(onward, backward, size) for _try in range(3))
            began = time.perf_counter()
            is_right = _all_reduce(onward, backward, place, count, max(1, size // count // _LANE_BYTES))
    return {"link_seconds": link_seconds, "seconds": time.perf_counter() - began, "is_right": is_right}


def _accept(token: str) -> socket.socket:
    """Earlier knocks are still in the queue, and say nothing."""
    listener = _listeners[token]
    listener.settimeout(_PATIENCE_SECONDS)
    while True:
        caller = listener.accept()[0]
        caller.settimeout(_PATIENCE_SECONDS)
        with contextlib.suppress(OSError):
            if _receive(caller, len(token)) == token.encode():
                return caller
        caller.close()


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
    """The clock starts once the next host is listening, so that a slow link further on does not count."""

    def take() -> None:
        with contextlib.suppress(OSError):  # the neighbour's own call says so
            backward.sendall(b"?")
            _receive(backward, size)
            backward.sendall(b"!")

    taking = threading.Thread(target=take, daemon=True)
    taking.start()
    _receive(onward, 1)
    began = time.perf_counter()
    onward.sendall(bytes(size))
    _receive(onward, 1)
    seconds = time.perf_counter() - began
    taking.join()
    return seconds


def _all_reduce(onward: socket.socket, backward: socket.socket, place: int, count: int, lanes: int) -> bool:
    """A chunk is added as one long number, whose lanes are too wide to carry."""

    def filled(value: int) -> bytes:
        return value.to_bytes(_LANE_BYTES, "big") * lanes

    def send(chunk: bytes) -> None:
        with contextlib.suppress(OSError):
            onward.sendall(chunk)

    chunks = [filled(place + 1)] * count
    for turn in range(2 * (count - 1)):
        sending = threading.Thread(target=send, args=(chunks[(place - turn) % count],), daemon=True)
        sending.start()
        index, received = (place - turn - 1) % count, bytes(_receive(backward, lanes * _LANE_BYTES))
        if turn < count - 1:
            total = int.from_bytes(chunks[index], "big") + int.from_bytes(received, "big")
            received = total.to_bytes(lanes * _LANE_BYTES, "big")
        chunks[index] = received
        sending.join()
    return chunks == [filled(count * (count + 1) // 2)] * count
