"""Checks a job's `checkpoints.pattern` with the keys that go with it, and turns them into the agent's form.

A job is refused unless the agents can tell a whole save from a half-written one, and from a mix of two.
"""

import json
from pathlib import PurePosixPath

from podlaunch.spec.job import Checkpoints, Job
from podlaunch_payload.agent.patterns import RANK, STAR, STEP, SavePattern
from podlaunch_payload.yamlfile import Document

_PATTERN, _DONE, _COVERS = (("checkpoints", key) for key in ("pattern", "done", "done_covers"))
_NEEDS_NAMES = (
    "Put {step} or * in the saves' names, or have one rank write a done file after a barrier, and set "
    "`done_covers: all_hosts`."
)


def for_agent(checkpoints: Checkpoints, hosts: int) -> SavePattern | None:
    if not checkpoints.pattern or not checkpoints.done:
        return None
    covers_all = hosts > 1 and checkpoints.done_covers == "all_hosts"
    return SavePattern(checkpoints.pattern, checkpoints.done, checkpoints.atomic, covers_all)


def check(job: Job, document: Document) -> None:
    """Raise InputError unless the keys describe a save, on any stack."""
    checkpoints = job.checkpoints
    if not checkpoints.pattern:
        for key in ("done", "done_covers", "atomic"):
            if getattr(checkpoints, key):
                raise document.error(("checkpoints", key), "goes with `checkpoints.pattern`, which names the saves.")
        return
    if job.train:
        raise document.error(_PATTERN, "goes with `script` or `module`. The built-in trainer's saves are known.")
    first, *others = checkpoints.pattern
    for index, other in enumerate(others, 1):
        if _names_more(other, first):
            problem = "has a {step} or * that the first pattern lacks. Put first the pattern that names each save."
            raise document.error((*_PATTERN, index), problem)
    if not (done := checkpoints.done):
        own_name = json.dumps(PurePosixPath(first).name, ensure_ascii=False)
        raise document.error(
            _PATTERN,
            "needs `checkpoints.done`, the file that the script writes last in each save, such as `done: .complete`. "
            f"If a save is one file that is written in one go, name that file: `done: {own_name}`.",
        )
    _check_done(job, done, document)


def _check_done(job: Job, done: str, document: Document) -> None:
    checkpoints, first = job.checkpoints, job.checkpoints.pattern[0]
    if done.lower() in ("true", "false"):
        raise document.error(_DONE, "takes the name of the file that the script writes last in each save.")
    if done.endswith("/"):
        raise document.error(_DONE, "names a folder. Name the file that the script writes last in each save.")
    is_bare, is_for_each_rank = "/" not in done, SavePattern(checkpoints.pattern, done).has_done_for_each_rank
    if _names_more(done, first) or (is_bare and done.count(STAR) > PurePosixPath(first).name.count(STAR)):
        problem = "has a {step} or * that the first pattern lacks. Name one file, or one for each rank with {rank}."
        raise document.error(_DONE, problem)
    if is_for_each_rank and checkpoints.done_covers == "all_hosts":
        raise document.error(_COVERS, f"a file with {RANK} covers only its own rank. Remove this key.")
    if is_for_each_rank and not _has_names(first):
        raise document.error(_DONE, f"nothing shows whether the ranks' files are of the same save. {_NEEDS_NAMES}")
    if is_for_each_rank and job.is_shell:
        raise document.error(
            _DONE, f"podlaunch cannot count the ranks that a shell script starts. Name a file without {RANK}."
        )


def check_for_hosts(checkpoints: Checkpoints, hosts: int, document: Document) -> None:
    """Raise InputError unless the keys say when a save is whole on this many hosts."""
    if hosts == 1 or not checkpoints.done or SavePattern(checkpoints.pattern, checkpoints.done).has_done_for_each_rank:
        return
    if not checkpoints.done_covers:
        raise document.error(
            _DONE,
            f"on {hosts} hosts, add `checkpoints.done_covers`. Say all_hosts if one rank writes the whole save, or "
            "writes this file after a barrier. Say own_host if every host writes this file after its own files.",
        )
    if checkpoints.done_covers == "own_host" and not _has_names(checkpoints.pattern[0]):
        raise document.error(_COVERS, f"nothing shows whether the hosts' files are of the same save. {_NEEDS_NAMES}")


def _has_names(pattern: str) -> bool:
    return STEP in pattern or STAR in pattern


def _names_more(other: str, first: str) -> bool:
    """Return whether `other` tells saves apart that `first` does not."""
    return STEP not in first and (STEP in other or other.count(STAR) > first.count(STAR))
