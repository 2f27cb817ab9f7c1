"""keras-hub's Gemma 3, laid out over every device and loaded from the Hub's format."""

import math
from collections.abc import Callable
from typing import Any

import jax
import keras
import keras_hub
import numpy as np
from keras_hub.src.utils.transformers import convert_gemma3

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.keras.weights import Weights

BATCH, MODEL = "batch", "model"


def distribute(text: Any) -> Any:
    """Set how Keras shards the model, and return the mesh. `text` is the config of the model's text part.

    A host's devices share each layer's heads, and the hosts share the batch. Weights are split along both axes.
    """
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    model_shards = math.gcd(
        jax.local_device_count(), text.num_key_value_heads, text.intermediate_size, text.hidden_size
    )
    shape = (len(devices) // model_shards, model_shards)
    mesh = keras.distribution.DeviceMesh(shape, [BATCH, MODEL], devices)
    hidden = BATCH if text.hidden_size % shape[0] == 0 else None
    layout = keras.distribution.LayoutMap(mesh)
    layout["token_embedding/embeddings"] = (MODEL if text.vocab_size % model_shards == 0 else None, hidden)
    layout[".*/(query|key|value)/kernel"] = (MODEL, hidden, None)
    layout[".*/attention_output/kernel"] = (MODEL, None, hidden)
    layout[".*/ffw_gating(_2)?/kernel"] = (hidden, MODEL)
    layout[".*/ffw_linear/kernel"] = (MODEL, hidden)
    keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layout, batch_dim_name=BATCH))
    return mesh.backend_mesh


def load(text: Any, weights: Weights, dtype: str) -> Any:
    """Build the text part of the model from its config, `text`, and load its weights."""
    backbone = keras_hub.models.Gemma3Backbone(
        vocabulary_size=text.vocab_size,
        image_size=None,
        num_layers=text.num_hidden_layers,
        num_query_heads=text.num_attention_heads,
        num_key_value_heads=text.num_key_value_heads,
        hidden_dim=text.hidden_size,
        intermediate_dim=text.intermediate_size,
        head_dim=text.head_dim,
        use_post_ffw_norm=True,
        use_post_attention_norm=True,
        final_logit_soft_cap=text.final_logit_softcapping,
        sliding_window_size=text.sliding_window,
        layer_norm_epsilon=text.rms_norm_eps,
        dtype=dtype,
    )
    for block, kind in zip(backbone.transformer_layers, text.layer_types, strict=True):
        _set_attention(block.attention, kind, text.rope_parameters[kind])
    convert_gemma3.convert_weights(backbone, _WeightLoader(weights, text), {"model_type": "gemma3_text"})
    return backbone


def _set_attention(attention: Any, kind: str, rope: dict[str, Any]) -> None:
    """Set a layer's window and rotary settings from the config. keras-hub would go by the layer's number."""
    if rope.get("rope_type", "default") not in ("default", "linear"):
        raise InputError(f"train.model: keras-hub's Gemma 3 has no {rope['rope_type']} scaling. Use another engine.")
    attention.use_sliding_window_attention = kind == "sliding_attention"
    attention.rope_layer.max_wavelength = rope["rope_theta"]
    attention.rope_layer.scaling_factor = rope.get("factor", 1.0)


class _WeightLoader:
    """Gives weights to keras-hub's converter, whose own loader would compare each whole weight across the hosts."""

    def __init__(self, weights: Weights, text: Any) -> None:
        self._weights = weights
        # keras-hub scales every model's queries by a head's width, which is wrong for the 27B.
        self._query_scale = math.sqrt(text.head_dim / text.query_pre_attn_scalar)

    def get_tensor(self, _name: str) -> None:
        """Do nothing. The converter calls this only to see whether names start with `model.`."""

    def port_weight(self, keras_variable: Any, hf_weight_key: str, hook_fn: Callable[..., Any] | None = None) -> None:
        weight = self._weights.read(hf_weight_key.removeprefix("model."))
        if hf_weight_key.endswith("q_norm.weight"):
            weight = (1 + weight.astype(np.float32)) * self._query_scale - 1
        shape = tuple(keras_variable.shape)
        weight = (hook_fn(weight, shape) if hook_fn else weight).astype(keras_variable.dtype, copy=False)
        keras_variable.assign(jax.make_array_from_callback(shape, keras_variable.value.sharding, weight.__getitem__))


def logits_of(backbone: Any, ids: Any, mesh: Any, recomputes: bool) -> Any:
    """Return the logits, as the backbone would, but with each block sharded and optionally recomputed."""
    # Padding follows the text, and so needs no mask.
    split = jax.NamedSharding(mesh, jax.P(BATCH, None, MODEL))
    hidden_states = backbone.token_embedding(ids)
    hidden_states *= keras.ops.cast(math.sqrt(backbone.hidden_dim), hidden_states.dtype)
    for block in backbone.transformer_layers:
        run_block = jax.checkpoint(block.__call__) if recomputes else block
        hidden_states = run_block(jax.lax.with_sharding_constraint(hidden_states, split))
    return backbone.token_embedding(backbone.layer_norm(hidden_states), reverse=True)
