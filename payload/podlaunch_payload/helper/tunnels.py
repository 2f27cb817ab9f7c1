"""Connects a call to a port on this host's loopback, so that forwarding works even where sshd forbids it."""

from __future__ import annotations

import contextlib
import socket
import threading

from podlaunch_payload.helper.frames import CHUNK, Frame, Kind, Stream


def tunnel(stream: Stream, port: int) -> None:
    with socket.create_connection(("localhost", port), 10) as server:
        server.settimeout(None)
        threading.Thread(target=_feed, args=(stream, server), daemon=True).start()
        with contextlib.suppress(ConnectionError):
            while True:
                data = server.recv(CHUNK)
                if not data or not stream.send(data):
                    break
        stream.deliver(Frame(Kind.CANCEL, stream.call))


def _feed(stream: Stream, server: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            frame = stream.receive()
            if frame.kind == Kind.DATA:
                server.sendall(frame.body)
            elif frame.kind == Kind.END_OF_DATA:
                server.shutdown(socket.SHUT_WR)
            else:
                server.shutdown(socket.SHUT_RDWR)
                return
