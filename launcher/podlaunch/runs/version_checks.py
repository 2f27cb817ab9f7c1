"""Checks the versions of a job's packages: what holds for a script, and whether the built-in trainer can run."""

from packaging.requirements import Requirement

from podlaunch import engines
from podlaunch.deploy import guarantees, locks
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.deploy.guarantees import Guarantees, Packages
from podlaunch.errors import InputError
from podlaunch.progress import Event, Report
from podlaunch.provision import stacks
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.environment import LOCK, bundled_environments
from podlaunch.spec.job import Job
from podlaunch_payload.startup import table
from podlaunch_payload.train.recipe import Recipe


def is_locked_ahead(environment: EnvironmentRequest, cluster: Cluster) -> bool:
    """Return whether a run's lock is known when it is submitted. Otherwise its controller makes the lock."""
    is_in_a_cloud = stacks.source_of(cluster.kind).uses_pulumi and cluster.platform.startswith("linux")
    return is_in_a_cloud or not environment.unlocked


def guarantees_of(job: Job, packages: Packages) -> Guarantees | None:
    """Return what holds for the job's script, or None for a job with `train`."""
    return None if job.train else guarantees.of_script(packages, bool(job.checkpoints.pattern))


def check(job: Job, packages: Packages, report: Report) -> None:
    """Report what holds for a script. For a job with `train`, refuse or warn of versions that may not work."""
    if job.train:
        warnings = _trainer_warnings(job, job.train, packages)
    elif found := guarantees_of(job, packages):
        warnings = found.warnings
        for line in found.summary:
            report(Event("detail", line))
    for warning in warnings:
        report(Event("warning", warning))


def _trainer_warnings(job: Job, recipe: Recipe, packages: Packages) -> list[str]:
    """Raise InputError if the built-in trainer is certain to fail. Otherwise return what is doubtful."""
    trainer, is_certain = engines.find(job.engine).trainer, False
    problems: dict[str, str] = {}  # the requirement that each release fails
    for requirement in (*recipe.objective_entry.needs, *trainer.needs):
        if not all(results := packages.meet(requirement)):
            package = Requirement(requirement).name
            problems.setdefault(f"{package} {packages.versions(package)[results.index(False)]}", requirement)
            # Markers may choose another version on the hosts, and `setup` may install one.
            is_certain |= not any(results) and not job.setup
    if problems:
        found, needed = " and ".join(problems), " and ".join(problems.values())
        problem = f"`train` cannot run with {found}, because this job needs {needed}"
        if is_certain:
            advice = "Change the job's requirements, use a bundled environment, or bring your own `script`."
            raise InputError(f"environment: {problem}. {advice}")
        return [problem]
    untested = _untested(packages, trainer.tested_in)
    doubt = "so it may fail, or not resume exactly. The bundled environments have the tested versions"
    return [f"the built-in trainer is not tested with {', '.join(untested)}, {doubt}"] if untested else []


def _untested(packages: Packages, environment: str) -> list[str]:
    """Return the patched packages whose minor version is not the one in a bundled environment."""
    bundled = Packages(locks.parse((bundled_environments()[environment] / LOCK).read_text()))
    return [
        f"{package} {version} (tested: {tested[-1]})"
        for package in dict.fromkeys(patch.package for patch in table.PATCHES)
        for version in packages.versions(package)
        if (tested := bundled.versions(package)) and all(version.release[:2] != each.release[:2] for each in tested)
    ]
