"""Works out from a job's lock what holds for a script: metrics, checkpoints, resume and exact resume."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from podlaunch.deploy import frameworks, locks, resolving
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.deploy.frameworks import Framework, Guarantee, Range

Support = Literal["tested", "supported", "unknown"]
_SUPPORT_WORDS = {"tested": "tested on CPUs", "supported": "in the supported range, not tested"}
_OTHER_SCRIPTS = "For checkpoints and resume, set `checkpoints.pattern` or follow docs/scripts.md"


@dataclass(frozen=True)
class Packages:
    """A job's packages. Until its requirements are locked, they are only those that it asks for."""

    pins: list[locks.Pin]
    is_locked: bool = True

    def has(self, name: str) -> bool:
        return any(pin.name == name for pin in self.pins)

    def versions(self, name: str) -> list[Version]:
        """Return a package's releases. There are several if markers choose one on the host, and none for a URL."""
        versions = set()
        for pin in self.pins:
            if pin.name == name:
                with contextlib.suppress(InvalidVersion):
                    versions.add(Version(Version(pin.version.lstrip("=")).public))
        return sorted(versions)

    def version(self, name: str) -> str:
        """Return a package's one release, or "" if that is not known."""
        versions = self.versions(name)
        return str(versions[0]) if len(versions) == 1 else ""

    def meet(self, requirement: str) -> list[bool]:
        """Return whether each release of the package that `requirement` names meets it."""
        wanted = Requirement(requirement)
        return [wanted.specifier.contains(version, prereleases=True) for version in self.versions(wanted.name)]


@dataclass(frozen=True)
class Standing:
    """What holds for a script that uses one framework of the lock. With unknown `support`, nothing is promised."""

    framework: str
    package: str
    version: str | None  # None for a URL, and for a requirement that is not locked yet
    support: Support
    holds: list[Guarantee] = field(default_factory=list)
    lacks: list[Guarantee] = field(default_factory=list)  # what other releases of the framework give


@dataclass(frozen=True)
class Guarantees:
    """What holds for a script, by framework. `summary` and `warnings` say it in words."""

    is_locked: bool
    frameworks: list[Standing]
    summary: list[str]
    warnings: list[str]


def known_packages(request: EnvironmentRequest, platform: str) -> Packages:
    """Return the packages of every lock that the job may get. If it has no lock yet, return those that it asks for."""
    resolved = [
        lock
        for variant in request.variants
        for python in request.pythons
        for lock in resolving.every_kept(request, variant, python, platform)
    ]
    if resolved:
        return Packages(locks.parse("\n".join(resolved)))
    # A requirement with a marker may not apply to the hosts, and then says nothing of their version.
    unconditional = [pin for pin in locks.parse("\n".join(request.unlocked)) if not pin.marker]
    locked = locks.parse("\n".join(variant.lock for variant in request.variants))
    return Packages(locked + unconditional, is_locked=not request.unlocked)


def of_script(packages: Packages, has_pattern: bool = False) -> Guarantees:
    """Return what holds for a script with these packages. `has_pattern` is true if the job names its checkpoints."""
    standings: list[Standing] = []
    shown, warnings, is_recognised = [], [], False
    for framework in frameworks.FRAMEWORKS:
        outer = [standing for standing in standings if standing.framework == framework.inside]
        for package, version in _releases(framework, packages):
            span = _range_of(framework, version, packages)
            standing = _standing(framework, package, version, span, outer)
            standings.append(standing)
            warnings += _warnings(framework, standing, span)
            is_recognised |= not (framework.inside or framework.is_incidental)
            shown += [] if framework.is_incidental else [standing]
    if is_recognised and not has_pattern:
        return Guarantees(packages.is_locked, standings, _summary(shown, packages.is_locked), warnings)
    if has_pattern:
        last = "Checkpoints and resume hold for the saves that `checkpoints.pattern` names"
        return Guarantees(packages.is_locked, standings, [last], warnings)
    if not packages.is_locked:
        last = "What holds for the script is known once its requirements are locked"
    else:
        other = " other" if any(standing.holds for standing in standings) else ""
        last = f"The lock has no{other} training framework that podlaunch recognises. {_OTHER_SCRIPTS}"
    lines = _summary([standing for standing in standings if standing.holds], packages.is_locked)
    return Guarantees(packages.is_locked, standings, [*lines, last], warnings)


