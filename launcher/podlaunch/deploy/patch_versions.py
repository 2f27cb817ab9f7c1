"""Compares the versions in a job's lock with those that podlaunch's patches are tested with, or known to break on."""

import contextlib
from collections.abc import Mapping

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from podlaunch.deploy import locks, resolving
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.errors import InputError
from podlaunch_payload.startup import table
from podlaunch_payload.startup.table import Patch


def known_pins(request: EnvironmentRequest, platform: str) -> list[locks.Pin]:
    """Return the pins of every lock that the job may get. If it has no lock yet, return those that it asks for."""
    resolved = [
        lock
        for variant in request.variants
        for python in request.pythons
        for lock in resolving.every_kept(request, variant, python, platform)
    ]
    if resolved:
        return locks.parse("\n".join(resolved))
    # A requirement with a marker may not apply to the hosts, and then says nothing of their version.
    unconditional = [pin for pin in locks.parse("\n".join(request.unlocked)) if not pin.marker]
    return locks.parse("\n".join(variant.lock for variant in request.variants)) + unconditional


def check(pins: list[locks.Pin], variables: Mapping[str, str], trainer: str | None) -> str | None:
    """Raise InputError if the job is certain to fail in a patch. Otherwise return a one-line warning, or None.

    `variables` are the job's environment variables. `trainer` is the bundled trainer that it runs, or None for a
    script, which may never import the patched module.
    """
    doubts: dict[str, str] = {}  # one for each package
    for patch in table.patches_for(variables):
        own_pins = [pin for pin in pins if pin.name == patch.package]
        versions = _versions(own_pins)
        broken = [version for version in versions if _is_broken(patch, version)]
        untested = [version for version in versions if f"{version.major}.{version.minor}" not in patch.tested]
        # A lock can have several versions, of which markers choose one on the host.
        if broken and len(broken) == len(own_pins) and trainer in patch.needed_by:
            raise InputError(
                f"environment: `train` cannot run with {patch.package} {broken[0]}, because podlaunch's patch of "
                f"{patch.module} fails with {patch.package}{patch.broken}. "
                f"Put {patch.package}=={patch.tested[-1]}.* in the job's requirements, or use a bundled environment."
            )
        if broken:
            doubts[patch.package] = f"{patch.package} {broken[0]} (known to fail if the job uses {patch.module})"
        elif untested:
            doubts.setdefault(patch.package, f"{patch.package} {untested[0]} (tested: {patch.tested[-1]})")
    return f"podlaunch is not tested with {', '.join(doubts.values())}" if doubts else None


def _versions(pins: list[locks.Pin]) -> list[Version]:
    versions = []
    for pin in pins:
        with contextlib.suppress(InvalidVersion):  # a URL or a range has no single version
            versions.append(Version(pin.version))
    return versions


def _is_broken(patch: Patch, version: Version) -> bool:
    return bool(patch.broken) and SpecifierSet(patch.broken).contains(version, prereleases=True)
