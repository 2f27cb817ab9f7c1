"""What the names in a JAX library's save tell: its step, its temporary folders and its shards."""

import os
import re
from pathlib import Path, PurePosixPath

# Orbax writes a folder under a name with this ending, and renames it when it is whole.
_TEMPORARY = re.compile(r"\.orbax-checkpoint-tmp(-\d+)?")
_STEP = re.compile(r"^(\d+)$|(?:step|steps|checkpoint|ckpt|iter|iteration|epoch)[-_=]?(\d+)", re.IGNORECASE)
_ARRAY_DESCRIPTIONS = (".zarray", "zarr.json")


def step_in(path: Path) -> int | None:
    """Return the step that a save's path names, as in `100`, `checkpoint_100`, `step-100/params` or `model_100`."""
    for name in (path.name, path.parent.name):
        if steps := _STEP.findall(name):
            return int("".join(steps[-1]))
    ending = re.search(r"[-_](\d+)$", path.name)
    return int(ending[1]) if ending else None


def final_path(path: object) -> Path:
    """Return the path that something in a temporary folder has once the save is whole."""
    return Path(os.path.abspath(_TEMPORARY.sub("", str(path))))


def temporary_folders(path: Path) -> list[Path]:
    """Return the folders in which a save to `path` is or was being written."""
    return [other for other in path.parent.iterdir() if other != path and final_path(other) == path]


def drop_temporary_names(path: Path) -> None:
    """Give the save that was written for `path`, and the folders in it, their final names."""
    for root in temporary_folders(path) or [path]:
        for name, _, _ in os.walk(root, topdown=False):
            if _TEMPORARY.search((folder := Path(name)).name):
                folder.rename(folder.with_name(final_path(folder).name))


def without_shards(names: list[str]) -> list[str]:
    """Return the paths of a save's files, except those that hold the values of Zarr arrays."""
    paths = [PurePosixPath(name) for name in names]
    arrays = {path.parent for path in paths if path.name in _ARRAY_DESCRIPTIONS}
    return [str(path) for path in paths if path.name in _ARRAY_DESCRIPTIONS or arrays.isdisjoint(path.parents)]
