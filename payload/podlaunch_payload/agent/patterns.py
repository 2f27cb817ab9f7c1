"""The patterns by which a job names its checkpoints: what they may hold, and which paths they match.

The launcher checks a job's patterns with this module, and the agent matches them.
"""

import functools
import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from podlaunch_payload.agent.layout import AttemptFolder

VARIABLE = "LAUNCH_CHECKPOINT_PATTERN"  # set in a job with a pattern, whose frameworks' saves are then not recorded
STEP, RANK, STAR = "{step}", "{rank}", "*"
_OUTPUT = "{output_dir}/"
_TOKEN = re.compile(r"(\{step\}|\{rank\}|\*)")
_FOREIGN_SYNTAX = re.compile(r"\{[^{}]*\}?|\}|\*\*|[?\[\]\0]|%\d*[ds]")  # of format strings and of other globs
_EXPRESSIONS = {STEP: "([0-9]+)", RANK: "([0-9]+)", STAR: "([^/]*)"}

# What tells one save from another: its step, or else the text that each `*` stands for. A fixed path has nothing.
Key = tuple[str, ...]


@dataclass(frozen=True)
class SavePattern:
    """A job's description of its saves. The fields are those of its `checkpoints` section."""

    paths: list[str]
    done: str
    atomic: bool = False
    covers_all_hosts: bool = False

    @property
    def has_step(self) -> bool:
        return STEP in self.paths[0]

    @property
    def key_length(self) -> int:
        return 1 if self.has_step else self.paths[0].count(STAR)

    @property
    def has_done_for_each_rank(self) -> bool:
        """Whether `done` has {rank}, or is a bare name in a folder that has."""
        first = PurePosixPath(self.paths[0])
        return RANK in self.done or ("/" not in self.done and RANK in str(first.parent))

    def matches(self, folder: AttemptFolder) -> list[list["Match"]]:
        """Return what each of `paths` matches on this host."""
        return [_matches(folder, path, self.has_step) for path in self.paths]

    def done_files(self, folder: AttemptFolder, first: list["Match"]) -> list["Match"]:
        """Return the done files on this host, given the matches of the first pattern.

        A bare name is in the folder that the first pattern matches, or beside the file that it matches.
        """
        if "/" in self.done:
            return _matches(folder, self.done, self.has_step)
        if any(match.path.is_dir() for match in first):
            return _matches(folder, f"{self.paths[0].rstrip('/')}/{self.done}", self.has_step)
        return _matches(folder, str(PurePosixPath(self.paths[0]).with_name(self.done)), self.has_step)


class Match(NamedTuple):
    path: Path
    key: Key

    def belongs_to(self, key: Key) -> bool:
        """Return whether this is a part of that save. A path with fewer placeholders is a part of several."""
        return key[: len(self.key)] == self.key


def checked(pattern: str) -> str:
    """Return the pattern, or raise ValueError if it is not one."""
    below = pattern.removeprefix(_OUTPUT)
    path = PurePosixPath(below)
    if pattern == _OUTPUT.rstrip("/") or not path.parts or path.parts == (STAR,):
        raise ValueError("name the files or folders of one save, such as ckpt/step-{step} or out/ckpt.pt")
    if path.is_absolute() or ".." in path.parts or below.startswith(("~", "$")) or "://" in below:
        raise ValueError("give a path below the job's folder, or one that starts with {output_dir}/")
    if unknown := _FOREIGN_SYNTAX.search(_TOKEN.sub(lambda token: token[0].strip("{}"), below)):
        raise ValueError(
            f"{unknown[0]!r} has no meaning here. Use {{step}} and {{rank}} for numbers, with or without leading "
            "zeros, and * for any other part of a name"
        )
    if "\\" in below:
        raise ValueError("separate folders with /, as the hosts do")
    if ", " in below:
        raise ValueError("write several patterns as a list, such as [out/state, out/data.pkl]")
    if re.search(f"{_TOKEN.pattern}{{2}}", below):
        raise ValueError("put some of the name's fixed text between its placeholders")
    return pattern


def _matches(folder: AttemptFolder, pattern: str, by_step: bool) -> list[Match]:
    root = folder.output if pattern.startswith(_OUTPUT) else folder.code
    wildcards, expression, tokens = _compiled(os.path.normpath(pattern.removeprefix(_OUTPUT)))
    found = []
    for relative in sorted(glob.glob(wildcards, root_dir=root)):
        if match := expression.fullmatch(relative):
            values = list(zip(tokens, match.groups(), strict=True))
            steps = {str(int(value)) for token, value in values if token == STEP}
            if len(steps) <= 1:
                stars = (value for token, value in values if token == STAR)
                found.append(Match(root / relative, tuple(steps if by_step else stars)))
    return found


@functools.cache
def _compiled(pattern: str) -> tuple[str, re.Pattern[str], list[str]]:
    """Return the pattern as a glob and as a regular expression, and the placeholder of each of its groups."""
    pieces = _TOKEN.split(pattern)
    expression = "".join(_EXPRESSIONS.get(piece) or re.escape(piece) for piece in pieces)
    return _TOKEN.sub(STAR, pattern), re.compile(expression), pieces[1::2]
