"""Reads a requirements file by pip's rules.

pip has no public parser, so its table of options is repeated here, and a test compares the two.
"""

import argparse
import functools
import re
import shlex
import urllib.parse
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement

from podlaunch.deploy import localpackages, locks, pipconfig
from podlaunch.deploy.builds.recognising import EVERY_PACKAGE
from podlaunch.deploy.pipconfig import NO_ISOLATION
from podlaunch.errors import InputError
from podlaunch_payload import text

# Each option's long name, with its short names.
OPTIONS_WITH_VALUE = {
    "--requirement": ["-r"],
    "--constraint": ["-c"],
    "--editable": ["-e"],
    "--index-url": ["-i", "--pypi-url"],
    "--extra-index-url": [],
    "--find-links": ["-f"],
    "--trusted-host": [],
    "--no-binary": [],
    "--only-binary": [],
    "--all-releases": [],
    "--only-final": [],
    "--use-feature": [],
    "--hash": [],
    "--config-settings": ["-C"],
}
# pip takes the last only on its command line.
SWITCHES = ("--no-index", "--pre", "--prefer-binary", "--require-hashes", "--no-require-hashes", NO_ISOLATION)
_LOCATIONS = ("--index-url", "--extra-index-url", "--find-links")
_OF_ONE_REQUIREMENT = ("--editable", "--hash", "--config-settings")
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_NAMED_URL = re.compile(r"(?P<name>[\w.-]+\s*(?:\[[^\]]*\])?)\s*@\s*(?P<target>\S.*)")

Option = tuple[str, str]  # a long name, and its value, which is empty for a switch


