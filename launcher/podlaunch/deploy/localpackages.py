"""Turns a requirement that is on this machine into one file in the cache, which can be hashed and sent to hosts."""

import hashlib
import shutil
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from podlaunch import paths
from podlaunch.deploy import bundles, code, locks, pipconfig, uv
from podlaunch.deploy.builds import failures
from podlaunch.deploy.builds.project import COMPILED, PACKED_ROOT, read
from podlaunch.errors import InputError
from podlaunch_payload import text
from podlaunch_payload.helper import locks as file_locks


@dataclass(frozen=True)
class LocalPackage:
    name: str
    file: Path


@dataclass(frozen=True)
class Build:
    """How the user wants a project built."""

    settings: list[str]  # for the build backend
    is_isolated: bool = True


def is_package(path: Path) -> bool:
    return path.is_file() or any((path / name).is_file() for name in ("pyproject.toml", "setup.py"))


def from_path(path: Path, build: Build) -> LocalPackage:
    """Pack a wheel, an archive or a project's folder into the cache."""
    if not path.exists():
        raise InputError(text.missing_path(path))
    if not is_package(path):
        raise InputError(
            f"{path} has no pyproject.toml or setup.py, so it cannot be installed. Remove this line: the job's own "
            "code is sent with its folder."
        )
    source = bundles.of_input(path) if path.is_file() else bundles.of_paths(path, code.select(path))
    identity = f"{source.digest}{build.settings}{'' if build.is_isolated else pipconfig.NO_ISOLATION}"
    folder = paths.cache() / "local-packages" / hashlib.sha256(identity.encode()).hexdigest()[:24]
    folder.mkdir(parents=True, exist_ok=True)
    record = folder.with_suffix(".txt")  # written last, with the package's name and its file's
    with file_locks.holding(folder.with_suffix(".lock")):
        name, _, file_name = (record.read_text() if record.exists() else "").partition(" ")
        if not (folder / file_name).is_file():
            file = Path(shutil.copy(path, folder)) if path.is_file() else _pack(source, folder, build)
            name, file_name = _name_of(file, path), file.name
            record.write_text(f"{name} {file_name}")
    return LocalPackage(name, folder / file_name)


def from_repository(url: str, subdirectory: str, build: Build) -> LocalPackage:
    """Pack a local git repository into the cache. `url` is a `file:` URL, with or without `@REVISION`."""
    repository, revision = locks.split_revision(url)
    with tempfile.TemporaryDirectory() as clone:
        for command in (["clone", "--", repository, "."], ["checkout", revision or "HEAD", "--"]):
            try:
                result = subprocess.run(["git", *command], cwd=clone, capture_output=True, text=True, errors="replace")
            except FileNotFoundError:
                raise InputError(f"{url} needs git. Install it.") from None
            if result.returncode:
                raise InputError(f"{url} cannot be checked out:\n{result.stderr}Check its path and its revision.")
        return from_path(Path(clone, subdirectory), build)


def _pack(source: bundles.Bundle, folder: Path, build: Build) -> Path:
    """Build a wheel of a pure Python project, or make an archive of a project that the hosts must build.

    Their system and compiler may differ from this machine's, and only they have the job's other packages.
    """
    project, relatives = Path(source.root), [entry.path for entry in source.entries]
    if not build.is_isolated or any(relative.endswith(COMPILED) for relative in relatives):
        return _archive(source, folder)
    with tempfile.TemporaryDirectory() as scratch:
        # A build leaves files behind, so it gets a copy.
        bundles.snapshot(project, relatives, copy := Path(scratch, "project"))
        if (project / ".git").exists():  # for projects that take their version from git
            (copy / ".git").symlink_to(project / ".git")
        arguments = ["build", "--wheel", "--no-sources", "--out-dir", f"{scratch}/wheels", str(copy)]
        arguments += [f"--config-setting={setting}" for setting in build.settings]
        try:
            uv.run_here(arguments, pipconfig.read_sources(), is_quiet=False)  # or it hides why a build failed
        except uv.UvError as error:
            if (failure := failures.find(str(error))) and failure.missing_module:
                return _archive(source, folder)
            reason = failure.reason if failure else f"{error}\n"
            raise InputError(f"{project} cannot be built:\n{reason}Check that `pip wheel` can build it.") from None
        return Path(shutil.copy(next(Path(scratch, "wheels").glob("*.whl")), folder))


def _archive(source: bundles.Bundle, folder: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        bundles.snapshot(Path(source.root), [entry.path for entry in source.entries], copy := Path(scratch, "project"))
        with tarfile.open(archive := folder / f"{folder.name}.tar.gz", "w:gz") as tar:
            tar.add(copy, PACKED_ROOT)
    return archive


def _name_of(file: Path, origin: Path) -> str:
    if file.suffix == ".whl":
        return locks.Pin(file.as_uri()).name
    if stated := read(file).name:  # uv would run its build, which may need torch
        return stated
    arguments = ["pip", "compile", "-", "--no-deps", "--no-header", "--no-annotate"]
    try:
        listed = uv.run_here(arguments, pipconfig.read_sources(), file.as_uri())
    except uv.UvError as error:
        raise InputError(f"{origin} cannot be read as a package:\n{error}\nCheck that pip can install it.") from None
    return locks.parse(listed)[0].name
