"""Finds a stack's hosts for a command: from the pool's memory, or else from the stack's files, which takes longer."""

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


def reach(session: Session, stack: str, workers: str | None, report: Report) -> list[Remote]:
    context = context_of(stack)
    if record := session.cached_cluster(context, workers):
        cluster = records.decode(Cluster, record.encode(), "the pool")
        return remotes(session, cluster, cluster.workers(workers))
    began = time.time_ns()
    from podlaunch.provision import stacks

    cluster = stacks.describe(stack)
    chosen = cluster.workers(workers)
    everyone = remotes(session, cluster := stacks.connect(session, cluster, report, for_a_run=False))
    paths, until = stacks.cache_dependencies(stack, cluster)
    if found := change_detection.since(paths, began):
        targets, variables = [remote.target for remote in everyone], list(map(worker_variables, everyone))
        session.cache_cluster(
            CachedCluster(context, records.encode(cluster).decode(), targets, variables, found, until)
        )
    return [everyone[worker] for worker in chosen]
