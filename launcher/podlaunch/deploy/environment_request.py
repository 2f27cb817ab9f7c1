"""Works out which environment a job asks for, without contacting a host."""

import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.specifiers import SpecifierSet

from podlaunch.deploy import locks, requirements, uv
from podlaunch.deploy.builds import prebuilt
from podlaunch.deploy.pipconfig import NO_ISOLATION, PackageSources
from podlaunch.errors import InputError
from podlaunch.spec import environment
from podlaunch.spec.job import is_local_wheel
from podlaunch_payload import text

_PYTHONS = ["3.11", "3.12", "3.13", "3.14"]


@dataclass(frozen=True)
class Variant:
    """One build of an environment.

    `trial` is the part of the lock that some hosts may be unable to get. It is installed alone first, as a test.
    """

    lock: str
    trial: str = ""
    torch_backend: str | None = None
    pythons: list[str] = field(default_factory=list, compare=False)  # if it has fewer than its environment


@dataclass(frozen=True)
class EnvironmentRequest:
    """The environment that a job asks for.

    The first variant that every host can get is used, and the requirements in `unlocked` are resolved on top of it.
    """

    label: str
    pythons: list[str]
    variants: list[Variant]
    unlocked: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    source_options: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    platforms: list[str] = field(default_factory=list, compare=False)  # where it can be built; empty for anywhere
    notes: list[str] = field(default_factory=list, compare=False)  # warnings about lines of its file that are not used

    @property
    def package_names(self) -> set[str]:
        return {pin.name for pin in self._pins(self.variants[-1])}

    def plus(self, more: list[str]) -> "EnvironmentRequest":
        """Return the request with `more` requirements added."""
        return replace(self, unlocked=[*self.unlocked, *more])

    def with_requirements(self, lines: list[str], job_folder: Path) -> "EnvironmentRequest":
        """Return the request with a job's `requirements` added. Refuse a named wheel that cannot work with it."""
        request = self
        for line in lines:
            if line.endswith(NO_ISOLATION) or is_local_wheel(line):
                read = requirements.read_line(line, job_folder)
                request = replace(request.plus(_lines(read.pins)), source_options=request.source_options + read.options)
            else:  # stored runs and locks are found by these lines, so they stay as typed
                request = request.plus([line])
        pins = request._pins(request.variants[-1])
        prebuilt.check_python(pins, request.pythons)
        prebuilt.check_torch(pins)
        return request

    def _pins(self, variant: Variant) -> list[locks.Pin]:
        return locks.parse("\n".join([variant.lock, *self.unlocked]))

    def pythons_of(self, variant: Variant) -> list[str]:
        """Return the Pythons that a variant can have. A wheel that the job names may leave only one, or none."""
        return prebuilt.pythons_for(self._pins(variant), variant.pythons or self.pythons)

    def choose_python(self, variant: Variant, hosts_have: Callable[[str], bool]) -> str:
        """Return the first of the variant's Pythons that every host has, or else its first, which uv then downloads."""
        pythons = self.pythons_of(variant) or variant.pythons or self.pythons
        return next(filter(hosts_have, pythons), pythons[0])

    def is_satisfied_by(self, earlier: "EnvironmentRequest") -> bool:
        """Return whether a build for `earlier` can be used: nothing differs, except that more Pythons are allowed."""
        return set(earlier.pythons) <= set(self.pythons) and replace(self, pythons=earlier.pythons) == earlier


def read_environment(name_or_path: str, platform: str, job_folder: Path | None = None) -> EnvironmentRequest:
    """Read a bundled environment, an environment's folder, a uv.lock or a requirements file.

    Local paths in a requirements file start from `job_folder`, or without it from the file's folder.
    """
    path = environment.bundled_environments().get(name_or_path) or Path(name_or_path)
    if path.is_dir():
        return _from_folder(path, platform)
    if path.name == "uv.lock":
        return _from_uv_lock(path)
    return _from_requirements(path, job_folder or path.parent)


def _from_folder(folder: Path, platform: str) -> EnvironmentRequest:
    spec = environment.read_wants(folder)
    is_locked = (folder / environment.LOCK).exists()
    variants = [Variant(text.read_small(folder / environment.LOCK) if is_locked else "")]
    preferred, preferred_lock = spec.preferred, folder / environment.PREFERRED_LOCK
    if preferred and preferred_lock.exists() and environment.is_among(platform, preferred.platforms):
        lock, names = text.read_small(preferred_lock), {locks.Pin(requirement).name for requirement in preferred.wants}
        trial = locks.render([pin for pin in locks.parse(lock) if pin.name in names])
        if pythons := [python for python in spec.python if python in (preferred.python or spec.python)]:
            variants.insert(0, Variant(lock, trial, preferred.torch_backend, pythons))
    label = re.sub(r"[^\w.-]", "-", folder.name)
    unlocked = [] if is_locked else spec.wants
    return EnvironmentRequest(
        label, spec.python, variants, unlocked, imports=spec.imports, variables=spec.variables, platforms=spec.platforms
    )


def _from_uv_lock(path: Path) -> EnvironmentRequest:
    export = ["export", "--frozen", "--no-emit-workspace", "--no-dev", "--no-header", "--no-annotate"]
    try:
        lock = uv.run_here(export, PackageSources(), cwd=path.parent)
    except uv.UvError as error:
        raise InputError(
            f"{path} cannot be read:\n{error}\nKeep it beside its pyproject.toml, and run `uv lock`."
        ) from None
    project = tomllib.loads(path.read_text())
    allowed = SpecifierSet(project.get("requires-python", ""))
    pythons = [python for python in _PYTHONS if f"{python}.0" in allowed or f"{python}.99" in allowed]
    if not pythons:
        raise InputError(f"{path} requires Python {allowed}, and jobs run on {', '.join(_PYTHONS)}. Widen it.")
    exported = requirements.read_lines(lock, path)
    if any(pin.url.startswith("file:") for pin in exported.pins):  # the project's path dependencies
        lock = locks.render(exported.pins)
    return EnvironmentRequest(
        "project", pythons, [Variant(lock)], source_options=_registries_of(path, project), notes=exported.notes
    )


def _registries_of(path: Path, project: dict[str, list[dict[str, dict[str, str]]]]) -> list[str]:
    """Return options for the indexes that the project names. The default index is left to the user's pip settings."""
    settings = tomllib.loads(path.with_name("pyproject.toml").read_text()).get("tool", {}).get("uv", {})
    used = {package.get("source", {}).get("registry", "").rstrip("/") for package in project.get("package", [])}
    named = [index.get("url", "") for index in settings.get("index", [])]
    return [f"--extra-index-url {url}" for url in named if url.startswith("http") and url.rstrip("/") in used]


def _from_requirements(path: Path, job_folder: Path) -> EnvironmentRequest:
    parsed = requirements.read(path, job_folder)
    request = EnvironmentRequest("own", _PYTHONS, [Variant("")], source_options=parsed.options, notes=parsed.notes)
    is_locked = all(pin.hashes and pin.url != pin.requirement for pin in parsed.pins)
    if parsed.pins and is_locked and not parsed.constraints:
        return replace(request, variants=[Variant(locks.render(parsed.pins))])
    return replace(request, unlocked=_lines(parsed.pins), constraints=_lines(parsed.constraints))


def _lines(pins: list[locks.Pin]) -> list[str]:
    return [" ".join([pin.constraint, *pin.hashes]) for pin in pins]
