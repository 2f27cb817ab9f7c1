"""Imports reward functions. Training and the trial both use this module, so they call the same code."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.rewards.naming import SOLUTION, Reward

Function = Callable[..., Any]


def load_all(rewards: Sequence[Reward]) -> list[Function]:
    """Return the reward functions, each with a name of its own, under which trl logs its values."""
    functions: list[Function] = []
    for position, reward in enumerate(rewards, 1):
        function = load(reward)
        if any(function.__name__ == earlier.__name__ for earlier in functions):
            function.__name__ += f"_{position}"
        functions.append(function)
    return functions


def load(reward: Reward) -> Function:
    """Return a function that takes trl's keywords. It is a coroutine function if the reward's own is."""
    if reward.file is None:
        return _load_bundled(reward)
    return _with_name(own_function(reward), reward.function, lambda keywords: keywords | reward.args)


def own_function(reward: Reward) -> Function:
    """Return the function as the user's file has it."""
    module = _module_of(reward.file)
    function: Any = getattr(module, reward.function, None)
    if not callable(function):
        raise InputError(missing_function(reward, [name for name, value in vars(module).items() if callable(value)]))
    if inspect.isclass(function):
        raise InputError(f"{reward.file}: '{reward.function}' is a class. Name a function, or an instance of it.")
    return cast(Function, function)


def missing_function(reward: Reward, defined: Sequence[str]) -> str:
    advice = nearest(reward.function, defined) if defined else "Define it there."
    return f"{reward.file} has no function '{reward.function}'. {advice}"


def _load_bundled(reward: Reward) -> Function:
    function, args = getattr(importlib.import_module("trl.rewards"), reward.function), reward.args
    if reward.bundled and reward.bundled.is_factory:
        function, args = function(**args), {}
    return _with_name(function, function.__name__, lambda keywords: _for_trl(keywords) | args)


def _for_trl(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords in the only form that trl's own rewards read: completions as turns, and solutions as text."""
    changed: dict[str, Any] = {}
    if isinstance(keywords["completions"][0], str):
        changed["completions"] = [[{"role": "assistant", "content": text}] for text in keywords["completions"]]
    if SOLUTION in keywords:
        changed[SOLUTION] = ["" if solution is None else str(solution) for solution in keywords[SOLUTION]]
    return keywords | changed


def _with_name(function: Function, name: str, adapt: Callable[[dict[str, Any]], dict[str, Any]]) -> Function:
    """Return a function called `name`, which passes its keywords through `adapt` to `function`."""

    def call(**keywords: Any) -> Any:
        return function(**adapt(keywords))

    async def call_async(**keywords: Any) -> Any:
        return await function(**adapt(keywords))

    named: Function = call_async if _is_async(function) else call
    named.__name__ = name
    return named


def _is_async(function: Function) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


@functools.cache
def _module_of(file: str) -> ModuleType:
    """Import a file, which may import the modules beside it, and those of the job's folder if that holds it."""
    path = Path(file)
    # Last on the path, so that a file called datasets.py or math.py cannot replace a library that training imports.
    for folder in (path.parent, Path.cwd()):
        if path.resolve().is_relative_to(folder.resolve()) and str(folder) not in sys.path:
            sys.path.append(str(folder))
    # Under its own name if that is free, so that a module beside it, or a worker process, finds the same functions.
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found and found.origin == file:
        return importlib.import_module(path.stem)
    spec = importlib.util.spec_from_file_location(f"podlaunch_reward_{len(sys.modules)}", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
