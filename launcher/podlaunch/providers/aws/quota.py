"""An AWS account's quota of vCPUs for GPU instances, and how much of it is in use."""

from dataclasses import dataclass

from podlaunch.progress import Event, Report
from podlaunch.providers.aws import api
from podlaunch.providers.base import SKIP_QUOTA_ADVICE
from podlaunch.providers.failures import CloudError
from podlaunch.spec.cloud_names import ID_LABEL
from podlaunch.spec.outputs import Provider
from podlaunch.spec.stackconfig import Ec2Config

# By the first letter of a type, and the kind of capacity.
_CODES = {
    ("p", "on-demand"): "L-417A185B",
    ("p", "spot"): "L-7212CCBC",
    ("g", "on-demand"): "L-DB2E81BA",
    ("g", "spot"): "L-3819A6DF",
}
_FAMILIES = {"p": ("p",), "g": ("g", "vt")}


@dataclass(frozen=True)
class Quota:
    code: str
    name: str
    limit: int
    used: int  # by instances of other stacks, or of none


def check(config: Ec2Config, own_name: str, report: Report) -> None:
    """Raise CloudError if the account's quota has no room for the stack's hosts."""
    provider = api.log_in(config.region, config.profile).model_copy(update={"name": own_name})
    region = provider.region
    try:
        quota = _read(provider, config)
    except CloudError as error:
        report(Event("warning", f"the quota is not checked: {error}"))
        return
    needed = config.hosts * config.instance_type.vcpus
    if quota.used + needed > quota.limit:
        in_use = f", of which other instances use {quota.used}" if quota.used else ""
        raise CloudError(
            f'the quota is too low: {config.hosts} x {config.type} needs {needed} vCPUs, and "{quota.name}" in '
            f"{region} is {quota.limit}{in_use}. Nothing was made. Ask for more, which can take days:\n"
            f"  aws service-quotas request-service-quota-increase --region {region} --service-code ec2 "
            f"--quota-code {quota.code} --desired-value {quota.used + needed}\n{SKIP_QUOTA_ADVICE}",
            "quota",
        )
    report(Event("detail", f"the quota in {region} has room for {needed} vCPUs"))


def _read(provider: Provider, config: Ec2Config) -> Quota:
    """Read the quota that the stack's hosts count against. The stack's own are known by `provider.name`."""
    code = _CODES[config.type[0], config.capacity]
    with api.client(provider, "service-quotas", f"show the quota {code}") as quotas:
        quota = quotas.get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]
    return Quota(code, quota["QuotaName"], int(quota["Value"]), _vcpus_in_use(provider, config))


def _vcpus_in_use(provider: Provider, config: Ec2Config) -> int:
    """Add up the vCPUs of the other instances that count against the same quota as the stack's."""
    lifecycle = "spot" if config.capacity == "spot" else None  # a Capacity Block's instances count against neither
    own_tag = {"Key": ID_LABEL, "Value": provider.name}
    with api.client(provider, "ec2", "list the instances") as ec2:
        live = [{"Name": "instance-state-name", "Values": ["pending", "running"]}]
        pages = ec2.get_paginator("describe_instances").paginate(Filters=live)
        types = [
            item["InstanceType"]
            for item in pages.search("Reservations[].Instances[]")
            if item["InstanceType"].startswith(_FAMILIES[config.type[0]])
            and item.get("InstanceLifecycle") == lifecycle
            and own_tag not in item.get("Tags", [])
        ]
        if not types:
            return 0
        described = ec2.describe_instance_types(InstanceTypes=sorted(set(types)))["InstanceTypes"]
    vcpus = {item["InstanceType"]: int(item["VCpuInfo"]["DefaultVCpus"]) for item in described}
    return sum(vcpus[name] for name in types)
