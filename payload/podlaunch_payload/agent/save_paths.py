"""Names the files of a named save in a way that holds on every host and in every attempt.

A *stored path* is a file's path inside a checkpoint. A file in the job's folder has its relative path. Any other begins
with the place that it is below, such as `LAUNCH_OUTPUT_DIR/step_20/model.safetensors`.
"""

import os
from pathlib import Path, PurePosixPath

from podlaunch_payload.agent.layout import AttemptFolder

# How each place is shown to the user. `JOB` is needed only for a path in the job's folder that begins like a place.
_SHOWN = {
    "JOB": "",
    "LAUNCH_OUTPUT_DIR": "{output_dir}/",
    "LAUNCH_SCRATCH": "$LAUNCH_SCRATCH/",
    "HOME": "~/",
    "ROOT": "/",
}


def places(folder: AttemptFolder) -> dict[str, Path]:
    """Return the folders that stored paths start from, the innermost first."""
    return {
        "JOB": folder.code,
        "LAUNCH_OUTPUT_DIR": folder.output,
        "LAUNCH_SCRATCH": folder.scratch,
        "HOME": Path.home(),
        "ROOT": Path("/"),
    }


def stored_path(folder: AttemptFolder, path: str | os.PathLike[str]) -> str:
    """Return the stored path of a path on this host. A relative one is taken from the working folder."""
    full = Path(os.path.abspath(path))
    # The working folder is reported with its links resolved, and the variables are not.
    name, below = next(
        (name, full.relative_to(root))
        for name, place in places(folder).items()
        for root in (place, place.resolve())
        if full.is_relative_to(root)
    )
    is_plain = name == "JOB" and below.parts and below.parts[0] not in _SHOWN
    return (below if is_plain else name / below).as_posix()


def on_host(folder: AttemptFolder, stored: str) -> Path:
    """Return the path on this host that a stored path stands for."""
    name, below = _split(stored)
    return places(folder)[name] / below


def shown(stored: str) -> str:
    """Return a stored path as the user would write it."""
    name, below = _split(stored)
    return (_SHOWN[name] + below).removesuffix("/") or "."


def in_output(stored: str) -> str | None:
    """Return where the file is in a run's `output/`, or None if files in its place are not collected."""
    name, below = _split(stored)
    return below if name in ("JOB", "LAUNCH_OUTPUT_DIR") else None


def is_place(stored: str) -> bool:
    """Return whether this is a whole place, such as the job's folder, which holds much besides a save."""
    return stored in _SHOWN


def may_be_shared(stored: str) -> bool:
    """Return whether other hosts may write to the same path, as on a network disk."""
    return _split(stored)[0] in ("HOME", "ROOT")


def is_within(stored: str, outer: str) -> bool:
    (name, below), (outer_name, outer_below) = _split(stored), _split(outer)
    return name == outer_name and PurePosixPath(below).is_relative_to(outer_below)


def _split(stored: str) -> tuple[str, str]:
    first, _, rest = stored.partition("/")
    return (first, rest) if first in _SHOWN else ("JOB", stored)
