"""Checks that every lock resolves on each system and Python that it claims. Run by `make check-locks`.

uv is asked for a wheel of each pin, and installs nothing. What cannot be checked is listed.
"""

import itertools
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from podlaunch.deploy import locks, uv
from podlaunch.deploy.hostsystem import HostSystem
from podlaunch.deploy.pipconfig import PackageSources, read_sources
from podlaunch.spec import environment
from podlaunch.spec.hardware import UBUNTU_22_04

ROOT = Path(__file__).resolve().parents[1]
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
SYSTEMS = [
    HostSystem("darwin-arm64", (14, 0)),
    HostSystem("linux-aarch64", UBUNTU_22_04.glibc),
    HostSystem("linux-x86_64", UBUNTU_22_04.glibc),
]
# These publish no wheels, and need no compiler to be installed.
SOURCE_ONLY = ["axolotl-contribs-lgpl", "axolotl-contribs-mit", "deepspeed", "mlxu", "promise"]
# Some mirrors of the index withhold these.
OFTEN_WITHHELD = ["libtpu"]


@dataclass(frozen=True)
class Lock:
    name: str
    pins: list[locks.Pin]
    pythons: list[str]
    platforms: list[str]  # none means all

    def claims(self, system: HostSystem, python: str) -> bool:
        return python in self.pythons and (not self.platforms or environment.is_among(system.platform, self.platforms))

    def without(self, names: list[str]) -> "Lock":
        return replace(self, pins=[pin for pin in self.pins if pin.name not in names])


def read_lock(path: Path, pythons: list[str], platforms: list[str]) -> Lock:
    return Lock(str(path.relative_to(ROOT)), locks.parse(path.read_text()), pythons, platforms)


def every_lock() -> tuple[list[Lock], list[str]]:
    """Return every lock, and notes on the packages that are left out of the check."""
    all_locks = [read_lock(path, PYTHONS, []) for path in [*sorted(ROOT.glob("requirements/*.txt")), uv.lock_path()]]
    notes = []
    for folder in environment.bundled_environments().values():
        spec = environment.read_wants(folder)
        if spec.wants:
            all_locks.append(read_lock(folder / environment.LOCK, spec.python, spec.platforms))
        if preferred := spec.preferred:
            lock = read_lock(folder / environment.PREFERRED_LOCK, preferred.python or spec.python, preferred.platforms)
            all_locks.append(lock.without([locks.Pin(requirement).name for requirement in preferred.wants]))
            notes.append(f"{', '.join(preferred.wants)} in {lock.name}: hosts that cannot get it use the other lock")
    return all_locks, notes


def is_offered(name: str, sources: PackageSources) -> bool:
    """Return whether the index has any release of the package."""
    try:
        uv.run_here(["pip", "compile", "-", "--no-deps", "--universal"], sources, name)
    except uv.UvError:
        return False
    return True


def problems_on(system: HostSystem, python: str, all_locks: list[Lock], sources: PackageSources) -> list[str]:
    """Return uv's error for each lock that claims this system and Python, and does not resolve there."""
    problems, resolved = [], set[locks.Pin]()
    for lock in all_locks:
        pins = [pin for pin in lock.pins if pin not in resolved]  # most pins are in several locks
        if not pins or not lock.claims(system, python):
            continue
        with tempfile.TemporaryDirectory() as target:
            arguments = [
                *("pip", "sync", "-", "--dry-run", "--require-hashes", "--target", target),
                *("--python-version", python, "--python-platform", system.uv_target),
                *("--only-binary", ":all:", *(f"--no-binary={name}" for name in SOURCE_ONLY)),
            ]
            try:
                uv.run_here(arguments, sources, locks.render(pins), variables=system.uv_variables)
            except uv.UvError as error:
                problems.append(f"{lock.name}, Python {python} on {system.platform}, {system.release_name}:\n{error}")
            else:
                resolved.update(pins)
    return problems


def check(all_locks: list[Lock], notes: list[str], sources: PackageSources) -> int:
    """Check the locks on every system and Python, print the results, and return the exit code."""
    withheld = [name for name in OFTEN_WITHHELD if not is_offered(name, sources)]
    for name in withheld:
        lock_names = [lock.name for lock in all_locks if any(pin.name == name for pin in lock.pins)]
        notes = [*notes, f"{name} in {', '.join(lock_names)}: this index offers no release of it"]
    all_locks = [lock.without(withheld) for lock in all_locks]
    with ThreadPoolExecutor(4) as threads:
        targets = itertools.product(SYSTEMS, PYTHONS)
        results = threads.map(lambda target: problems_on(target[0], target[1], all_locks, sources), targets)
        problems = [problem for result in results for problem in result]
    for note in notes:
        print(f"NOT CHECKED: {note}")
    for problem in problems:
        print(f"FAILED: {problem}\n")
    if not problems:
        for system in SYSTEMS:
            count = sum(any(lock.claims(system, python) for python in PYTHONS) for lock in all_locks)
            print(f"{system.platform} with {system.release_name}: the {count} locks that claim it resolve")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(check(*every_lock(), read_sources()))
