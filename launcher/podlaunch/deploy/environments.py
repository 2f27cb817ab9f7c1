"""Chooses one Python and one lock for a whole cluster, and builds that environment on every host."""

import contextlib
import functools
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from podlaunch.deploy import bundles, hostsystem, locks, resolving, uv, wheelhouse
from podlaunch.deploy.builds import failures, recognising
from podlaunch.deploy.builds.wheels import BuiltWheel
from podlaunch.deploy.environment_request import EnvironmentRequest, Variant
from podlaunch.deploy.output_progress import Relay
from podlaunch.deploy.pipconfig import NO_ISOLATION, PackageSources, read_sources, variables_in
from podlaunch.deploy.sources import pins_in, pins_on, sources_on
from podlaunch.errors import LaunchError
from podlaunch.progress import Event, Report, ignore, size_text
from podlaunch.spec import environment
from podlaunch.ssh.remote import CallOptions, Remote, on_each
from podlaunch.ssh.session import ClosedError
from podlaunch_payload.helper import builds, devices
from podlaunch_payload.train.xla import libpython

PROXY_VARIABLES = [case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)]
_UV_PROGRESS = r"(\+|Using Python|Download(ing|ed)|Buil(ding|t)|Updat(ing|ed)|Prepared|Resolved|Installed|Checked) "
_DISK_CHECK_SECONDS, _NOTICEABLE_BYTES = 3, 10**6
_FINDING_PYTHON = 0  # the index of the first build step
# For each build step, what its failure means and what to do.
_STEP_FAILURES = (
    (
        "has no Python {python}, and uv could not fetch one",
        "Install Python {python} there, or give it internet access.",
    ),
    (
        "could not install the packages",
        "Check that it reaches your package index and any git repositories, and has disk space, git and a compiler.",
    ),
    (
        "has a Python {python} without the shared library that torch_xla needs",
        "Add `apt: [libpython{python}]` to the job.",
    ),
    ("installed the packages, but they do not import", "Check the job's `requirements` against the error above."),
)


class BuildError(LaunchError):
    """A host could not build an environment. `step` is the failed step's index in `_STEP_FAILURES`."""

    def __init__(self, message: str, step: int, failure: failures.BuildFailure | None = None) -> None:
        super().__init__(message)
        self.step = step
        self.failure = failure  # of a source package's own build, if that was the cause


@dataclass(frozen=True)
class Pinned:
    """An environment whose Python and lock are decided. A run stores it, so that every attempt gets the same one."""

    label: str
    python: str
    lock: str
    imports: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    trial: str = ""
    torch_backend: str | None = None
    unisolated: list[str] = field(
        default_factory=list
    )  # packages that are built beside the rest, if they have no wheel
    wheels: list[BuiltWheel] = field(default_factory=list)  # installed in place of those packages' sources
    left_out: list[str] = field(default_factory=list)  # packages of the lock that are not installed

    @property
    def sha256(self) -> str:
        changes = [*(wheel.file.sha256 for wheel in self.wheels), *(f"without {name}" for name in self.left_out)]
        return hashlib.sha256(f"python {self.python}\n{self.lock}{' '.join(changes)}".encode()).hexdigest()

    @property
    def fetched(self) -> "Pinned":
        """The part of the environment that comes from the package sources."""
        if not (others := {*self.left_out, *(wheel.package for wheel in self.wheels)}):
            return self
        pins = [pin for pin in locks.parse(self.lock) if pin.name not in others]
        return replace(
            self, lock=locks.with_options(locks.options(self.lock), locks.render(pins)), wheels=[], left_out=[]
        )

    @property
    def name(self) -> str:
        return f"{self.label}-{self.sha256[:16]}"


# Puts a lock's packages on the hosts, and returns each host's folder of packages.
WheelSupply = Callable[[Pinned], list[Path]]
# Puts a named bundle in a folder on each host.
Placer = Callable[[str, bundles.Bundle, list[Path]], None]


def _pinned(request: EnvironmentRequest, variant: Variant, python: str, lock: str) -> Pinned:
    lock = locks.with_options(request.source_options, lock)
    plain = Pinned(
        request.label, python, lock, request.imports, request.variables, variant.trial, variant.torch_backend
    )
    return replace(plain, unisolated=recognising.unisolated_in(lock, request.variables))


