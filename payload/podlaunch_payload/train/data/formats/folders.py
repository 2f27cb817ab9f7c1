"""Chooses the files of a folder that make up a split, and records why each other file is skipped."""

import re
from collections.abc import Callable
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
# Files that tools leave behind, which are skipped without a warning. "~$" starts the name of Excel's lock file.
_TOOL_FILES = re.compile(r"\.git\w*|\.cache|\.env|\.DS_Store|\.ipynb_checkpoints|__MACOSX|__pycache__|(\._|~\$).*")


@dataclass
class Selection:
    """A folder's files. `skipped` maps those that may hold rows to the reason. `others` are known to hold none."""

    chosen: list[Path] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    others: list[Path] = field(default_factory=list)


def select(folder: Path, split: str) -> Selection:
    """Choose a split's files.

    A file belongs to the split that its path names. If no path names `train`, the files that name no split are the
    training split.
    """
    if not folder.is_dir():
        raise InputError(text.missing_path(folder))
    if re.search(r"[\[+]", split):
        raise InputError(f"{folder}: only a Hub set takes a split such as '{split}'. Name one split, and set `limit`.")
    selection, words_of = Selection(), dict[Path, set[str]]()
    for relative in files_below(folder):
        path = folder / relative
        if not sort_out(path, selection):
            continue
        if any(part.startswith((".", "__")) for part in relative.parts):
            selection.skipped[path] = "a name that starts with . or __ is taken as hidden. Rename it to have it read"
        else:
            words_of[path] = _words(str(relative))
    if not words_of:
        raise InputError(f"{folder} holds no data file. Name a file, or a folder of {READABLE} files.")
    _sort_by_split(folder, split, words_of, selection)
    return selection


def sort_out(path: Path, selection: Selection) -> bool:
    """Return whether a file is a data file. If it is not, record it in `selection`."""
    if _NOT_DATA.fullmatch(path.name.lower()):
        selection.others.append(path)
    elif not reader_of(path.name):
        selection.skipped[path] = f"only {READABLE} files are read. Save any rows as one of those"
    return may_hold_rows(path.name)


def _sort_by_split(folder: Path, split: str, words_of: dict[Path, set[str]], selection: Selection) -> None:
    """Add each data file to `selection` as chosen or skipped, according to the words in its path."""
    splits = set(_SPLITS.values()).intersection(word for words in words_of.values() for word in words)
    # If some paths say `train`, a file without a split's name belongs to no split.
    unmarked = set() if "train" in splits else {path for path, words in words_of.items() if not words & splits}
    is_training = _words(split) == {"train"}
    for path, words in words_of.items():
        if (is_training and path in unmarked) or words >= _words(split):
            selection.chosen.append(path)
        elif is_training and unmarked:
            selection.skipped[path] = (
                "a name such as test, eval or dev marks another split. To evaluate on it, name it as "
                "train.data.eval; to train on it, rename it"
            )
        elif words & splits:
            selection.skipped[path] = f"the split is '{split}'. To evaluate on another, name it as train.data.eval"
        else:
            selection.skipped[path] = (
                f"only files with '{split}' in their name or their folder's are read. "
                "Rename the others to have them read too"
            )
    if not selection.chosen:
        advice = nearest(split, splits | {"train"} if unmarked else splits)
        if is_training:  # choosing another split would train on the rows for evaluation
            advice = f"Its files are all marked as {' or '.join(sorted(splits))}. Add one for training, or rename one."
        raise InputError(f"{folder} has no file for the split '{split}'. {advice}")


def may_hold_rows(name: str) -> bool:
    return bool(reader_of(name)) and not _NOT_DATA.fullmatch(Path(name).name.lower())


def files_below(folder: Path, skip: Callable[[str], bool] = lambda _: False) -> list[Path]:
    """Return the relative paths of a folder's files, without those that `skip` selects as it does for `walk`.

    Links are followed, as they are when the folder is sent to hosts.
    """
    try:
        paths = walk(folder, lambda relative: bool(_TOOL_FILES.fullmatch(Path(relative).name)) or skip(relative))
        return [Path(relative) for relative in paths if not relative.endswith("/")]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. Make it readable, or move it.") from error


def _words(name: str) -> set[str]:
    """Return the words and numbers in a name, with each synonym of a split replaced by the split's usual name."""
    return {_SPLITS.get(word, word) for word in re.findall(r"[^\W\d_]+|\d+", name.lower())}
