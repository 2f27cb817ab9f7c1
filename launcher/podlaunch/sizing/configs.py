"""A model's config.json, with transformers' defaults for what it leaves out. A test holds them to transformers."""

import functools
import json
from pathlib import Path
from typing import Any

from podlaunch.sizing.model_shape import UncountableError

# transformers takes either name.
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_SYNONYMS = (
    _EXPERTS,
    ("hidden_size", "n_embd"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "n_positions"),
)
_MOST_LAYERS = 10_000


@functools.cache
def defaults() -> dict[str, dict[str, Any]]:
    return dict(json.loads(Path(__file__).with_name("defaults.json").read_text()))


class Config:
    def __init__(self, *layers: dict[str, Any], usual_type: str = "") -> None:
        """Later layers overrule earlier ones."""
        self.model_type = str(next((each["model_type"] for each in layers[::-1] if "model_type" in each), usual_type))
        if self.model_type not in defaults():
            what = f"the architecture {self.model_type!r:.60}" if self.model_type else "a model without a model_type"
            raise UncountableError(f"podlaunch cannot count {what}")
        self._layers = [*layers[::-1], defaults()[self.model_type]]

    def get(self, name: str) -> Any:
        names = next((group for group in _SYNONYMS if name in group), (name,))
        return next((layer[each] for layer in self._layers for each in names if each in layer), None)

    def __call__(self, name: str, otherwise: int | None = None, least: int = 1) -> int:
        value = otherwise if self.get(name) is None else self.get(name)
        most = _MOST_LAYERS if name == "num_hidden_layers" else 2**31
        if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
            raise UncountableError(f"its config has {value!r:.40} for {name}, where a size belongs")
        return value

    def part(self, name: str, usual_type: str) -> "Config":
        if not isinstance(fields := self.get(name), dict):
            raise UncountableError(f"its config has no {name}")
        return Config(fields, usual_type=usual_type)
