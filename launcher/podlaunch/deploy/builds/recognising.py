"""Decides which packages are built without isolation: by their name, by the user's word, or by a failed build."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from podlaunch import paths
from podlaunch.deploy import locks
from podlaunch.deploy.pipconfig import NO_ISOLATION
from podlaunch_payload.helper import files

EVERY_PACKAGE = ":all:"
# Build scripts import these without declaring them. They are added to a build's environment if the lock lacks them.
USUAL_TOOLS = ("setuptools", "wheel", "packaging", "psutil")


@dataclass(frozen=True)
class Known:
    """A well-known package that builds against torch."""

    least_capability: float = 0  # of the GPUs that it runs on; 0 if it is of use without a GPU
    switches: str = ""  # the prefix of its variables FORCE_BUILD and SKIP_CUDA_BUILD, if it has them
    is_slow: bool = False  # its build can take an hour or more


KNOWN = {
    "flash-attn": Known(8.0, "FLASH_ATTENTION_", is_slow=True),
    "flash-attn-3": Known(8.0, "FLASH_ATTENTION_", is_slow=True),
    "causal-conv1d": Known(5.0, "CAUSAL_CONV1D_"),
    "mamba-ssm": Known(5.0, "MAMBA_"),
    "apex": Known(),
    "transformer-engine-torch": Known(),
    "xformers": Known(is_slow=True),
    "grouped-gemm": Known(),
    "megablocks": Known(),
    "torch-scatter": Known(),
    "torch-sparse": Known(),
    "torch-cluster": Known(),
}


def names_for(pin: locks.Pin) -> set[str]:
    """Return a pin's name, and the name that was guessed from its URL before it was locked."""
    return {pin.name, locks.Pin(pin.url).name} if pin.url else {pin.name}


def named_in(options: list[str]) -> set[str]:
    """Return the well-known names, and those that a requirements file's stored options give."""
    return {*KNOWN, *(line.split()[1] for line in options if line.startswith(NO_ISOLATION))}


def is_named(pin: locks.Pin, options: list[str]) -> bool:
    """Return whether a pin is well known, or the user has said that it is built without isolation."""
    may_be_source = pin.is_source_url if pin.url else "+" not in pin.version  # an sdist has no local version
    return may_be_source and bool(named_in(options) & {EVERY_PACKAGE, *names_for(pin)})


def unisolated_in(lock: str, variables: Mapping[str, str]) -> list[str]:
    """Return the packages of a lock that are built without isolation, if they have no wheel.

    `variables` are the environment's, since they can decide what a build imports.
    """
    options, pins = locks.options(lock), locks.parse(lock)
    failed = {path.name for path in _failures().glob("*")}
    return sorted({pin.name for pin in pins if is_named(pin, options) or (failed and _mark(pin, variables) in failed)})


def remember(pin: locks.Pin, variables: Mapping[str, str]) -> None:
    """Note that a pin cannot be built in isolation, so that later runs do not try."""
    files.write_atomically(_failures() / _mark(pin, variables), b"", durable=False)


def provides(pins: list[locks.Pin], module: str) -> bool:
    """Return whether a build beside these pins can import a module, judging by the packages' names."""
    name = re.escape(canonicalize_name(module))
    usual_names = re.compile(rf"(py|python-)?{name}(-?py|-python)?")
    return module in USUAL_TOOLS or any(usual_names.fullmatch(pin.name) for pin in pins)


def _failures() -> Path:
    return paths.cache() / "not-isolated"


def _mark(pin: locks.Pin, variables: Mapping[str, str]) -> str:
    return hashlib.sha256(repr((pin.requirement, pin.hashes, sorted(variables.items()))).encode()).hexdigest()[:32]