class Builder:
    """Chooses and builds environments on a cluster's hosts."""

    def __init__(self, hosts: list[Remote], report: Report) -> None:
        self._hosts = hosts
        self._cluster = hosts[0].cluster
        self._report = report
        self._sources = read_sources()
        self._has_uv = False
        self.supply: WheelSupply | None = None  # for hosts that reach no index
        self.place: Placer = self._place_over_ssh  # for wheels that a host has built
        self._supplied: list[Path] = []
        self._build_ids: dict[str, list[str]] = {}  # by environment, for those that every host is known to have

    def find(self, request: EnvironmentRequest) -> Pinned | None:
        """Return an environment that satisfies the request and that every host has built already, or None."""
        candidates = [
            _pinned(request, variant, python, lock)
            for variant in request.variants
            for python in request.pythons
            for lock in self._known_locks(request, variant, python)
        ]
        if not any(pinned.name in self._build_ids for pinned in candidates):
            self._look_up_builds(candidates)
        return next((pinned for pinned in candidates if pinned.name in self._build_ids), None)

    def choose(self, request: EnvironmentRequest) -> Pinned:
        """Choose the variant, the Python and the lock. If the hosts have a matching build, no index is contacted."""
        for note in request.notes:
            self._report(Event("warning", note))
        if existing := self.find(request):
            return existing
        self.system.check_can_run(request.variants[-1].lock, self._where)
        *preferred, default = request.variants
        variant = next((variant for variant in preferred if self._is_obtainable(request, variant)), default)
        python = request.choose_python(variant, self._hosts_have)
        if not request.unlocked:
            return _pinned(request, variant, python, variant.lock)
        lock = resolving.kept(request, variant, python, self.system)
        if lock is None:
            flags = self._source_flags(variant.trial, variant.torch_backend, python)
            lock = resolving.resolve(request, variant, python, self.system, flags, self._report)
        return _pinned(request, variant, python, lock)

    def build(self, pinned: Pinned) -> list[str]:
        """Build the environment where it is missing. Return each host's build id, which changes with each rebuild."""
        if pinned.name not in self._build_ids:
            self._look_up_builds([pinned])
        if pinned.name in self._build_ids:
            return self._build_ids[pinned.name]
        self.system.check_can_run(pinned.lock, self._where)
        self._report(Event("phase", f"Installing the {pinned.label} environment (Python {pinned.python})"))
        self._ensure_uv()
        flags = self._source_flags(pinned.trial, pinned.torch_backend, pinned.python)
        self._supplied = self.supply(pinned.fetched) if self.supply else []
        for wheel in pinned.wheels:
            self.place(wheel.package, wheel.bundle, [_folder_of(wheel, remote) for remote in self._hosts])
        return on_each(self._hosts, lambda remote: self._build_on(remote, pinned, flags, self._report))

    def variables(self, remote: Remote, pinned: Pinned) -> dict[str, str]:
        """Return the variables with which a host installs an environment, or builds a package in it."""
        env = environment.expand(pinned.variables, remote.host.folders.environments / pinned.name, pinned.python)
        env |= self._uv_variables(remote)
        # Some libraries take the TPU or join the pod as they are imported, and would wait for hosts that do not build.
        # These two are for the build alone: the job gets the environment's own variables.
        env |= {"JAX_PLATFORMS": "cpu", "ENABLE_DISTRIBUTED_INIT": "0"}
        env["LD_PRELOAD"] = ""  # older TPU images preload tcmalloc, which aborts `import torch_xla`
        # Where there are TPU chips, `import torch_xla` needs the metadata server to learn their version.
        if self._cluster.is_this_machine and not devices.tpu_chips():
            env["TPU_SKIP_MDS_QUERY"] = "1"
        return env

    def _place_over_ssh(self, name: str, bundle: bundles.Bundle, targets: list[Path]) -> None:
        on_each(
            self._hosts, lambda remote: bundles.place_in(remote, name, bundle, targets[remote.worker], self._report)
        )

    @functools.cached_property
    def system(self) -> hostsystem.HostSystem:
        return hostsystem.found_on(self._hosts)

    @property
    def _where(self) -> str:
        return "this machine" if self._cluster.is_this_machine else f"a host of stack {self._cluster.stack}"

    def _known_locks(self, request: EnvironmentRequest, variant: Variant, python: str) -> list[str]:
        if request.unlocked:
            return resolving.every_kept(request, variant, python, self._cluster.platform)
        return [variant.lock]

    def _look_up_builds(self, candidates: list[Pinned]) -> None:
        """Record the build ids of the candidates that every host has."""
        names = [pinned.name for pinned in candidates]
        built = on_each(self._hosts, lambda remote: _builds_on(remote, names))
        for name in names:
            if all(name in host_builds for host_builds in built):
                self._build_ids[name] = [host_builds[name] for host_builds in built]

    def _ensure_uv(self) -> None:
        if not self._has_uv:
            uv.bring_to(self._hosts, self._sources, self._report)
            self._has_uv = True

    def _hosts_have(self, python: str) -> bool:
        def has(remote: Remote) -> bool:
            find = [self._uv(remote), "python", "find", "--system", "--no-project", python]
            return remote.run(find, env=self._uv_variables(remote)).exit_code == 0

        self._ensure_uv()
        return all(on_each(self._hosts, has))

    def _is_obtainable(self, request: EnvironmentRequest, variant: Variant) -> bool:
        """Return whether every host can get a preferred variant, and a Python for it."""
        if not request.pythons_of(variant):
            return False
        python = request.choose_python(variant, self._hosts_have)
        names = ", ".join(pin.requirement for pin in locks.parse(variant.trial))
        self._report(Event("phase", f"Fetching {names} for Python {python}"))
        if self.supply:
            # Hosts that reach no index can seldom fetch a Python, so one that they have comes first.
            has_python = self._hosts_have(python) or not any(map(self._hosts_have, request.pythons))
            return has_python and wheelhouse.is_obtainable(variant.trial, python, self._cluster.platform)
        try:
            self._source_flags(variant.trial, variant.torch_backend, python)
        except BuildError as error:
            missing = f"Python {python} for {names}" if error.step == _FINDING_PYTHON else names
            self._report(Event("warning", f"not every host can get {missing}, so all use the larger default build"))
            return False
        return True

    def _source_flags(self, trial: str, torch_backend: str | None, python: str) -> list[str]:
        """Return the uv flags with which every host can install the trial's packages.

        The user's own sources are tried first, and then torch's index.
        """

        def works(label: str, flags: list[str]) -> list[str]:
            on_each(self._hosts, lambda remote: self._build_on(remote, Pinned(label, python, trial), flags, ignore))
            return flags

        try:
            return works("trial", []) if trial and not self.supply else []
        except BuildError as error:
            if error.step == _FINDING_PYTHON or not torch_backend or self._sources.no_index:
                raise
            return works(f"trial-{torch_backend}", ["--torch-backend", torch_backend])

    def _build_on(self, remote: Remote, pinned: Pinned, flags: list[str], report: Report) -> str:
        folder = remote.host.folders.environments / pinned.name
        if build := _builds_on(remote, [pinned.name]):
            return build[pinned.name]
        hidden = [*self._sources_for(pinned).confidential, *variables_in(pinned.lock).values()]
        relay = Relay(remote.worker, _until_a_failed_build(report), hidden, _UV_PROGRESS)
        steps = self._steps(remote, pinned, flags, folder)
        pins = locks.parse(pinned.fetched.lock)
        pins = pins_in(self._supplied[remote.worker], pins) if self._supplied else pins_on(remote, pins, report)
        for wheel in pinned.wheels:
            url = (_folder_of(wheel, remote) / wheel.file.path).as_uri()
            pins.append(locks.Pin(f"{wheel.package} @ {url}", hashes=(f"--hash=sha256:{wheel.file.sha256}",)))
        with _reporting_disk_use(remote, folder.parent, pinned.label, report):
            lock = locks.exactly(locks.render(pins))
            result = remote.call_with(CallOptions(relay), builds.build_environment, str(folder), lock, steps)
        if result["failed_step"] is not None:
            if (failure := failures.find(relay.output())) and failure.pin:
                message = f"{remote.label} could not build {failure.pin.name}:\n{failure.reason}{failure.advice}"
                if not failure.missing_module:
                    message += f" If it must be built against the job's packages, write {NO_ISOLATION} after it."
                raise BuildError(message, result["failed_step"], failure)
            what, advice = (text.format(python=pinned.python) for text in _STEP_FAILURES[result["failed_step"]])
            raise BuildError(f"{remote.label} {what}:\n{relay.tail()}{advice}", result["failed_step"])
        return str(result["build"])

    def _sources_for(self, pinned: Pinned) -> PackageSources:
        return self._sources.with_options(locks.options(pinned.lock))

    def _steps(self, remote: Remote, pinned: Pinned, flags: list[str], folder: Path) -> list[builds.Step]:
        """Return the commands that build the environment, in the order of `_STEP_FAILURES`."""
        sources = self._sources_for(pinned)
        if self._supplied:
            staged = [self._supplied[remote.worker].as_uri()]
            sources = PackageSources(no_index=True, find_links=staged, build_flags=sources.build_flags)
        else:
            sources = sources_on(remote, sources, pinned.fetched.lock, self._report)
        pins, python = locks.parse(pinned.fetched.lock), str(folder / "bin/python")
        install = [
            *(self._uv(remote), "pip", "sync", f"{folder}.txt", "--python", python, "--allow-empty-requirements"),
            # A git requirement has no hash, only its commit; the hashes that are there are still checked.
            *(["--require-hashes"] if all(pin.hashes for pin in pins) else []),
            *sources.flags,
            *flags,
        ]
        commands = [
            [self._uv(remote), "venv", "--quiet", "--no-project", "--python", pinned.python, str(folder)],
            install if pins or pinned.wheels else [python, "-I", "-c", ""],
            [python, "-I", "-c", Path(libpython.__file__).read_text()],
            # Also compiles the bytecode that the job will need.
            [python, "-I", "-c", "import importlib,sys;[*map(importlib.import_module,sys.argv[1:])]", *pinned.imports],
        ]
        env = self.variables(remote, pinned) | sources.variables
        env |= variables_in(pinned.lock)  # uv expands them in URLs, so no password is written to the host's disk
        # Released wheels are often renamed for a torch and a CUDA, and their metadata keeps another version.
        env["UV_SKIP_WHEEL_FILENAME_CHECK"] = "1"
        return [{"command": command, "env": env, "cwd": str(folder.parent)} for command in commands]

    @staticmethod
    def _uv(remote: Remote) -> str:
        return str(remote.host.folders.uv(uv.version()))

    def _uv_variables(self, remote: Remote) -> dict[str, str]:
        cache = remote.host.folders.cache
        proxies = PROXY_VARIABLES if self._cluster.is_this_machine else []
        return {
            **{name: os.environ[name] for name in (*proxies, "UV_PYTHON_INSTALL_MIRROR") if name in os.environ},
            "UV_CACHE_DIR": str(cache / "uv-cache"),
            "UV_PYTHON_INSTALL_DIR": str(cache / "python"),
            "NO_COLOR": "1",
            "PYTHONPATH": "",
            "PYTHONHOME": "",
        }


