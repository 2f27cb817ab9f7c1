"""The files of a model that consists of a whole model and the adapters that later runs have trained on it."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

from podlaunch_payload.helper import files
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG
from podlaunch_payload.train.tasks import fetch

# These describe the weights, so an adapter cannot replace them.
OF_THE_WEIGHTS = ("config.json", "model.safetensors.index.json", "pytorch_model.bin.index.json")
_NOT_OF_THE_TOKENIZER = (*OF_THE_WEIGHTS, "generation_config.json", "*processor_config.json", "*.py")


def companions(base: Path, adapters: Sequence[Path]) -> dict[str, Path]:
    """Return each file of the model except its weights, by name. A later adapter's file replaces an earlier one.

    A tokenizer is taken whole from one folder. Files left over from an earlier one would add their tokens or template.
    """
    found = _companions_in(base)
    for adapter in adapters:
        own = {name: path for name, path in _companions_in(adapter).items() if name not in OF_THE_WEIGHTS}
        if "tokenizer_config.json" in own:
            found = {name: path for name, path in found.items() if not _is_of_tokenizer(name)}
        found |= own
    return found


def _companions_in(folder: Path) -> dict[str, Path]:
    names = fetch.needed(list(files.walk(folder)))
    return {name: folder / name for name in names if name.endswith(fetch.COMPANIONS) and name != ADAPTER_CONFIG}


def _is_of_tokenizer(name: str) -> bool:
    return not any(fnmatch.fnmatch(name, pattern) for pattern in _NOT_OF_THE_TOKENIZER)
