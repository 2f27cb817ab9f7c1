"""Bytes that one device's batch takes on its way through the model, by what autograd keeps of each operation."""

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import state_bytes
from podlaunch.sizing.workload import Workload
from podlaunch_payload.train.recipe import Lora

# trl computes the loss in tiles of this many tokens and words.
_TILE_TOKENS, _TILE_WORDS = 4096, 32768
# Without its GPU kernel, the steps within a tile each make a copy of it.
_CPU_TILE_COPIES = 6


def kept(work: Workload, sharding: Sharding) -> float:
    """What the forward pass leaves for the backward one."""
    model, tokens = work.model, work.sequences * work.length
    stream = model.hidden * state_bytes.weight_width(work, sharding)
    return tokens * (model.layers * (stream if sharding.checkpointing else _layer(work, sharding)) + 3 * stream)


def in_one_layer(work: Workload, sharding: Sharding) -> float:
    """Beyond that, while a layer's gradients are computed."""
    gradients = work.width * (2 * work.model.inner_width + 2 * work.model.hidden) + _scores(work) / 2
    return work.sequences * work.length * (gradients + _layer(work, sharding) * sharding.checkpointing)


def logits(work: Workload) -> float:
    model, tokens = work.model, work.sequences * work.length
    if not work.trainer.tiles_logits or not work.cost.has_tiled_loss:
        return tokens * model.vocabulary * (work.width + 8)  # also their softmax and its gradient, in 32 bits
    tile = min(tokens, _TILE_TOKENS) * min(model.vocabulary, _TILE_WORDS)
    head_gradient = 0 if work.recipe.is_adapter else model.head_size * (4 + work.width * (work.width < 4))
    return tile * (work.width + 4 * _CPU_TILE_COPIES * (work.machines.kind == "cpu")) + head_gradient


def _layer(work: Workload, sharding: Sharding) -> float:
    """For one token."""
    model, width, is_frozen = work.model, work.width, work.recipe.is_adapter
    # A linear layer keeps its input only for the sake of its own weights. That of ZeRO-3 always does.
    linear_inputs = (2 * model.hidden + model.inner_width) * (not is_frozen or sharding.zero_stage == 3)
    norms = model.norm_width * (4 + width * (not is_frozen))
    attention = 2 * model.query_width + 2 * (model.query_width if _is_masked(work) else model.key_width)
    inner = (model.inner_copies - 1) * model.inner_width + 2 * model.experts_per_token * model.hidden
    return norms + width * (attention + inner + linear_inputs) + _scores(work) + _adapters(work) * is_frozen


def _adapters(work: Workload) -> float:
    """Dropout gives each its own copy of the input, and a mask, which a processor keeps in full width."""
    inputs, width = work.adapted.input_width, work.width
    if (work.recipe.lora or Lora()).dropout:
        return inputs * (width + (width if work.machines.kind == "cpu" else 1))
    return width * (inputs if width < 4 else min(inputs, 2 * work.model.hidden + work.model.inner_width))


def _is_masked(work: Workload) -> bool:
    return work.sequences > 1 or work.is_padded_fully or work.machines.kind == "gpu"


def _scores(work: Workload) -> float:
    """Fused attention keeps only its mask. Where there is none, every head's scores are kept."""
    loading = work.args.get("model_init_kwargs")
    is_asked = isinstance(loading, dict) and loading.get("attn_implementation") == "eager"
    drops = work.model.drops_attention
    is_unfused = not work.trainer.fuses_attention or is_asked or work.model.model_type == "gpt_oss"
    if is_unfused or (drops and work.machines.kind == "cpu"):
        return work.model.heads * work.length * (4 + work.width * ((work.width < 4) + 2 * drops))
    return work.length * work.width * _is_masked(work)
