"""Recognises the commands that install packages or manage Python environments."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from podlaunch.skypilot.syntax import Command

_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_CONDA = ("conda", "mamba", "micromamba")
_CONDA_OPTIONS_WITH_VALUE = ("-n", "--name", "-p", "--prefix", "-c", "--channel", "-f", "--file", "--solver")
_VENV_OPTIONS_WITH_VALUE = ("-p", "--python", "--prompt", "--python-preference")
# conda's names that are not PyPI's.
_ON_PYPI = {"pytorch": "torch", "pytorch-gpu": "torch", "opencv": "opencv-python", "matplotlib-base": "matplotlib"}
_NOT_PYTHON = re.compile(
    r"cuda.*|.*-cuda|cudnn|nccl|cpuonly|lib.*(?<!rosa)|g(cc|xx).*|.*compilers?|ffmpeg|git|git-lfs|openmpi|mpich|make"
    r"|nodejs|rust|openjdk|ttyd|sox|tmux|htop|jq|wget|curl"
)


@dataclass(frozen=True)
class PipInstall:
    arguments: list[str]


@dataclass(frozen=True)
class Apt:
    action: str  # install or update
    arguments: list[str]


@dataclass(frozen=True)
class Packages:
    """What a conda command installs: requirements for pip, and names that pip has no package for."""

    requirements: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    file: str = ""  # an environment.yml, or a list of packages


@dataclass(frozen=True)
class Create:
    """Makes an environment. `name` is a conda environment's, or a virtual environment's path."""

    name: str
    python: str
    is_conda: bool
    packages: Packages = Packages()


@dataclass(frozen=True)
class Activate:
    name: str
    is_conda: bool


@dataclass(frozen=True)
class CondaRun:
    name: str
    first_word: int  # the index, among the command's arguments, of the program that it runs


@dataclass(frozen=True)
class Housekeeping:
    """A command that only sets up, inspects or leaves conda or an environment."""

    deactivates: bool = False


Action = PipInstall | Apt | Packages | Create | Activate | CondaRun | Housekeeping


def recognise(command: Command) -> Action | None:
    words = [word.value for word in command.arguments]
    skipped = 0
    while words[skipped:] and (words[skipped] in ("sudo", "DEBIAN_FRONTEND=noninteractive", "-E", "-H")):
        skipped += 1
    if not words[skipped:]:
        return None
    program, *rest = words[skipped:]
    name = program.rpartition("/")[2]
    if name in _CONDA:
        return _conda(rest, skipped + 1)
    if name in ("source", ".", "eval", "deactivate"):
        return _sourced(name, rest)
    if name in ("apt", "apt-get"):
        plain = [word for word in rest if word not in ("-y", "--yes", "-q", "-qq", "-yq", "--no-install-recommends")]
        return Apt(plain[0], plain[1:]) if plain[:1] in (["install"], ["update"]) else None
    return _python_tool(name, rest)


def _python_tool(program: str, rest: list[str]) -> Action | None:
    python = ""
    if (found := _PYTHON.fullmatch(program)) and rest[:1] == ["-m"] and rest[1:]:
        python, program, rest = found[1] if found[2] else "", rest[1], rest[2:]
    if program == "uv" and rest:
        program, *rest = rest
    if re.fullmatch(r"pip(3(\.\d+)?)?", program) and "install" in rest:
        place = rest.index("install")
        return PipInstall(rest[:place] + rest[place + 1 :]) if all(w.startswith("-") for w in rest[:place]) else None
    if program in ("venv", "virtualenv"):
        options, paths = _split_options(rest, _VENV_OPTIONS_WITH_VALUE)
        return Create(
            next(iter(paths), ".venv"), _version(options.get("--python") or options.get("-p") or python), False
        )
    return None


def _sourced(program: str, rest: list[str]) -> Action | None:
    if program == "deactivate" or rest[:1] == ["deactivate"]:
        return Housekeeping(deactivates=True)
    if re.search(r"(conda|mamba)(\.sh|.? shell[. ])", " ".join(rest)):
        return Housekeeping()
    if program == "eval" or not rest or PurePosixPath(rest[0]).name != "activate":
        return None
    if rest[1:] or "conda" in rest[0] or rest[0] == "activate":
        return Activate(rest[1] if rest[1:] else "base", is_conda=True)
    return Activate(str(PurePosixPath(rest[0]).parent.parent), is_conda=False)


def _conda(rest: list[str], offset: int) -> Action:
    options, plain = _split_options(rest, _CONDA_OPTIONS_WITH_VALUE)
    action, *specs = (plain[1:] if plain[:1] == ["env"] else plain) or [""]
    name = next((options[flag] for flag in ("-n", "--name", "-p", "--prefix") if flag in options), "")
    file = options.get("-f") or options.get("--file") or "environment.yml" * (plain[:2] == ["env", "create"])
    if action == "activate":
        return Activate(next(iter(specs), "base"), is_conda=True)
    if action == "run" and specs:
        first = next(
            i for i in range(1, len(rest)) if rest[i] == specs[0] and rest[i - 1] not in _CONDA_OPTIONS_WITH_VALUE
        )
        return CondaRun(_split_options(rest[:first], _CONDA_OPTIONS_WITH_VALUE)[0].get("-n", name), offset + first)
    if action == "create":
        return Create(name, python_among(specs), True, conda_packages(specs, file))
    if action == "install" or (action == "update" and file):
        return conda_packages(specs, file)
    return Housekeeping(deactivates=action == "deactivate")


def python_among(specs: list[str]) -> str:
    return next((_version(spec) for spec in specs if re.match(r"python\s*=", spec)), "")


def conda_packages(specs: list[str], file: str = "") -> Packages:
    """Translates conda's `CHANNEL::NAME=VERSION=BUILD`, in which `=1.2` means any 1.2.x."""
    requirements, others = [], []
    for spec in specs:
        found = re.fullmatch(r"(?:.*::)?([\w.-]+)\s*(?:(=?=?)\s*(\d[\w.*]*)(?:=.*)?|([<>!~].*))?", spec)
        if not found or _NOT_PYTHON.fullmatch(found[1]):
            others.append(spec)
        elif found[1] not in ("python", "pip"):
            is_open = found[2] != "==" and found[3] and not found[3].endswith("*")
            versions = f"=={found[3]}{'.*' if is_open else ''}" if found[3] else found[4] or ""
            requirements.append(_ON_PYPI.get(found[1], found[1]) + versions)
    return Packages(requirements, others, file)


def _split_options(words: list[str], with_value: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
    options, plain, remaining = {}, [], iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if not word.startswith("-"):
            plain.append(word)
        elif flag in with_value:
            options[flag] = value if equals else next(remaining, "")
    return options, plain


def _version(text: str) -> str:
    found = re.search(r"3\.\d+", text)
    return found[0] if found else ""
