"""The task that makes one model folder out of a whole model and the adapters of earlier runs."""

import shutil
import sys
from pathlib import Path

from podlaunch_payload.errors import InputError
from podlaunch_payload.helper import files, locks
from podlaunch_payload.train import lineage
from podlaunch_payload.train.tasks import fetch, frameworks, messages


def main(request: messages.AssembleRequest) -> None:
    """Write the request's target, unless it exists. It appears whole or not at all, also where hosts share a disk."""
    base, target = Path(request["base"]), Path(request["target"])
    adapters = [Path(adapter) for adapter in request["adapters"]]
    target.parent.mkdir(parents=True, exist_ok=True)
    with locks.holding(target.with_suffix(".lock")):
        if target.exists():
            return
        drafts = target.with_suffix(".drafts")
        files.remove(drafts)  # what a process that was killed has left
        try:
            if request["merges"]:
                draft = _merged(base, adapters, drafts, request["trust_remote_code"])
            else:
                draft = _linked(base, drafts / "linked")
            _replace_companions(draft, lineage.companions(base, adapters))
            draft.rename(target)
        finally:
            files.remove(drafts)


def _weights_in(folder: Path) -> list[str]:
    return [name for name in fetch.needed(list(files.walk(folder))) if not name.endswith(fetch.COMPANIONS)]


def _merged(base: Path, adapters: list[Path], drafts: Path, trust_remote_code: bool) -> Path:
    """Merge the adapters in turn, and return the result. At most two merged copies exist at a time."""
    merge, model = frameworks.import_module("merge").merge, base
    size = sum((base / name).stat().st_size for name in _weights_in(base))
    for index, adapter in enumerate(adapters):
        files.check_room(drafts, size, "the merged model")
        merge(adapter, model, drafts / str(index), trust_remote_code)
        if model != base:
            files.remove(model)
        model = drafts / str(index)
    return model


def _linked(base: Path, draft: Path) -> Path:
    draft.mkdir(parents=True)
    for name in _weights_in(base):
        (draft / name).symlink_to((base / name).resolve())
    for name in lineage.OF_THE_WEIGHTS:
        if (base / name).exists():
            shutil.copyfile(base / name, draft / name)
    return draft


def _replace_companions(draft: Path, companions: dict[str, Path]) -> None:
    """Copy the companions to `draft`. It keeps its own config, in which merging may have lengthened the vocabulary."""
    for name, source in companions.items():
        if name not in lineage.OF_THE_WEIGHTS:
            files.write_atomically(draft / name, source.read_bytes(), durable=False)


if __name__ == "__main__":
    try:
        print("\n" + messages.ASSEMBLE.serve(main))
    except (InputError, OSError) as error:
        sys.exit(str(error))
