"""An AWS account's quota of vCPUs for GPU instances, and how much of it is in use."""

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


def check(config: Ec2Config, own_name: str, report: Report) -> None:
    """Raise CloudError if the account's quota has no room for the stack's hosts."""
    provider = api.log_in(config.region, config.profile)
    region, code = provider.region, _CODES[config.type[0], config.capacity]
    try:
        with api.client(provider, "service-quotas", f"show the quota {code}") as quotas:
            quota = quotas.get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]
        used = _vcpus_in_use(provider, config, own_name)
    except CloudError as error:
        report(Event("warning", f"the quota is not checked: {error}"))
        return
    name, limit, needed = quota["QuotaName"], int(quota["Value"]), config.hosts * config.instance_type.vcpus
    if used + needed > limit:
        in_use = f", of which other instances use {used}" if used else ""
        raise CloudError(
            f'the quota is too low: {config.hosts} x {config.type} needs {needed} vCPUs, and "{name}" in '
            f"{region} is {limit}{in_use}. Nothing was made. Ask for more, which can take days:\n"
            f"  aws service-quotas request-service-quota-increase --region {region} --service-code ec2 "
            f"--quota-code {code} --desired-value {used + needed}\n{SKIP_QUOTA_ADVICE}",
            "quota",
        )
    report(Event("detail", f"the quota in {region} has room for {needed} vCPUs"))


def _vcpus_in_use(provider: Provider, config: Ec2Config, own_name: str) -> int:
    """Add up the vCPUs of the instances that count against the stack's quota, except its own."""
    lifecycle = "spot" if config.capacity == "spot" else None  # a Capacity Block's instances count against neither
    own_tag = {"Key": ID_LABEL, "Value": own_name}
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
