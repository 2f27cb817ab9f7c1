"""Gets a run its hosts back before an automatic restart: waits for those that live, and replaces those that do not."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from podlaunch import daemons
from podlaunch.errors import LaunchError, UnreachableError
from podlaunch.progress import Event, Report, ignore
from podlaunch.providers.failures import CloudError
from podlaunch.provision import addresses, ready, spot, stacks, takedown
from podlaunch.runs.controller.maintenance import MaintenanceWait
from podlaunch.spec.cluster import Cluster
from podlaunch.ssh.remote import remotes, try_each
from podlaunch.ssh.session import ClosedError, Session
from podlaunch_payload.helper import activity

# A host that has had its notice still answers for up to two minutes.
_NOTICE_SECONDS = 300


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
