"""Installs an environment whose packages may build against each other, with each such build done once."""

import contextlib
import email
import json
import re
import threading
import time
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from podlaunch.deploy import apt_setup, bundles, locks, uv
from podlaunch.deploy.builds import plans, prebuilt, recognising, wheels
from podlaunch.deploy.builds.failures import BuildFailure
from podlaunch.deploy.builds.plans import BuildPlan
from podlaunch.deploy.builds.project import PACKED_ROOT
from podlaunch.deploy.builds.wheels import BuiltWheel
from podlaunch.deploy.environments import Builder, BuildError, Pinned
from podlaunch.deploy.output_progress import Relay
from podlaunch.errors import LaunchError, RefusedError
from podlaunch.progress import Event, Report, duration_text
from podlaunch.spec import hardware
from podlaunch.spec.cluster import Cluster
from podlaunch.ssh.remote import CallOptions, Remote, on_each
from podlaunch.ssh.transfer import download, list_files
from podlaunch_payload.errors import MISSING_PACKAGES_EXIT_CODE
from podlaunch_payload.helper import builds, commands, files, filesystem
from podlaunch_payload.train.tasks import messages

_PROGRESS_SECONDS = 15
_OUTPUT = "wheel"  # the wheel's folder, in the build's


class WheelStore(Protocol):
    """A place beyond this machine where wheels are kept."""

    def fetch(self, key: str) -> BuiltWheel | None:
        """Bring the wheel of this key into this machine's cache, if there is one."""

    def keep(self, wheel: BuiltWheel) -> None: ...


def expected_capabilities(cluster: Cluster) -> list[str]:
    """Return the compute capability of a cluster's GPUs, if their name tells it."""
    gpu = hardware.find_gpu(cluster.device_name) if cluster.accelerator == "gpu" else None
    return [gpu.capability] if gpu else []


