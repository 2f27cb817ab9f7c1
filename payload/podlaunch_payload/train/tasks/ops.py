"""`python -m podlaunch_payload.train.tasks.ops OP...`: builds DeepSpeed's ops on a host, before a job needs them."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from podlaunch_payload import startup
from podlaunch_payload.errors import LACKS_EXIT_CODE

BUILDERS = {"cpu_adam": "CPUAdamBuilder", "async_io": "AsyncIOBuilder", "fused_adam": "FusedAdamBuilder"}


def lacking_packages(ops: list[str]) -> dict[str, str]:
    """The Debian packages that the build needs and the host lacks, each with what is missing."""
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        return {"g++": "a C++ compiler"} | ({"libaio-dev": "perhaps libaio"} if "async_io" in ops else {})
    lacking = {}
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        lacking[f"python{sysconfig.get_python_version()}-dev"] = "Python's headers"
    if ops and not _links(compiler, "int main() {}", "-fopenmp"):
        if sys.platform == "darwin":
            lacking["gcc"] = "a compiler with OpenMP (Apple's has none; set CXX in the job's `env` to Homebrew's g++)"
        else:
            lacking["libomp-dev"] = "OpenMP"
    if "async_io" in ops and not _links(compiler, "#include <libaio.h>\nint main() {}", "-laio"):
        lacking["libaio-dev"] = "libaio"
    return lacking


def _links(compiler: str, source: str, flag: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, "-x", "c++", "-", "-o", f"{folder}/probe", flag]
        return subprocess.run(command, input=source, text=True, capture_output=True).returncode == 0


def build(ops: list[str]) -> None:
    startup.install()
    from deepspeed.ops import op_builder

    for op in ops:
        print(f"building {op}", flush=True)
        getattr(op_builder, BUILDERS[op])().load(verbose=True)


def main(ops: list[str]) -> None:
    if lacking := lacking_packages(ops):
        print(f"lacks {' and '.join(lacking.values())}: {' '.join(lacking)}")
        sys.exit(LACKS_EXIT_CODE)
    if ops:
        build(ops)


if __name__ == "__main__":
    main(sys.argv[1:])
