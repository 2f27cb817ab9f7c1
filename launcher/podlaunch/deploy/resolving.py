"""Locks a job's unlocked requirements on this machine, for the hosts' system, and caches the lock."""

import hashlib
import re
import tempfile
import urllib.parse
from dataclasses import replace
from pathlib import Path

from podlaunch import paths
from podlaunch.deploy import locks, uv
from podlaunch.deploy.builds import failures, prebuilt
from podlaunch.deploy.builds.metadata import StatedMetadata
from podlaunch.deploy.environment_request import EnvironmentRequest, Variant
from podlaunch.deploy.hostsystem import HostSystem
from podlaunch.deploy.pipconfig import NO_ISOLATION, PackageSources, expand_variables, read_sources, variables_in
from podlaunch.errors import InputError
from podlaunch.progress import Event, Report
from podlaunch.spec.hardware import IMAGES
from podlaunch_payload.helper import files

_LACKS_WHEELS = re.compile(r"Wheels are required for `([^`]+)`")


def every_kept(request: EnvironmentRequest, variant: Variant, python: str, platform: str) -> list[str]:
    """Return the cached locks for this request, for every version of the operating system."""
    lock_files = _folder(request, variant, platform).glob(f"{python}-*.txt")
    return [path.read_text() for path in sorted(lock_files, reverse=True)]


def kept(request: EnvironmentRequest, variant: Variant, python: str, system: HostSystem) -> str | None:
    """Return the cached lock for this system, or else one for a cloud image that is no newer, or None."""
    candidates = [system]
    if system.release and not system.is_mac:
        older = sorted((image.glibc for image in IMAGES if image.glibc <= system.release), reverse=True)
        candidates += [HostSystem(system.platform, glibc) for glibc in older]
    lock_files = (_path(request, variant, python, candidate) for candidate in candidates)
    return next((path.read_text() for path in lock_files if path.exists()), None)


def resolve(
    request: EnvironmentRequest, variant: Variant, python: str, system: HostSystem, flags: list[str], report: Report
) -> str:
    """Make and cache the variant's lock with the job's requirements added. `flags` tell uv where to find packages."""
    report(Event("phase", "Locking the job's requirements"))
    base, asked = locks.parse(variant.lock), locks.parse("\n".join(request.unlocked))
    constraint_pins = locks.parse("\n".join(request.constraints))
    sources = read_sources().with_options(request.source_options)
    # Unless the job asks for such builds, a source's `torch==2.13.0+cpu` must not replace the lock's `torch==2.13.0`.
    names_builds = sources.own_indexes or any("+" in pin.version for pin in [*asked, *constraint_pins])
    kept_versions = [pin.constraint if names_builds else locks.exactly(pin.constraint) for pin in base]
    with tempfile.TemporaryDirectory() as scratch:
        constraints = Path(scratch, "constraints.txt")
        constraints.write_text("\n".join([*kept_versions, *(pin.constraint for pin in constraint_pins)]))
        arguments = [
            *("pip", "compile", "-", "--constraints", constraints.as_uri()),
            *("--generate-hashes", "--no-header", "--no-annotate"),
            *("--python-version", python, "--python-platform", system.uv_target, *flags),
            *sources.release_flags,
        ]

        def run_uv(pins: list[locks.Pin], more_flags: list[str]) -> list[locks.Pin]:
            chosen = _from_own_indexes([*arguments, *more_flags], sources, pins, system, report)
            lines = "\n".join(pin.constraint for pin in [*pins, *chosen])
            resolved = _compile([*arguments, *more_flags], sources, lines, system, report)
            return [_as_asked(pin, [*asked, *constraint_pins, *chosen]) for pin in locks.parse(resolved)]

        metadata = StatedMetadata(request.source_options, sources, python, system, Path(scratch))
        try:
            pins = locks.extend(base, metadata.resolve(asked, run_uv))
        except uv.UvError as error:
            advice = "Check their names and versions, or give the job an `environment` of its own."
            if failures.find(str(error)):
                advice = f"If only the hosts can build that package, write {NO_ISOLATION} after its requirement."
            raise InputError(
                f"requirements: they cannot be locked for the {request.label} environment, for Python {python} on "
                f"{system.platform} with {system.release_name}:\n{error}\n{advice}"
            ) from None
    prebuilt.check_torch(pins)
    lock = locks.render(metadata.finish(pins, request.variables))
    files.write_atomically(_path(request, variant, python, system), lock.encode())
    return lock


