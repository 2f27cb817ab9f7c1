"""The address of the pool. The fast path of `ssh-all` imports this module, so it imports as little as possible."""

import os
import stat
import zlib

import podlaunch_payload
from podlaunch.home import home_folder


def pool_socket() -> str:
    """Return the path of the pool's socket.

    There is one for each LAUNCH_HOME and each version of the code, so that new code never talks to an old pool.
    """
    package, payload = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(podlaunch_payload.__file__)
    folders = [f"{package}/{name}" for name in ("", "ssh", "spec", "provision", "localhosts")]
    sources = [entry for folder in (*folders, payload, f"{payload}/helper") for entry in os.scandir(folder)]
    version = sorted(f"{entry.path}@{entry.stat().st_mtime_ns}" for entry in sources if entry.name.endswith(".py"))
    parts = (os.path.normpath(home_folder()), "\n".join(version))
    return f"{_private_folder()}/{''.join(f'{zlib.crc32(os.fsencode(part)):08x}' for part in parts)}.sock"


def _private_folder() -> str:
    # Not under LAUNCH_HOME or TMPDIR: a socket's path may have only about a hundred bytes.
    folder = f"/tmp/podlaunch-{os.getuid()}"
    if not os.path.lexists(folder):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        from podlaunch.errors import LaunchError

        raise LaunchError(f"{folder} is not private to you, so others could use your connections. Remove it.")
    return folder


def context_of(stack: str) -> str:
    """Return a key made of everything, except files, that decides which stack a name refers to."""
    settings = sorted(
        item for item in os.environ.items() if item[0].startswith(("LAUNCH_", "PULUMI_", "XDG_C", "HOME"))
    )
    return ascii((os.getcwd(), stack, settings))
