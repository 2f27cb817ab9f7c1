"""Checks, before anything is made, that the account may have a stack's hosts."""

from podlaunch.progress import Event, Report
from podlaunch.providers.failures import V4_ADVICE, CloudError
from podlaunch.spec.outputs import Provider
from podlaunch.spec.stackconfig import AnyConfig, Ec2Config, TpuConfig

_WAY_PAST = "If that figure is wrong, set `podlaunch:check_quota: false`."


def zones_with_room(config: AnyConfig, zones: list[str], own_name: str, report: Report) -> list[str]:
    """Return those of the zones in which quota allows the stack, and raise if there is none.

    The hosts named `own_name` are not counted, since they are kept or replaced. A quota that cannot be read gets a
    warning, and the provider then decides.
    """
    if isinstance(config, Ec2Config) and config.check_quota and not config.reservation:
        _check_ec2(config, own_name, report)
    if isinstance(config, TpuConfig):
        return _tpu_zones(config, zones, own_name, report)
    return zones


def _check_ec2(config: Ec2Config, own_name: str, report: Report) -> None:
    from podlaunch.providers.aws import ec2
    from podlaunch.providers.aws import quota as aws_quota

    region = ec2.log_in(config.region, config.profile).region
    try:
        quota = aws_quota.read(Provider(kind="ec2", name=own_name, region=region, profile=config.profile or ""), config)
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
            f"--quota-code {quota.code} --desired-value {quota.used + needed}\n{_WAY_PAST}",
            "quota",
        )
    report(Event("detail", f"the quota in {region} has room for {needed} vCPUs"))


def _tpu_zones(config: TpuConfig, zones: list[str], own_name: str, report: Report) -> list[str]:
    from podlaunch.providers.google import apis  # slow to import
    from podlaunch.providers.google import quota as gcp_quota

    project, needed = apis.project_id(config.project), gcp_quota.needed(config)
    limits = _tpu_limits(project, config, report)
    lacks: dict[str, str] = {}
    for zone in zones:
        try:
            others = [node for node in apis.nodes(project, zone) if node.name.rpartition("/")[2] != own_name]
        except CloudError as error:
            if error.cause != "zone" or len(zones) == 1:
                raise
            lacks[zone] = "the project may not use this zone"
            continue
        # A queued request can wait for others to end.
        used = 0 if config.is_queued else gcp_quota.used_by(others, config)
        if zone in limits and used + needed > limits[zone]:
            lacks[zone] = f"the limit is {limits[zone]:.0f}" + (f", of which other TPUs use {used}" if used else "")
    found = "".join(f"\n  {zone}: {lack}" for zone, lack in lacks.items())
    if len(lacks) == len(zones):
        advice = "Ask for more under IAM & Admin > Quotas, or set `podlaunch:zones` to where you have some."
        raise CloudError(
            f"the quota is too low: {config.chosen_capacity} {config.type} needs at least {needed} in project "
            f"{project}. Nothing was made.{found}\n{V4_ADVICE if _is_v4(config) else advice} {_WAY_PAST}",
            "quota",
        )
    if lacks:
        report(Event("warning", f"some zones lack quota for {config.type}, and are not tried:{found}"))
    if proven := [zone for zone in zones if zone in limits and zone not in lacks]:
        report(Event("detail", f"the quota has room for {config.type} in {', '.join(proven)}"))
    return [zone for zone in zones if zone not in lacks]


def _tpu_limits(project: str, config: TpuConfig, report: Report) -> dict[str, float]:
    from podlaunch.providers.google import quota as gcp_quota

    if not config.check_quota or config.chosen_capacity == "reserved":
        return {}
    try:
        limits, problem = gcp_quota.limits(project, config), f"Google shows none for {config.type}."
    except CloudError as error:
        limits, problem = {}, str(error)
    if not limits:
        advice = f"\n{V4_ADVICE}" if _is_v4(config) and not config.grant else ""
        report(Event("warning", f"the quota is not checked: {problem}{advice}"))
    return limits


def _is_v4(config: TpuConfig) -> bool:
    return config.slice.generation.prefix == "v4"
