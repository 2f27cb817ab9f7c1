"""Keras's LoRA, and the PEFT adapter that equals it."""

import json
import operator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from podlaunch_payload.train.keras import settings
from podlaunch_payload.train.keras.weights import ADAPTER_WEIGHTS
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG
from podlaunch_payload.train.recipe import Lora

_LAYERS = {
    "q_proj": "attention.query_dense",
    "k_proj": "attention.key_dense",
    "v_proj": "attention.value_dense",
    "o_proj": "attention.output_dense",
    "gate_proj": "gating_ffw",
    "up_proj": "gating_ffw_2",
    "down_proj": "ffw_linear",
}


class Adapter:
    """Enables LoRA on a backbone's target layers, and saves the result in PEFT's format."""

    def __init__(self, backbone: Any, lora: Lora, config: Any, base_name: str) -> None:
        self._lora, self._base_name = lora, base_name
        self._is_multimodal = config.model_type == "gemma3"
        self._layers: dict[str, Any] = {}  # by their names in transformers
        for number, block in enumerate(backbone.transformer_layers):
            for target in settings.targets_of(lora):
                part = "self_attn" if _LAYERS[target].startswith("attention") else "mlp"
                layer = self._layers[f"layers.{number}.{part}.{target}"] = operator.attrgetter(_LAYERS[target])(block)
                # The usual range of the first matrix's initial values. Keras would compute it as for a convolution.
                inputs = np.prod(layer.kernel.shape[:2]) if target == "o_proj" else layer.kernel.shape[-2]
                layer.enable_lora(lora.r, lora.alpha, _uniform(1 / np.sqrt(inputs)))

    @property
    def variables(self) -> list[Any]:
        return [matrix for layer in self._layers.values() for matrix in (layer.lora_kernel_a, layer.lora_kernel_b)]

    def save(self, values: list[Any], folder: Path) -> None:
        """Write a PEFT adapter from `values`, which are in the order of `variables`.

        Matrices of a lower rank are padded with zeros, since most programs that load adapters expect a single rank.
        """
        arrays = [np.asarray(value) for value in values]
        pairs = {name: _as_peft(name, *arrays[2 * index : 2 * index + 2]) for index, name in enumerate(self._layers)}
        rank, tensors = max(len(down) for down, _ in pairs.values()), {}
        stem = "model.language_model" if self._is_multimodal else "model"
        for name, (down, up) in pairs.items():
            padding = (0, rank - len(down))
            tensors[f"base_model.model.{stem}.{name}.lora_A.weight"] = np.pad(down, (padding, (0, 0))).copy("C")
            tensors[f"base_model.model.{stem}.{name}.lora_B.weight"] = np.pad(up, ((0, 0), padding)).copy("C")
        targets = settings.targets_of(self._lora)
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self._base_name,
            "r": rank,
            "lora_alpha": self._lora.alpha * rank / self._lora.r,  # keeps the scale, which is alpha / r
            "target_modules": rf".*language_model\..*\.({'|'.join(targets)})" if self._is_multimodal else targets,
        }
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _uniform(limit: float) -> Any:
    return keras.initializers.RandomUniform(-float(limit), float(limit))


def _as_peft(name: str, first: Any, second: Any) -> tuple[Any, Any]:
    """Return PEFT's A and B matrices for Keras's two.

    Keras gives each head of a query, key or value a first matrix of its own, which multiplies the rank.
    """
    if first.ndim == 2 or name.endswith("o_proj"):
        return first.reshape(-1, first.shape[-1]).T, second.T
    heads, inputs, _ = first.shape
    return first.transpose(0, 2, 1).reshape(-1, inputs), np.kron(np.eye(heads, dtype=second.dtype), second.T)
