"""Settles on one Python and one lock for a whole cluster, and builds that environment on every host."""

import functools
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from podlaunch.deploy import hostsystem, install_progress, locks, resolving, uv, wheelhouse
from podlaunch.deploy.environment_request import EnvironmentRequest, Variant
from podlaunch.deploy.output_progress import Relay
from podlaunch.deploy.pipconfig import PackageSources, read_sources, variables_in
from podlaunch.deploy.sources import pins_in, pins_on, sources_on
from podlaunch.errors import LaunchError
from podlaunch.progress import Event, Report, ignore
from podlaunch.spec import environment
from podlaunch.ssh.remote import CallOptions, Remote, on_each
from podlaunch_payload.helper import builds, devices
from podlaunch_payload.train.xla import libpython

PROXY_VARIABLES = [case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)]
_UV_PROGRESS = r"(\+|Using Python|Download(ing|ed)|Buil(ding|t)|Updat(ing|ed)|Prepared|Resolved|Installed|Checked) "
_FINDING_PYTHON = 0  # the first of the steps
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
    (
        "installed the packages, but they do not import",
        "Check the job's `requirements` against the error above.",
    ),
)


class BuildError(LaunchError):
    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


@dataclass(frozen=True)
class Pinned:
    label: str
    python: str
    lock: str
    imports: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    trial: str = ""
    torch_backend: str | None = None

    @property
    def sha256(self) -> str:
        return hashlib.sha256(f"python {self.python}\n{self.lock}".encode()).hexdigest()

    @property
    def name(self) -> str:
        return f"{self.label}-{self.sha256[:16]}"


# Puts a lock's packages on the hosts, and gives each one's folder of them.
WheelSupply = Callable[[Pinned], list[Path]]


def _pinned(wanted: EnvironmentRequest, variant: Variant, python: str, lock: str) -> Pinned:
    options = "".join(f"{option}\n" for option in wanted.source_options)
    return Pinned(
        wanted.label, python, options + lock, wanted.imports, wanted.variables, variant.trial, variant.torch_backend
    )


