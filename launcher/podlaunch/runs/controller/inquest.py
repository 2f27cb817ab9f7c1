"""Finds out what became of hosts that do not answer: by the outcomes that they stored, and by the provider."""

import contextlib
import threading
import time

from podlaunch.errors import InputError, LaunchError
from podlaunch.provision import addresses, diagnosis, spot, stacks
from podlaunch.runs.decide import HostObservation
from podlaunch.runs.storage.base import RunStorage
from podlaunch.spec.cluster import Cluster
from podlaunch_payload.agent.protocol import Status, Upload, read_outcome

_ASK_EVERY_SECONDS = 10


class Inquest:
    def __init__(self, storage: RunStorage, attempt: int, cluster: Cluster) -> None:
        self._storage, self._attempt, self._cluster = storage, attempt, cluster
        self._found: tuple[str, dict[int, Status]] = ("", {})
        self._was_in_maintenance = False
        self._asking: threading.Thread | None = None
        self._next_at = 0.0

    def review(self, sights: list[HostObservation], wait: bool = False) -> list[HostObservation]:
        """In the background unless `wait`, so that a slow provider holds up no news of the hosts."""
        is_due = time.monotonic() > self._next_at and not (self._asking and self._asking.is_alive())
        # New hosts may have taken the place of those that finished.
        absent = [sight.worker for sight in sights if sight.unreachable or sight.is_wiped]
        if is_due and set(absent) - self._found[1].keys():
            self._next_at = time.monotonic() + _ASK_EVERY_SECONDS
            self._asking = threading.Thread(target=self._ask, args=(len(sights),), daemon=True)
            self._asking.start()
        if self._asking and (wait or any(sight.is_wiped for sight in sights)):
            self._asking.join()
        return [self._explained(sight) if sight.worker in absent else sight for sight in sights]

    def _explained(self, sight: HostObservation) -> HostObservation:
        loss, outcomes = self._found
        if sight.worker in outcomes:
            return HostObservation(
                sight.worker, outcomes[sight.worker], upload=Upload("done", True), is_from_store=True
            )
        if loss and sight.unreachable:
            return HostObservation(sight.worker, loss=loss)
        if self._was_in_maintenance:
            return HostObservation(sight.worker, loss="the TPU is in maintenance", is_in_maintenance=True)
        return sight

    def _ask(self, workers: int) -> None:
        """The store comes second, so that no host can finish and end itself between the two."""
        loss = self._found[0] or spot.loss(self._cluster)
        is_in_maintenance = False
        if not loss and (known := stacks.known_of(self._cluster)):
            is_in_maintenance = diagnosis.node_in_maintenance(known) is not None
            if not is_in_maintenance:  # it may be over, and have left the workers at other addresses
                addresses.relearn(known)
        with contextlib.suppress(LaunchError, InputError, OSError):  # asked again while a host is absent
            read = {worker: read_outcome(self._storage.store, self._attempt, worker) for worker in range(workers)}
            self._found = loss, self._found[1] | {worker: status for worker, status in read.items() if status}
            self._was_in_maintenance |= is_in_maintenance
