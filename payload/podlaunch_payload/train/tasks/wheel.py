"""`python -m podlaunch_payload.train.tasks.wheel REQUEST`: builds a wheel against the environment that runs this."""

import json
import os
import sys
import tarfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

from podlaunch_payload.agent import hostenv
from podlaunch_payload.errors import MISSING_PACKAGES_EXIT_CODE
from podlaunch_payload.helper import facts, files
from podlaunch_payload.train.tasks import messages, ops

# The memory to allow one compiler. flash-attn's setup.py gives 9 GB for nvcc with several architectures at once.
_GB_FOR_CPP, _GB_FOR_ONE_ARCHITECTURE, _GB_FOR_SEVERAL = 2, 5, 9


def parallel_jobs(cores: int, memory: int, has_cuda_code: bool, architectures: str) -> int:
    """Return how many files can be compiled at once. ninja's default, one for each core, can exhaust the memory."""
    is_for_one = len(architectures.replace(";", " ").split()) == 1
    gigabytes = (_GB_FOR_ONE_ARCHITECTURE if is_for_one else _GB_FOR_SEVERAL) if has_cuda_code else _GB_FOR_CPP
    return max(1, min(cores, memory // (gigabytes * 2**30)))


def cuda_home(environment: Path, release: str, toolkits: Path = Path("/usr/local")) -> Path | None:
    """Return the toolkit that best suits torch: the environment's, or the host's of the same release or major one."""
    candidates = [
        *environment.glob("lib/python*/site-packages/nvidia/cu[0-9]*"),
        toolkits / f"cuda-{release}",
        *sorted(toolkits.glob(f"cuda-{release.partition('.')[0]}.*"), reverse=True),
    ]
    return next((home for home in candidates if (home / "bin/nvcc").exists()), None)


def _variables(request: messages.WheelRequest, inherited: Mapping[str, str]) -> dict[str, str]:
    environment, given = Path(sys.prefix), {name: inherited[name] for name in request["given"]}
    has_cuda_code, architectures = ".cu" in request["suffixes"], inherited.get("TORCH_CUDA_ARCH_LIST", "")
    defaults = {"MAX_JOBS": str(parallel_jobs(facts.cores(), facts.memory(), has_cuda_code, architectures))}
    if home := cuda_home(environment, request["cuda"]):
        defaults["CUDA_HOME"] = str(home)
    env = {**inherited, **defaults, **given, **hostenv.variables(environment, given, hosts=1)}
    # These libraries are in wheels of their own, outside the toolkit's folder.
    for library in ("cudnn", "nccl"):
        for folder in environment.glob(f"lib/python*/site-packages/nvidia/{library}"):
            for name, part in (("CPATH", "include"), ("LIBRARY_PATH", "lib")):
                env[name] = ":".join(filter(None, [env.get(name), str(folder / part)]))
    return env | {"PYTHONPATH": given.get("PYTHONPATH", ""), "PYTHONUNBUFFERED": "1", "VIRTUAL_ENV": sys.prefix}


def _unpack(archive: Path, target: Path) -> None:
    """Unpack the source, unless an interrupted build has. The compiler then goes on from the files that it finished."""
    if target.exists():
        return
    draft = target.with_suffix(".partial")
    files.remove(draft)
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            zipped.extractall(draft)
    else:
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 brought the filters
            tar.extractall(draft)
    draft.rename(target)


def main(request: messages.WheelRequest) -> None:
    if request["suffixes"] and (missing := ops.missing_packages([])):
        print(messages.MissingPackages(f"lacks {' and '.join(missing.values())}", list(missing)).line())
        sys.exit(MISSING_PACKAGES_EXIT_CODE)
    folder = Path(request["folder"])
    _unpack(Path(request["archive"]), folder / "source")
    files.remove(Path(request["output"]))
    command = [request["uv"], "build", "--wheel", "--no-build-isolation", "--no-config", "--no-sources"]
    command += ["--python", sys.executable, "--out-dir", request["output"], str(folder / "source" / request["root"])]
    command += [f"--config-setting={setting}" for setting in request["settings"]]
    os.execve(command[0], command, _variables(request, os.environ))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
