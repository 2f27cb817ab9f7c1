"""Reads the source of reward functions without running it, so that it works whatever packages they import."""

import ast
import contextlib
from collections.abc import Iterator
from pathlib import Path

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.rewards import loading
from podlaunch_payload.train.rewards.naming import SOLUTION, Reward

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def check(reward: Reward, path: Path) -> None:
    """Raise InputError if a reward's file has a syntax error, or cannot have the function."""
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        line = f":{error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        source = f"\n  {error.text.strip():.200}" if isinstance(error, SyntaxError) and error.text else ""
        raise InputError(f"{path}{line}: {type(error).__name__}: {error.args[0]}. Fix that line.{source}") from None
    bound = set(_bound_names(tree))
    # These let a module have names that its source does not show.
    is_open = bound & {"*", "__getattr__"} or any(_is_name(node, "globals") for node in ast.walk(tree))
    if reward.function not in bound and not is_open:
        defined = [node.name for node in tree.body if isinstance(node, _Function)]
        raise InputError(loading.missing_function(reward, defined))


def required_parameters(reward: Reward, path: Path | None) -> list[str]:
    """Return the parameters without a default, if the file defines the function plainly. trl's own have no file."""
    if path is None:
        return [SOLUTION] if reward.grades_math else []
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, _Function) and node.name == reward.function and not node.decorator_list:
            positional = node.args.args[: len(node.args.args) - len(node.args.defaults)]
            keyword_only = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
            return [each.arg for each in (*positional, *(each for each, default in keyword_only if default is None))]
    return []


def names_used(reward: Reward, path: Path | None, job_folder: Path) -> set[str]:
    """Return every name by which a reward could ask for a column.

    Those are the parameters and the strings of its file, and of the user's other modules that the file imports.
    """
    if path is None:
        return set(required_parameters(reward, path))
    names, pending, seen = set(), [path], {path}
    while pending:
        with contextlib.suppress(SyntaxError, ValueError):  # the trial reports these
            for node in ast.walk(ast.parse((file := pending.pop()).read_bytes())):
                if isinstance(node, ast.arg):
                    names.add(node.arg)
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    names.add(node.value)
                folders = (path.parent, file.parent, job_folder)
                imported = {found for folder in folders for found in _imported(node, folder)}
                pending += imported - seen
                seen |= imported
    return names | {value for value in reward.args.values() if isinstance(value, str)}


def _imported(node: ast.AST, folder: Path) -> Iterator[Path]:
    """Yield the files in `folder` that a statement may import."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        package = (getattr(node, "module", None) or "").split(".")
        for parts in (package, *([*package, *alias.name.split(".")] for alias in node.names)):
            module = folder.joinpath(*parts)
            yield from filter(Path.is_file, (Path(f"{module}.py"), module / "__init__.py"))


def _bound_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, _Function | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name
