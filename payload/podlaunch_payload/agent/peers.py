"""Heartbeats between the agents of an attempt, so that they stop together without the laptop."""

import contextlib
import hmac
import json
import socket
import threading
import time
from dataclasses import dataclass

from podlaunch_payload.agent.protocol import Outcome, Peer

BEAT_SECONDS = 0.5
_SIGNATURE_BYTES = 32


@dataclass(frozen=True)
class PeerHeartbeat:
    at: float
    outcome: Outcome | None
    last_progress: float
    vote: int | None
    has_saved: bool
    ended_at: float  # on this host's monotonic clock. It means nothing without `outcome`.


class Peers:
    """Datagrams are signed with the attempt's token, so an agent of another attempt counts as silent."""

    def __init__(self, worker: int, everyone: list[Peer], token: str) -> None:
        self.last_progress = time.monotonic()
        self.count = len(everyone)
        self.has_saved = False
        self._vote: int | None = None
        self._worker = worker
        self._token = token.encode()
        self._outcome: Outcome | None = None
        self._ended_at = 0.0
        self._heard: dict[int, PeerHeartbeat] = {}
        self._others = {number: peer for number, peer in enumerate(everyone) if number != worker}
        if self._others:
            own = everyone[worker]
            self._socket = socket.socket(socket.getaddrinfo(own.address, None)[0][0], socket.SOCK_DGRAM)
            self._socket.bind((own.address, own.port))
            threading.Thread(target=self._listen, daemon=True).start()
            threading.Thread(target=self._keep_beating, daemon=True).start()

    def announce(self, outcome: Outcome, seconds_ago: float = 0) -> None:
        self._ended_at = time.monotonic() - seconds_ago
        self._outcome = outcome
        self.beat()

    def vote(self, step: int) -> None:
        """Asks for a last save, or answers that, with the highest step that this host's ranks have reached."""
        self._vote = step
        self.beat()

    def votes(self) -> list[int]:
        everyones = [self._vote, *(heard.vote for heard in self._heard.copy().values())]
        return [vote for vote in everyones if vote is not None]

    def tell_saved(self) -> None:
        self.has_saved = True
        self.beat()

    def all_have_saved(self) -> bool:
        return self.has_saved and all(heard.has_saved or heard.outcome for heard in self._heard.copy().values())

    def beat(self) -> None:
        # Times travel as ages, since no two hosts' clocks agree.
        outcome, now = self._outcome, time.monotonic()
        news = [self._worker, outcome, now - self.last_progress, self._vote, self.has_saved, now - self._ended_at]
        body = json.dumps(news).encode()
        for peer in self._others.values():
            with contextlib.suppress(OSError):
                self._socket.sendto(self._sign(body) + body, (peer.address, peer.port))

    def unheard(self) -> list[int]:
        return [number for number in self._others if number not in self._heard]

    def given_up(self) -> dict[int, Outcome]:
        """The peers that failed or were stopped."""
        return {
            number: heard.outcome
            for number, heard in self._heard.copy().items()
            if heard.outcome and heard.outcome != "succeeded"
        }

    def seconds_since_given_up(self) -> float:
        """Return how long ago the first peer failed or was stopped, or 0 if none has."""
        now = time.monotonic()
        return max((now - self._heard[worker].ended_at for worker in self.given_up()), default=0)

    def working(self) -> dict[int, float]:
        """For each peer whose job has not ended, the seconds since it was heard."""
        now = time.monotonic()
        return {number: now - heard.at for number, heard in self._heard.copy().items() if not heard.outcome}

    def quiet_seconds(self) -> float:
        """How long no host has made progress. Often only one rank prints."""
        everyone = [self.last_progress, *(heard.last_progress for heard in self._heard.copy().values())]
        return time.monotonic() - max(everyone)

    def _sign(self, body: bytes) -> bytes:
        return hmac.digest(self._token, body, "sha256")

    def _keep_beating(self) -> None:
        while True:
            self.beat()
            time.sleep(BEAT_SECONDS)

    def _listen(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                datagram = self._socket.recv(1024)
                signature, body = datagram[:_SIGNATURE_BYTES], datagram[_SIGNATURE_BYTES:]
                if hmac.compare_digest(signature, self._sign(body)):
                    self._hear(*json.loads(body))

    def _hear(
        self, worker: int, outcome: Outcome | None, quiet_seconds: float, vote: int | None, saved: bool, age: float = 0
    ) -> None:
        before, now = self._heard.get(worker), time.monotonic()
        ended_at = before.ended_at if before and before.outcome else now - age
        # Datagrams can overtake each other, and nothing that was said is taken back.
        if before:
            outcome, saved = outcome or before.outcome, saved or before.has_saved
            vote = before.vote if vote is None else vote
        self._heard[worker] = PeerHeartbeat(now, outcome, now - quiet_seconds, vote, saved, ended_at)
        if before is None and not self.unheard():
            self.beat()
