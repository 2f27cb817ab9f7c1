"""The model that a script's own loop has saved after its last step. A rank records it, and the agent collects it.

The script did not name it as the run's model, as a call of `Trainer.save_model` does. So it never takes anything from
the other results, and cannot fail the run.
"""

import contextlib
import fnmatch
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.helper import files

# The model's folder often holds checkpoints, or is one. Files of these kinds count only if the save itself wrote them.
_WEIGHTS = ("*.safetensors", "*.bin")
_WRITTEN_WITH_WEIGHTS = ("*.index.json", "adapter_config.json", "*.py")
# These are taken whoever wrote them, since a script saves its tokenizer with a call of its own.
SETTINGS_AND_TOKENIZER = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
    "README.md",
)
_RARER_TOKENIZERS = ("tokenization_*.py", "*processing_*.py", "*.tiktoken", "*.spm", "bpe.codes", "tekken.json")
_MORE_TEMPLATES = "additional_chat_templates/*"


@dataclass(frozen=True)
class _FinalModel:
    folder: str
    written: list[str]  # by their paths in the folder


def stamps_in(root: Path) -> dict[str, tuple[int, int, int]]:
    """Return what changes when a file is written, for each file in `root` that a model's save may write."""
    stamps = {}
    # peft gives each named adapter a subfolder.
    for path in [*root.glob("*"), *root.glob("*/adapter_*")]:
        with contextlib.suppress(OSError):
            if _matches(path.name, (*_WEIGHTS, *_WRITTEN_WITH_WEIGHTS)):
                status = path.stat()
                stamps[path.relative_to(root).as_posix()] = (status.st_size, status.st_mtime_ns, status.st_ino)
    return stamps


def record(folder: AttemptFolder, root: Path, written: list[str]) -> bool:
    """Record that a save has written these files in `root`. Return False, and record nothing, if none holds weights."""
    if any(_matches(path, _WEIGHTS) for path in written):
        with contextlib.suppress(OSError):
            records.save(_record_of(folder), _FinalModel(str(root), written))
            return True
    return False


def record_checkpoint(folder: AttemptFolder, paths: dict[Path, Path]) -> None:
    """Record a checkpoint as the model, for a script that saves no other. `paths` are by their names in `model/`."""
    files.remove(root := _checkpoint_of(folder))
    for name, path in paths.items():
        source, target = path.resolve(), root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except OSError:  # another disk. A copy would hold up training at each save, and could fill this one.
            target.symlink_to(source)


def withdraw(folder: AttemptFolder) -> None:
    """Forget the recorded model, because training has gone on."""
    with contextlib.suppress(OSError):
        files.remove(_checkpoint_of(folder))
        _record_of(folder).unlink()


def sources(folder: AttemptFolder) -> dict[str, Path]:
    """Return each file of the recorded model by its path in `model/`. There are none if the script has moved it."""
    if not (model := records.load_if_present(_FinalModel, _record_of(folder))):
        root = _checkpoint_of(folder)
        is_whole = root.is_dir() and all(path.exists() for path in root.rglob("*"))
        return {path: root / path for path in files.walk(root)} if is_whole else {}
    root = Path(model.folder)
    if not all((root / path).is_file() for path in model.written):
        return {}
    beside = (
        path for name in (*SETTINGS_AND_TOKENIZER, *_RARER_TOKENIZERS, _MORE_TEMPLATES) for path in root.glob(name)
    )
    paths = {*(root / path for path in model.written), *(path for path in beside if path.is_file())}
    return {path.relative_to(root).as_posix(): path for path in sorted(paths)}


def _record_of(folder: AttemptFolder) -> Path:
    return folder.saved_models / "of-loop" / "final.json"


def _checkpoint_of(folder: AttemptFolder) -> Path:
    return _record_of(folder).with_name("checkpoint")


def _matches(path: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(path, pattern) for pattern in patterns)
