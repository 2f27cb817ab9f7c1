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
_PYPI_NAMES = {"pytorch": "torch", "pytorch-gpu": "torch", "opencv": "opencv-python", "matplotlib-base": "matplotlib"}
# conda packages that are programs or system libraries, which pip cannot install.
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
    """What a conda command installs: `requirements` for pip, and `others` that pip has no package for."""

    requirements: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    file: str = ""  # an environment.yml, or a list of packages


@dataclass(frozen=True)
class Create:
    """A command that creates an environment. `name` is a conda environment's name, or a venv's path."""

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
    """Return what the command does, or None if it has nothing to do with packages or environments."""
    words = [word.value for word in command.arguments]
    skipped = 0
    while skipped < len(words) and words[skipped] in ("sudo", "DEBIAN_FRONTEND=noninteractive", "-E", "-H"):
        skipped += 1
    if skipped == len(words):
        return None
    program, *rest = words[skipped:]
    name = program.rpartition("/")[2]
    if name in _CONDA:
        return _conda(rest, skipped + 1)
    if name in ("source", ".", "eval", "deactivate"):
        return _sourced(name, rest)
    if name in ("apt", "apt-get"):
        positional = [
            word for word in rest if word not in ("-y", "--yes", "-q", "-qq", "-yq", "--no-install-recommends")
        ]
        return Apt(positional[0], positional[1:]) if positional[:1] in (["install"], ["update"]) else None
    return _python_tool(name, rest)


def _python_tool(program: str, rest: list[str]) -> Action | None:
    """Recognise `pip install`, `venv` and `virtualenv`, whether run directly, by `python -m` or by `uv`."""
    python = ""
    is_python = _PYTHON.fullmatch(program)
    if is_python and len(rest) > 1 and rest[0] == "-m":
        python = _version(program)
        _, program, *rest = rest
    if program == "uv" and rest:
        program, *rest = rest
    if re.fullmatch(r"pip(3(\.\d+)?)?", program) and "install" in rest:
        index = rest.index("install")
        if all(word.startswith("-") for word in rest[:index]):  # otherwise "install" is another subcommand's argument
            return PipInstall(rest[:index] + rest[index + 1 :])
    if program in ("venv", "virtualenv"):
        options, paths = _split_options(rest, _VENV_OPTIONS_WITH_VALUE)
        version = _version(options.get("--python") or options.get("-p") or python)
        return Create(paths[0] if paths else ".venv", version, is_conda=False)
    return None


def _sourced(program: str, rest: list[str]) -> Action | None:
    """Recognise a command that changes the current shell: activation, deactivation, or conda's shell hook."""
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
    """Recognise a conda command. `offset` is the index of `rest[0]` among the command's arguments."""
    options, positional = _split_options(rest, _CONDA_OPTIONS_WITH_VALUE)
    action, *specs = (positional[1:] if positional[:1] == ["env"] else positional) or [""]
    name = next((options[flag] for flag in ("-n", "--name", "-p", "--prefix") if flag in options), "")
    default_file = "environment.yml" if positional[:2] == ["env", "create"] else ""
    file = options.get("-f") or options.get("--file") or default_file
    if action == "activate":
        return Activate(next(iter(specs), "base"), is_conda=True)
    if action == "run" and specs:
        first = next(
            i for i in range(1, len(rest)) if rest[i] == specs[0] and rest[i - 1] not in _CONDA_OPTIONS_WITH_VALUE
        )
        # Options after the program's name are the program's own, so its `-n` does not name an environment.
        return CondaRun(_split_options(rest[:first], _CONDA_OPTIONS_WITH_VALUE)[0].get("-n", name), offset + first)
    if action == "create":
        return Create(name, _python_version(specs), True, conda_packages(specs, file))
    if action == "install" or (action == "update" and file):
        return conda_packages(specs, file)
    return Housekeeping(deactivates=action == "deactivate")


def _python_version(specs: list[str]) -> str:
    return next((_version(spec) for spec in specs if re.match(r"python\s*=", spec)), "")


def conda_packages(specs: list[str], file: str = "") -> Packages:
    """Translate conda's `CHANNEL::NAME=VERSION=BUILD` for pip. To conda, `=1.2` means any 1.2.x."""
    requirements, others = [], []
    for spec in specs:
        match = re.fullmatch(r"(?:.*::)?([\w.-]+)\s*(?:(=?=?)\s*(\d[\w.*]*)(?:=.*)?|([<>!~].*))?", spec)
        if not match or _NOT_PYTHON.fullmatch(match[1]):
            others.append(spec)
            continue
        name, operator, version, version_range = match.groups(default="")
        if name in ("python", "pip"):
            continue
        if version and operator != "==" and not version.endswith("*"):
            version += ".*"
        requirements.append(_PYPI_NAMES.get(name, name) + (f"=={version}" if version else version_range))
    return Packages(requirements, others, file)


def _split_options(words: list[str], with_value: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
    """Return the values of the options in `with_value`, and the positional words. Drop all other options."""
    options, positional, remaining = {}, [], iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if not word.startswith("-"):
            positional.append(word)
        elif flag in with_value:
            options[flag] = value if equals else next(remaining, "")
    return options, positional


def _version(text: str) -> str:
    match = re.search(r"3\.\d+", text)
    return match[0] if match else ""
