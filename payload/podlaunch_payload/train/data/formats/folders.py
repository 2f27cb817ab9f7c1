"""Sorts the files of a folder into those that make up a split, and those that are skipped."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from podlaunch_payload import text
from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.helper.files import walk
from podlaunch_payload.train.data.formats.files import READABLE, reader_of

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
_NOT_DATA = re.compile(
    r"(readme|license|requirements|dataset_infos?|dataset_dict|state)(\.\w+)?|cache-\w+\.arrow|.*\.(py|ipynb|sh|ya?ml)"
)
# What tools leave behind. "~$" starts the name of Excel's lock file.
_LITTER = re.compile(r"\.git\w*|\.cache|\.env|\.DS_Store|\.ipynb_checkpoints|__MACOSX|__pycache__|(\._|~\$).*")


@dataclass
class Selection:
    """`skipped` has the files that may hold rows, each with the reason. `others` are known to hold none."""

    chosen: list[Path] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    others: list[Path] = field(default_factory=list)


def select(folder: Path, split: str) -> Selection:
    """A file belongs to the split that its path names. If no path names `train`, the unmarked files make it up."""
    if not folder.is_dir():
        raise InputError(text.missing_path(folder))
    if re.search(r"[\[+]", split):
        raise InputError(f"{folder}: only a Hub set takes a split such as '{split}'. Name one split, and set `limit`.")
    selection, words_of = Selection(), dict[Path, set[str]]()
    for relative in _files_below(folder):
        path = folder / relative
        if _NOT_DATA.fullmatch(path.name.lower()):
            selection.others.append(path)
        elif not reader_of(path.name):
            selection.skipped[path] = f"only {READABLE} files are read. Save any rows as one of those"
        elif any(part.startswith((".", "__")) for part in relative.parts):
            selection.skipped[path] = "a name that starts with . or __ is taken as hidden. Rename it to have it read"
        else:
            words_of[path] = _words(str(relative))
    if not words_of:
        raise InputError(f"{folder} holds no data file. Name a file, or a folder of {READABLE} files.")
    _choose(folder, split, words_of, selection)
    return selection


def _choose(folder: Path, split: str, words_of: dict[Path, set[str]], selection: Selection) -> None:
    """Enters each data file in `selection` as chosen or skipped, going by the words of its path."""
    named = set(_SPLITS.values()).intersection(word for words in words_of.values() for word in words)
    unmarked = set() if "train" in named else {path for path, words in words_of.items() if not words & named}
    is_training = _words(split) == {"train"}
    for path, words in words_of.items():
        if (is_training and path in unmarked) or words >= _words(split):
            selection.chosen.append(path)
        elif is_training and unmarked:
            selection.skipped[path] = (
                "a name such as test, eval or dev marks another split. To evaluate on it, name it as "
                "train.data.eval; to train on it, rename it"
            )
        elif words & named:
            selection.skipped[path] = f"the split is '{split}'. To evaluate on another, name it as train.data.eval"
        else:
            selection.skipped[path] = (
                f"only files with '{split}' in their name or their folder's are read. "
                "Rename the others to have them read too"
            )
    if not selection.chosen:
        offer = nearest(split, named | {"train"} if unmarked else named)
        if is_training:  # choosing another split would train on the rows for evaluation
            offer = f"Its files are all marked as {' or '.join(sorted(named))}. Add one for training, or rename one."
        raise InputError(f"{folder} has no file for the split '{split}'. {offer}")


def may_hold_rows(name: str) -> bool:
    return bool(reader_of(name)) and not _NOT_DATA.fullmatch(Path(name).name.lower())


def _files_below(folder: Path) -> list[Path]:
    """Follows links, as the copy that is sent to the hosts does."""
    try:
        found = walk(folder, lambda relative: bool(_LITTER.fullmatch(Path(relative).name)))
        return [Path(relative) for relative in found if not relative.endswith("/")]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. Make it readable, or move it.") from error


def _words(name: str) -> set[str]:
    return {_SPLITS.get(word, word) for word in re.findall(r"[^\W\d_]+|\d+", name.lower())}
