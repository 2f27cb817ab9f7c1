"""The checks before an attempt: cheap ones every time, and an all-reduce between GPUs once for each set of hosts."""

import hashlib

from podlaunch import engines
from podlaunch.checklist import Check
from podlaunch.deploy.tasks import Tasks
from podlaunch.doctor import cluster_checks, collective, host
from podlaunch.engines import allreduce
from podlaunch.errors import LaunchError, RefusedError, UnreachableError
from podlaunch.progress import Event, Report
from podlaunch.ssh.remote import Remote, on_each
from podlaunch_payload.helper import filesystem


def check_hosts(hosts: list[Remote], needs_cuda: bool, report: Report) -> None:
    """Raise an error for a problem that would end the job anyway, and warn of any other.

    TPU chips are not checked here, but when the job claims them.
    """
    cluster = hosts[0].cluster

    def examine(remote: Remote) -> list[Check]:
        return [host.clock(remote), *(host.accelerators(remote) if needs_cuda else ())]

    per_host = [check for checks in on_each(hosts, examine) for check in checks]
    for check in (check for check in per_host + cluster_checks.rendezvous(hosts) if check.remedy):
        where = "" if check.worker is None else f"{cluster.label(check.worker)}: "
        message = f"{where}{check.name}: {check.detail.rstrip('.')}. {check.remedy}"
        if check.name == "rendezvous":
            raise UnreachableError(message)
        if check.name in ("devices", "driver"):
            raise RefusedError(message)
        report(Event("warning", message))


def check_all_reduce(hosts: list[Remote], tasks: Tasks, packages: set[str]) -> None:
    """Raise LaunchError unless the job's torch can all-reduce between its GPUs, at the floor's speed or better.

    `packages` are those of the job's environment. Hosts that have passed together are not checked again.
    """
    cluster, job = hosts[0].cluster, tasks.job
    if "torch" not in packages or "torch" not in engines.find(job.engine).libraries or allreduce.is_off(job.env):
        return
    trial = collective.trial_of(hosts, "torch", tasks.deployment.variables | job.env)
    if trial.accelerator != "gpu" or sum(trial.slots) < 2:
        return
    # A change to any of these variables can change the result, and so calls for a new check.
    prefixes = ("NCCL_", "FI_", "OFI_", "CUDA_", "LD_", allreduce.FLOOR_VARIABLE)
    settings = sorted((name, value) for name, value in job.env.items() if name.startswith(prefixes))
    identity = ([remote.host.instance_id for remote in hosts], trial.slots, tasks.deployment.environment, settings)
    digest = f"all-reduce-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]}"
    marks = {remote: str(remote.host.folders.setup_mark(digest)) for remote in hosts}
    if all(on_each(hosts, lambda remote: remote.call(filesystem.kind_of, path=marks[remote]))):
        return

    tasks.report(Event("phase", f"Timing an all-reduce over {sum(trial.slots)} GPUs"))
    outcomes = collective.run(hosts, tasks, trial)
    for outcome in outcomes:
        if isinstance(outcome, UnreachableError):  # a lost host is a reason to restart, which a failed check is not
            raise outcome
    by_worker = {remote.worker: outcome for remote, outcome in zip(hosts, outcomes, strict=True)}
    checks = collective.judge(cluster, trial, by_worker, job.env)
    if failed := [check for check in checks if check.status == "failed"]:
        evidence = "\n".join(check.detail for check in failed[:2])
        remedies = " ".join(dict.fromkeys(check.remedy for check in failed))
        raise LaunchError(
            f"the all-reduce between the GPUs failed its check, so the job was not started:\n{evidence}\n{remedies} "
            f"`{allreduce.FLOOR_VARIABLE}: off` under `env` leaves this check out."
        )
    for check in checks:
        where = "" if check.worker is None else f"{cluster.label(check.worker)}: "
        message = f"{where}{check.name}: {check.detail}. {check.remedy}".rstrip()
        tasks.report(Event("warning" if check.status == "warning" else "detail", message))
    on_each(hosts, lambda remote: remote.write({marks[remote]: checks[0].detail}))
