"""The weights of language models, as transformers builds them. A family is one entry in `FAMILIES`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from podlaunch.sizing.configs import Config
from podlaunch.sizing.model_shape import ModelShape, UncountableError, Weight

# Yields the weights of one part of a layer.
Block = Callable[[Config], Iterator[Weight]]
# In these families one layer of so many sees all tokens, unless the config lists the layers' types.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gpt_oss": 2, "olmo3": 4, "gemma3_text": 6}


def linear(name: str, inputs: int, outputs: int, has_bias: object = False) -> Weight:
    return Weight(name, (outputs, inputs), "linear", outputs if has_bias else 0)


def norm(name: str, width: int, has_bias: bool = False) -> Weight:
    return Weight(name, (width,), bias=width if has_bias else 0)


def within(prefix: str, weights: Iterator[Weight] | list[Weight], is_text: bool = True) -> list[Weight]:
    """Return the weights as they are named inside the module `prefix`."""
    return [Weight(f"{prefix}.{weight.module}", weight.shape, weight.kind, weight.bias, is_text) for weight in weights]


def _widths(config: Config) -> tuple[int, int, int]:
    """Return the widths of one attention head, of all query heads, and of all key heads."""
    heads = config("num_attention_heads")
    if config.get("kv_lora_rank"):
        head = config("qk_nope_head_dim") + config("qk_rope_head_dim")
    else:
        head = config("head_dim", config("hidden_size") // heads)
    return head, heads * head, config("num_key_value_heads", heads) * head


def _attention(biases: str = "", norms: str = "", output: str = "o_proj") -> Block:
    """Return an attention block with separate projections for queries, keys and values.

    `biases` says which projections have a bias: "all", "inputs", or the config's key that turns them on. `norms` says
    what the norms of queries and keys span, if there are any: one "head", or the whole "row".
    """

    def block(config: Config) -> Iterator[Weight]:
        hidden, (head, queries, keys) = config("hidden_size"), _widths(config)
        has_bias = biases in ("all", "inputs") or bool(biases and config.get(biases))
        for name, width in (("q", queries), ("k", keys), ("v", keys)):
            yield linear(f"self_attn.{name}_proj", hidden, width, has_bias)
        yield linear(f"self_attn.{output}", queries, hidden, has_bias and biases not in ("inputs", "qkv_bias"))
        if norms:
            for name, width in (("q", queries), ("k", keys)):
                yield norm(f"self_attn.{name}_norm", head if norms == "head" else width)

    return block


def _attention_with_sinks(config: Config) -> Iterator[Weight]:
    yield from _attention("attention_bias")(config)
    yield Weight("self_attn.sinks", (config("num_attention_heads"),))


def _fused_attention(inputs: str, output: str, biases: str = "") -> Block:
    """Return an attention block with one projection, named `inputs`, for queries, keys and values together."""

    def block(config: Config) -> Iterator[Weight]:
        hidden, (_, queries, keys) = config("hidden_size"), _widths(config)
        has_bias = biases == "all" or (biases and config.get(biases))
        yield linear(inputs, hidden, queries + 2 * keys, has_bias)
        yield linear(output, queries, hidden, has_bias)

    return block


def _latent_attention(config: Config) -> Iterator[Weight]:
    """Yield DeepSeek's attention, whose keys and values, and optionally queries, pass through a low rank."""
    hidden, heads, has_bias = config("hidden_size"), config("num_attention_heads"), config.get("attention_bias")
    queries, latent, values = _widths(config)[1], config("kv_lora_rank"), heads * config("v_head_dim")
    if rank := config("q_lora_rank", 0, minimum=0):
        yield linear("self_attn.q_a_proj", hidden, rank, has_bias)
        yield norm("self_attn.q_a_layernorm", rank)
    yield linear("self_attn.q_b_proj" if rank else "self_attn.q_proj", rank or hidden, queries)
    yield linear("self_attn.kv_a_proj_with_mqa", hidden, latent + config("qk_rope_head_dim"), has_bias)
    yield norm("self_attn.kv_a_layernorm", latent)
    yield linear("self_attn.kv_b_proj", latent, heads * config("qk_nope_head_dim") + values)
    yield linear("self_attn.o_proj", values, hidden, has_bias)


