"""A Gemma 3 with random weights, for a rehearsal without torch."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy


def write_random(config: Any, folder: Path) -> int:
    """Write the text part of the model with random weights, and return its number of parameters."""
    text = config.get_text_config()
    width, inner, head = text.hidden_size, text.intermediate_size, text.head_dim
    queries, keys = text.num_attention_heads * head, text.num_key_value_heads * head
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    layer: dict[str, tuple[int, ...]] = {f"{name}_layernorm": (width,) for name in norms}
    layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,), "self_attn.o_proj": (width, queries)}
    layer |= {f"self_attn.{name}_proj": (rows, width) for name, rows in (("q", queries), ("k", keys), ("v", keys))}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    shapes = {f"layers.{i}.{name}": shape for i in range(text.num_hidden_layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (text.vocab_size, width), "norm": (width,)}
    draw = np.random.default_rng(0).standard_normal
    tensors = {f"model.{name}.weight": 0.02 * draw(shape, np.float32) for name, shape in shapes.items()}
    text.architectures = ["Gemma3ForCausalLM"]
    text.save_pretrained(folder)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return sum(tensor.size for tensor in tensors.values())
