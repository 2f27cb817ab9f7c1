"""Gives uv's resolver the metadata of packages whose build this machine cannot run."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from podlaunch.deploy import locks, uv
from podlaunch.deploy.builds import failures, fetching, recognising
from podlaunch.deploy.builds.fetching import Source
from podlaunch.deploy.hostsystem import HostSystem
from podlaunch.deploy.pipconfig import NO_ISOLATION, PackageSources
from podlaunch.errors import InputError

# Runs the resolver on requirements, with further flags for uv, and returns the locked pins.
Resolver = Callable[[list[locks.Pin], list[str]], list[locks.Pin]]


class StatedMetadata:
    """Resolves requirements, and reads a package's metadata from its files wherever uv fails to build it."""

    def __init__(
        self, options: list[str], sources: PackageSources, python: str, system: HostSystem, folder: Path
    ) -> None:
        self._options, self._sources, self._python, self._system = options, sources, python, system
        self._settings = folder / "uv.toml"
        # uv would build these in isolation, for which it would download a torch. Without isolation they fail at once.
        self._unisolated = recognising.named_in(options) - {recognising.EVERY_PACKAGE}
        self._read: dict[locks.Pin, Source] = {}  # by the pin as uv's error has it
        self._missing: dict[str, str] = {}  # the module that an isolated build lacked, by package

    def resolve(self, asked: list[locks.Pin], resolver: Resolver) -> list[locks.Pin]:
        """Return what the resolver returns. Raise its UvError if stated metadata cannot help."""
        asked = [self._named(pin) if pin.name in self._unisolated else pin for pin in asked]
        while True:
            try:
                return resolver(asked, self._flags())
            except uv.UvError as error:
                failure = failures.find(str(error))
                if failure and not failure.pin and failure.missing_module:
                    before, asked = asked, [self._named(pin) for pin in asked]
                    if asked != before:
                        continue
                if not failure or not self._read_instead(failure, asked):
                    raise

    def finish(self, pins: list[locks.Pin], variables: Mapping[str, str]) -> list[locks.Pin]:
        """Return a lock's pins with the hashes that uv leaves out for an archive that it has not read.

        Raise InputError if a build imports a module that the lock does not have.
        """
        hashes = {(pin.name, pin.version): source.identity for pin, source in self._read.items()}
        finished = [
            replace(pin, hashes=(f"--hash=sha256:{hashes[pin.name, pin.version]}",))
            if (pin.name, pin.version) in hashes and not pin.hashes and not pin.url.startswith("git+")
            else pin
            for pin in pins
        ]
        for pin in finished:
            if module := self._missing.get(pin.name):
                if not recognising.provides(pins, module):
                    raise InputError(
                        f"requirements: the build of {pin.name} imports {module}, which the job's packages do not "
                        f"have. Add its package. If they have it under another name, write {NO_ISOLATION} after "
                        f"{pin.name}."
                    )
                recognising.remember(pin, variables)
        return finished

    def _named(self, pin: locks.Pin) -> locks.Pin:
        """Put the package's name before a URL that has none, since uv would build the package to learn it."""
        if not pin.is_source_url or pin.url != pin.requirement:
            return pin
        name = fetching.fetch(pin.url, pin.hashes, self._sources).project.name or pin.name
        if pin.name in self._unisolated:
            self._unisolated.add(name)
        return replace(pin, requirement=f"{name} @ {pin.url}")

    def _read_instead(self, failure: failures.BuildFailure, asked: list[locks.Pin]) -> bool:
        """Read the files of the package that failed, if isolation may be the cause. Return whether they were read."""
        if not (pin := failure.pin) or pin in self._read:
            return False
        if pin.name not in self._unisolated and not recognising.is_named(pin, self._options):
            if not failure.missing_module:
                return False
            self._missing[pin.name] = failure.missing_module
        # uv's error blanks a URL's password.
        written = next((given for given in asked if given.url and given.name == pin.name), pin)
        found = fetching.sources_of([written], self._python, self._system, self._sources)
        if found:
            self._read[pin] = found[written]
        return bool(found)

    def _flags(self) -> list[str]:
        tables = (
            f"[[dependency-metadata]]\nname = {json.dumps(pin.name)}\n"
            f"version = {json.dumps(pin.version or source.project.version)}\n"
            f"requires-dist = {json.dumps(source.project.requires)}\n"
            f"provides-extra = {json.dumps(source.project.extras)}\n"
            for pin, source in self._read.items()
        )
        self._settings.write_text("".join(tables))
        flags = [f"--no-build-isolation-package={name}" for name in sorted(self._unisolated)]
        return [*flags, "--config-file", str(self._settings)]
