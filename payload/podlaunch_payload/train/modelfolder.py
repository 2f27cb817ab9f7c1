"""The files of a saved model or adapter."""

import json
import shutil
from pathlib import Path

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ADAPTER_ONLY_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "README.md", "training_args.bin")


def base_name_of(adapter: Path) -> str:
    """Return the name or path of the base model that an adapter records."""
    name: str = json.loads((adapter / ADAPTER_CONFIG).read_text())["base_model_name_or_path"]
    return name


def copy_configs(base: Path, merged: Path) -> None:
    """Copy the base model's configs and its index of shards, for a model that was merged shard by shard."""
    for path in (
        base / "config.json",
        *base.glob("generation_config.json"),
        *base.glob("model.safetensors.index.json"),
    ):
        shutil.copyfile(path, merged / path.name)


def copy_companions(adapter: Path, merged: Path) -> None:
    """Copy the files that a merged model needs from its adapter's folder, such as the tokenizer's."""
    for path in adapter.iterdir():
        if path.is_file() and path.name not in _ADAPTER_ONLY_FILES:
            shutil.copyfile(path, merged / path.name)
