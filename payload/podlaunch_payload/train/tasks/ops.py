"""`python -m podlaunch_payload.train.tasks.ops OP...`: builds DeepSpeed's ops on a host, before a job needs them."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from podlaunch_payload import startup
from podlaunch_payload.errors import MISSING_PACKAGES_EXIT_CODE
from podlaunch_payload.train.tasks import messages

BUILDERS = {"cpu_adam": "CPUAdamBuilder", "async_io": "AsyncIOBuilder", "fused_adam": "FusedAdamBuilder"}


def missing_packages(ops: list[str]) -> dict[str, str]:
    """Return the Debian packages that the build needs and the host does not have, each with what it provides."""
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        return {"g++": "a C++ compiler"} | ({"libaio-dev": "perhaps libaio"} if "async_io" in ops else {})
    missing = {}
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing[f"python{sysconfig.get_python_version()}-dev"] = "Python's headers"
    if ops and not _compiles(compiler, "int main() {}", "-fopenmp"):
        if sys.platform == "darwin":
            missing["gcc"] = "a compiler with OpenMP (Apple's has none; set CXX in the job's `env` to Homebrew's g++)"
        else:
            missing["libomp-dev"] = "OpenMP"
    if "async_io" in ops and not _compiles(compiler, "#include <libaio.h>\nint main() {}", "-laio"):
        missing["libaio-dev"] = "libaio"
    return missing


def _compiles(compiler: str, source: str, flag: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, "-x", "c++", "-", "-o", f"{folder}/probe", flag]
        return subprocess.run(command, input=source, text=True, capture_output=True).returncode == 0


def build(ops: list[str]) -> None:
    startup.install()
    from deepspeed.ops import op_builder

    for op in ops:
        print(messages.BUILDING_PREFIX + op, flush=True)
        getattr(op_builder, BUILDERS[op])().load(verbose=True)


def main(ops: list[str]) -> None:
    if missing := missing_packages(ops):
        print(messages.MissingPackages(f"lacks {' and '.join(missing.values())}", list(missing)).line())
        sys.exit(MISSING_PACKAGES_EXIT_CODE)
    if ops:
        build(ops)


if __name__ == "__main__":
    main(sys.argv[1:])
