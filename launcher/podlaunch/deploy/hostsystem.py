"""The operating system of a cluster's hosts, as far as it decides which wheels they can run."""

import platform as python_platform
import re
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from podlaunch.deploy import locks, uv
from podlaunch.errors import RefusedError
from podlaunch.ssh.remote import Remote, on_each
from podlaunch_payload.helper import facts

Release = tuple[int, int]

# The manylinux tags that `uv --python-platform` has a name for.
_UV_GLIBC_MINORS = (17, 28, *range(31, 41))
# Its wheel is tagged manylinux_2_28, but it imports symbols of 2.35.
_TORCH_XLA_GLIBC = (2, 35)
_LAST_TORCH_FOR_INTEL_MACS = Version("2.2.2")
_BUNDLED_TORCH = Version("2.13")
_BUNDLED_TORCH_MACOS = (14, 0)


@dataclass(frozen=True)
class HostSystem:
    platform: str
    release: Release | None  # of glibc on Linux, and of macOS on a Mac; None if the hosts do not say

    @property
    def is_mac(self) -> bool:
        return self.platform.startswith("darwin")

    @property
    def release_name(self) -> str:
        if self.release is None:
            return "an unknown macOS" if self.is_mac else "an unknown C library"
        return f"macOS {self.release[0]}" if self.is_mac else f"glibc {self.release[0]}.{self.release[1]}"

    @property
    def uv_target(self) -> str:
        """Return the value for uv's --python-platform. uv takes plain Linux to mean glibc 2.28."""
        plain = uv.target_of(self.platform)
        if self.is_mac or self.release is None:
            return plain
        minor = max((minor for minor in _UV_GLIBC_MINORS if (2, minor) <= self.release), default=_UV_GLIBC_MINORS[0])
        return f"{plain.partition('-')[0]}-manylinux_2_{minor}"

    @property
    def uv_variables(self) -> dict[str, str]:
        """Return the variables that give uv the version of macOS, which it would otherwise take to be 13."""
        return {"MACOSX_DEPLOYMENT_TARGET": f"{self.release[0]}.0"} if self.is_mac and self.release else {}

    def check_can_run(self, lock: str, where: str) -> None:
        """Refuse a lock with a package that this system cannot run, in cases where uv's own error would mislead."""
        versions = {pin.name: _version(pin) for pin in locks.parse(lock)}
        torch = versions.get("torch")
        elsewhere = "Run the job on a cloud stack, or on a Linux host with `launch adopt`."
        if torch and self.platform == "darwin-x86_64" and torch > _LAST_TORCH_FOR_INTEL_MACS:
            raise RefusedError(f"torch {torch} has no build for Intel Macs, and {where} is one. {elsewhere}")
        if self.release is None:
            return
        if torch and self.is_mac and torch >= _BUNDLED_TORCH and self.release < _BUNDLED_TORCH_MACOS:
            raise RefusedError(
                f"torch {torch} needs macOS 14 or later, and {where} has {self.release_name}. {elsewhere}"
            )
        xla = versions.get("torch-xla")
        if xla and xla >= Version("2.9") and not self.is_mac and self.release < _TORCH_XLA_GLIBC:
            raise RefusedError(
                f"torch_xla needs glibc 2.35 or later, and {where} has {self.release_name}. "
                "Use Ubuntu 22.04 or later; on a TPU, the runtime tpu-ubuntu2204-base or a newer one."
            )


def found_on(hosts: list[Remote]) -> HostSystem:
    """Return the oldest system among the hosts, since they share one lock."""
    platform = hosts[0].cluster.platform
    command = ["sw_vers", "-productVersion"] if platform.startswith("darwin") else ["getconf", "GNU_LIBC_VERSION"]

    def ask(remote: Remote) -> Release | None:
        result = remote.run(command, timeout=60)
        return _release_in(result.text) if result.exit_code == 0 else None

    return HostSystem(platform, min(filter(None, on_each(hosts, ask)), default=None))


def of_this_machine() -> HostSystem:
    return HostSystem(facts.platform_name(), _release_in(python_platform.mac_ver()[0] or python_platform.libc_ver()[1]))


def _release_in(text: str) -> Release | None:
    numbers = re.search(r"(\d+)\.(\d+)", text)
    return (int(numbers[1]), int(numbers[2])) if numbers else None


def _version(pin: locks.Pin) -> Version | None:
    try:
        return Version(pin.version)
    except InvalidVersion:  # a URL
        return None
