"""Finds podlaunch's state folder. The fast `ssh-all` needs this, and has no time to import pathlib or platformdirs."""

import os
import sys


def home_folder() -> str:
    """Return LAUNCH_HOME as an absolute path, or else podlaunch's folder in the platform's place for state."""
    if chosen := os.environ.get("LAUNCH_HOME"):
        path = os.path.expanduser(chosen)
        return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    default = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/state"
    xdg_state = os.environ.get("XDG_STATE_HOME", "").strip()
    return os.path.join(xdg_state if os.path.isabs(xdg_state) else os.path.expanduser(default), "podlaunch")