def _folder_of(wheel: BuiltWheel, remote: Remote) -> Path:
    return remote.host.folders.input(wheel.bundle.digest)


def _until_a_failed_build(report: Report) -> Report:
    """Return a report that drops uv's account of a failed build. The build is tried another way, or explained."""
    has_failed = False

    def pass_on(event: Event) -> None:
        nonlocal has_failed
        has_failed = has_failed or bool(failures.FAILED_TO_BUILD.search(event.message))
        if not has_failed:
            report(event)

    return pass_on


def _builds_on(remote: Remote, names: list[str]) -> dict[str, str]:
    """Return the build id of each of these environments that a host has."""
    return remote.call(builds.ready_environments, str(remote.host.folders.environments), names)


@contextlib.contextmanager
def _reporting_disk_use(remote: Remote, folder: Path, label: str, report: Report) -> Iterator[None]:
    """Report an installation's bytes and rate. uv prints neither, so they are estimated from the disk's free space."""
    done = threading.Event()

    def watch() -> None:
        with contextlib.suppress(LaunchError, ClosedError):
            free_at_start = free = remote.free_bytes(folder)
            since = time.monotonic()
            while not done.wait(_DISK_CHECK_SECONDS):
                written = free - remote.free_bytes(folder)
                if written > _NOTICEABLE_BYTES and not done.is_set():
                    free, rate, since = free - written, written / (time.monotonic() - since), time.monotonic()
                    message = f"{label}: {size_text(free_at_start - free)} written, {size_text(rate)}/s"
                    report(Event("detail", message, remote.worker, is_transient=True))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
