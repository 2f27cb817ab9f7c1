"""Tells the user what moving data between a stack's hosts and a bucket will cost, before it moves."""

import dataclasses

from podlaunch.errors import InputError
from podlaunch.progress import Event, Report, size_text
from podlaunch.providers.failures import CloudError
from podlaunch.providers.registry import CLOUDS, cloud_at, kind_of
from podlaunch.provision import bucket
from podlaunch.provision.workspace import Workspace
from podlaunch.spec import transfer
from podlaunch.spec.outputs import Provider
from podlaunch.spec.stackconfig import CloudConfig
from podlaunch.spec.transfer import Charge

_TERABYTE = 1e12


def price_notes(workspace: Workspace, zones: list[str]) -> list[str]:
    """Say what traffic with the stack's own bucket would cost in these zones, for `up` to show before it asks."""
    try:
        provider, url = bucket.by_config(workspace)
        charges = _charges(workspace, provider, url, zones) if provider else []
    except CloudError as error:
        return [f"charges for traffic with the bucket are not known: {str(error).splitlines()[0]}"]
    return [f"each TB to or from the bucket costs {charge.text(_TERABYTE)}" for charge in charges]


def warn_of_traffic(
    workspace: Workspace | None, zone: str, url: str, what: str, size: float, report: Report, is_upload: bool = False
) -> None:
    """Give a figure for `what`, which is about to pass between the bucket and the hosts. `zone` may be unknown."""
    # No charge is higher than that for leaving a cloud, so a small transfer needs no call to find its price.
    if workspace is None or max(cloud.egress.of(size) for cloud in CLOUDS.values()) < transfer.WORTH_MENTIONING:
        return
    try:
        provider, own_url = bucket.by_config(workspace)
        url = url or own_url
        charges = _charges(workspace, provider, url, [zone] if zone else [], is_upload) if provider else []
    except (CloudError, InputError) as error:
        report(Event("warning", f"what {what} ({size_text(size)}) costs in traffic is not known: {error}"))
        return
    for charge in charges:
        if charge.of(size) >= transfer.WORTH_MENTIONING:
            report(Event("warning", f"{what} ({size_text(size)}) costs {charge.text(size)}"))


def _charges(
    workspace: Workspace, provider: Provider, url: str, zones: list[str], is_upload: bool = False
) -> list[Charge]:
    """Return what is charged for traffic between the stack's hosts and the bucket at `url`."""
    config = workspace.config()
    assert isinstance(config, CloudConfig)
    kind, bucket_cloud = kind_of(config), cloud_at(url)
    if bucket_cloud is not kind.cloud:
        sender = kind.cloud if is_upload else bucket_cloud
        return [sender.egress]
    regions = kind.regions(config, provider, zones)
    # A bucket that is yet to be made will lie where the first attempt is.
    home = kind.cloud.bucket_region(provider, url.split("/")[2]) or regions[0]
    charges = []
    if elsewhere := [region for region in regions if region != home]:
        charge = transfer.between_regions(home, " or ".join(elsewhere))
        if regions[0] == home:
            charge = dataclasses.replace(charge, reason=f"{charge.reason}, if {home} has no room")
        charges.append(charge)
    return charges + kind.network_charges(config, provider, zones, home)
