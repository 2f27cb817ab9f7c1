"""A model's config.json, with transformers' defaults for the keys that it leaves out."""

import functools
import json
from pathlib import Path
from typing import Any

from podlaunch.sizing.model_shape import UncountableError

# transformers accepts any name of a group.
_SYNONYMS = (
    ("num_experts", "num_local_experts", "n_routed_experts"),
    ("hidden_size", "n_embd"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "n_positions"),
)
_MAX_LAYERS = 10_000


@functools.cache
def defaults() -> dict[str, dict[str, Any]]:
    """Return the default config of each supported `model_type`. A test compares these with transformers'."""
    return dict(json.loads(Path(__file__).with_name("defaults.json").read_text()))


class Config:
    """A config made of several sets of fields, of which later ones override earlier ones.

    Calling it returns a size, and raises UncountableError if the value is not one.
    """

    def __init__(self, *sources: dict[str, Any], default_type: str = "") -> None:
        types = [source["model_type"] for source in sources if "model_type" in source]
        self.model_type = str(types[-1]) if types else default_type
        if self.model_type not in defaults():
            what = f"the architecture {self.model_type!r:.60}" if self.model_type else "a model without a model_type"
            raise UncountableError(f"podlaunch cannot count {what}")
        self._sources = [*reversed(sources), defaults()[self.model_type]]

    def get(self, name: str) -> Any:
        """Return the value under this name or a synonym of it, or None."""
        names = next((group for group in _SYNONYMS if name in group), (name,))
        return next((source[key] for source in self._sources for key in names if key in source), None)

    def __call__(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        value = default if self.get(name) is None else self.get(name)
        maximum = _MAX_LAYERS if name == "num_hidden_layers" else 2**31
        if not isinstance(value, int) or isinstance(value, bool) or not minimum <= value <= maximum:
            raise UncountableError(f"its config has {value!r:.40} for {name}, which is not a valid size")
        return value

    def part(self, name: str, default_type: str) -> "Config":
        """Return a nested config, such as a multimodal model's `text_config`."""
        if not isinstance(fields := self.get(name), dict):
            raise UncountableError(f"its config has no {name}")
        return Config(fields, default_type=default_type)
