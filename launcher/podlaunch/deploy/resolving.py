"""Locks what a job leaves unlocked, on this machine for the hosts' system, and keeps the result."""

import hashlib
import tempfile
from pathlib import Path

from podlaunch import paths
from podlaunch.deploy import locks, uv
from podlaunch.deploy.hostsystem import IMAGES, HostSystem
from podlaunch.deploy.pipconfig import read_sources
from podlaunch.deploy.wanted import Variant, Wanted
from podlaunch.errors import InputError
from podlaunch.progress import Event, Report
from podlaunch_payload.helper import files


def every_kept(wanted: Wanted, variant: Variant, python: str, platform: str) -> list[str]:
    """The locks that were made for this request, for whichever version of the system."""
    made = _folder(wanted, variant, platform).glob(f"{python}-*.txt")
    return [path.read_text() for path in sorted(made, reverse=True)]


def kept(wanted: Wanted, variant: Variant, python: str, system: HostSystem) -> str | None:
    """The lock that was made for this system, or else for a cloud image that is no newer."""
    candidates = [system]
    if system.release and not system.is_mac:
        older = sorted((image.glibc for image in IMAGES if image.glibc <= system.release), reverse=True)
        candidates += [HostSystem(system.platform, glibc) for glibc in older]
    places = (_path(wanted, variant, python, candidate) for candidate in candidates)
    return next((path.read_text() for path in places if path.exists()), None)


def resolve(wanted: Wanted, variant: Variant, python: str, system: HostSystem, flags: list[str], report: Report) -> str:
    """Makes and keeps the variant's lock with the job's requirements added. `flags` are uv's, for finding packages."""
    report(Event("phase", "Locking the job's requirements"))
    base = locks.parse(variant.lock)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        constraints.write("\n".join([*(pin.constraint for pin in base), *wanted.constraints]))
        constraints.flush()
        arguments = [
            *("pip", "compile", "-", "--constraints", Path(constraints.name).as_uri()),
            *("--generate-hashes", "--no-header", "--no-annotate"),
            *("--python-version", python, "--python-platform", system.uv_target, *flags),
        ]
        request = "\n".join([*wanted.source_options, *wanted.unlocked])
        try:
            resolved = uv.run_here(arguments, read_sources(), request, variables=system.uv_variables)
        except uv.UvError as error:
            raise InputError(
                f"requirements: they cannot be locked for the {wanted.label} environment, for Python {python} on "
                f"{system.platform} with {system.release_name}:\n{error}\n"
                "Check their names and versions, or give the job an `environment` of its own."
            ) from None
    lock = locks.render(locks.extend(base, locks.parse(resolved)))
    files.write_atomically(_path(wanted, variant, python, system), lock.encode())
    return lock


def is_kept_exactly(wanted: Wanted, variant: Variant, python: str, system: HostSystem) -> bool:
    return _path(wanted, variant, python, system).exists()


def _folder(wanted: Wanted, variant: Variant, platform: str) -> Path:
    request = (variant.lock, wanted.unlocked, wanted.constraints, wanted.source_options, platform)
    return paths.cache() / "locks" / hashlib.sha256(repr(request).encode()).hexdigest()


def _path(wanted: Wanted, variant: Variant, python: str, system: HostSystem) -> Path:
    release = ".".join(map(str, system.release)) if system.release else "unknown"
    return _folder(wanted, variant, system.platform) / f"{python}-{release}.txt"
