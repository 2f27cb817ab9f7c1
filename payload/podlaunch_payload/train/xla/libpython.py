"""Lets torch_xla find libpython, which uv's and conda's Pythons keep where the loader does not look.

The launcher runs this file's text with `python -c` while it builds an environment, so it imports nothing of podlaunch.
"""

import ctypes
import sys
import sysconfig
from pathlib import Path


def link_into(packages: Path) -> bool:
    """Link libpython into torch_xla's `lib` folder, which its extension searches. Return False if there is none."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    folders = (Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR")))
    if library := next((folder / name for folder in folders if (folder / name).exists()), None):
        (packages / "torch_xla/lib").mkdir(exist_ok=True)
        (packages / "torch_xla/lib" / name).symlink_to(library)
        return True
    try:  # the loader may find a system Python's library by itself
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


if __name__ == "__main__":
    _packages = Path(sysconfig.get_path("platlib"))
    sys.exit((_packages / "torch_xla").is_dir() and not link_into(_packages))
