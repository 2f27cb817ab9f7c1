"""An action and an attempt's folder, as the controller calls them. Each can be repeated."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent import finish, heartbeat, hostlock, processes, watchdog_note
from podlaunch_payload.agent.heartbeat import Heartbeat
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.peers import Peers
from podlaunch_payload.agent.protocol import BUSY_EXIT_CODE, AgentSecrets, Ending, HostAssignment, Status
from podlaunch_payload.agent.supervisor import Supervisor

_MODULE = "podlaunch_payload.agent"
_ANSWER_SECONDS = 10  # for an agent that was told to end its job to show that it is at work


def start(folder: AttemptFolder, order: HostAssignment) -> int:
    confidences = records.decode(AgentSecrets, sys.stdin.buffer.read(), "the agent's input")
    with hostlock.deciding(order):
        if folder.status.exists():
            return 0
        if rival := hostlock.rival(order):
            sys.stdout.buffer.write(records.encode(rival))
            return BUSY_EXIT_CODE
        hostlock.take(folder, order)
        Heartbeat(folder).beat()
        records.save(folder.status, Status())
    upload(folder, order)
    if os.fork() == 0:
        _detach(folder)
        _guard(folder, order, confidences)
    return 0


def upload(folder: AttemptFolder, order: HostAssignment) -> int:
    """Not below the agent, which ends all its descendants."""
    if order.store:
        with folder.agent_log.open("ab") as log:
            command, nothing = watchdog_note.uploader_command(folder), subprocess.DEVNULL
            subprocess.Popen(command, cwd="/", stdin=nothing, stdout=log, stderr=log, start_new_session=True)
    return 0


def stop(folder: AttemptFolder, order: HostAssignment) -> int:
    """As `end`, but the job may save first."""
    return end(folder, order, signal.SIGUSR1)


def end(folder: AttemptFolder, order: HostAssignment, word: signal.Signals = signal.SIGTERM) -> int:
    """Ask a live agent to stop, kill one that does not react, and clear up after one that is dead."""
    agents = processes.running(_MODULE, str(folder.root))
    # Before it is woken, or a frozen agent would first take its peers for silent.
    status = records.load_if_present(Status, folder.status)
    processes.signal_all([agent for agent in agents if status and agent.pid == status.pid], word)
    processes.signal_all([*agents, *processes.running(f"{_MODULE}.uploader", str(folder.root))], signal.SIGCONT)
    with hostlock.deciding(order):
        if not folder.status.exists():
            ending = Ending("stopped", "request", time.time(), "stopped before it started")
            records.save(folder.status, Status(ending=ending, ended=True))
            return 0
        if not (is_alive := hostlock.is_held_for(order)):
            hostlock.take(folder, order)
    if is_alive:
        # While the job saves, a slow disk can hold the agent up for longer than an answer is waited for.
        if word != signal.SIGTERM or _is_at_work(folder, order):
            return 0
        _kill_agent(folder, order, f"the agent did not react for {_ANSWER_SECONDS} s, and was killed with its job")
    with Heartbeat(folder).in_background():
        finish.after_agent_died(folder, order)
    return 0


def kill(folder: AttemptFolder, order: HostAssignment) -> int:
    """Kill the agent and the job at once, and leave the results for `end` to seal. Exits with 1 on survivors."""
    _kill_agent(folder, order, "the agent was killed by a forced stop")
    if survivors := processes.end_all(order.marker):
        sys.stdout.write(f"processes {survivors} survived SIGKILL.")
    return 1 if survivors else 0


def crash(_: AttemptFolder, order: HostAssignment) -> int:
    """Kills the job's processes, as a rehearsal of a failure. Exits with 1 if none was left."""
    return 0 if processes.kill_marked(order.marker) else 1


def _is_at_work(folder: AttemptFolder, order: HostAssignment) -> bool:
    """Wait for the agent to beat or to exit. False if it does neither."""
    silence, first = heartbeat.Silence(longest_gap=1), heartbeat.read(folder)
    while hostlock.is_held_for(order) and heartbeat.read(folder) == first:
        if silence.seconds(first) > _ANSWER_SECONDS:
            return False
        time.sleep(0.02)
    return True


def _kill_agent(folder: AttemptFolder, order: HostAssignment, warning: str) -> None:
    """Kill the agent's processes, and take its place."""
    agents = processes.with_file_open(processes.running(_MODULE, str(folder.root)), Path(order.live_lock))
    # What the job started with a cleared environment is known only as the agent's descendant.
    processes.signal_all(processes.descendants(agents), signal.SIGKILL)
    processes.signal_all(agents, signal.SIGKILL)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while hostlock.is_held_for(order) and time.monotonic() < deadline:
        time.sleep(0.02)
    with hostlock.deciding(order):
        hostlock.take(folder, order)
    status = records.load_if_present(Status, folder.status) or Status()
    status.ending = status.ending or Ending("stopped", "request", time.time(), "a stop was requested")
    status.warnings.append(warning)
    finish.publish(folder, status)


def _detach(folder: AttemptFolder) -> None:
    os.setsid()
    os.chdir("/")
    log = os.open(folder.agent_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)


def _guard(folder: AttemptFolder, order: HostAssignment, confidences: AgentSecrets) -> None:
    """Outlive the supervisor, so that its job ends with it even when the laptop is away."""
    processes.adopt_orphans()
    supervisor = os.fork()
    if supervisor == 0:
        try:
            Supervisor(folder, order, confidences).run()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.waitpid(supervisor, 0)
    with contextlib.suppress(OSError):
        if not records.load(Status, folder.status).ending:
            Peers(order.worker, order.peers, confidences.token).announce("failed")
    with Heartbeat(folder).in_background():
        finish.after_agent_died(folder, order)


# One for each `protocol.Action`.
ACTIONS: dict[str, Callable[[AttemptFolder, HostAssignment], int]] = {
    action.__name__: action for action in (start, stop, end, kill, crash, upload)
}

if __name__ == "__main__":
    _folder = AttemptFolder(Path(sys.argv[2]))
    _code = ACTIONS[sys.argv[1]](_folder, records.load(HostAssignment, _folder.order))
    sys.stdout.flush()
    os._exit(_code)  # the controller is waiting, and nothing is left to clear up
