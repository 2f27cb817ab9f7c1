"""Downloads a lock's packages on this machine, for hosts that reach no package index."""

import hashlib
import re
import subprocess
import sys
import tempfile

from podlaunch import paths
from podlaunch.deploy import bundles, locks
from podlaunch.deploy.pipconfig import NO_ISOLATION, OWN_INDEX, read_sources, variables_in
from podlaunch.errors import LaunchError
from podlaunch.progress import Event, Report, ignore
from podlaunch_payload.agent.masking import Masker

# The minor version of Ubuntu 22.04's glibc, which is the oldest that a bundled stack has.
_GLIBC_MINOR = 35


class DownloadError(LaunchError):
    pass


def gather(lock: str, python: str, platform: str, report: Report) -> bundles.Bundle:
    """Download a lock's packages for the hosts' platform into the cache, and return them as a bundle."""
    system, _, machine = platform.partition("-")
    if system != "linux":
        raise DownloadError("`stage: [environment]` is for Linux hosts. Remove it.")
    folder = paths.cache() / "wheelhouses" / hashlib.sha256(f"{python} {platform} {lock}".encode()).hexdigest()[:24]
    if not (done_mark := folder.with_suffix(".done")).exists() or not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        pins = locks.for_host(locks.parse(lock), python, platform)
        if unhashed := [pin.name for pin in pins if not pin.hashes]:
            raise DownloadError(f"{', '.join(unhashed)} cannot be staged from a URL. Put a wheel in pip's find-links.")
        tags = [*(f"manylinux_2_{minor}" for minor in range(_GLIBC_MINOR, 4, -1)), "manylinux2014", "linux"]
        target = ["--python-version", python, *(word for tag in tags for word in ("--platform", f"{tag}_{machine}"))]
        # The markers are left out, because pip would evaluate them for this machine.
        lines = [" ".join([locks.exactly(pin.requirement), *pin.hashes]) for pin in pins]
        if pins:
            report(Event("phase", f"Downloading {len(pins)} packages for the hosts"))
            _download([*_pip_options(lock), *lines], ["--dest", str(folder), *target])
        if any(path.suffix != ".whl" for path in folder.iterdir()):
            _download(["setuptools", "wheel"], ["--dest", str(folder), *target], with_dependencies=True)
        done_mark.touch()
    return bundles.of_input(folder)


def is_obtainable(lock: str, python: str, platform: str) -> bool:
    try:
        gather(lock, python, platform, ignore)
    except DownloadError:
        return False
    return True


def _pip_options(lock: str) -> list[str]:
    """Return the lock's options as pip accepts them. Build settings are left out, since the hosts do the builds."""
    options = [line for line in locks.options(lock) if not line.startswith(("--config-settings", NO_ISOLATION))]
    return [re.sub(rf"^{OWN_INDEX} ('?)[^=]+=", r"--extra-index-url \1", line) for line in options]


def _download(lines: list[str], flags: list[str], with_dependencies: bool = False) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as listed:
        listed.write("\n".join(lines))
        listed.flush()
        mode = "--only-binary=:all:" if with_dependencies else "--no-deps"
        command = [sys.executable, "-P", "-m", "pip", "download", "--quiet", "--disable-pip-version-check", mode]
        result = subprocess.run(
            [*command, "-r", listed.name, *flags], capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
    if result.returncode:
        masker = Masker([*read_sources().confidential, *variables_in(" ".join(lines)).values()])
        output = masker.mask(result.stderr.strip()[-2000:])
        advice = "Check your pip settings."
        if "No module named" in output:  # pip runs the build of a source package to read its metadata
            advice = f"Write {NO_ISOLATION} after the requirement whose build imports that module."
        raise DownloadError(f"the environment could not be downloaded for staging:\n{output}\n{advice}")
