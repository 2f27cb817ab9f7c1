"""The files of a saved model or adapter."""

import shutil
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_ONLY_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "README.md", "training_args.bin")


def copy_companions(adapter: Path, merged: Path) -> None:
    """Copy the files that a merged model needs from its adapter's folder, such as the tokenizer's."""
    for path in adapter.iterdir():
        if path.is_file() and path.name not in _ADAPTER_ONLY_FILES:
            shutil.copyfile(path, merged / path.name)
