"""Tells the user what moving data between a stack's hosts and a bucket will cost, before it moves."""

import dataclasses

from podlaunch.errors import InputError
from podlaunch.progress import Event, Report, size_text
from podlaunch.providers.base import cloud_of
from podlaunch.providers.failures import CloudError
from podlaunch.provision import bucket
from podlaunch.provision.workspace import Workspace
from podlaunch.spec import hardware, transfer
from podlaunch.spec.outputs import Provider
from podlaunch.spec.stackconfig import Ec2Config, TpuConfig
from podlaunch.spec.transfer import Charge

_TERABYTE = 1e12
_DEAREST = transfer.out_of_the_cloud("gs://")


def price_notes(workspace: Workspace, zones: list[str]) -> list[str]:
    """Say what traffic with the stack's own bucket would cost in these zones, for `up` to show before it asks."""
    try:
        provider, url = bucket.by_config(workspace)
        found = _charges(workspace, provider, url, zones) if provider else []
    except CloudError as error:
        return [f"charges for traffic with the bucket are not known: {str(error).splitlines()[0]}"]
    return [f"each TB to or from the bucket costs {charge.text(_TERABYTE)}" for charge in found]


def warn_of_traffic(
    workspace: Workspace | None, zone: str, url: str, what: str, size: float, report: Report, is_upload: bool = False
) -> None:
    """Give a figure for `what`, which is about to pass between the bucket and the hosts. `zone` may be unknown."""
    if workspace is None or _DEAREST.of(size) < transfer.WORTH_MENTIONING:
        return
    try:
        provider, own_url = bucket.by_config(workspace)
        url = url or own_url
        found = _charges(workspace, provider, url, [zone] if zone else [], is_upload) if provider else []
    except (CloudError, InputError) as error:
        report(Event("warning", f"what {what} ({size_text(size)}) costs in traffic is not known: {error}"))
        return
    for charge in found:
        if charge.of(size) >= transfer.WORTH_MENTIONING:
            report(Event("warning", f"{what} ({size_text(size)}) costs {charge.text(size)}"))


def _charges(
    workspace: Workspace, provider: Provider, url: str, zones: list[str], is_upload: bool = False
) -> list[Charge]:
    config = workspace.config()
    scheme, _, name, *_ = url.split("/")
    if isinstance(config, TpuConfig) and scheme == "gs:":
        regions = [hardware.region_of(zone) for zone in zones or config.candidate_zones]
        # One that is yet to be made will lie where the first attempt is.
        home = cloud_of(provider).bucket_region(provider, name) or regions[0]
        elsewhere = [region for region in dict.fromkeys(regions) if region != home]
        if not elsewhere:
            return []
        charge = transfer.between_regions(home, " or ".join(elsewhere))
        if regions[0] == home:
            charge = dataclasses.replace(charge, reason=f"{charge.reason}, if {home} has no room")
        return [charge]
    if isinstance(config, Ec2Config) and scheme == "s3:":
        from podlaunch.providers.aws import zones as aws_survey  # slow to import

        home = cloud_of(provider).bucket_region(provider, name) or provider.region
        found = [] if home == provider.region else [transfer.between_regions(home, provider.region)]
        if not config.public_address:
            offered = aws_survey.survey(config).subnets
            subnets = list(filter(None, [offered[zone] for zone in zones if zone in offered] or offered.values()))
            behind_nat = aws_survey.subnets_behind_nat(provider, subnets, home)
            found += [transfer.through_nat(" or ".join(behind_nat))] if behind_nat else []
        return found
    # The bucket is in the other cloud, and the one that sends charges.
    hosts_cloud = "s3://" if isinstance(config, Ec2Config) else "gs://"
    return [transfer.out_of_the_cloud(hosts_cloud if is_upload else url)]
