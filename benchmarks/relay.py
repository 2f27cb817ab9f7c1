"""`python -m benchmarks.relay SECONDS ADDRESS:PORT:TARGET_PORT...`: forwards TCP with that round-trip time."""

import contextlib
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable

_BLOCK = 1 << 20


def _spawn(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _forward(source: socket.socket, target: socket.socket, delay: float) -> None:
    in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        with contextlib.suppress(OSError):
            while (sent := in_flight.get())[1]:
                if (wait := sent[0] - time.monotonic()) > 0:
                    time.sleep(wait)
                target.sendall(sent[1])
            target.shutdown(socket.SHUT_WR)

    _spawn(deliver)
    with contextlib.suppress(OSError):
        while block := source.recv(_BLOCK):
            in_flight.put((time.monotonic() + delay, block))
    in_flight.put((0, b""))


def _serve(listener: socket.socket, target: tuple[str, int], delay: float) -> None:
    while True:
        near, far = listener.accept()[0], socket.create_connection(target)
        for end, other in ((near, far), (far, near)):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _spawn(_forward, end, other, delay)


if __name__ == "__main__":
    for _address, _port, _target in (route.split(":") for route in sys.argv[2:]):
        _spawn(_serve, socket.create_server((_address, int(_port))), (_address, int(_target)), float(sys.argv[1]) / 2)
    print("ready", flush=True)
    sys.stdin.read()
