"""Finds a stack's hosts for a command."""

import time

from podlaunch.progress import Report
from podlaunch.spec.cluster import Cluster
from podlaunch.ssh.address import context_of
from podlaunch.ssh.fanout import worker_variables
from podlaunch.ssh.pool_messages import CachedCluster
from podlaunch.ssh.remote import Remote, remotes
from podlaunch.ssh.session import Session
from podlaunch_payload import records
from podlaunch_payload.helper import change_detection


def find_hosts(session: Session, stack: str, workers: str | None, report: Report) -> list[Remote]:
    """Return the selected hosts of a stack: from the pool's cache, or else from the stack's files, which is slower."""
    context = context_of(stack)
    if record := session.cached_cluster(context, workers):
        cluster = records.decode(Cluster, record.encode(), "the pool")
        return remotes(session, cluster, cluster.workers(workers))
    began = time.time_ns()
    from podlaunch.provision import stacks  # slow to import

    cluster = stacks.describe(stack)
    chosen = cluster.workers(workers)
    cluster = stacks.connect(session, cluster, report, for_a_run=False)
    all_hosts = remotes(session, cluster)
    paths, until = stacks.cache_dependencies(stack, cluster)
    if stamps := change_detection.since(paths, began):
        targets, variables = [remote.target for remote in all_hosts], list(map(worker_variables, all_hosts))
        session.cache_cluster(
            CachedCluster(context, records.encode(cluster).decode(), targets, variables, stamps, until)
        )
    return [all_hosts[worker] for worker in chosen]