def gated(prefix: str, hidden: int, inner: int, has_bias: object = False) -> Iterator[Weight]:
    """Yield a gated feed-forward block, as Llama has."""
    yield linear(f"{prefix}.gate_proj", hidden, inner, has_bias)
    yield linear(f"{prefix}.up_proj", hidden, inner, has_bias)
    yield linear(f"{prefix}.down_proj", inner, hidden, has_bias)


def _gated(config: Config) -> Iterator[Weight]:
    has_bias = config.model_type in ("llama", "granite", "smollm3") and config.get("mlp_bias")
    return gated("mlp", config("hidden_size"), config("intermediate_size"), has_bias)


def _fused_gated(config: Config) -> Iterator[Weight]:
    yield linear("mlp.gate_up_proj", config("hidden_size"), 2 * config("intermediate_size"))
    yield linear("mlp.down_proj", config("intermediate_size"), config("hidden_size"))


def _ungated(up: str, down: str) -> Block:
    def block(config: Config) -> Iterator[Weight]:
        hidden = config("hidden_size")
        inner = config("n_inner", 4 * hidden) if config.model_type == "gpt2" else config("intermediate_size")
        yield linear(f"mlp.{up}", hidden, inner, True)
        yield linear(f"mlp.{down}", inner, hidden, True)

    return block


def _experts(width_key: str, has_bias: bool = False) -> Block:
    def block(config: Config) -> Iterator[Weight]:
        hidden, count, inner = config("hidden_size"), config("num_experts"), config(width_key)
        biased = count if has_bias else 0
        yield Weight("mlp.gate", (count, hidden), "router", biased)
        yield Weight("mlp.experts.gate_up_proj", (count, 2 * inner, hidden), "experts", biased * 2 * inner)
        yield Weight("mlp.experts.down_proj", (count, hidden, inner), "experts", biased * hidden)
        if config.model_type == "qwen2_moe":
            yield from gated("mlp.shared_expert", hidden, config("shared_expert_intermediate_size"))
            yield linear("mlp.shared_expert_gate", hidden, 1)
        if config.model_type == "deepseek_v3":
            yield from gated("mlp.shared_experts", hidden, inner * config("n_shared_experts", minimum=0))

    return block


def _is_dense(config: Config, layer: int) -> bool:
    """Return whether this layer of a mixture-of-experts model has an ordinary feed-forward block."""
    if config.model_type == "deepseek_v3":
        return layer < config("first_k_dense_replace", minimum=0)
    if config.model_type in ("qwen2_moe", "qwen3_moe"):
        listed = config.get("mlp_only_layers")
        return (isinstance(listed, list) and layer in listed) or (layer + 1) % config("decoder_sparse_step") != 0
    return False


def _sliding_layers(config: Config) -> int:
    """Return how many layers attend only to a window. A config that does not give the window's size has none."""
    if not config.get("sliding_window"):
        return 0
    if isinstance(types := config.get("layer_types"), list):
        return types.count("sliding_attention")
    layers = config("num_hidden_layers")
    if period := _FULL_ATTENTION_EVERY.get(config.model_type):
        return layers - layers // config("sliding_window_pattern", period)
    return layers if config.model_type in ("mistral", "mixtral", "phi3") else 0


@dataclass(frozen=True)
class Family:
    """The parts that the layers of one `model_type` are made of."""

    attention: Block
    feed_forward: Block = _gated
    norms: int = 2  # in each layer
    has_norm_biases: bool = False
    inner_copies: int = 4  # see ModelShape; a gated block keeps the gate, its activation, `up` and their product
    layers_name: str = "model.layers"
    embedding_name: str = "model.embed_tokens"


