"""Checks of this machine and of a stack's hosts."""

import dataclasses

from podlaunch.checklist import Check, Checklist
from podlaunch.deploy.pipconfig import PackageSources, read_sources
from podlaunch.doctor import cluster_checks, collective, host, machine
from podlaunch.errors import InputError, LaunchError
from podlaunch.progress import Event, Report, hosts_text, ignore
from podlaunch.provision import diagnosis, guards, stacks
from podlaunch.runs import stack_busy
from podlaunch.spec.cluster import Cluster
from podlaunch.ssh.remote import Remote, remotes, try_each
from podlaunch.ssh.session import AskPassphrase, Session
from podlaunch_payload.agent.layout import run_name_of

__all__ = ["Check", "Checklist", "doctor"]


def doctor(
    stack: str | None = None, *, report: Report = ignore, ask_passphrase: AskPassphrase | None = None
) -> Checklist:
    """Check this machine and, with `stack`, its hosts. No cloud host is created, and nothing is installed."""
    cluster = stacks.describe(stack, cached=True) if stack else None
    workspace = stacks.cloud_workspace(stack) if stack else None
    checks = machine.examine(cluster, workspace.config() if workspace else None)
    if cluster and workspace and not stacks.is_up(cluster):
        checks.append(Check("hosts", "skipped", f"stack {stack} is down", f"`launch up --stack {stack}` makes them."))
    elif cluster:
        with Session(ask_passphrase) as session:
            hosts = remotes(session, stacks.connect(session, cluster, report, for_a_run=False))
            checks += check_hosts(hosts, report)
            if (cached := stacks.cached_stack(cluster)) and guards.has_watchdog(cached):
                if any(check.name == "SSH" and check.status == "failed" for check in checks):
                    checks += guards.failed_endings(session, cached)
                else:
                    checks += guards.examine(session, cached, report, 0)
    return Checklist.of(checks)


def check_hosts(hosts: list[Remote], report: Report, with_environments: bool = True) -> list[Check]:
    """Check each host, and then all of them together. `with_environments` adds checks of installed environments."""
    report(Event("phase", f"Checking {hosts_text(len(hosts))}"))
    try:
        sources = read_sources()
    except InputError:  # the checks of this machine report it
        sources = PackageSources()
    live: set[str] = set()

    def check_host(remote: Remote) -> list[Check]:
        runs = set(map(run_name_of, stack_busy.live_on(remote)))
        live.update(runs)
        own = [Check("SSH", "passed", "logged in"), *host.accelerators(remote, runs), host.disk(remote)]
        own += [host.clock(remote), *host.servers(remote, sources)]
        return [dataclasses.replace(check, worker=remote.worker) for check in own]

    checks, reached = [], []
    for remote, outcome in zip(hosts, try_each(hosts, check_host), strict=True):
        if isinstance(outcome, LaunchError):
            checks.append(Check("SSH", "failed", str(outcome), _ssh_remedy(remote.cluster), remote.worker))
        else:
            checks += outcome
            reached.append(remote)
    if not reached:
        return checks
    compared, installed = cluster_checks.environments(reached) if with_environments else ([], [])
    checks += compared + cluster_checks.rendezvous(reached)
    if live:
        return [*checks, Check("all-reduce", "skipped", f"it would disturb run {', '.join(sorted(live))}")]
    if any(check.status == "failed" and check.name == "rendezvous" for check in checks):
        return [*checks, Check("all-reduce", "skipped", "the hosts do not reach each other")]
    report(Event("phase", "Timing an all-reduce"))
    checks += cluster_checks.all_reduce(reached)
    if not with_environments:
        return checks
    if any(check.status == "failed" and check.name not in ("Hub", "package index", "clock") for check in checks):
        return [*checks, Check(collective.NAME, "skipped", "it needs every host and device")]
    return checks + collective.examine(reached, installed)


def _ssh_remedy(cluster: Cluster) -> str:
    cached = stacks.cached_stack(cluster)
    findings = diagnosis.exclusion(cached).findings if cached else []
    return " ".join(findings) or f"See that the host is on, and that `launch ssh --stack {cluster.stack}` gets in."
