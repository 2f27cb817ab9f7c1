"""Takes a stack's hosts away, and the guards that keep that from losing work."""

from pathlib import Path

from podlaunch.errors import InputError, LaunchError, RefusedError
from podlaunch.progress import Event, Report
from podlaunch.providers import client_identity
from podlaunch.provision import diagnosis, stacks, takedown
from podlaunch.provision.state_cache import CachedStack, identities
from podlaunch.runs import controller_process, record, stack_busy
from podlaunch.runs.stack_busy import other_live_run
from podlaunch.spec.cluster import Cluster
from podlaunch.ssh.remote import Remote, remotes, try_each
from podlaunch.ssh.session import Session
from podlaunch_payload.agent.layout import AttemptFolder, run_name_of
from podlaunch_payload.helper import filesystem


def refuse_while_live(cluster: Cluster, more: str, own_run_id: str | None = None) -> None:
    if run := other_live_run(cluster, own_run_id):
        raise RefusedError(f"run {run.name} is live on stack {cluster.stack}. Run `launch stop {run.name}`. {more}.")


def refuse_if_in_use(session: Session, cluster: Cluster, report: Report, own_run_id: str | None = None) -> None:
    refuse_while_live(cluster, "Or add --force", own_run_id)
    known = stacks.known_of(cluster)
    if known and _has_no_disks(known):
        return
    if held := record.uncollected_runs(cluster.state_folder, identities(known.cluster) if known else None):
        raise RefusedError(
            f"stack {cluster.stack} holds results of {', '.join(held)} that exist nowhere else. "
            f"Run `launch collect {held[0]}`, or add --force to lose them."
        )
    if known and known.cluster:
        _refuse_for_others(session, known, known.cluster, report)


def take_down(session: Session, cluster: Cluster, report: Report, unlock: bool = False) -> bool:
    """True if the hosts are known to be gone."""
    session.disconnect(cluster.state_folder)
    return stacks.source_of(cluster.kind).down(cluster, report, unlock)


def reconcile(known: CachedStack, report: Report, own_run_id: str | None = None) -> bool:
    """Takes down what is left of a stack whose hosts have ended themselves. True if it has."""
    cluster, stack = known.cluster, known.workspace.stack
    try:
        if not cluster or not known.provider or diagnosis.existing_machines(known):
            return False
        refuse_while_live(cluster, "", own_run_id)  # it may be making new hosts
    except (LaunchError, InputError):
        return False
    try:
        report(Event("phase", f"The hosts of stack {stack} have ended; removing the rest of it"))
        return takedown.take_down(known.workspace, report, only_without_hosts=True)
    except (LaunchError, InputError) as error:
        report(Event("warning", str(error)))
        return False


def gone_message(cluster: Cluster, is_gone: bool) -> str:
    """Say what `take_down` did, given what it returned."""
    return stacks.source_of(cluster.kind).down_message(cluster.stack, is_gone)


def write_off(cluster: Cluster) -> None:
    for name in record.uncollected_runs(cluster.state_folder):
        controller_process.write_off(record.find_run(name))


def _has_no_disks(known: CachedStack) -> bool:
    """As after a preemption, when there is nothing left to lose."""
    if not known.provider:
        return not known.has_resources and known.cluster is None
    return all(machine.state in ("dead", "queued") for machine in diagnosis.existing_machines(known))


def _refuse_for_others(session: Session, known: CachedStack, cluster: Cluster, report: Report) -> None:
    """Of runs from other machines only the hosts know."""
    own = {run.header.run_id for run in record.all_runs() if not run.progress().taken_over_by}
    answers = try_each(remotes(session, cluster), lambda remote: (stack_busy.live_on(remote), _uncollected_on(remote)))
    found = [answer for answer in answers if not isinstance(answer, LaunchError)]
    for run_id in sorted({run_id for live, _ in found for run_id in live} - own):
        raise RefusedError(
            f"run {run_name_of(run_id)}, started from another machine, is live on stack {cluster.stack}. "
            "Have it stopped there, or add --force."
        )
    for run_id in sorted({run_id for _, held in found for run_id in held} - own):
        raise RefusedError(
            f"stack {cluster.stack} holds results of {run_name_of(run_id)}, started from another machine, that exist "
            "nowhere else. Have them collected there, or add --force to lose them."
        )
    if (
        not found
        and known.output
        and {*known.output.public_keys, *known.output.members} - {client_identity.public_key()}
    ):
        raise RefusedError(
            f"others can use stack {cluster.stack}, and no host answers to say whether they do. Run "
            f"`launch up --stack {cluster.stack}` to get in, or add --force."
        )
    if not found:
        report(Event("warning", "no host answers, so only this machine's records were checked for runs"))


def _uncollected_on(remote: Remote) -> set[str]:
    def attempts_with(pattern: Path) -> set[Path]:
        found = remote.call(filesystem.glob, folder=str(remote.host.folders.runs), pattern=str(pattern))
        return {Path(path).parent for path in found}

    every = AttemptFolder(Path("*/worker-*/attempt-*"))
    unfinished = attempts_with(every.status) - attempts_with(every.collected)
    return {attempt.parts[0] for attempt in unfinished | attempts_with(every.left_behind)}
