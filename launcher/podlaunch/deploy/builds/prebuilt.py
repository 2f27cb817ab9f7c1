"""Reads from a wheel's name which Python, torch and CUDA it was built for, and compares those with the lock's."""

import contextlib
import re
import urllib.parse
from dataclasses import dataclass

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from podlaunch.deploy import locks
from podlaunch.errors import InputError

_TORCH = re.compile(r"torch(\d+)\.(\d+)|pt(\d)(\d+)")  # as flash-attn writes it, and as PyTorch Geometric does
_CUDA = re.compile(r"(?<![a-z])cu(?:da)?(1\d)")
_FIRST_TORCH_WITH_NEW_ABI, _LAST_TORCH_WITH_OLD_ABI = (2, 6), (2, 6)  # 2.6 was released with both


@dataclass(frozen=True)
class _Wheel:
    label: str
    local_version: str
    wheel_tags: frozenset[tags.Tag]  # empty if only its version is known

    def suits(self, python: str) -> bool:
        version = tuple(map(int, python.split(".")))
        interpreter = f"cp{version[0]}{version[1]}"
        accepted = [
            *tags.cpython_tags(version, [interpreter], ["any"]),
            *tags.compatible_tags(version, interpreter, ["any"]),
        ]
        pairs = {(tag.interpreter, tag.abi) for tag in accepted}
        return not self.wheel_tags or any((tag.interpreter, tag.abi) in pairs for tag in self.wheel_tags)


def _wheels_in(pins: list[locks.Pin]) -> list[_Wheel]:
    """Return the pins that name one build. One with a marker is left out, since it may not apply to the hosts."""
    wheels = []
    for pin in (pin for pin in pins if not pin.marker):
        if pin.url:
            file = urllib.parse.unquote(urllib.parse.urlsplit(pin.url).path.rpartition("/")[2])
            with contextlib.suppress(InvalidWheelFilename):
                _, version, _, wheel_tags = parse_wheel_filename(file)
                wheels.append(_Wheel(file, version.local or "", wheel_tags))
        elif "+" in pin.version:
            wheels.append(_Wheel(pin.requirement, pin.version.partition("+")[2].lower(), frozenset()))
    return wheels


def pythons_for(pins: list[locks.Pin], pythons: list[str]) -> list[str]:
    """Return those of the Pythons that can install every wheel that the pins name."""
    wheels = _wheels_in(pins)
    return [python for python in pythons if all(wheel.suits(python) for wheel in wheels)]


def check_python(pins: list[locks.Pin], pythons: list[str]) -> None:
    """Raise InputError unless one of the Pythons can install every wheel that the pins name."""
    for wheel in _wheels_in(pins):
        if not (suitable := [python for python in pythons if wheel.suits(python)]):
            raise InputError(
                f"requirements: {wheel.label} was built for another Python, and the job can run on "
                f"{', '.join(pythons)}. Name the wheel with cp{pythons[0].replace('.', '')} in its name."
            )
        pythons = suitable


def cuda_of(pins: list[locks.Pin]) -> str:
    """Return the CUDA release that a lock's torch brings, such as 13.0, or an empty string if it brings none."""
    runtimes = [pin.version for pin in pins if pin.name.startswith("nvidia-cuda-runtime") and pin.version]
    local = [match for pin in pins if pin.name == "torch" and (match := re.search(r"\+cu(\d\d)(\d)", pin.version))]
    releases = {f"{match[1]}.{match[2]}" for match in local} or {".".join(each.split(".")[:2]) for each in runtimes}
    return releases.pop() if len(releases) == 1 else ""


def check_torch(pins: list[locks.Pin]) -> None:
    """Raise InputError if a wheel's name says that it was built for another torch or CUDA than the pins have."""
    found = (re.match(r"(\d+)\.(\d+)", pin.version) for pin in pins if pin.name == "torch")
    if len(releases := {(int(match[1]), int(match[2])) for match in found if match}) != 1:
        return
    torch, cuda = releases.pop(), cuda_of(pins).partition(".")[0]
    for wheel in _wheels_in(pins):
        if not (named := _TORCH.search(wheel.local_version)):
            continue
        built_for = tuple(int(number) for number in named.groups() if number)
        named_cuda = _CUDA.search(wheel.local_version)
        if built_for != torch:
            problem = "torch {}.{}, and the job has torch {}.{}".format(*built_for, *torch)
        elif named_cuda and cuda and named_cuda[1] != cuda:
            problem = f"CUDA {named_cuda[1]}, and the job's torch has CUDA {cuda}"
        elif ("cxx11abifalse" in wheel.local_version and torch > _LAST_TORCH_WITH_OLD_ABI) or (
            "cxx11abitrue" in wheel.local_version and torch < _FIRST_TORCH_WITH_NEW_ABI
        ):
            problem = "another C++ ABI than the job's torch"
        else:
            continue
        abi = "TRUE" if torch > _LAST_TORCH_WITH_OLD_ABI else "FALSE"
        fitting = f"{f'cu{cuda}' if cuda else ''}torch{torch[0]}.{torch[1]}cxx11abi{abi}"
        raise InputError(
            f"requirements: {wheel.label} was built for {problem}, so it would fail when it is imported. Name a wheel "
            f"for {fitting}, pin the torch that this one needs, or give only the package's name to have it built."
        )
