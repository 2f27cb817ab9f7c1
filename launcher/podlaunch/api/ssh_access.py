"""Lets other programs reach a stack's hosts: forwarded ports, and a config file for OpenSSH."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from podlaunch.api.host_lookup import find_hosts
from podlaunch.engines.plan import Deployment
from podlaunch.errors import RefusedError
from podlaunch.progress import Event, Report, ignore
from podlaunch.provision import stacks
from podlaunch.runs import record
from podlaunch.runs.definition import Definition
from podlaunch.runs.storage import logs
from podlaunch.spec.cluster import select_workers
from podlaunch.ssh import forwarding
from podlaunch.ssh.fanout import OnWorkerOutput, worker_variables
from podlaunch.ssh.remote import CallOptions, Remote, on_each
from podlaunch.ssh.session import AskPassphrase, Session
from podlaunch_payload import records
from podlaunch_payload.helper import activity, commands


@dataclass(frozen=True)
class Forwarded:
    """A host's `port` that can be reached at `local_port` on this machine."""

    worker: int
    port: int
    local_port: int


def forward(
    ports: str,
    stack: str = "local",
    *,
    worker: int | None = None,
    run: str | None = None,
    command: str | Sequence[str] | None = None,
    on_ready: Callable[[list[Forwarded]], object] = lambda _: None,
    on_output: OnWorkerOutput | None = None,
    report: Report = ignore,
    ask_passphrase: AskPassphrase | None = None,
) -> int:
    """Forward ports of one host to this machine until `command` ends, and return its exit code.

    Args:
        ports: A list such as "6006,8080:80". Each item is PORT or LOCAL_PORT:PORT.
        stack: The stack's name.
        worker: The host's number. The default is 0, or with `run` the host that writes the run's metrics.
        run: A run whose stack is used. The command then gets the run's environment, and starts in its output folder.
        command: What to run on the host meanwhile. Without a command, this function never returns.
        on_ready: Called with the ports once they are open.
        on_output: Called with the worker, a chunk of the command's output, and whether the chunk is from stderr.
        report: Called with each progress event.
        ask_passphrase: Asks the user for the passphrase of a locked SSH key.
    """
    pairs = forwarding.parse(ports)
    with Session(ask_passphrase) as session, contextlib.ExitStack() as opened:
        remote, place = (
            _host_of_run(session, run, worker) if run else (find_hosts(session, stack, str(worker or 0), report)[0], {})
        )
        remote.call(activity.ping)
        listeners = [opened.enter_context(forwarding.Forwarder(remote, *pair, report)) for pair in pairs]
        opened_ports = zip(pairs, listeners, strict=True)
        on_ready([Forwarded(remote.worker, port, listener.own_port) for (_, port), listener in opened_ports])
        if remote.cluster.idle_minutes:
            report(Event("warning", "while a connection or the command is open, the hosts are not idle, and bill"))
        if not command:
            threading.Event().wait()

        def show(data: bytes, is_error: bool) -> None:
            if on_output:
                on_output(remote.worker, data, is_error)

        given = command if isinstance(command, str) else list(command or ())
        options: commands.Options = {"env": worker_variables(remote), **place}

        def run_command(_: Remote) -> commands.Exit:
            return remote.call_with(CallOptions(show), commands.run, given, with_input=False, **options)

        (result,) = on_each([remote], run_command)  # so that Ctrl-C ends it
        return result["exit_code"]


def _host_of_run(session: Session, name: str, worker: int | None) -> tuple[Remote, commands.Options]:
    """Return a host of a run, and the options that start a command in the run's environment there."""
    run = record.find_run(name)
    stored, attempt = Definition.load(run.folder), run.progress().attempt.number
    deployment = records.load_if_present(Deployment, run.deployment(attempt))
    if deployment is None:
        raise RefusedError(f"run {run.name} has not started on its hosts. Wait for it with `launch attach`.")
    if not stacks.is_up(stored.cluster):
        raise RefusedError(f"stack {stored.cluster.stack} is down. What the run left is in {run.results}.")
    cluster = stacks.wake(stored.cluster)
    writers = [number for number in cluster.workers() if logs.size_of(logs.stored_metrics(run, attempt, number))]
    (chosen,) = select_workers(str(next(iter(writers), 0) if worker is None else worker), len(cluster.hosts))
    remote = Remote(session, cluster, chosen)
    folder = run.folder_on(remote, attempt)
    env = worker_variables(remote) | deployment.job_variables(stored.job, cluster, remote.host)
    return remote, {"env": env, "cwd": str(folder.output), "path_first": str(deployment.python(remote.host).parent)}


def ssh_config(stack: str = "local", *, report: Report = ignore, ask_passphrase: AskPassphrase | None = None) -> str:
    """Return the text of an OpenSSH config for a stack, in which worker K is `STACK-K`.

    Every host is contacted first, so that its key is known.

    Args:
        stack: The stack's name.
        report: Called with each progress event.
        ask_passphrase: Asks the user for the passphrase of a locked SSH key.
    """
    from podlaunch.ssh import openssh  # slow to import

    with Session(ask_passphrase) as session:
        hosts = find_hosts(session, stack, None, report)
        on_each(hosts, lambda remote: remote.call(activity.ping))
        return openssh.write_config(hosts[0].cluster)
