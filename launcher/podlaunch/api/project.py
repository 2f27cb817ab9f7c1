"""Creates a project: a job, sample data and its own stacks."""

import contextlib
import json
import re
import secrets
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from podlaunch import paths
from podlaunch.errors import InputError, RefusedError
from podlaunch.provision.workspace import INTERPRETER, PROGRAM, project_file
from podlaunch.skypilot.task import convert
from podlaunch.spec import schema
from podlaunch.spec.jobfile import DEFAULT_RECIPE, JOB_FILE, recipes
from podlaunch.spec.schema import job_schema
from podlaunch.spec.stack import PROJECT_FILE, stack_files

__all__ = ["Converted", "init", "init_from", "job_schema"]

_PYTHON_COMMAND = "podlaunch-python"
_STACKS_IGNORE = f"/runtime/bin/{_PYTHON_COMMAND}\n__pycache__/\n"
_SALT = re.compile(r"(?m)^encryptionsalt: .*\n")


@dataclass(frozen=True)
class Converted:
    """The result of converting a SkyPilot task.

    `stack` is None if podlaunch has no hosts like the task's. `notes` say what was left out or changed.
    """

    written: list[Path]
    stack: str | None
    notes: list[str]


def init(directory: str | Path = ".") -> list[Path]:
    """Write the project files that `directory` lacks, and return their paths. No file is ever overwritten."""
    root, recipe = Path(directory).expanduser(), recipes()[DEFAULT_RECIPE].parent
    sample = {path.name: path.read_text() for path in sorted(recipe.iterdir()) if path.is_file()}
    return _write(root, {} if (root / JOB_FILE).exists() else sample)


def init_from(task: str | Path, directory: str | Path = ".") -> Converted:
    """Create a project whose job and stack are converted from a SkyPilot task. No file is ever overwritten.

    Args:
        task: The SkyPilot task file.
        directory: The project's folder.
    """
    root = Path(directory).expanduser()
    conversion = convert(Path(task).expanduser(), root)
    for name in conversion.files:
        if (root / name).exists():
            raise RefusedError(f"{root / name} exists, and is never overwritten. Move it away, or name another folder.")
    return Converted(_write(root, conversion.files), conversion.stack, conversion.notes)


def _write(root: Path, job_files: dict[str, str]) -> list[Path]:
    """Write `job_files` and the bundled stacks, except files that exist. Return the paths written."""
    for folder in (root, root / "stacks"):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, and a project needs a folder there. Choose another place.")
    bundled = paths.bundled("stacks")
    # Pulumi writes a salt into a stack file that it uses, which may have been one in a checkout.
    contents = {f"stacks/{path.name}": _SALT.sub("", path.read_text()) for path in stack_files(bundled).values()}
    contents |= {f"stacks/{name}": (bundled / name).read_text() for name in (PROGRAM, INTERPRETER)}
    contents |= {f"stacks/{PROJECT_FILE}": project_file(_project_name(root)), "stacks/.gitignore": _STACKS_IGNORE}
    if job_files:
        contents |= job_files | {JOB_FILE: f"# yaml-language-server: $schema={schema.FILE}\n{job_files[JOB_FILE]}"}
        contents |= {schema.FILE: json.dumps(job_schema(), indent=1) + "\n", ".gitignore": "runs/\n.env\n"}
    written = [root / name for name in contents if not (root / name).exists()]
    if not written:
        raise RefusedError(f"{root.resolve()} is already a project. Run `launch run` there, or name another folder.")
    for path in written:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(contents[path.relative_to(root).as_posix()])
    (root / "stacks" / INTERPRETER).chmod(0o755)
    _link_interpreter(root / "stacks" / INTERPRETER)
    return written


def _link_interpreter(shim: Path) -> None:
    """Link podlaunch's Python beside the shim, so that stock Pulumi finds it even when it is not on PATH."""
    command, link = Path(sysconfig.get_path("scripts")) / _PYTHON_COMMAND, shim.with_name(_PYTHON_COMMAND)
    if command.exists() and not link.exists():
        with contextlib.suppress(OSError):  # some disks have no links
            link.unlink(missing_ok=True)
            link.symlink_to(command)


def _project_name(root: Path) -> str:
    """Return a name for the Pulumi project. Its end is random, so that folders of one name do not share hosts."""
    stem = re.sub(r"[^a-z0-9]+", "-", root.resolve().name.lower()).strip("-")[:40] or "project"
    return f"{stem}-{secrets.token_hex(3)}"
