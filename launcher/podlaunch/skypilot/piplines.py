"""Gathers the arguments of a script's `pip install` commands as the lines of one requirements file."""

import os
import re
import shlex
from pathlib import Path
from string import Template

from packaging.requirements import InvalidRequirement, Requirement

from podlaunch.deploy import localpackages, locks
from podlaunch.deploy.builds.recognising import KNOWN
from podlaunch.deploy.pipconfig import NO_ISOLATION
from podlaunch.skypilot import places
from podlaunch_payload import text

# These options make no difference to what a lock contains.
_IGNORED_OPTIONS = re.compile(
    r"-[Uqv]+|--(upgrade|quiet|verbose|no-cache(-dir)?|system|user|force-reinstall|reinstall|no-input"
    r"|break-system-packages|disable-pip-version-check|no-warn-script-location|root-user-action=.*)"
)
# Options with a value that a requirements file also accepts, each with its long name.
_FILE_OPTIONS = {"-f": "--find-links"} | {
    name: name for name in ("--find-links", "--extra-index-url", "--trusted-host", "--no-binary", "--only-binary")
}
# PyPI's apex is not NVIDIA's, and transformer-engine is built against whichever frameworks it finds.
_LEFT_IN_THE_SCRIPT = ("apex", "transformer-engine")


class PipLines:
    """The lines of a requirements file that installs what a script's pip commands would.

    Paths in `lines` start from `root`, the job's folder. `env` has the variables whose values are known.
    """

    def __init__(self, root: Path, workdir: Path, env: dict[str, str]) -> None:
        self.lines: list[str] = []
        self._root = root
        self._workdir = workdir
        self._env = env
        self._folder: Path | None = workdir  # where the script is, if that is known

    def go_to(self, folder: str | None) -> None:
        """Follow the script's `cd`. None stands for a folder that cannot be known in advance."""
        self._folder = self.path(folder) if folder else None

    def add(self, arguments: list[str]) -> bool:
        """Add one command's arguments. Return False, and add nothing, if a requirements file cannot express them."""
        lines = self._lines_of(arguments)
        upgrades = any(re.fullmatch(r"-[qv]*U[qv]*|--upgrade", word) for word in arguments)
        for line in lines or ():
            self._add_line(line, upgrades)
        return lines is not None

    def path(self, written: str) -> Path | None:
        """Return the local path for a path in the script, if it exists inside the job's folder."""
        start = places.pattern_of(places.WORKDIR).match(written)
        folder, relative = (self._workdir, f".{written[start.end() :]}") if start else (self._folder, written)
        if folder is None:
            return None
        path = Path(os.path.normpath(folder / relative))
        return path if path.is_relative_to(self._root) and os.path.exists(path) else None

    def _lines_of(self, arguments: list[str]) -> list[str] | None:
        """Return pip's arguments as lines of a requirements file, or None if such lines cannot express them."""
        words = [Template(word).safe_substitute(self._env) for word in arguments]
        remaining = iter(part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word]))
        options: list[str] = []
        requirements: list[str] = []
        index = ""
        for word in remaining:
            if word in ("-i", "--index-url", "--default-index"):
                index = f" --index-url {shlex.quote(next(remaining, ''))}"
            elif word in ("-r", "--requirement", "-c", "--constraint"):
                if not (path := self.path(next(remaining, ""))):
                    return None
                flag = "-r" if word in ("-r", "--requirement") else "-c"
                options.append(f"{flag} {shlex.quote(os.path.relpath(path, self._root))}")
            elif word in _FILE_OPTIONS:
                options.append(f"{_FILE_OPTIONS[word]} {shlex.quote(next(remaining, ''))}")
            elif word in ("--pre", "--prefer-binary"):
                options.append(word)
            elif word not in ("-e", "--editable", NO_ISOLATION) and not _IGNORED_OPTIONS.fullmatch(word):
                if (requirement := self._requirement(word)) is None:
                    return None
                requirements.append(requirement)
        # Well-known packages are built against the lock without this option. For others, it may affect their needs too.
        is_known = all(locks.parse_line(line).name in KNOWN for line in requirements if line)
        if NO_ISOLATION in words and (options or not is_known):
            return None
        # The index goes on each requirement, since it must not apply to the packages of other commands.
        lines = [*options, *(line + index for line in requirements if line)]
        has_password = any("--" in line and re.search(r"://[^/\s]*@", line) for line in lines)
        has_index_for_file = index and any(line.startswith("-r") for line in options)
        needs_shell = re.search(r"[$`]", "".join(lines))
        return None if has_password or has_index_for_file or needs_shell else lines

    def _requirement(self, word: str) -> str | None:
        """Return one argument as a line, or None if it cannot be locked. For pip and uv the line is empty."""
        if re.match(r"(git\+(https?|ssh)|https?)://", word):
            return word
        is_path = word.startswith((".", "~", "$")) or ("/" in word and "@" not in word)
        if (is_path or word.endswith((".whl", ".gz", ".zip"))) and "://" not in word:
            name, bracket, extras = word.partition("[")
            path = self.path(name)
            if not path or not localpackages.is_package(path):
                return None
            relative = "." if path == self._root else f"./{os.path.relpath(path, self._root)}"
            return relative + bracket + extras
        try:
            requirement = Requirement(word)
        except InvalidRequirement:
            return None
        pin = locks.parse_line(str(requirement))
        if pin.name in _LEFT_IN_THE_SCRIPT or (requirement.specifier and pin.name in self._pinned_in_files()):
            return None  # a later pip command may overrule a file, which one lock cannot
        return "" if pin.name in ("pip", "uv") else str(requirement)

    def _pinned_in_files(self) -> set[str]:
        paths = [self._root / shlex.split(line)[1] for line in self.lines if line.startswith("-r ")]
        return {
            pin.name
            for path in paths
            for pin in locks.parse(text.read_small(path))
            if re.search("[=<>]", pin.requirement)
        }

    def _add_line(self, line: str, upgrades: bool) -> None:
        """Add a line. As with pip, a later version or URL of a package replaces an earlier one."""
        lines = self.lines
        if not line.startswith(("-", ".")) and (upgrades or re.search("[=<>:]", line)):
            name = locks.Pin(line.split(" --")[0]).name
            for position, earlier in enumerate(lines):
                if not earlier.startswith(("-", ".")) and locks.Pin(earlier.split(" --")[0]).name == name:
                    # The earlier line loses its version, but its extras must still be installed.
                    with_extras = re.match(r"[\w.-]+\[.*?\]", earlier)
                    lines[position] = with_extras[0] if with_extras else line
        self.lines = list(dict.fromkeys([*lines, line]))
