"""Installs a job's `apt` packages and runs its `setup` command, each once per host."""

import hashlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

from podlaunch.deploy.bundles import Bundle
from podlaunch.deploy.output_progress import Relay
from podlaunch.errors import LaunchError, RefusedError
from podlaunch.progress import Event, Report
from podlaunch.spec.jobfile import setup_script
from podlaunch.ssh.remote import CallOptions, Remote
from podlaunch_payload.helper import builds

APT_LOCK_SECONDS = 600
_NOT_FOUND = 127
_APT_IS_LOCKED = re.compile(r"Could not get lock|Unable to (acquire|lock)")


def ensure_apt(remote: Remote, packages: list[str], report: Report) -> None:
    """Install the packages that the host lacks. On this machine, only check for them."""
    missing = _missing(remote, packages)
    if missing is None and remote.cluster.is_this_machine:
        report(Event("warning", f"apt: this machine has no dpkg, so {', '.join(packages)} cannot be checked"))
    elif missing is None:
        raise RefusedError(f"apt: {remote.label} is not a Debian or Ubuntu host. Install packages in `setup` instead.")
    elif missing and remote.cluster.is_this_machine:
        raise RefusedError(
            f"apt: this machine lacks {', '.join(missing)}, and a local stack does not install system packages. "
            f"Run `sudo apt-get install {' '.join(missing)}`."
        )
    elif missing:
        report(Event("detail", f"installing {', '.join(missing)}", remote.worker))
        _apt_get(remote, ["update"], report)
        _apt_get(remote, ["install", "--no-install-recommends", *missing], report)


def run_setup(
    remote: Remote,
    setup: str,
    code: Bundle,
    code_folder: Path,
    environment: Path,
    build_id: str,
    env: dict[str, str],
    secrets: Iterable[str],
    report: Report,
) -> None:
    """Run the `setup` command, unless it has succeeded with the same text, named files and environment."""
    words = {str(Path(word)) for word in re.split(r"[\s;&|<>()'\"=]+", setup) if word}
    named_files = [entry for entry in code.entries if entry.path in words]
    identity = ascii((setup, [(entry.path, entry.sha256) for entry in named_files], build_id))
    script = setup_script(setup)
    needs_shell = any(entry.path == script and not entry.mode & 0o100 for entry in named_files)
    env = {**env, "VIRTUAL_ENV": str(environment)}
    relay = Relay(remote.worker, report, secrets)
    exit_code = remote.call_with(
        CallOptions(relay),
        builds.run_once,
        mark=str(remote.host.folders.setup_mark(hashlib.sha256(identity.encode()).hexdigest()[:24])),
        # A script that came through Windows or a zip file has lost its executable bit.
        command=f"set -e; {f'chmod +x {script}; ' if needs_shell else ''}{setup}",
        options={"cwd": str(code_folder), "env": env, "path_first": str(environment / "bin")},
    )
    tail = relay.tail()
    if exit_code:
        raise LaunchError(
            f"setup exited with code {exit_code} on {remote.label}:\n{tail}Fix it and run again; "
            "`launch ssh` gives you a shell there."
        )


def _missing(remote: Remote, packages: list[str]) -> list[str] | None:
    """Return the packages that are not installed, or None if the host has no dpkg."""
    missing = []
    for package in packages:
        result = remote.run(["dpkg-query", "--show", "--showformat=${db:Status-Status}", package], timeout=60)
        if result.exit_code == _NOT_FOUND:
            return None
        if not result.stdout.startswith(b"installed"):
            missing.append(package)
    return missing


def _apt_get(remote: Remote, arguments: list[str], report: Report) -> None:
    as_root = [] if remote.run(["id", "-u"]).text == "0" else ["sudo", "-n"]
    command = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "LC_ALL=C", "apt-get", "-qq", "-y", *arguments]
    deadline = time.monotonic() + APT_LOCK_SECONDS
    has_waited = False
    # First-boot upgrades hold the lock, and `update` has no option to wait for it.
    while (result := remote.run(command, timeout=3600)).exit_code:
        if not _APT_IS_LOCKED.search(result.text) or time.monotonic() > deadline:
            raise LaunchError(
                f"apt-get {arguments[0]} failed on {remote.label}:\n{result.text[-2000:]}\n"
                "Check the packages' names, and that the account has sudo without a password."
            )
        message = "waiting for another program to release apt's lock"
        report(Event("detail", message, remote.worker, is_transient=has_waited))
        has_waited = True
        time.sleep(2)
