"""Keeps a patch's own failure from ending a job that would run without podlaunch.

A patch runs its own work inside `bookkeeping`, and calls the function that it wraps outside of it, so that the script's
exceptions pass untouched. Every Python process of a job imports this module, so it imports little.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from podlaunch_payload.startup import table

# What a renamed or reshaped part of a library raises. All ranks have the same versions, so they raise these together.
_VERSION_ERRORS = (AttributeError, ImportError, LookupError, TypeError)


class _Process:
    """What this process has given up so far."""

    def __init__(self) -> None:
        self.is_strict = False
        self.failures: dict[tuple[str, str], Exception] = {}  # the first for each package and guarantee


_process = _Process()


@contextlib.contextmanager
def bookkeeping(package: str, provides: str, *, is_collective: bool = False) -> Iterator[None]:
    """Give up the rest of the block if it fails, and warn once that the job goes without what it `provides`.

    This also works as a decorator, and the function then returns None if it fails. podlaunch's deliberate errors pass,
    and so does a full disk or memory.

    Pass `is_collective` if the block waits for other ranks. Only errors that all ranks raise together are then caught,
    since a rank that went on alone would leave the others waiting. Inside such a block, work that only some ranks do
    before a wait needs a `bookkeeping` of its own.
    """
    try:
        yield
    except Exception as error:
        if _must_pass(error) or (is_collective and not isinstance(error, _VERSION_ERRORS)):
            raise
        if _process.is_strict:
            with explaining_missing_names(package):
                raise
        _give_up(package, provides, error, is_on_every_host=is_collective)


@contextlib.contextmanager
def applying(patch: table.Patch, module: ModuleType) -> Iterator[None]:
    """Give up a patch if the block fails to apply it, and undo what it has set in the module and its classes."""
    # `isinstance` would make a lazy object load itself.
    classes = [value for value in vars(module).values() if issubclass(type(value), type)]
    owners = [module, *(owner for owner in classes if owner.__module__ == module.__name__)]
    before = [dict(vars(owner)) for owner in owners]
    try:
        yield
    except Exception as error:
        if patch.is_essential or _process.is_strict or _must_pass(error):
            with explaining_missing_names(patch.package):
                raise
        for owner, attributes in zip(owners, before, strict=True):
            _restore(owner, attributes)
        _give_up(patch.package, patch.provides or f"the fixes to {patch.module}", error, is_on_every_host=True)


def fail_loudly() -> None:
    """Make every failure of a patch an error in this process, including one that has already happened."""
    _process.is_strict = True
    for (package, _), error in _process.failures.items():
        with explaining_missing_names(package):
            raise error


@contextlib.contextmanager
def explaining_missing_names(package: str) -> Iterator[None]:
    """Turn a failure to find an attribute or a module of `package` into an error that says which version to use."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] != package.replace("-", "_"):
            raise  # another package is at fault
        from podlaunch_payload.errors import InputError

        problem = f"{_installed(package)} lacks something that podlaunch's patch for it needs: {error}."
        raise InputError(f"{problem} {_advice(package)}") from error


def warn(message: str) -> None:
    """Pass a warning to the user through the agent, or print it if podlaunch did not start this process."""
    from podlaunch_payload.agent import hardlinks
    from podlaunch_payload.agent.layout import own_attempt

    if attempt := own_attempt():
        hardlinks.warn(attempt, message)
    else:
        print(f"podlaunch: {message}", file=sys.stderr)  # noqa: T201


def _restore(owner: Any, attributes: dict[str, Any]) -> None:
    """Put back a module's or a class's attributes. A module keeps new ones, which may be its submodules."""
    for name, value in list(vars(owner).items()):
        if name in attributes and attributes[name] is not value:
            setattr(owner, name, attributes[name])
        elif name not in attributes and isinstance(owner, type):
            delattr(owner, name)


def _give_up(package: str, provides: str, error: Exception, is_on_every_host: bool) -> None:
    if (package, provides) not in _process.failures:
        _process.failures[package, provides] = error.with_traceback(None)  # its frames could keep tensors alive
        if not is_on_every_host or os.environ.get("LAUNCH_WORKER", "0") == "0":
            warn(_given_up_warning(package, provides, error))


def _must_pass(error: Exception) -> bool:
    from podlaunch_payload.errors import PodlaunchError

    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return is_disk_full or isinstance(error, PodlaunchError | MemoryError)


def _given_up_warning(package: str, provides: str, error: Exception) -> str:
    from podlaunch_payload.agent.masking import Masker

    cause = Masker.from_environment().mask(f"{type(error).__name__}: {error}").partition("\n")[0][:300]
    failure = f"podlaunch's patch for {_installed(package)} failed ({cause})"
    warning = f"{failure}, and the job goes on without {provides}."
    return f"{warning} {_advice(package)}" if isinstance(error, _VERSION_ERRORS) else warning


def _installed(package: str) -> str:
    from importlib import metadata

    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:  # a copy on PYTHONPATH, or in the job's folder
        return f"this copy of {package}"


def _advice(package: str) -> str:
    newest = next((patch.tested[-1] for patch in table.PATCHES if patch.package == package and patch.tested), None)
    if newest is None:
        return "docs/scripts.md lists the versions that podlaunch is tested with."
    return f"Put {package}=={newest}.* in the job's requirements, or use a bundled environment."
