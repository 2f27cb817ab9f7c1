"""Tells the user what a run's checkpoints and earlier runs' models will cost in traffic, before its hosts are made."""

from podlaunch.deploy.links import Link
from podlaunch.progress import Event, Report, size_text
from podlaunch.providers.registry import cloud_at
from podlaunch.provision import stacks, transfers
from podlaunch.provision.workspace import Workspace
from podlaunch.sizing.plan import Plan
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch_payload.locations import is_url


def warn_of_links(links: dict[str, Link], cluster: Cluster, workspace: Workspace | None, report: Report) -> None:
    """Warn of the charges for every host fetching earlier runs' models from a bucket in another region or cloud."""
    for link in links.values():
        for layer in link.layers:
            if is_url(url := layer.parts[0].root):
                what, size = f"sending the model of run {link.run} to the hosts", layer.size * len(cluster.hosts)
                transfers.warn_of_traffic(workspace, cluster.zone, url, what, size, report)


def warn_of_saves(
    job: Job, plan: Plan, cluster: Cluster, workspace: Workspace | None, report: Report, bucket: str = ""
) -> None:
    """Warn of the charges for sending the planned checkpoints to the bucket, and from there to a mirror.

    `bucket` is given for a run that already has one, and keeps it.
    """
    host_kind = stacks.host_kind_of(cluster)
    if not plan.checkpoint_bytes or host_kind is None:
        return
    size, store = plan.checkpoint_bytes * (plan.saves or 1), job.checkpoints.store or ""
    saves = f"the run's {plan.saves} checkpoints" if (plan.saves or 1) > 1 else "each checkpoint"
    url = bucket or (store if is_url(store) else "")
    transfers.warn_of_traffic(workspace, cluster.zone, url, f"storing {saves}", size, report, is_upload=True)
    cost = (cloud_at(url) if url else host_kind.cloud).download_cost(size)
    if cost and store and not is_url(store):
        advice = "Without checkpoints.store they stay in the bucket"
        report(Event("warning", f"mirroring {saves} ({size_text(size)}) in {store} costs {cost}. {advice}"))