class Builder:
    def __init__(self, hosts: list[Remote], report: Report) -> None:
        self._hosts = hosts
        self._cluster = hosts[0].cluster
        self._report = report
        self._sources = read_sources()
        self._has_uv = False
        self.supply: WheelSupply | None = None  # for hosts that reach no index
        self._supplied: list[Path] = []
        self._seen: dict[str, list[str]] = {}  # the build ids of what every host has been found to have

    def find(self, wanted: EnvironmentRequest) -> Pinned | None:
        """What every host has built already, if that will do."""
        known = [
            _pinned(wanted, variant, python, lock)
            for variant in wanted.variants
            for python in wanted.pythons
            for lock in self._known_locks(wanted, variant, python)
        ]
        if not any(pinned.name in self._seen for pinned in known):
            self._look_for(known)
        return next((pinned for pinned in known if pinned.name in self._seen), None)

    def settle(self, wanted: EnvironmentRequest) -> Pinned:
        """Chooses the variant, the Python and the lock. A second run installs and looks up nothing."""
        for note in wanted.notes:
            self._report(Event("warning", note))
        if found := self.find(wanted):
            return found
        self._system.check_can_run(wanted.variants[-1].lock, self._where)
        variant = next(
            (each for each in wanted.variants[:-1] if self._is_obtainable(wanted, each)), wanted.variants[-1]
        )
        python = wanted.choose_python(variant, self._hosts_have)
        if not wanted.unlocked:
            return _pinned(wanted, variant, python, variant.lock)
        lock = resolving.kept(wanted, variant, python, self._system)
        if lock is None:
            flags = self._source_flags(variant.trial, variant.torch_backend, python)
            lock = resolving.resolve(wanted, variant, python, self._system, flags, self._report)
        return _pinned(wanted, variant, python, lock)

    def build(self, pinned: Pinned) -> list[str]:
        """Each host's build id, which changes whenever its environment is made anew."""
        if pinned.name not in self._seen:
            self._look_for([pinned])
        if pinned.name in self._seen:
            return self._seen[pinned.name]
        self._system.check_can_run(pinned.lock, self._where)
        self._report(Event("phase", f"Installing the {pinned.label} environment (Python {pinned.python})"))
        self._bring_uv()
        flags = self._source_flags(pinned.trial, pinned.torch_backend, pinned.python)
        self._supplied = self.supply(pinned) if self.supply else []
        return on_each(self._hosts, lambda remote: self._build_on(remote, pinned, flags, self._report))

    @functools.cached_property
    def _system(self) -> hostsystem.HostSystem:
        return hostsystem.found_on(self._hosts)

    @property
    def _where(self) -> str:
        return "this machine" if self._cluster.is_this_machine else f"a host of stack {self._cluster.stack}"

    def _known_locks(self, wanted: EnvironmentRequest, variant: Variant, python: str) -> list[str]:
        if wanted.unlocked:
            return resolving.every_kept(wanted, variant, python, self._cluster.platform)
        return [variant.lock]

    def _look_for(self, candidates: list[Pinned]) -> None:
        names = [pinned.name for pinned in candidates]
        built = on_each(
            self._hosts,
            lambda remote: remote.call(
                builds.ready_environments, folder=str(remote.host.folders.environments), names=names
            ),
        )
        self._seen |= {name: [each[name] for each in built] for name in names if all(name in each for each in built)}

    def _bring_uv(self) -> None:
        if not self._has_uv:
            uv.bring_to(self._hosts, self._sources, self._report)
            self._has_uv = True

    def _hosts_have(self, python: str) -> bool:
        def has(remote: Remote) -> bool:
            find = [self._uv(remote), "python", "find", "--system", "--no-project", python]
            return remote.run(find, env=self._uv_variables(remote)).exit_code == 0

        self._bring_uv()
        return all(on_each(self._hosts, has))

    def _is_obtainable(self, wanted: EnvironmentRequest, variant: Variant) -> bool:
        """Whether every host can get a preferred variant, and a Python for it."""
        python = wanted.choose_python(variant, self._hosts_have)
        names = ", ".join(pin.requirement for pin in locks.parse(variant.trial))
        self._report(Event("phase", f"Fetching {names} for Python {python}"))
        if self.supply:
            # Hosts that reach no index can seldom fetch a Python, so one that they have comes first.
            has_python = self._hosts_have(python) or not any(map(self._hosts_have, wanted.pythons))
            return has_python and wheelhouse.is_obtainable(variant.trial, python, self._cluster.platform)
        try:
            self._source_flags(variant.trial, variant.torch_backend, python)
        except BuildError as error:
            lacking = f"Python {python} for {names}" if error.step == _FINDING_PYTHON else names
            self._report(Event("warning", f"not every host can get {lacking}, so all use the larger default build"))
            return False
        return True

    def _source_flags(self, trial: str, torch_backend: str | None, python: str) -> list[str]:
        """What makes uv find the trial's packages on every host: the user's own sources, else torch's index."""

        def works(label: str, flags: list[str]) -> list[str]:
            on_each(
                self._hosts,
                lambda remote: self._build_on(remote, Pinned(label, python, trial), flags, ignore),
            )
            return flags

        try:
            return works("trial", []) if trial and not self.supply else []
        except BuildError as error:
            if error.step == _FINDING_PYTHON or not torch_backend or self._sources.no_index:
                raise
            return works(f"trial-{torch_backend}", ["--torch-backend", torch_backend])

    def _build_on(self, remote: Remote, pinned: Pinned, flags: list[str], report: Report) -> str:
        folder = remote.host.folders.environments / pinned.name
        if build := remote.call(builds.ready_environments, folder=str(folder.parent), names=[pinned.name]):
            return build[pinned.name]
        hidden = [*self._sources_for(pinned).confidential, *variables_in(pinned.lock).values()]
        relay = Relay(remote.worker, report, hidden, _UV_PROGRESS)
        steps = self._steps(remote, pinned, flags, folder)
        pins = locks.parse(pinned.lock)
        pins = pins_in(self._supplied[remote.worker], pins) if self._supplied else pins_on(remote, pins, report)
        with install_progress.reported(remote, folder.parent, pinned.label, report):
            lock = locks.exactly(locks.render(pins))
            result = remote.call_with(
                CallOptions(relay), builds.build_environment, path=str(folder), lock=lock, steps=steps
            )
        if result["failed_step"] is not None:
            what, advice = (text.format(python=pinned.python) for text in _STEP_FAILURES[result["failed_step"]])
            raise BuildError(f"{remote.label} {what}:\n{relay.tail()}{advice}", result["failed_step"])
        return str(result["build"])

    def _sources_for(self, pinned: Pinned) -> PackageSources:
        return self._sources.with_options(locks.options(pinned.lock))

    def _steps(self, remote: Remote, pinned: Pinned, flags: list[str], folder: Path) -> list[builds.Step]:
        sources = self._sources_for(pinned)
        if self._supplied:
            staged = [self._supplied[remote.worker].as_uri()]
            sources = PackageSources(no_index=True, find_links=staged, build_flags=sources.build_flags)
        else:
            sources = sources_on(remote, sources, pinned.lock, self._report)
        pins, python = locks.parse(pinned.lock), str(folder / "bin/python")
        install = [
            *(
                self._uv(remote),
                "pip",
                "sync",
                f"{folder}.txt",
                "--python",
                python,
                "--allow-empty-requirements",
            ),
            # A git requirement has no hash, only its commit; the hashes that are there are still checked.
            *(["--require-hashes"] if all(pin.hashes for pin in pins) else []),
            *sources.flags,
            *flags,
        ]
        commands = [
            [self._uv(remote), "venv", "--quiet", "--no-project", "--python", pinned.python, str(folder)],
            install if pins else [python, "-I", "-c", ""],
            [python, "-I", "-c", Path(libpython.__file__).read_text()],
            # Also compiles the bytecode that the job will need.
            [
                python,
                "-I",
                "-c",
                "import importlib,sys;[*map(importlib.import_module,sys.argv[1:])]",
                *pinned.imports,
            ],
        ]
        env = (
            environment.expand(pinned.variables, folder, pinned.python) | self._uv_variables(remote) | sources.variables
        )
        env |= variables_in(pinned.lock)  # uv expands them in URLs, so no password is written to the host's disk
        # Some libraries take the TPU or join the pod as they are imported, and would wait for hosts that do not build.
        # These two are for the build alone: the job gets the environment's own variables.
        env |= {"JAX_PLATFORMS": "cpu", "ENABLE_DISTRIBUTED_INIT": "0"}
        env["LD_PRELOAD"] = ""  # older TPU images preload tcmalloc, which aborts `import torch_xla`
        # Where there are TPU chips, `import torch_xla` needs the metadata server to learn their version.
        if self._cluster.is_this_machine and not devices.tpu_chips():
            env["TPU_SKIP_MDS_QUERY"] = "1"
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
