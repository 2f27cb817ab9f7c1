"""Says in one line if this machine cannot install the locked packages. The Makefile runs it before it installs."""

import platform
import sys


def refusal(system: str, machine: str) -> str | None:
    """Return why this system is not supported, or None. Takes `sys.platform` and `platform.machine()`."""
    if system in ("win32", "cygwin", "msys"):
        return "podlaunch runs on Linux and macOS. On Windows, clone and run it inside WSL."
    if (system, machine) == ("darwin", "x86_64"):
        return (
            "The locked packages have no builds for Intel Macs. On Apple silicon, use an arm64 Python. On Intel, "
            "`pip install --prefer-binary .` gives a launcher for cloud stacks and adopted hosts."
        )
    return None


if __name__ == "__main__":
    sys.exit(refusal(sys.platform, platform.machine()))