_LLAMA, _QK_NORMED = _attention("attention_bias"), _attention("attention_bias", "head")
_OLMO = _attention("attention_bias", "row")
FAMILIES = {
    **dict.fromkeys(("llama", "granite", "smollm3", "gemma"), Family(_LLAMA)),
    **dict.fromkeys(("olmo2", "olmo3"), Family(_OLMO)),
    "mistral": Family(_attention()),
    "qwen2": Family(_attention("inputs")),
    "qwen3": Family(_QK_NORMED),
    "gemma2": Family(_LLAMA, norms=4),
    "gemma3_text": Family(_QK_NORMED, norms=4),
    "phi3": Family(_fused_attention("self_attn.qkv_proj", "self_attn.o_proj"), _fused_gated),
    "mixtral": Family(_attention(), _experts("intermediate_size")),
    "olmoe": Family(_OLMO, _experts("intermediate_size")),
    "qwen2_moe": Family(_attention("qkv_bias"), _experts("moe_intermediate_size")),
    "qwen3_moe": Family(_QK_NORMED, _experts("moe_intermediate_size")),
    "gpt_oss": Family(_attention_with_sinks, _experts("intermediate_size", has_bias=True), inner_copies=7),
    "deepseek_v3": Family(_latent_attention, _experts("moe_intermediate_size")),
    # In phi and gpt2, GELU is computed in several operations, each of which keeps its input.
    "phi": Family(
        _attention("all", output="dense"), _ungated("fc1", "fc2"), norms=1, has_norm_biases=True, inner_copies=5
    ),
    "gpt2": Family(
        _fused_attention("attn.c_attn", "attn.c_proj", "all"),
        _ungated("c_fc", "c_proj"),
        has_norm_biases=True,
        inner_copies=5,
        layers_name="transformer.h",
        embedding_name="transformer.wte",
    ),
    "gpt_neox": Family(
        _fused_attention("attention.query_key_value", "attention.dense", "attention_bias"),
        _ungated("dense_h_to_4h", "dense_4h_to_h"),
        has_norm_biases=True,
        inner_copies=2,
        layers_name="gpt_neox.layers",
        embedding_name="gpt_neox.embed_in",
    ),
}


def decoder(config: Config, is_tied: bool | None = None) -> ModelShape:
    """Return a language model's shape. `is_tied` overrides the config, for the decoder of a multimodal model."""
    if (family := FAMILIES.get(config.model_type)) is None:
        raise UncountableError(f"podlaunch cannot count a language model of the type {config.model_type}")
    for key in ("add_cross_attention", "qk_layernorm"):
        if config.get(key):
            raise UncountableError(f"podlaunch cannot count a {config.model_type} with {key}")
    hidden, vocabulary, layers = config("hidden_size"), config("vocab_size"), config("num_hidden_layers")
    weights = [Weight(family.embedding_name, (vocabulary, hidden), "embedding")]
    if config.model_type == "gpt2":
        weights.append(Weight("transformer.wpe", (config("n_positions"), hidden), "embedding"))
    norms = [norm(f"norm_{index}", hidden, family.has_norm_biases) for index in range(family.norms)]
    attention, usual = list(family.attention(config)), list(family.feed_forward(config))
    for layer in range(layers):
        feed_forward = list(_gated(config)) if _is_dense(config, layer) else usual
        weights += within(f"{family.layers_name}.{layer}", attention + feed_forward + norms)
    weights.append(norm("norm", hidden, family.has_norm_biases))
    if not (config.get("tie_word_embeddings") if is_tied is None else is_tied):
        weights.append(Weight("lm_head", (vocabulary, hidden), "head"))
    if config.model_type == "phi":
        weights.append(Weight("lm_head", (vocabulary,)))  # the head's bias
    routed = config("num_experts_per_tok") if any(weight.kind == "experts" for weight in usual) else 0
    # The down projections, which map back to the hidden size, give the feed-forward blocks' inner widths.
    downs = [weight for weight in usual if weight.kind != "router" and weight.shape[-2] == hidden]
    downs = [weight for weight in downs if not weight.module.endswith(("gate_proj", "up_proj"))]
    _, queries, keys = _widths(config)
    has_qk_norms = any("q_norm" in weight.module for weight in attention)
    latent, sliding = config("kv_lora_rank", 0, minimum=0), _sliding_layers(config)
    return ModelShape(
        *(config.model_type, weights, layers, hidden, vocabulary, config("num_attention_heads"), queries, keys),
        inner_width=sum(weight.shape[-1] * (routed if weight.kind == "experts" else 1) for weight in downs),
        inner_copies=family.inner_copies,
        norm_width=family.norms * hidden + (queries + keys if has_qk_norms else 0),
        experts_per_token=routed,
        drops_attention=bool(config.get("attn_pdrop") or config.get("attention_dropout")),
        cache_width=latent + config("qk_rope_head_dim") if latent else 2 * keys,
        sliding_layers=sliding,
        window=config("sliding_window") if sliding else 0,
    )
