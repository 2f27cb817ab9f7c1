"""Makes a copy of the job's environment that has pip and uv, for a shell script that installs packages as it runs.

    eval "$(python -m podlaunch_payload.writable_environment [PYTHON_VERSION])"

It prints the lines that activate the copy. With a version of Python, the new environment starts empty. The locked
environment is shared with other runs and never changes.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from podlaunch_payload.helper import files


def main(python: str | None = None) -> None:
    locked = Path(os.environ["LAUNCH_ENVIRONMENT"])
    cache = locked.parents[1]
    uv = max(cache.glob("uv-*/uv"), key=lambda path: path.stat().st_mtime)
    folder = Path(os.environ["LAUNCH_SCRATCH"], f"writable-environment-{os.environ['LAUNCH_WORKER']}")
    variables = {
        "UV_CACHE_DIR": str(cache / "uv-cache"),
        "UV_PYTHON_INSTALL_DIR": str(cache / "python"),
        "UV_VENV_CLEAR": "1",  # a script's own `uv venv` may meet the one from its last attempt
    }

    def run_uv(*arguments: str | Path) -> None:
        # uv's output goes to standard error, since the shell evaluates this program's standard output.
        code = subprocess.run([uv, "--quiet", *arguments], env=os.environ | variables, stdout=sys.stderr).returncode
        if code:
            sys.stderr.write("podlaunch: cannot create an environment with pip. Check this host's internet access.\n")
            sys.exit(code)

    files.remove(folder)
    run_uv("venv", "--no-project", "--python", python or sys.executable, folder)
    if python is None:
        _copy_packages(locked, folder)
    run_uv("pip", "install", "--no-config", "--python", folder / "bin/python", "pip", "setuptools", "wheel")
    if not (folder / "bin/uv").exists():
        # In a folder of its own, so that it stays on PATH while the script has another environment active.
        tools = folder / "tools"
        tools.mkdir()
        (tools / "uv").symlink_to(uv)
        (tools / "uvx").write_text(f'#!/bin/sh\nexec {shlex.quote(str(uv))} tool run "$@"\n')
        (tools / "uvx").chmod(0o755)
    for name, value in (variables | {"VIRTUAL_ENV": str(folder)}).items():
        sys.stdout.write(f"export {name}={shlex.quote(value)}\n")
    sys.stdout.write('export PATH="$VIRTUAL_ENV/bin:$VIRTUAL_ENV/tools:$PATH"\n')


def _copy_packages(locked: Path, folder: Path) -> None:
    packages = Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
    shutil.copytree(
        locked / packages, folder / packages, symlinks=True, copy_function=_link_or_copy, dirs_exist_ok=True
    )
    for program in (locked / "bin").iterdir():
        copy = folder / "bin" / program.name
        if program.is_file() and not copy.exists():
            content = program.read_bytes()
            # A script such as torchrun names its Python, and must see what is installed later.
            copy.write_bytes(content.replace(bytes(locked), bytes(folder)) if content.startswith(b"#!") else content)
            copy.chmod(0o755)


def _link_or_copy(source: str, target: str) -> None:
    """Hard-link a file, or copy it to another disk.

    Hard links cost no space, and are safe since pip and uv replace a file instead of writing into it.
    """
    if not os.path.exists(target):
        with contextlib.suppress(OSError):  # on another disk
            return os.link(source, target)
        shutil.copy2(source, target)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
