"""Gathers the arguments of a script's `pip install` commands as the lines of one requirements file."""

import os
import re
import shlex
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from podlaunch.deploy import localpackages, locks
from podlaunch.skypilot import places
from podlaunch_payload import text

_WITHOUT_EFFECT = re.compile(
    r"-[Uqv]+|--(upgrade|quiet|verbose|no-cache(-dir)?|system|user|force-reinstall|reinstall|no-input"
    r"|break-system-packages|disable-pip-version-check|no-warn-script-location|root-user-action=.*)"
)
_SHARED_OPTIONS = {"-f": "--find-links"} | {
    name: name for name in ("--find-links", "--extra-index-url", "--trusted-host", "--no-binary", "--only-binary")
}
_BUILT_AGAINST_TORCH = ("flash-attn", "apex", "transformer-engine", "mamba-ssm", "causal-conv1d")


class PipLines:
    """`root` is the job's folder, which the paths in `lines` start from. `env` has the variables that are known."""

    def __init__(self, root: Path, workdir: Path, env: dict[str, str]) -> None:
        self.lines: list[str] = []
        self._root = root
        self._workdir = workdir
        self._env = env
        self._folder: Path | None = workdir  # where the script is, if that is known

    def go_to(self, folder: str | None) -> None:
        """Follows the script's `cd`. None is a folder that cannot be known."""
        self._folder = self.path(folder) if folder else None

    def add(self, arguments: list[str]) -> bool:
        """Adds one command's arguments and returns True, unless a requirements file cannot say the same."""
        lines = self._lines_of(arguments)
        upgrades = any(re.fullmatch(r"-[qv]*U[qv]*|--upgrade", word) for word in arguments)
        for line in lines or ():
            self._add_line(line, upgrades)
        return lines is not None

    def path(self, written: str) -> Path | None:
        """The file or folder in the job's folder that the script means, if it is there already."""
        start = places.pattern_of(places.WORKDIR).match(written)
        folder, relative = (self._workdir, f".{written[start.end() :]}") if start else (self._folder, written)
        path = Path(os.path.normpath(folder / relative)) if folder else None
        return path if path and path.is_relative_to(self._root) and os.path.exists(path) else None

    def _lines_of(self, arguments: list[str]) -> list[str] | None:
        """The arguments of `pip install` as lines of a requirements file, or None if such lines cannot say the same."""
        words = [re.sub(r"\$\{?(\w+)\}?", lambda name: self._env.get(name[1], name[0]), word) for word in arguments]
        remaining = iter(part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word]))
        wanted, others, index = list[str | None](), list[str | None](), ""
        for word in remaining:
            if word in ("-i", "--index-url", "--default-index"):
                index = f" --index-url {shlex.quote(next(remaining, ''))}"
            elif word in ("-r", "--requirement", "-c", "--constraint"):
                path = self.path(next(remaining, ""))
                flag = "-r" if word in ("-r", "--requirement") else "-c"
                others.append(f"{flag} {shlex.quote(os.path.relpath(path, self._root))}" if path else None)
            elif word in _SHARED_OPTIONS:
                others.append(f"{_SHARED_OPTIONS[word]} {shlex.quote(next(remaining, ''))}")
            elif word in ("--pre", "--prefer-binary"):
                others.append(word)
            elif word not in ("-e", "--editable") and not _WITHOUT_EFFECT.fullmatch(word):
                wanted.append(self._requirement(word))
        lines = [*others, *(line and line + index for line in wanted)]
        has_password = any(re.search(r"://[^/\s]*@", line or "") and "--" in (line or "") for line in lines)
        is_index_for_a_file = index and any((line or "").startswith("-r") for line in others)
        if None in lines or has_password or is_index_for_a_file or re.search(r"[$`]", "".join(filter(None, lines))):
            return None
        return [line for line in lines if line]

    def _requirement(self, word: str) -> str | None:
        """Returns one argument as a line, which is empty for the installers themselves."""
        if re.match(r"(git\+(https?|ssh)|https?)://", word):
            return word
        name, bracket, extras = word.partition("[")
        if (
            word.startswith((".", "~", "$"))
            or ("/" in word and "@" not in word)
            or word.endswith((".whl", ".gz", ".zip"))
        ):
            path = self.path(name) if "://" not in word else None
            if path and localpackages.is_package(path):
                return f"./{os.path.relpath(path, self._root)}{bracket}{extras}".replace("./.", ".", path == self._root)
            if "://" not in word:
                return None
        try:
            requirement = Requirement(word)
        except InvalidRequirement:
            return None
        pin = locks.parse_line(str(requirement))
        if pin.name in _BUILT_AGAINST_TORCH or (requirement.specifier and pin.name in self._pinned_in_files()):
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
        """Adds a line. As with pip, a later version or URL of a package takes the place of an earlier one."""
        lines = self.lines
        if not line.startswith(("-", ".")) and (upgrades or re.search("[=<>:]", line)):
            name = locks.Pin(line.split(" --")[0]).name
            for place, earlier in enumerate(lines):
                if not earlier.startswith(("-", ".")) and locks.Pin(earlier.split(" --")[0]).name == name:
                    with_extras = re.match(r"[\w.-]+\[.*?\]", earlier)
                    lines[place] = with_extras[0] if with_extras else line
        self.lines = list(dict.fromkeys([*lines, line]))
