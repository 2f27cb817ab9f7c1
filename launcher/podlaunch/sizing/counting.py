"""Lists a model's weights from its config. A multimodal model is a decoder, a vision tower and a projector."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from podlaunch.sizing.configs import Config
from podlaunch.sizing.decoders import decoder, gated, linear, norm, within
from podlaunch.sizing.model_shape import ModelShape, UncountableError, Weight

_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def shape_of(fields: dict[str, Any], changes: dict[str, Any] | None = None) -> ModelShape:
    """Return the shape of the model with this config.json, after the `changes` of `train.config`.

    Raises UncountableError for a model that is not supported.
    """
    config = Config(fields, changes or {})
    classes = config.get("architectures")
    if isinstance(classes, list) and classes and not str(classes[0]).endswith(_LANGUAGE_MODELS):
        raise UncountableError(f"podlaunch cannot count a {classes[0]!s:.60}, which is not a language model")
    if config.model_type not in _MULTIMODAL:
        return decoder(config)
    text_type, vision_type, projector = _MULTIMODAL[config.model_type]
    text, vision = config.part("text_config", text_type), config.part("vision_config", vision_type)
    if vision.model_type not in _TOWERS:
        raise UncountableError(f"podlaunch cannot count a vision tower of the type {vision.model_type}")
    is_tied = config.get("tie_word_embeddings") or (config.model_type == "llava" and text.get("tie_word_embeddings"))
    language = decoder(text, bool(is_tied))
    weights = [
        dataclasses.replace(weight, module=weight.module.replace("model.", "model.language_model.", 1))
        for weight in language.weights
    ]
    weights += within("model.vision_tower", _TOWERS[vision.model_type](vision), is_text=False)
    projector_weights = projector(config, vision("hidden_size"), language.hidden)
    weights += within("model.multi_modal_projector", projector_weights, is_text=False)
    return dataclasses.replace(language, model_type=config.model_type, weights=weights)


def _patches(config: Config, has_bias: bool) -> Weight:
    hidden, side = config("hidden_size"), config("patch_size")
    return Weight("patch_embedding", (hidden, config("num_channels"), side, side), bias=hidden if has_bias else 0)


def _encoder(config: Config, extra_positions: int) -> Iterator[Weight]:
    """Yield the weights that SigLIP and CLIP share. CLIP has one extra position, for its class token."""
    hidden, inner = config("hidden_size"), config("intermediate_size")
    positions = (config("image_size") // config("patch_size")) ** 2 + extra_positions
    yield Weight("position_embedding", (positions, hidden), "embedding")
    layer = [linear(f"self_attn.{name}_proj", hidden, hidden, True) for name in ("q", "k", "v", "out")]
    layer += [linear("mlp.fc1", hidden, inner, True), linear("mlp.fc2", inner, hidden, True)]
    layer += [norm(f"layer_norm{index}", hidden, True) for index in (1, 2)]
    for index in range(config("num_hidden_layers")):
        yield from within(f"encoder.layers.{index}", layer)
    yield norm("post_layernorm", hidden, True)


def _siglip(config: Config) -> Iterator[Weight]:
    hidden, inner = config("hidden_size"), config("intermediate_size")
    yield _patches(config, has_bias=True)
    yield from _encoder(config, 0)
    if config.get("vision_use_head"):
        yield Weight("head.probe", (hidden,))
        yield Weight("head.attention", (3 * hidden, hidden), bias=3 * hidden)
        yield linear("head.attention.out_proj", hidden, hidden, True)
        yield norm("head.layernorm", hidden, True)
        yield from (linear("head.mlp.fc1", hidden, inner, True), linear("head.mlp.fc2", inner, hidden, True))


def _clip(config: Config) -> Iterator[Weight]:
    hidden = config("hidden_size")
    yield from (_patches(config, False), Weight("class_embedding", (hidden,)), norm("pre_layrnorm", hidden, True))
    yield from _encoder(config, 1)


def _pixtral(config: Config) -> Iterator[Weight]:
    hidden = config("hidden_size")
    yield from (_patches(config, False), norm("ln_pre", hidden))
    layer = [linear(f"attention.{name}_proj", hidden, hidden) for name in "qkvo"]
    layer += gated("feed_forward", hidden, config("intermediate_size"))
    layer += [norm("attention_norm", hidden), norm("ffn_norm", hidden)]
    for index in range(config("num_hidden_layers")):
        yield from within(f"transformer.layers.{index}", layer)


def _gemma_projector(_: Config, vision: int, text: int) -> Iterator[Weight]:
    yield from (Weight("mm_input_projection", (vision, text)), norm("mm_soft_emb_norm", vision))


def _llava_projector(config: Config, vision: int, text: int) -> Iterator[Weight]:
    layers, has_bias = config.get("vision_feature_layer"), config.get("multimodal_projector_bias")
    yield linear("linear_1", vision * (len(layers) if isinstance(layers, list) else 1), text, has_bias)
    yield linear("linear_2", text, text, has_bias)


def _mistral_projector(config: Config, vision: int, text: int) -> Iterator[Weight]:
    yield norm("norm", vision)
    yield linear("patch_merger.merging_layer", vision * config("spatial_merge_size") ** 2, vision)
    yield from _llava_projector(config, vision, text)


_TOWERS = {"siglip_vision_model": _siglip, "clip_vision_model": _clip, "pixtral": _pixtral}
# By model_type: the default types of the decoder and the tower, and the projector.
_MULTIMODAL: dict[str, tuple[str, str, Callable[[Config, int, int], Iterator[Weight]]]] = {
    "gemma3": ("gemma3_text", "siglip_vision_model", _gemma_projector),
    "llava": ("llama", "clip_vision_model", _llava_projector),
    "mistral3": ("mistral", "pixtral", _mistral_projector),
}