@dataclass
class Requirements:
    """The contents of a requirements file.

    `options` are lines for `PackageSources.with_options`. `notes` tell the user what does not work as in pip. A
    `${VARIABLE}` in a remote URL is kept as written, since it may be a password and these lines are stored.
    """

    pins: list[locks.Pin] = field(default_factory=list)
    constraints: list[locks.Pin] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _LineError(Exception):
    """A line is invalid. The message says why, and gives the next step."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _LineError(f"{message}. pip and uv do not take this in a requirements file either. Remove it.")


def read(path: Path, folder: Path) -> Requirements:
    """Read a file and those that it includes. Local paths start from `folder`, as if pip were run there."""
    reader = _Reader(folder)
    reader.read_file(str(path), is_constraints=False, ancestors=())
    unhashed = [pin.name for pin in reader.result.pins if not pin.hashes]
    if reader.requires_hashes and unhashed:
        raise InputError(f"{path} has --require-hashes, but no --hash for {', '.join(unhashed)}. Add the hashes.")
    if "--only-binary :all:" in reader.result.options:  # pip still builds what a URL names, and uv must be told to
        reader.result.options += [f"--no-binary {pin.name}" for pin in reader.result.pins if pin.is_source_url]
    return reader.result


def read_lines(content: str, path: Path) -> Requirements:
    """Read requirements that were exported from the file at `path`."""
    reader = _Reader(path.parent)
    reader.read_content(content, str(path), is_constraints=False, ancestors=())
    return reader.result


def read_line(line: str, folder: Path) -> Requirements:
    """Read one of the `requirements` of a job in `folder`."""
    reader = _Reader(folder)
    try:
        reader.result.pins.append(reader.requirement(*_split(line), str(folder / "job"), "requirements"))
    except _LineError as error:
        raise InputError(f"requirements: {error}") from None
    return reader.result


class _Reader:
    def __init__(self, folder: Path) -> None:
        self.result = Requirements()
        self.requires_hashes = False
        self._folder = folder

    def read_file(self, source: str, is_constraints: bool, ancestors: tuple[str, ...]) -> None:
        """Read the file at `source`, a path or a URL. `ancestors` are the files that include it."""
        identity = source if _is_remote(source) else str(Path(source).resolve())
        if identity in ancestors:
            raise InputError(f"{source} includes itself. Remove that line.")
        content = self._download(source) if _is_remote(source) else text.read_small(Path(source))
        self.read_content(content, source, is_constraints, (*ancestors, identity))

    def read_content(self, content: str, source: str, is_constraints: bool, ancestors: tuple[str, ...]) -> None:
        for number, line in locks.logical_lines(content):
            place = f"{source}:{number}"
            try:
                requirement, options = _split(line)
                if requirement or any(name == "--editable" for name, _ in options):
                    pin = self.requirement(requirement, options, source, place)
                    (self.result.constraints if is_constraints else self.result.pins).append(pin)
                    continue
                for name, value in options:
                    if name in ("--requirement", "--constraint"):
                        self.read_file(_included_source(source, value), name == "--constraint", ancestors)
                    elif kept := self._option(name, value, source, place):
                        # Stored runs and locks are found by these lines, so one that needs no change stays as typed.
                        is_as_typed = name in _LOCATIONS and options == [(name, kept[-1])]
                        self.result.options.append(line if is_as_typed else shlex.join(kept))
            except _LineError as error:
                raise InputError(f"{place}: {error}") from None

    def _option(self, name: str, value: str, source: str, place: str) -> list[str]:
        """Return the words to store for an option, or no words if it does not affect finding packages."""
        if name in _LOCATIONS:
            location = self._location(value, source)
            if (path := pipconfig.local_path(location)) and not path.exists():
                self.result.notes.append(f"{place}: {name} {value} is not used, since {path} does not exist")
                # A missing private index must not be replaced by the public one.
                return ["--no-index"] if name == "--index-url" else []
            return [name, location]
        if name == NO_ISOLATION:
            return [name, EVERY_PACKAGE]
        if name in ("--require-hashes", "--no-require-hashes"):
            self.requires_hashes = name == "--require-hashes"
        elif name == "--use-feature":
            self.result.notes.append(f"{place}: {name} {value} is not used, since uv installs the packages")
        elif name in _OF_ONE_REQUIREMENT:
            self.result.notes.append(f"{place}: {name} is not used, since no requirement is on its line")
        else:
            return [name, _expanded(value)] if value else [name]
        return []

    def _location(self, value: str, source: str) -> str:
        """Return the URL of an index or of a page of links."""
        expanded = _expanded(value)
        if not _is_remote(expanded):
            return self._local_path(expanded, source).as_uri()
        if urllib.parse.urlsplit(value).password and not pipconfig.VARIABLE.search(value):
            raise _LineError(
                "this URL has a password, which would be stored with the run. Write `${NAME}` in its place and export "
                "that variable, or move the URL to your pip settings."
            )
        return value

    def requirement(self, line: str, options: list[Option], source: str, place: str) -> locks.Pin:
        editable = next((value for name, value in options if name == "--editable"), None)
        self.result.notes += [
            f"{place}: {name} is not used beside a requirement. Put it on a line of its own"
            for name, _ in options
            if name not in (*_OF_ONE_REQUIREMENT, "--index-url", NO_ISOLATION)
        ]
        settings = [value for name, value in options if name == "--config-settings"]
        written = locks.parse_line(editable or line)
        marker = _expanded(written.marker)
        try:
            if marker:
                Marker(marker)
        except InvalidMarker:
            raise _LineError(f"{marker!r:.80} is not a marker, such as `python_version < '3.12'`. Fix it.") from None
        hashes = tuple(f"--hash={value}" for name, value in options if name == "--hash")
        is_isolated = (NO_ISOLATION, "") not in options
        pin = locks.Pin(self._target(written.requirement, settings, source, is_isolated), marker, hashes)
        if not is_isolated:
            self.result.options.append(f"{NO_ISOLATION} {pin.name}")
        if marker and pin.url == pin.requirement and "egg" in locks.fragment(pin.url):
            # Without a name, uv would fetch the URL to learn the name, even where the marker leaves it out.
            pin = locks.Pin(f"{pin.name} @ {pin.url}", marker, hashes)
        for index in (value for name, value in options if name == "--index-url"):
            self.result.options.append(shlex.join([pipconfig.OWN_INDEX, f"{pin.name}={self._location(index, source)}"]))
        if editable:
            self.result.notes.append(f"{place}: -e is not used: hosts install a copy of {pin.name} as it is now")
        self.result.options += [shlex.join(["--config-settings", f"{pin.name}:{setting}"]) for setting in settings]
        return pin

    def _target(self, written: str, settings: list[str], source: str, is_isolated: bool) -> str:
        """Return what uv is to install: a name with its versions, or a URL with or without a name before it."""
        named = _NAMED_URL.fullmatch(written)
        name, target = (named["name"].strip(), named["target"]) if named else ("", written)
        expanded = _expanded(target)
        if expanded.startswith(("hg+", "svn+", "bzr+")):
            raise _LineError("uv, which installs the packages, has git but no other version control. Name an archive.")
        if _is_remote(expanded):
            egg = urllib.parse.unquote(locks.fragment(target).get("egg", ""))
            if not named and expanded.endswith("]") and not egg:
                target, extras = _without_extras(target)
                egg = locks.Pin(target).name + extras
            if named:
                return written
            # uv finds the name for itself, but not the extras.
            return f"{egg} @ {target}" if "[" in egg else target
        path, extras = _without_extras(expanded.partition("#")[0])
        if named or path.startswith((".", "~", "file:")) or "/" in path or path.lower().endswith(_ARCHIVES):
            extras = _without_extras(name)[1] or extras or _without_extras(locks.fragment(expanded).get("egg", ""))[1]
            subdirectory = locks.fragment(expanded).get("subdirectory", "")
            package = self._local_package(path, subdirectory, localpackages.Build(settings, is_isolated), source)
            return f"{package.name}{extras} @ {package.file.as_uri()}"
        try:
            Requirement(expanded)
        except InvalidRequirement:
            raise _LineError(
                f"{written!r:.80} is not a requirement. Write `name`, `name==1.2`, a URL or a path."
            ) from None
        return expanded

    def _local_package(
        self, location: str, subdirectory: str, build: localpackages.Build, source: str
    ) -> localpackages.LocalPackage:
        try:
            if location.startswith("git+"):
                return localpackages.from_repository(location.removeprefix("git+"), subdirectory, build)
            return localpackages.from_path(self._local_path(location, source) / subdirectory, build)
        except InputError as error:
            raise _LineError(str(error)) from None

    def _local_path(self, location: str, source: str) -> Path:
        """Resolve a path. A relative path starts from the job's folder, or else from the file that names it."""
        given = pipconfig.local_path(location) or Path(location).expanduser()
        candidates = [(folder / given).resolve() for folder in (self._folder, Path(source).parent)]
        return next(filter(localpackages.is_package, candidates), next(filter(Path.exists, candidates), candidates[0]))

    def _download(self, url: str) -> str:
        try:
            return pipconfig.read_sources().with_options(self.result.options).get(url).text
        except InputError as error:
            raise _LineError(str(error)) from None


