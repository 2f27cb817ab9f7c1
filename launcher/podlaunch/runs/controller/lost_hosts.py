"""Gets a run its hosts back before an automatic restart: waits for those that live, and replaces those that do not."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from podlaunch import daemons
from podlaunch.errors import InputError, LaunchError, UnreachableError
from podlaunch.progress import Event, Report, ignore
from podlaunch.providers.failures import CloudError
from podlaunch.provision import addresses, diagnosis, ready, spot, stacks, takedown
from podlaunch.runs.controller.maintenance import MaintenanceWait
from podlaunch.runs.decide import HostObservation
from podlaunch.runs.storage.base import RunStorage
from podlaunch.spec.cluster import Cluster
from podlaunch.ssh.remote import remotes, try_each
from podlaunch.ssh.session import ClosedError, Session
from podlaunch_payload.agent.protocol import Status, Upload, read_outcome
from podlaunch_payload.helper import activity

_ASK_EVERY_SECONDS = 10
# A host that has had its notice still answers for up to two minutes.
_NOTICE_SECONDS = 300


class AbsentHosts:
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


def revive(
    session: Session,
    cluster: Cluster,
    was_preempted: bool,
    is_stopped: Callable[[], bool],
    charge: Callable[[float], None],
    report: Report,
) -> None:
    """Return once every host is ready for the next attempt. Raises ClosedError if the run is stopped meanwhile.

    `charge` is given the seconds for which hosts have billed during maintenance, and may raise to end the wait.
    """
    began, patience, has_told = time.monotonic(), daemons.seconds_setting("LAUNCH_RECOVER_SECONDS", 600), False
    maintenance = MaintenanceWait(session, cluster, charge, report)
    while not is_stopped():
        if maintenance.goes_on():
            began, patience = time.monotonic(), max(patience, ready.patience())  # the hosts boot afterwards
            maintenance.pause(is_stopped)
            continue
        waited = time.monotonic() - began
        is_doomed = was_preempted and waited < min(_NOTICE_SECONDS, patience)
        silent = _silent_hosts(session, cluster)
        if not silent and not is_doomed and not (silent := _unprepared_hosts(session, cluster)):
            return
        if loss := spot.loss(cluster) or _half_replaced(cluster):
            _replace(session, cluster, loss, is_stopped, report)
            return
        if waited > patience and not spot.can_ask(cluster):  # it is this machine that is cut off
            began = time.monotonic()
        elif waited > patience:
            raise UnreachableError("\n".join([f"The hosts did not come back within {patience:g} s.", *silent]))
        if not has_told:
            report(
                Event("phase", "Waiting for the hosts to answer" if silent else "Waiting for the preempted hosts to go")
            )
            has_told = True
        if silent and (known := stacks.known_of(cluster)):
            addresses.relearn(known)
        time.sleep(2 if stacks.known_of(cluster) else 0.2)
    raise ClosedError


def _silent_hosts(session: Session, cluster: Cluster) -> list[str]:
    answers = try_each(remotes(session, stacks.wake(cluster)), lambda remote: remote.call(activity.ping))
    return [str(answer) for answer in answers if isinstance(answer, LaunchError)]


def _unprepared_hosts(session: Session, cluster: Cluster) -> list[str]:
    """Say which hosts are still being prepared. One that has rebooted answers before its scratch disk is mounted."""
    known = stacks.known_of(cluster)
    if known and known.cluster:
        try:
            ready.wait(session, known, ignore, 0)
        except (UnreachableError, CloudError) as error:
            return [str(error)]
    return []


def _half_replaced(cluster: Cluster) -> str:
    """An earlier controller died in the middle of it."""
    known = stacks.known_of(cluster)
    return "the stack is only partly up" if known and known.has_resources and not known.cluster else ""


def _replace(session: Session, cluster: Cluster, loss: str, is_stopped: Callable[[], bool], report: Report) -> None:
    if not spot.is_spot(cluster):
        raise UnreachableError(f"The provider says that {loss}. `launch up --stack {cluster.stack}` replaces it.")
    report(Event("phase", f"Making new hosts, since {loss}"))
    known = stacks.known_of(cluster)
    assert known
    had_survivors = spot.has_survivors(known)
    try:
        with _interrupted_when(is_stopped):
            spot.replace(session, cluster, report)
    except KeyboardInterrupt:
        if not had_survivors:  # a request left in the queue would start to bill when nobody expects it
            takedown.take_down(known.workspace, report)
        raise ClosedError from None


@contextlib.contextmanager
def _interrupted_when(is_stopped: Callable[[], bool]) -> Iterator[None]:
    """As by Ctrl-C, which is how Pulumi is ended without leaving its state locked."""
    done, main = threading.Event(), threading.get_ident()

    def watch() -> None:
        while not done.wait(0.2):
            if is_stopped():
                signal.pthread_kill(main, signal.SIGINT)
                return

    signal.signal(signal.SIGINT, signal.default_int_handler)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
