"""Groups the files that look like checkpoints into saves, and words the warning about them. It does no I/O."""

import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from podlaunch.progress import size_text
from podlaunch_payload.agent.patterns import RANK, STAR, STEP
from podlaunch_payload.helper.lookalikes import CHECKPOINT_WORDS, Found

_FOLDER_OF_A_SAVE = re.compile(
    r"(.*[-_])?((checkpoint|ckpt|snapshot|steps?|epochs?|iters?|iteration)[-_=]?\d+.*|last|latest|best)", re.IGNORECASE
)
# What a pattern has in place of each kind of text, in the order in which they are replaced.
_PLACEHOLDERS = (
    (re.compile(r"[][?{}*]+"), STAR),
    (re.compile(r"(rank[-_=]?)\d+", re.IGNORECASE), rf"\1{RANK}"),
    (re.compile(r"((?:^|checkpoint|ckpt|steps?|iters?|iteration)[-_=]?)\d+(?![\d]|\.\d)", re.IGNORECASE), rf"\1{STEP}"),
    (re.compile(r"[\d*]*\d[\d*]*(\.\d+)?"), STAR),
)
_MAX_NAMED = 3
SCRATCH = "$LAUNCH_SCRATCH"


@dataclass(frozen=True)
class Lookalike:
    """A file or folder that may be one save, with the files of all hosts."""

    path: str  # as `checkpoints.pattern` would name it
    is_named_as_a_save: bool  # otherwise it may as well be a downloaded model, or data
    size: int = 0
    modified: int = 0
    last_file: str = ""  # the one that was written last, by its path in the save's folder

    @property
    def pattern(self) -> str:
        """The pattern for this save and for those that differ from it only in their numbers."""
        path = PurePosixPath(self.path)
        if not self.is_named_as_a_save:
            return self.path
        suffix = path.suffix if path.suffix[1:2].isalpha() else ""
        name = path.name.removesuffix(suffix)
        for text, placeholder in _PLACEHOLDERS:
            name = text.sub(placeholder, name)
        return str(path.with_name(name + suffix))

    @property
    def done(self) -> str:
        """The likely `checkpoints.done`."""
        if not self.last_file:
            return PurePosixPath(self.pattern).name
        # The step may be in the files' names too.
        own_step = re.search(r"\d+", PurePosixPath(self.path).name) if STEP in self.pattern else None
        name = re.sub(rf"(?<!\d){own_step[0]}(?!\d)", STEP, self.last_file) if own_step else self.last_file
        return f"{self.pattern}/{name}" if "/" in name else name

    def is_named_by(self, patterns: Sequence[str]) -> bool:
        globs = (pattern.replace(STEP, STAR).replace(RANK, STAR).rstrip("/") for pattern in patterns)
        return any(PurePosixPath("/", self.path).match(f"/{glob}") for glob in globs)


def group(files: Iterable[Found]) -> list[Lookalike]:
    """Return the saves that the files would belong to. The likeliest come first, and of those the newest."""
    saves: dict[str, Lookalike] = {}
    for file in sorted(files, key=lambda file: file["modified"]):
        new = _save_of(file)
        size = file["size"] + (saves[new.path].size if new.path in saves else 0)
        saves[new.path] = dataclasses.replace(new, size=size, modified=file["modified"])
    return sorted(saves.values(), key=lambda save: (save.is_named_as_a_save, save.modified, save.path), reverse=True)


def _save_of(file: Found) -> Lookalike:
    path = PurePosixPath(file["path"])
    for folder in reversed(path.parents):
        is_numbered_child = folder.name.isdigit() and CHECKPOINT_WORDS.search(folder.parent.name)
        if is_numbered_child or _FOLDER_OF_A_SAVE.fullmatch(folder.name):
            return Lookalike(str(file["root"] / folder), True, last_file=str(path.relative_to(folder)))
    return Lookalike(str(file["root"] / path), bool(CHECKPOINT_WORDS.search(path.stem)))


def finished(before: Sequence[Lookalike], now: Sequence[Lookalike]) -> list[Lookalike]:
    """Return the saves of `now` that are of a kind of which the job has finished one, judging by two searches.

    A save that grew may still be being written, and may be recognised once it is whole. A file with an ordinary name
    counts only if it was written again, which a download is not.
    """
    current = {save.path: save for save in now}
    patterns = set()
    for earlier in before:
        later = current.get(earlier.path)
        if later and later.size > earlier.size:
            continue
        if earlier.is_named_as_a_save or (later and later.modified != earlier.modified):
            patterns.add(earlier.pattern)
    return [save for save in now if save.pattern in patterns]


def advice(saves: Sequence[Lookalike], own_patterns: Sequence[str], hosts: int) -> str:
    """Return the sentences that name the saves, and say how to have them committed."""
    if not saves:
        return (
            "No file in the job's folder, the output folder or scratch looks like a checkpoint. "
            "Have the script save checkpoints as it trains; docs/scripts.md says which are recognised."
        )
    named = [f"{save.path} ({size_text(save.size)})" for save in saves[:_MAX_NAMED]]
    more = f" and {len(saves) - _MAX_NAMED:,} more" if len(saves) > _MAX_NAMED else ""
    found, first = f"These look like checkpoints: {', '.join(named)}{more}.", saves[0]
    if first.path.startswith(SCRATCH):
        return f"{found} Have the script save in its own folder or in {{output_dir}}, and set `checkpoints.pattern`."
    keys = [f"{key}: {json.dumps(getattr(first, key), ensure_ascii=False)}" for key in ("pattern", "done")]
    covers = ""
    if hosts > 1 and RANK not in first.done:
        keys.append("done_covers: all_hosts")
        covers = " `all_hosts` keeps one host's copy of that file, so use `own_host` if each host writes its own."
    remedy = "The job's checkpoints.pattern has matched no whole save. Try" if own_patterns else "To keep them, add"
    return (
        f"{found} {remedy} `checkpoints: {{{', '.join(keys)}}}`, and check that `done` is written last of all the "
        f"files of a save.{covers} docs/scripts.md#checkpoints-by-pattern explains these keys."
    )
