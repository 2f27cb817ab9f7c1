"""Work that is done once on each host. It runs under a lock, and is marked as done only at its end."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path
from typing import TypedDict

from podlaunch_payload.helper import commands, files, locks
from podlaunch_payload.helper.frames import Stream

READY = "podlaunch-ready.json"


class Step(TypedDict):
    command: list[str]
    env: dict[str, str]
    cwd: str


class Build(TypedDict):
    build: str | None  # the build id
    failed_step: int | None


def ready_environments(_: Stream, folder: str, names: list[str]) -> dict[str, str]:
    """Return the build id of each named environment that is complete and unchanged."""
    builds = {name: _build_id(Path(folder) / name) for name in names}
    return {name: build for name, build in builds.items() if build}


def build_environment(stream: Stream, path: str, lock: str, steps: list[Step]) -> Build:
    """Run the steps that build an environment at `path`, unless it is ready. `lock` is the text of its lock file."""
    folder = Path(path)
    with locks.holding(folder.with_name(folder.name + ".lock")):
        if not _build_id(folder):
            files.remove(folder)
            files.write_atomically(folder.with_name(folder.name + ".txt"), lock.encode())
            for index, step in enumerate(steps):
                if commands.run(stream, with_input=False, **step)["exit_code"] != 0 or stream.ended.is_set():
                    files.remove(folder)
                    return {"build": None, "failed_step": index}
            os.sync()  # after a power cut the mark must not be there without the files
            mark = {"format": 1, "build": uuid.uuid4().hex, "contents": _contents(folder)}
            files.write_atomically(folder / READY, json.dumps(mark).encode())
        return {"build": _build_id(folder), "failed_step": None}


def run_once(stream: Stream, mark: str, command: str | list[str], options: commands.Options) -> int | None:
    """Run a command and return its exit code, or return None if the file `mark` shows that it succeeded before."""
    with locks.holding(Path(mark + ".lock")):
        if Path(mark).exists():
            return None
        code = commands.run(stream, command, with_input=False, **options)["exit_code"]
        if code == 0 and not stream.ended.is_set():
            Path(mark).touch()
        return code


def _build_id(folder: Path) -> str | None:
    try:
        mark = json.loads((folder / READY).read_text())
    except (OSError, ValueError):
        return None
    unchanged = (folder / "bin/python").exists() and mark["contents"] == _contents(folder)
    return str(mark["build"]) if unchanged else None


def _contents(folder: Path) -> list[str]:
    """List the environment's site-packages. The names include versions, so they reveal a manual install or removal."""
    return sorted(path.name for path in folder.glob("lib/*/site-packages/*") if path.name != "__pycache__")
