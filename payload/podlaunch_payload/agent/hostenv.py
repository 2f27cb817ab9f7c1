"""The variables of a job, and of its tasks, that depend on what the host has.

The agent calls `variables`. The launcher runs this module in the job's environment, with the arguments as JSON on
standard input, so it uses the standard library alone.
"""

import contextlib
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from podlaunch_payload.helper import devices, facts

# Xet's fast mode may buffer 64 GB of a download.
_FAST_DOWNLOAD_BYTES = 100 * 2**30


class Request(TypedDict):
    """The arguments of `variables`, as the launcher sends them. It may send them to an earlier release's payload."""

    environment: str
    given: dict[str, str]
    hosts: int


def variables(environment: Path, given: Mapping[str, str], hosts: int) -> dict[str, str]:
    """Return the variables to set on top of the account's and of the job's own, which are `given`.

    `environment` is the folder of the job's Python environment, and `hosts` the number of hosts in the job.
    """
    wheels = prepare_nvidia_libraries(environment)
    # These two override the account's values. With different hash seeds, hosts would iterate over a set in different
    # orders, and so run different programs. Older TPU images preload tcmalloc, which aborts torch_xla.
    env = {"PYTHONHASHSEED": "0"}
    if "LD_PRELOAD" in os.environ:
        env["LD_PRELOAD"] = ""
    env |= {name: value for name, value in _defaults(given, hosts).items() if name not in os.environ}
    env = {name: value for name, value in env.items() if name not in given}
    # The image's folders hold its EFA plugin, but also CUDA libraries of other versions, so they come last.
    for name, own in (("LD_LIBRARY_PATH", wheels), ("LIBRARY_PATH", [])):
        folders = [*given.get(name, "").split(":"), *map(str, own), *os.environ.get(name, "").split(":")]
        if any(folders):
            env[name] = ":".join(dict.fromkeys(filter(None, folders)))
    return env


def _defaults(given: Mapping[str, str], hosts: int) -> dict[str, str]:
    defaults = {}
    if facts.memory() >= _FAST_DOWNLOAD_BYTES:
        defaults["HF_XET_HIGH_PERFORMANCE"] = "1"
    # If its EFA plugin does not load, NCCL silently falls back to TCP. Naming the network makes that an error.
    if hosts > 1 and "NCCL_NET_PLUGIN" not in given and devices.efa_cards():
        defaults["NCCL_NET"] = "Libfabric"
    return defaults


def prepare_nvidia_libraries(environment: Path) -> list[Path]:
    """Add unversioned links to the libraries of the environment's NVIDIA wheels, and return their folders.

    The wheels have libcudart.so.13 but no libcudart.so, which is what the EFA plugin and the linker look for.
    """
    folders = sorted(environment.glob("lib/python*/site-packages/nvidia/*/lib"))
    for library in (library for folder in folders for library in sorted(folder.glob("lib*.so.*"))):
        with contextlib.suppress(FileExistsError):
            library.with_name(library.name.partition(".so.")[0] + ".so").symlink_to(library.name)
    return folders


if __name__ == "__main__":
    _request: Request = json.load(sys.stdin)
    json.dump(variables(Path(_request["environment"]), _request["given"], _request["hosts"]), sys.stdout)