class Installer:
    """Installs a job's environment. `env` is the job's, which the builds get."""

    def __init__(
        self,
        builder: Builder,
        hosts: list[Remote],
        env: Mapping[str, str],
        report: Report,
        store: WheelStore | None = None,
    ) -> None:
        self._builder, self._hosts, self._env, self._report, self._store = builder, hosts, env, report, store

    def install(self, pinned: Pinned) -> Pinned:
        """Install the environment on every host, and return it with the wheels that were built for it.

        A package is built only if neither this machine nor the store has a wheel under its build's key.
        """
        while True:
            try:
                complete = self._with_wheels(pinned) if pinned.unisolated else pinned
                self._builder.build(complete)
                return complete
            except BuildError as error:
                pinned = self._after_failure(pinned, error)

    def _after_failure(self, pinned: Pinned, error: BuildError) -> Pinned:
        """Mark a package whose isolated build lacked one of the lock's modules. Raise any other failure."""
        failure, pins = error.failure, locks.parse(pinned.lock)
        if not failure or not failure.pin or not (module := failure.missing_module):
            raise error
        name = failure.pin.name
        if name in pinned.unisolated or not recognising.provides(pins, module):
            raise error
        self._report(Event("detail", f"the build of {name} imports {module}, so it comes after the other packages"))
        for pin in (pin for pin in pins if pin.name == name):
            recognising.remember(pin, pinned.variables)
        return replace(pinned, unisolated=sorted([*pinned.unisolated, name]))

    def _with_wheels(self, pinned: Pinned) -> Pinned:
        variables, system = {**pinned.variables, **self._env}, self._builder.system
        target = plans.Target(pinned.lock, pinned.python, system, self._capabilities(), variables, self._processor())
        planned = plans.plans_for(pinned.unisolated, target)
        done = replace(pinned, wheels=[], left_out=[plan.pin.name for plan in planned])
        for plan in planned:
            name = plan.pin.name
            if reason := plan.unusable_because:
                self._report(Event("warning", f"{name} is not installed: {reason}"))
                continue
            wheel = wheels.cached(plan.key) or (self._store and self._store.fetch(plan.key)) or self._build(plan, done)
            if self._store:
                self._store.keep(wheel)
            if lacking := _unlocked_needs(wheel, target):
                problem = f"{name} needs {', '.join(lacking)}, which only its build could tell"
                self._report(Event("warning", f"{problem}. Add that to the job's requirements"))
            done = replace(
                done, wheels=[*done.wheels, wheel], left_out=[each for each in done.left_out if each != name]
            )
        return done

    def _capabilities(self) -> list[str]:
        def ask(remote: Remote) -> list[str]:
            done = remote.run(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"], timeout=60)
            return re.findall(r"(?m)^\d+\.\d$", done.text)

        cluster = self._hosts[0].cluster
        answers = on_each(self._hosts, ask) if cluster.accelerator == "gpu" else []
        return sorted({each for answer in answers for each in answer}, key=float) or expected_capabilities(cluster)

    def _processor(self) -> str:
        """Return the line of features that Linux gives for an x86 or Arm processor, on the host that builds."""
        return self._hosts[0].run(["grep", "-m1", "-E", "^(flags|Features)", "/proc/cpuinfo"], timeout=60).text

    def _build(self, plan: BuildPlan, rest: Pinned) -> BuiltWheel:
        """Build a wheel on the first host, in an environment with the `rest` of the lock, and bring it here."""
        remote, name = self._hosts[0], plan.pin.name
        # Every host installs it, since that fills uv's cache for the final environment at no further cost in time.
        environment = replace(rest, label=f"{rest.label}-build", lock=plan.lock_with_tools(), imports=[])
        self._builder.build(environment)
        self._report(Event("phase", f"Building {name} on {remote.label}, once for all hosts and later runs"))
        folder, began = remote.host.folders.wheel_build(plan.key), time.monotonic()
        source = bundles.of_input(Path(plan.source.archive))
        bundles.place_in(remote, name, source, folder / "archive", self._report)
        command, options = self._command(remote, plan, environment, folder / "archive" / source.entries[0].path)
        code, output = self._run(remote, name, folder, command, options)
        if code == MISSING_PACKAGES_EXIT_CODE:
            self._install_compiler(remote, name, messages.MissingPackages.parse(output.strip().rpartition("\n")[2]))
            code, output = self._run(remote, name, folder, command, options)
        if code:
            failure, log = BuildFailure(plan.pin, output), wheels.folder_of(plan.key) / "build.log"
            files.write_atomically(log, output.encode(), durable=False)
            raise LaunchError(
                f"{remote.label} could not build {name}:\n{failure.reason}{failure.advice}\nThe output is in {log}."
            )
        built = next(entry for entry in list_files(remote, folder / _OUTPUT) if entry.path.endswith(".whl"))
        wheel = BuiltWheel(name, plan.key, built)
        download(remote, folder / _OUTPUT, [built], wheel.folder, name, self._report, durable=True)
        wheels.keep(wheel)
        remote.call(filesystem.remove, folder=str(folder.parent), patterns=[folder.name])
        self._report(Event("detail", f"built {built.path} in {duration_text(time.monotonic() - began)}", remote.worker))
        return wheel

    def _command(
        self, remote: Remote, plan: BuildPlan, environment: Pinned, archive: Path
    ) -> tuple[list[str], commands.Options]:
        payload, folders = bundles.of_payload(), remote.host.folders
        bundles.place_payload(remote, payload)
        given = plan.variables
        if self._builder.supply and plan.known.switches:  # it would try to download a wheel
            given.setdefault(f"{plan.known.switches}FORCE_BUILD", "TRUE")
        if plan.source.project.root.partition("/")[0] == PACKED_ROOT:  # without git's files, which may hold its version
            given.setdefault("SETUPTOOLS_SCM_PRETEND_VERSION", plan.source.project.version)
        request = messages.WheelRequest(
            archive=str(archive),
            root=plan.source.project.root,
            folder=str(folders.wheel_build(plan.key)),
            output=str(folders.wheel_build(plan.key) / _OUTPUT),
            uv=str(folders.uv(uv.version())),
            settings=plan.settings,
            suffixes=plan.source.project.suffixes,
            cuda=prebuilt.cuda_of(plan.target.pins),
            given=list(given),
        )
        env = self._builder.variables(remote, replace(environment, variables=given))
        env["PYTHONPATH"] = str(folders.payload(payload.digest))
        python = folders.environments / environment.name / "bin/python"
        command = [str(python), "-P", "-m", "podlaunch_payload.train.tasks.wheel", json.dumps(request)]
        return command, {"env": env, "path_first": str(python.parent)}

    def _run(
        self, remote: Remote, name: str, folder: Path, command: list[str], options: commands.Options
    ) -> tuple[int | None, str]:
        """Run the build unless it has succeeded before, and return its exit code and its output."""
        with _reporting_progress(name, remote.worker, self._report) as on_line:
            hidden = [value for value in options["env"].values() if "://" in value and "@" in value]
            relay = Relay(remote.worker, on_line, hidden)
            code = remote.call_with(CallOptions(relay), builds.run_once, str(folder / "built"), command, options)
            return code, relay.output()

    def _install_compiler(self, remote: Remote, name: str, missing: messages.MissingPackages) -> None:
        try:
            apt_setup.ensure_apt(remote, missing.packages, self._report)
        except (LaunchError, RefusedError) as error:
            raise RefusedError(f"{remote.label} {missing.problem}, which the build of {name} needs.\n{error}") from None


def _unlocked_needs(wheel: BuiltWheel, target: plans.Target) -> list[str]:
    """Return the packages that a wheel requires and the lock does not have."""
    with zipfile.ZipFile(wheel.folder / wheel.file.path) as archive:
        path = next(name for name in archive.namelist() if re.fullmatch(r"[^/]*\.dist-info/METADATA", name))
        lines = email.message_from_bytes(archive.read(path)).get_all("Requires-Dist", [])
    needs = locks.for_host(list(map(locks.parse_line, lines)), target.python, target.system.platform)
    return sorted({pin.name for pin in needs} - {pin.name for pin in target.pins})


@contextlib.contextmanager
def _reporting_progress(name: str, worker: int, report: Report) -> Iterator[Report]:
    """Yield a receiver for a build's lines, and report how far the build is, also while the compiler is silent."""
    done, began, state = threading.Event(), time.monotonic(), "building"

    def tell() -> None:
        message = f"{name}: {state}, {duration_text(time.monotonic() - began)} so far"
        report(Event("detail", message, worker, is_transient=True))

    def on_line(event: Event) -> None:
        nonlocal state
        if step := re.match(r"\[(\d+)/(\d+)\] ", event.message):  # ninja's
            state = f"compiled {step[1]} of {step[2]} files"
            tell()

    def tick() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            tell()

    threading.Thread(target=tick, daemon=True).start()
    try:
        yield on_line
    finally:
        done.set()
