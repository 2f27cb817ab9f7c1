"""A job's script or module, loaded once in a process and run once on each of its devices."""

import ast
import importlib.util
import os
import sys
import threading
import types
from dataclasses import dataclass
from pathlib import Path

from podlaunch_payload.errors import Code, InputError

_OLD_SPAWNER = "xla_spawn.py"
_CORE_COUNTS = ("--num_cores", "--tpu_num_cores")
_first_thread = threading.Lock()  # taken by the first thread to run the program, and never released


@dataclass(frozen=True)
class Program:
    path: str
    package: str | None
    source: bytes
    args: list[str]
    notes: list[str]

    def run(self, ordinal: int) -> None:
        """Run the program on one device: by its `_mp_fn`, as xla_spawn.py would, or else as `__main__`."""
        has_entry = self._expects_spawner()
        module = types.ModuleType(Path(self.path).stem if has_entry else "__main__")
        vars(module).update(__file__=self.path, __package__=self.package)
        if _first_thread.acquire(blocking=False):  # dataclasses and pickle look a module up by its name
            sys.modules[module.__name__] = module
        sys.modules.setdefault(module.__name__, module)
        exec(compile(self.source, self.path, "exec"), vars(module))
        if has_entry:
            module._mp_fn(ordinal)

    def _expects_spawner(self) -> bool:
        """Return whether the script defines `_mp_fn` and never uses it, and so expects a launcher to call it."""
        tree = ast.parse(self.source, self.path)
        is_defined = any(isinstance(node, ast.FunctionDef) and node.name == "_mp_fn" for node in tree.body)
        return is_defined and not any(isinstance(node, ast.Name) and node.id == "_mp_fn" for node in ast.walk(tree))


def find(words: list[str]) -> Program:
    """Load the program that `python WORDS...` would run, and set `sys.path` as that command would."""
    notes = []
    is_safe_path = words[0] == "-P"
    if is_safe_path:
        words = words[1:]
    if Path(words[0]).name == _OLD_SPAWNER:
        words = _without_option(words[1:], "--num_cores", only_leading=True)
        notes.append(f"{_OLD_SPAWNER} is not needed, and every chip is used")
        if not words or not Path(words[0]).is_file():
            raise InputError(f"the script for {_OLD_SPAWNER} is not in the job's folder. Name it as `script`.")
    is_module = words[0] == "-m"
    if not is_safe_path:
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.abspath(words[0])))
    path, package = _locate(words[1]) if is_module else (os.path.abspath(words[0]), None)
    source, args = Path(path).read_bytes(), words[2:] if is_module else words[1:]
    for flag in _CORE_COUNTS:
        kept = _without_option(args, flag)
        # A script that names the flag parses it itself.
        if kept != args and flag.lstrip("-").encode() not in source:
            args = kept
            notes.append(f"{flag} is not needed, and every chip is used")
    return Program(path, package, source, args, notes)


def _locate(module: str) -> tuple[str, str | None]:
    """Return the file that `python -m` would run, and its package."""
    spec = importlib.util.find_spec(module)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{module}.__main__")
    if spec is None or spec.origin is None:
        raise InputError(f"No module named {module} {Code.MODULE_MISSING.tag}")
    return spec.origin, spec.parent


def _without_option(words: list[str], flag: str, only_leading: bool = False) -> list[str]:
    """Return the words without the first `flag` and its value."""
    for index, word in enumerate(words[:1] if only_leading else words):
        if word == flag or word.startswith(f"{flag}="):
            return words[:index] + words[index + (2 if word == flag else 1) :]
    return words