def _split(line: str) -> tuple[str, list[Option]]:
    """Return a line's requirement, and its options in their order."""
    requirement, rest = re.split(r"(?:^|\s+)(?=-)|$", line, maxsplit=1)
    if not rest:
        return requirement, []
    # uv allows a marker after an editable requirement, and its quotes must survive.
    if editable := re.fullmatch(r"(?:-e|--editable)[\s=]*(\S+\s*;\s.*?)(\s+--.*)?", rest):
        rest = f"-e {shlex.quote(editable[1])}{editable[2] or ''}"
    parser = _Parser(add_help=False)
    for name, aliases in OPTIONS_WITH_VALUE.items():
        parser.add_argument(name, *aliases, dest="options", action="append", type=functools.partial(_named, name))
    for name in SWITCHES:
        parser.add_argument(name, dest="options", action="append_const", const=(name, ""))
    try:
        words = shlex.split(rest)
    except ValueError:
        raise _LineError("a quote is not closed. Close it.") from None
    # argparse would take the value of `-C --build-option=x` for an option.
    joined = re.sub(r"(^|\0)(-C|--config-settings)\0", r"\1--config-settings=", "\0".join(words)).split("\0")
    options: list[Option] = parser.parse_args(joined).options or []
    return requirement, options


def _named(name: str, value: str) -> Option:
    return name, value


def _expanded(value: str) -> str:
    try:
        return pipconfig.expand_variables(value)
    except InputError as error:
        raise _LineError(str(error)) from None


def _is_remote(location: str) -> bool:
    is_url = re.match(r"[a-z][a-z0-9+]*://", location, re.IGNORECASE)
    return bool(is_url) and not location.removeprefix("git+").startswith("file:")


def _included_source(source: str, included: str) -> str:
    """Return the path or URL of the file that `-r` or `-c` names in `source`."""
    expanded = _expanded(included)
    if _is_remote(expanded):
        return included if _is_remote(included) else expanded
    if _is_remote(source):
        return urllib.parse.urljoin(source, expanded)
    return str(pipconfig.local_path(expanded) or Path(source).parent / Path(expanded).expanduser())


def _without_extras(target: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.*?)\s*(\[[^\[\]]*\])?", target)
    return (match[1], match[2] or "") if match else (target, "")
