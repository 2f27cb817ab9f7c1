"""A Gemma 3 in the Hub's format, as NumPy arrays: its config, its weights, and a PEFT adapter's changes to them."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
import safetensors
import safetensors.numpy
import transformers

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.keras import settings
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Matches the end of a text weight's name. The prefix differs between versions of transformers, and between files.
_TEXT_WEIGHT = re.compile(
    r"(?!.*vision_tower)(?:.*\.)?((?:layers\.\d+\..*|embed_tokens\.weight|(?<=model\.)norm\.weight))"
)


def config_of(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type not in settings.MODEL_TYPES:
        raise InputError(settings.WRONG_MODEL.format(config.model_type))
    return config


def _short_name(name: str) -> str | None:
    """Return a text weight's name without its prefix, or None for any other weight."""
    match = _TEXT_WEIGHT.fullmatch(name)
    return match[1] if match else None


class Weights(contextlib.ExitStack):
    """Reads the text part's weights, with the adapter merged in, by names such as `layers.0.mlp.up_proj.weight`."""

    def __init__(self, base: Path, adapter: Path | None = None) -> None:
        super().__init__()
        self._base = base
        self._places: dict[str | None, tuple[Any, str]] = {}
        for shard in sorted(base.glob("model*.safetensors")):
            opened = self.enter_context(safetensors.safe_open(shard, "np"))
            self._places |= {_short_name(name): (opened, name) for name in opened.keys()}  # noqa: SIM118
        self._scale, self._adapter = 0.0, {}
        if adapter:
            config = json.loads((adapter / ADAPTER_CONFIG).read_text())
            tensors = safetensors.numpy.load_file(adapter / ADAPTER_WEIGHTS)
            self._scale = config["lora_alpha"] / config["r"]
            self._adapter = {_short_name(name): tensor for name, tensor in tensors.items()}

    def read(self, name: str) -> Any:
        if name not in self._places:
            raise InputError(f"train.model: the safetensors files in {self._base} have no {name}. Name a whole model.")
        opened, stored = self._places[name]
        return self.adapted(stored, opened.get_tensor(stored))

    def adapted(self, stored: str, weight: Any) -> Any:
        """Return the weight that a file calls `stored`, with the adapter's change to it added."""
        stem = (_short_name(stored) or "").removesuffix(".weight")
        if f"{stem}.lora_A.weight" not in self._adapter:
            return weight
        change = self._adapter[f"{stem}.lora_B.weight"] @ self._adapter[f"{stem}.lora_A.weight"]
        return (weight.astype(np.float32) + self._scale * change).astype(weight.dtype)
