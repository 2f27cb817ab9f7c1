"""Groups the files that look like checkpoints into saves, and words the warning about them. It does no I/O."""

import dataclasses
import glob
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from podlaunch.progress import size_text
from podlaunch_payload.helper.lookalikes import CHECKPOINT_WORDS, Found

_FOLDER_OF_A_SAVE = re.compile(
    r"(.*[-_])?((checkpoint|ckpt|snapshot|steps?|epochs?|iters?|iteration)[-_=]?\d+.*|last|latest|best)", re.IGNORECASE
)
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_MAX_NAMED = 3


@dataclass(frozen=True)
class Lookalike:
    """A file or folder that may be one save, with the files of all hosts."""

    path: str  # as `checkpoints.pattern` would name it
    is_named_as_a_save: bool  # otherwise it may as well be a downloaded model, or data
    size: int = 0
    modified: int = 0

    @property
    def pattern(self) -> str:
        """The glob for this save and for those that differ from it only in their numbers."""
        path = PurePosixPath(self.path)
        suffix = path.suffix if path.suffix[1:2].isalpha() else ""
        parts = _NUMBER.split(path.name.removesuffix(suffix)) if self.is_named_as_a_save else [path.stem]
        return str(PurePosixPath(glob.escape(str(path.parent)), "*".join(map(glob.escape, parts)) + suffix))


def group(files: Iterable[Found]) -> list[Lookalike]:
    """Return the saves that the files would belong to. The likeliest come first, and of those the newest."""
    saves: dict[str, Lookalike] = {}
    for file in files:
        new = _save_of(file)
        save = saves.get(new.path, new)
        saves[new.path] = dataclasses.replace(
            save, size=save.size + file["size"], modified=max(save.modified, file["modified"])
        )
    return sorted(saves.values(), key=lambda save: (save.is_named_as_a_save, save.modified, save.path), reverse=True)


def _save_of(file: Found) -> Lookalike:
    path = PurePosixPath(file["path"])
    for folder in reversed(path.parents):
        is_numbered_child = folder.name.isdigit() and CHECKPOINT_WORDS.search(folder.parent.name)
        if is_numbered_child or _FOLDER_OF_A_SAVE.fullmatch(folder.name):
            return Lookalike(str(file["root"] / folder), True)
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


def advice(saves: Sequence[Lookalike], own_pattern: str | None) -> str:
    """Return the sentences that name the saves, and say how to have them committed."""
    if not saves:
        return (
            "No file in the job's folder, the output folder or scratch looks like a checkpoint. "
            "Have the script save checkpoints as it trains; docs/scripts.md says which are recognised."
        )
    named = [f"{save.path} ({size_text(save.size)})" for save in saves[:_MAX_NAMED]]
    more = f" and {len(saves) - _MAX_NAMED:,} more" if len(saves) > _MAX_NAMED else ""
    setting = f"checkpoints: {{pattern: {json.dumps(saves[0].pattern, ensure_ascii=False)}}}"
    if own_pattern:
        remedy = f"checkpoints.pattern is {own_pattern!r}, and has matched no whole save. `{setting}` would match them."
    else:
        remedy = f"To have them kept and put back after a restart, add `{setting}` to the job."
    return f"These look like checkpoints: {', '.join(named)}{more}. {remedy}"
