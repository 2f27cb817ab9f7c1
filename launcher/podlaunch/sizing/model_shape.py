"""A model's weights by name and shape, and the few widths on which its activations depend."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

# Only `linear` weights are quantized. LoRA also takes experts and routers, where peft knows the family.
Kind = Literal["linear", "experts", "router", "embedding", "head", "other"]


class UncountableError(Exception):
    """The model's weights cannot be counted. The message says why, without a full stop, for use in a plan."""


@dataclass(frozen=True)
class Weight:
    """One weight tensor, with its bias."""

    module: str
    shape: tuple[int, ...]
    kind: Kind = "other"
    bias: int = 0  # the number of values in it
    is_text: bool = True  # False in a vision tower or a projector

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape) + self.bias


@dataclass(frozen=True, eq=False)
class ModelShape:
    """A model's weights and widths. It is compared and hashed by identity, which makes it a cheap cache key."""

    model_type: str
    weights: list[Weight]
    layers: int
    hidden: int
    vocabulary: int
    heads: int
    query_width: int
    key_width: int
    inner_width: int  # of the feed-forward blocks that one token passes through in a layer
    inner_copies: int  # tensors of that width that a layer keeps for its backward pass
    norm_width: int  # of a layer's norms together
    experts_per_token: int = 0
    drops_attention: bool = False  # whether attention has dropout
    cache_width: int = 0  # of the keys and values that a layer keeps for one token while the model generates
    sliding_layers: int = 0  # the layers whose attention sees only the last `window` tokens
    window: int = 0

    def cached_tokens(self, length: float, at_least: float = 0) -> float:
        """Return the tokens that all layers together keep of one sequence. Each keeps `at_least` that many."""
        in_window = max(at_least, min(length, self.window))
        return (self.layers - self.sliding_layers) * length + self.sliding_layers * in_window

    @cached_property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights)

    @cached_property
    def text_parameters(self) -> int:
        return sum(weight.size for weight in self.weights if weight.is_text)

    @cached_property
    def active_parameters(self) -> int:
        """The number of parameters that one token of text passes through, which leaves out the other experts."""
        experts = [weight for weight in self.weights if weight.kind == "experts"]
        idle = sum(weight.size // weight.shape[0] * (weight.shape[0] - self.experts_per_token) for weight in experts)
        return self.text_parameters - idle

    @cached_property
    def multiplied_parameters(self) -> int:
        """The number of parameters that a token is multiplied by: no embedding, but the head even if it is tied."""
        tables = sum(weight.size for weight in self.weights if weight.is_text and weight.kind in ("embedding", "head"))
        return self.active_parameters - tables + self.head_size

    @cached_property
    def expert_parameters(self) -> int:
        return sum(weight.size for weight in self.weights if weight.kind == "experts")

    @cached_property
    def quantizable_parameters(self) -> int:
        return sum(weight.size - weight.bias for weight in self.weights if weight.kind == "linear")

    @cached_property
    def largest_module(self) -> int:
        """The most parameters that one module holds directly, which DeepSpeed calls the largest layer."""
        sizes: dict[str, int] = {}
        for weight in self.weights:
            owner = weight.module.rpartition(".")[0] if weight.kind == "experts" else weight.module
            sizes[owner] = sizes.get(owner, 0) + weight.size
        return max(sizes.values())

    @cached_property
    def outside_layers(self) -> int:
        """The number of text parameters outside the numbered layers: embeddings, the last norm and the head."""
        return sum(weight.size for weight in self.weights if weight.is_text and not re.search(r"\.\d", weight.module))

    @property
    def head_size(self) -> int:
        return self.hidden * self.vocabulary

    @property
    def is_tied(self) -> bool:
        return not any(weight.kind == "head" for weight in self.weights)
