"""Runs uv on this machine, and sends the hosts a uv of the pinned version."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import uv

from podlaunch import paths
from podlaunch.deploy import locks
from podlaunch.deploy.pipconfig import PackageSources, variables_in
from podlaunch.errors import InputError, LaunchError
from podlaunch.progress import Report
from podlaunch.ssh.remote import Remote, on_each
from podlaunch.ssh.transfer import upload
from podlaunch_payload.agent.masking import Masker
from podlaunch_payload.helper import facts, files

_TARGETS = {
    "linux-x86_64": "x86_64-unknown-linux-gnu",
    "linux-aarch64": "aarch64-unknown-linux-gnu",
    "darwin-arm64": "aarch64-apple-darwin",
    "darwin-x86_64": "x86_64-apple-darwin",
}
_LONGEST_SECONDS = 1800


class UvError(LaunchError):
    pass


def lock_path() -> Path:
    return paths.bundled("environments") / "uv.txt"


def version() -> str:
    return locks.parse(lock_path().read_text())[0].version


def target_of(host_platform: str) -> str:
    """Return uv's name for a host's platform."""
    if host_platform not in _TARGETS:
        raise InputError(f"hosts of the platform {host_platform} are not supported. Use one of {', '.join(_TARGETS)}.")
    return _TARGETS[host_platform]


def run_here(
    arguments: list[str],
    sources: PackageSources,
    stdin: str = "",
    cwd: Path | None = None,
    variables: dict[str, str] | None = None,
    is_quiet: bool = True,
) -> str:
    """Run uv on this machine with the user's pip settings and none of their uv settings, and return its output."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    own = {"UV_CACHE_DIR": str(paths.cache() / "uv-cache"), "UV_NO_CONFIG": "1", "UV_PYTHON_DOWNLOADS": "never"}
    output_flags = ["--quiet", "--color=never"] if is_quiet else ["--color=never"]
    try:
        result = subprocess.run(
            [uv.find_uv_bin(), *arguments, *sources.flags, "--python", sys.executable, *output_flags],
            input=stdin,
            capture_output=True,
            text=True,
            cwd=cwd,
            env=inherited | sources.variables | own | (variables or {}),
            timeout=_LONGEST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UvError(f"uv did not finish within {_LONGEST_SECONDS} s. Check the package index.") from None
    if result.returncode:
        raise UvError(Masker([*sources.confidential, *variables_in(stdin).values()]).mask(result.stderr.strip()))
    return result.stdout


def bring_to(hosts: list[Remote], sources: PackageSources, report: Report) -> None:
    """Upload uv to the hosts that do not have it."""
    binary = binary_for(hosts[0].cluster.platform, sources)
    described = files.describe_file(binary, "uv")
    entry = files.Entry("uv", described.size, described.sha256, 0o755)
    on_each(
        hosts, lambda remote: upload(remote, {entry: binary}, remote.host.folders.uv(version()).parent, "uv", report)
    )


def binary_for(host_platform: str, sources: PackageSources) -> Path:
    """Return the path of a uv for the hosts: this machine's if it matches, or else one from the locked wheel."""
    installed = Path(uv.find_uv_bin())
    is_same_platform = host_platform == facts.platform_name()
    if is_same_platform and subprocess.check_output([installed, "--version"], text=True).split()[1] == version():
        return installed
    binary = paths.cache() / f"uv-{version()}" / host_platform / "uv"
    if not binary.exists():
        binary.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=binary.parent) as folder:
            fetch = ["pip", "install", "--require-hashes", "--no-build", "-r", str(lock_path()), "--target", folder]
            try:
                run_here([*fetch, "--python-platform", target_of(host_platform)], sources)
            except UvError as error:
                raise LaunchError(
                    f"uv could not be fetched for the hosts:\n{error}\nCheck your pip settings."
                ) from None
            (Path(folder) / "bin/uv").replace(binary)
    return binary
