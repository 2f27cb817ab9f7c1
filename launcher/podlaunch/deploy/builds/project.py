"""Reads what a source package says about itself, without running its code, which may need torch or CUDA."""

import ast
import contextlib
import email
import re
import tarfile
import tomllib
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN

from podlaunch.errors import InputError

COMPILED = (".c", ".cc", ".cpp", ".cu", ".pyx", ".rs")
PACKED_ROOT = "source"  # the top folder of an archive that podlaunch makes of a folder or a repository
_BUILD_FILES = re.compile(
    r"PKG-INFO|pyproject\.toml|[^/]*\.py|[^/]*build[^/]*/.*\.py|(.*/)?(CMakeLists\.txt|Makefile|[^/]*\.cmake)"
    r"|(src/)?[^/]*/(__init__|_?version)\.py"
)
NATIVE = re.compile(r"-m(arch|cpu)=native")
_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9_]+\b")


@dataclass(frozen=True)
class Project:
    """A source package's metadata, as far as its files state it literally."""

    name: str  # empty if it is computed
    version: str  # "0" if it is computed
    requires: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    build_requires: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)  # the top-level modules that its build scripts import
    variables: list[str] = field(default_factory=list)  # the words in its build files that may name a variable
    suffixes: list[str] = field(default_factory=list)  # those of COMPILED that its files have
    root: str = ""  # its folder in the archive
    is_native: bool = False  # its build compiles for the processor that it runs on, as DeepSpeed's does


def read(archive: Path, subdirectory: str = "") -> Project:
    """Read the project in a tar or zip archive. Raise InputError if the archive cannot be read."""
    try:
        with _opened(archive) as (names, content_of):
            tops = {PurePosixPath(name).parts[0] if "/" in name else "" for name in names}
            root = PurePosixPath(tops.pop() if len(tops) == 1 else "", subdirectory)
            inner = {name: PurePosixPath(name) for name in names if PurePosixPath(name).is_relative_to(root)}
            relative = {name: str(path.relative_to(root)) for name, path in inner.items()}
            texts = {
                path: content_of(name).decode(errors="replace")
                for name, path in relative.items()
                if _BUILD_FILES.fullmatch(path)
            }
        suffixes = [suffix for suffix in COMPILED if any(name.endswith(suffix) for name in names)]
        return _project(texts, suffixes, str(root))
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{archive.name} cannot be read as a package ({error}). Check that pip installs it.") from None


@contextlib.contextmanager
def _opened(archive: Path) -> Iterator[tuple[list[str], Callable[[str], bytes]]]:
    """Yield the names of an archive's files, and a function that reads one."""
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            yield [name for name in zipped.namelist() if not name.endswith("/")], zipped.read
        return
    with tarfile.open(archive) as tar:

        def content_of(name: str) -> bytes:
            file = tar.extractfile(name)
            return file.read() if file else b""

        yield [member.name for member in tar if member.isfile()], content_of


def _project(texts: dict[str, str], suffixes: list[str], root: str) -> Project:
    info = email.message_from_string(texts.get("PKG-INFO", ""))
    settings = tomllib.loads(texts.get("pyproject.toml", ""))
    stated, setup = settings.get("project", {}), _setup_arguments(texts.get("setup.py", ""))
    name = canonicalize_name(str(info["Name"] or stated.get("name") or setup.get("name") or ""))
    optional = stated.get("optional-dependencies") or setup.get("extras_require") or {}
    requires = [
        *_requirements(stated.get("dependencies") or setup.get("install_requires")),
        *(line for extra, lines in optional.items() for line in _requirements(lines, extra)),
    ]
    build_requires = settings.get("build-system", {}).get("requires", ["setuptools", "wheel"])
    own_files = (text for path, text in texts.items() if name.replace("-", "_") in PurePosixPath(path).parts[:2])
    in_code = (version for text in own_files for version in re.findall(r"(?m)^__version__\s*=\s*['\"](.*?)['\"]", text))
    versions = [info["Version"], stated.get("version"), setup.get("version"), *in_code, "0"]
    return Project(
        name=name,
        version=next(str(each) for each in versions if re.fullmatch(VERSION_PATTERN, str(each), re.VERBOSE)),
        requires=_requirements(info.get_all("Requires-Dist")) or requires,
        extras=info.get_all("Provides-Extra") or list(optional),
        build_requires=[*_requirements(build_requires), *_requirements(setup.get("setup_requires"))],
        imports=sorted({module for path, text in texts.items() if _is_script(path) for module in _imports(text)}),
        variables=sorted({word for path in texts.keys() - {"PKG-INFO"} for word in _VARIABLE.findall(texts[path])}),
        suffixes=suffixes,
        root=root,
        # Libraries that a project has copied in bring CMake files that its build never reads.
        is_native=any(NATIVE.search(text) for path, text in texts.items() if path.endswith(".py") or "/" not in path),
    )


def _is_script(path: str) -> bool:
    return path.endswith(".py") and "/" not in path


def _requirements(lines: Any, extra: str = "") -> list[str]:
    """Return the valid requirements in a list, each limited to `extra` if that is given."""
    valid = []
    for line in lines if isinstance(lines, list) else ():
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(line if isinstance(line, str) else "")
            conditions = [f"({requirement.marker})"] if requirement.marker else []
            conditions += [f"extra == {extra!r}"] if extra else []
            requirement.marker = None
            valid.append(f"{requirement} ; {' and '.join(conditions)}" if conditions else str(requirement))
    return valid


def _nodes(script: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(script)))
    except (SyntaxError, ValueError):  # it may be written for a later Python than this machine's
        return []


def _imports(script: str) -> Iterator[str]:
    for node in _nodes(script):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _setup_arguments(script: str) -> dict[str, Any]:
    """Return the keyword arguments of a script's `setup()` call, with None in place of whatever is computed."""
    nodes = _nodes(script)
    assigned = {
        target.id: node.value
        for node in reversed(nodes)
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }

    def value_of(node: ast.AST | None, seen: tuple[str, ...] = ()) -> Any:
        if isinstance(node, ast.Name) and node.id not in seen:
            return value_of(assigned.get(node.id), (*seen, node.id))
        if isinstance(node, ast.List | ast.Tuple):
            return [value_of(item, seen) for item in node.elts]
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return {key.value: value_of(item, seen) for key, item in pairs if isinstance(key, ast.Constant)}
        return node.value if isinstance(node, ast.Constant) else None

    calls = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "setup")
    return {keyword.arg: value_of(keyword.value) for call in calls for keyword in call.keywords if keyword.arg}