def _releases(framework: Framework, packages: Packages) -> Sequence[tuple[str, Version | None]]:
    """Return the framework's package with each of its releases, or nothing if a script cannot use the framework."""
    package = next(filter(packages.has, framework.packages), None)
    if not package or (packages.is_locked and not all(map(packages.has, framework.needs))):
        return []
    return [(package, version) for version in packages.versions(package)] or [(package, None)]


def _range_of(framework: Framework, version: Version | None, packages: Packages) -> Range | None:
    for span in framework.ranges:
        is_within = version and SpecifierSet(span.versions).contains(version, prereleases=True)
        if is_within and (not span.beside or any(packages.meet(span.beside))):
            return span
    return None


def _standing(
    framework: Framework, package: str, version: Version | None, span: Range | None, outer: list[Standing]
) -> Standing:
    """Return what holds for one release. `outer` has the releases of the framework that this one trains through."""
    if span is None or version is None:
        return Standing(framework.name, package, str(version) if version else None, "unknown")
    holds = [guarantee for guarantee in framework.offers if guarantee not in span.lacks]
    if framework.inside:
        holds = [guarantee for guarantee in holds if outer and all(guarantee in each.holds for each in outer)]
    lacks = [guarantee for guarantee in framework.offers if guarantee in span.lacks]
    support: Support = "tested" if version in map(Version, framework.tested) else "supported"
    return Standing(framework.name, package, str(version), support, holds, lacks)


def _warnings(framework: Framework, standing: Standing, span: Range | None) -> list[str]:
    """Return the warning for a release that lacks a guarantee or is outside every range, if it is such a release."""
    start = f"if the script uses {framework.name} {standing.version}"
    if span and standing.lacks:
        return [f"{start}, podlaunch cannot promise {_listed(standing.lacks, 'or')}. {span.reason}".rstrip(". ")]
    if span is None and standing.version and not framework.is_incidental:
        oldest, newest = framework.tested[0], framework.tested[-1]
        advice = f"The newest tested release is {standing.package}=={newest}"
        if oldest != newest and Version(standing.version) < Version(oldest):
            advice += f", and the oldest is {oldest}"
        doubt = f"podlaunch cannot promise {_listed(framework.offers, 'or')}: that release is not in a supported range"
        return [f"{start}, {doubt}. {advice}".rstrip(". ")]
    return []


def _summary(standings: list[Standing], is_locked: bool) -> list[str]:
    """Return one line for each set of guarantees that some frameworks share, and one for unknown versions."""
    groups: dict[tuple[Guarantee, ...], dict[str, list[str]]] = {}
    conditions = {framework.name: framework.only_when for framework in frameworks.FRAMEWORKS}
    for standing in standings:
        if standing.holds:
            names = groups.setdefault(tuple(standing.holds), {}).setdefault(standing.support, [])
            names.append(f"{standing.framework} {standing.version} {conditions[standing.framework]}".rstrip())
    lines = []
    for holds, by_support in groups.items():
        parts = [f"{_listed(names)} ({_SUPPORT_WORDS[support]})" for support, names in by_support.items()]
        lines.append(f"{_listed(holds).capitalize()} hold{'s' if len(holds) == 1 else ''} for {'; '.join(parts)}")
    if unversioned := [standing.framework for standing in standings if not standing.version]:
        when = "unknown, since a URL has no version" if is_locked else "known once the requirements are locked"
        lines.append(f"What holds for {_listed(unversioned)} is {when}")
    return lines


def _listed(words: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