def _from_own_indexes(
    arguments: list[str], sources: PackageSources, asked: list[locks.Pin], system: HostSystem, report: Report
) -> list[locks.Pin]:
    """Pin each package that has an index of its own, so that a newer release elsewhere cannot take its place."""
    chosen = []
    for index in dict.fromkeys(sources.own_indexes.values()):
        names = {name for name, own in sources.own_indexes.items() if own == index}
        request = "\n".join(pin.constraint for pin in asked if pin.name in names)
        resolved = _compile(arguments, replace(sources, index=index, extra_indexes=[]), request, system, report)
        chosen += [pin for pin in locks.parse(resolved) if pin.name in names]
    return chosen


def _compile(arguments: list[str], sources: PackageSources, request: str, system: HostSystem, report: Report) -> str:
    """Run uv's resolver.

    uv has no --prefer-binary. For that option, source builds are allowed only for packages that have no wheel.
    """

    def run(*flags: str) -> str:
        return uv.run_here([*arguments, *flags], sources, request, variables=system.uv_variables)

    from_source = {pin.name for pin in locks.parse(request) if pin.is_source_url}
    while sources.prefers_binary:
        try:
            return run("--only-binary=:all:", *(f"--no-binary={name}" for name in sorted(from_source)))
        except uv.UvError as error:
            if not (without_wheels := set(_LACKS_WHEELS.findall(str(error))) - from_source):
                resolved = run()
                report(Event("warning", "--prefer-binary is not used: with it the requirements cannot be locked"))
                return resolved
            from_source |= without_wheels
    return run()


def _as_asked(pin: locks.Pin, asked: list[locks.Pin]) -> locks.Pin:
    """Give a resolved pin the hashes that the user wrote, and its git URL as written, since uv blanks a password."""
    for given in asked:
        is_same = given.url == pin.url if given.url else given.name == pin.name and given.version in ("", pin.version)
        if is_same and given.hashes:
            return replace(pin, hashes=given.hashes)
        if given.url and pin.url.startswith("git+") and _repository(given.url) == _repository(pin.url):
            written, resolved = (locks.split_revision(url.partition("#")[0])[0] for url in (given.url, pin.url))
            if not locks.split_revision(expand_variables(written))[1]:  # unless a variable holds the revision too
                return replace(pin, requirement=pin.requirement.replace(resolved, written))
    return pin


def _repository(url: str) -> tuple[str, str]:
    """Return a git URL's host and path."""
    parts = urllib.parse.urlsplit(locks.split_revision(expand_variables(url).partition("#")[0])[0])
    return parts.netloc.rpartition("@")[2], parts.path


def is_kept_exactly(request: EnvironmentRequest, variant: Variant, python: str, system: HostSystem) -> bool:
    """Return whether a lock is cached for exactly this system."""
    return _path(request, variant, python, system).exists()


def _folder(request: EnvironmentRequest, variant: Variant, platform: str) -> Path:
    key = (variant.lock, request.unlocked, request.constraints, request.source_options, platform)
    # A variable may name a branch or an index, so another value is another request.
    values = variables_in(" ".join([*request.unlocked, *request.constraints, *request.source_options]))
    return paths.cache() / "locks" / hashlib.sha256(f"{key!r}{values or ''}".encode()).hexdigest()


def _path(request: EnvironmentRequest, variant: Variant, python: str, system: HostSystem) -> Path:
    release = ".".join(map(str, system.release)) if system.release else "unknown"
    return _folder(request, variant, system.platform) / f"{python}-{release}.txt"
