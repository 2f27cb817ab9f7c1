"""Tells the user what a run's checkpoints will cost in traffic, before its hosts are made."""

from podlaunch.progress import Event, Report, size_text
from podlaunch.provision import transfers
from podlaunch.provision.workspace import Workspace
from podlaunch.sizing.plan import Plan
from podlaunch.spec import transfer
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch_payload.locations import is_url

_OWN_SCHEMES = {"ec2": "s3://", "tpu": "gs://"}


def warn_of_saves(
    job: Job, plan: Plan, cluster: Cluster, workspace: Workspace | None, report: Report, bucket: str = ""
) -> None:
    """Give a figure for the planned checkpoints on their way to the bucket, and from there to a mirror.

    `bucket` is the one that a run has already, and keeps.
    """
    if not plan.checkpoint_bytes or cluster.kind not in _OWN_SCHEMES:
        return
    size, store = plan.checkpoint_bytes * (plan.saves or 1), job.checkpoints.store or ""
    saves = f"the run's {plan.saves} checkpoints" if (plan.saves or 1) > 1 else "each checkpoint"
    url = bucket or (store if is_url(store) else "")
    transfers.warn_of_traffic(workspace, cluster.zone, url, f"storing {saves}", size, report, is_upload=True)
    if store and not is_url(store) and (cost := transfer.download_text(url or _OWN_SCHEMES[cluster.kind], size)):
        advice = "Without checkpoints.store they stay in the bucket"
        report(Event("warning", f"mirroring {saves} ({size_text(size)}) in {store} costs {cost}. {advice}"))
