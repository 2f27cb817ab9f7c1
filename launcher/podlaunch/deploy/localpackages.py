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
from podlaunch.errors import InputError
from podlaunch_payload import text
from podlaunch_payload.helper import locks as file_locks

# A project with any of these is built on the hosts, whose system and compiler may differ from this machine's.
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".pyx", ".rs")


@dataclass(frozen=True)
class LocalPackage:
    name: str
    file: Path


def is_package(path: Path) -> bool:
    return path.is_file() or any((path / name).is_file() for name in ("pyproject.toml", "setup.py"))


def from_path(path: Path, settings: list[str]) -> LocalPackage:
    """Pack a wheel, an archive or a project's folder into the cache. `settings` are for the build backend."""
    if not path.exists():
        raise InputError(text.missing_path(path))
    if not is_package(path):
        raise InputError(
            f"{path} has no pyproject.toml or setup.py, so it cannot be installed. Remove this line: the job's own "
            "code is sent with its folder."
        )
    source = bundles.of_input(path) if path.is_file() else bundles.of_paths(path, code.select(path))
    folder = paths.cache() / "local-packages" / hashlib.sha256(f"{source.digest}{settings}".encode()).hexdigest()[:24]
    folder.mkdir(parents=True, exist_ok=True)
    record = folder.with_suffix(".txt")  # written last, with the package's name and its file's
    with file_locks.holding(folder.with_suffix(".lock")):
        name, _, file_name = (record.read_text() if record.exists() else "").partition(" ")
        if not (folder / file_name).is_file():
            file = Path(shutil.copy(path, folder)) if path.is_file() else _pack(source, folder, settings)
            name, file_name = _name_of(file, path), file.name
            record.write_text(f"{name} {file_name}")
    return LocalPackage(name, folder / file_name)


def from_repository(url: str, subdirectory: str, settings: list[str]) -> LocalPackage:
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
        return from_path(Path(clone, subdirectory), settings)


def _pack(source: bundles.Bundle, folder: Path, settings: list[str]) -> Path:
    """Build a wheel of a pure Python project, or make an archive of any other project."""
    project, relatives = Path(source.root), [entry.path for entry in source.entries]
    with tempfile.TemporaryDirectory() as scratch:
        # A build leaves files behind, so it gets a copy.
        bundles.snapshot(project, relatives, copy := Path(scratch, "project"))
        if any(relative.endswith(_COMPILED) for relative in relatives):
            with tarfile.open(archive := folder / f"{folder.name}.tar.gz", "w:gz") as tar:
                tar.add(copy, "source")
            return archive
        if (project / ".git").exists():  # for projects that take their version from git
            (copy / ".git").symlink_to(project / ".git")
        arguments = ["build", "--wheel", "--no-sources", "--out-dir", f"{scratch}/wheels", str(copy)]
        arguments += [f"--config-setting={setting}" for setting in settings]
        try:
            uv.run_here(arguments, pipconfig.read_sources())
        except uv.UvError as error:
            raise InputError(f"{project} cannot be built:\n{error}\nCheck that `pip wheel` can build it.") from None
        return Path(shutil.copy(next(Path(scratch, "wheels").glob("*.whl")), folder))


def _name_of(file: Path, origin: Path) -> str:
    if file.suffix == ".whl":
        return locks.Pin(file.as_uri()).name
    arguments = ["pip", "compile", "-", "--no-deps", "--no-header", "--no-annotate"]
    try:
        listed = uv.run_here(arguments, pipconfig.read_sources(), file.as_uri())
    except uv.UvError as error:
        raise InputError(f"{origin} cannot be read as a package:\n{error}\nCheck that pip can install it.") from None
    return locks.parse(listed)[0].name
