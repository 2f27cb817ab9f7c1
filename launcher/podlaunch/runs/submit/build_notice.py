"""Says before a cloud stack's hosts are made which packages they will have to build."""

from podlaunch.deploy import locks, resolving
from podlaunch.deploy.builds import building, plans, recognising, wheels
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.deploy.hostsystem import HostSystem
from podlaunch.progress import Event, Report
from podlaunch.provision import stacks
from podlaunch.runs.submit.locking import possible_images
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job


def planned(job: Job, environment: EnvironmentRequest, cluster: Cluster) -> list[plans.BuildPlan]:
    """Return the builds that the hosts are expected to need, with their sources fetched and checked."""
    target = _target(job, environment, cluster)
    return plans.plans_for(recognising.unisolated_in(target.lock, environment.variables), target) if target else []


def report_planned(job: Job, environment: EnvironmentRequest, cluster: Cluster, report: Report) -> None:
    """Warn of each build whose wheel this machine lacks. Call it after locking."""
    for plan in planned(job, environment, cluster) if _is_rented(cluster) else ():
        if reason := plan.unusable_because:
            report(Event("warning", f"{plan.pin.name} will not be installed: {reason}"))
        elif not wheels.cached(plan.key):
            plan.lock_with_tools()  # so that a tool that cannot be had is found now
            report(_notice(plan.pin.name, "the run's bucket has its wheel"))


def report_named(environment: EnvironmentRequest, cluster: Cluster, report: Report) -> None:
    """Warn of the builds that the job's requirements name. It contacts no index, so it suits a dry run."""
    for pin in locks.parse("\n".join(environment.unlocked)) if _is_rented(cluster) else ():
        if recognising.is_named(
            pin, [line for line in environment.source_options if recognising.EVERY_PACKAGE not in line]
        ):
            report(_notice(pin.name, "an index or an earlier run has a wheel of it"))


def _is_rented(cluster: Cluster) -> bool:
    return stacks.source_of(cluster.kind).uses_pulumi and cluster.platform.startswith("linux")


def _target(job: Job, environment: EnvironmentRequest, cluster: Cluster) -> plans.Target | None:
    """Return what the hosts are expected to build for, or None if there is no lock for them yet."""
    capabilities, variables = building.expected_capabilities(cluster), environment.variables | job.env
    for image in possible_images(cluster):
        system = HostSystem(cluster.platform, image.glibc)
        for variant in filter(environment.pythons_of, environment.variants):
            python = environment.choose_python(variant, image.python.__eq__)
            if lock := resolving.kept(environment, variant, python, system) if environment.unlocked else variant.lock:
                lock = locks.with_options(environment.source_options, lock)
                return plans.Target(lock, python, system, capabilities, variables)
    return None


def _notice(name: str, exception: str) -> Event:
    is_slow = name in recognising.KNOWN and recognising.KNOWN[name].is_slow
    return Event(
        "warning",
        f"{name} will be built on worker 0 before the job starts, unless {exception}. Every host bills meanwhile"
        f"{', and this build can take an hour or more' if is_slow else ''}. Later runs reuse the wheel",
    )
