"""Estimates the bytes of one device's activations, from the tensors that autograd keeps for each operation.

A bare 4 is the size of a 32-bit value, and `work.width` is that of a value in the layers' own precision.
"""

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import state_bytes
from podlaunch.sizing.workload import Workload
from podlaunch_payload.train.recipe import Lora

# trl computes the loss in tiles of this many tokens and vocabulary entries.
_TILE_TOKENS, _TILE_VOCABULARY = 4096, 32768
# Without trl's GPU kernel, each operation on a tile makes a 32-bit copy of it.
_CPU_TILE_COPIES = 6


def kept(work: Workload, sharding: Sharding) -> float:
    """Return the bytes that the forward pass keeps for the backward pass."""
    model, tokens = work.model, work.sequences * work.length
    hidden_state = model.hidden * state_bytes.weight_width(work, sharding)
    # With checkpointing a layer keeps only its input. Three more hidden states are allowed for outside the layers.
    per_layer = hidden_state if sharding.checkpointing else _layer(work, sharding)
    return tokens * (model.layers * per_layer + 3 * hidden_state)


def in_one_layer(work: Workload, sharding: Sharding) -> float:
    """Return the further bytes that are needed while one layer's gradients are computed."""
    # The gradients of two inner tensors, of the layer's input and output, and of half of what attention keeps.
    gradients = work.width * (2 * work.model.inner_width + 2 * work.model.hidden) + _scores(work) / 2
    recomputed = _layer(work, sharding) if sharding.checkpointing else 0
    return work.sequences * work.length * (gradients + recomputed)


def logits(work: Workload) -> float:
    """Return the bytes that computing the loss takes."""
    model, tokens = work.model, work.sequences * work.length
    if not work.trainer.tiles_logits or not work.cost.has_tiled_loss:
        return tokens * model.vocabulary * (work.width + 8)  # the logits, and their softmax and its gradient in 32 bits
    tile = min(tokens, _TILE_TOKENS) * min(model.vocabulary, _TILE_VOCABULARY)
    copies = _CPU_TILE_COPIES if work.specs.accelerator == "cpu" else 0
    # The head's gradient is summed over the tiles in 32 bits.
    head_gradient = 0 if work.recipe.is_adapter else model.head_size * _fp32_and_cast(work)
    return tile * (work.width + 4 * copies) + head_gradient


def _fp32_and_cast(work: Workload) -> int:
    """Return the bytes of a value that is computed in 32 bits, and then cast if the layers use 16."""
    return 4 + work.width if work.width < 4 else 4


def _layer(work: Workload, sharding: Sharding) -> float:
    """Return the bytes that one layer keeps for one token."""
    model, width, is_frozen = work.model, work.width, work.recipe.is_adapter
    # A linear layer needs its input only for its own weights' gradient, but under ZeRO-3 it always keeps it. The
    # inputs are those of attention, of the feed-forward block, and of that block's down projection.
    keeps_inputs = not is_frozen or sharding.zero_stage == 3
    linear_inputs = 2 * model.hidden + model.inner_width if keeps_inputs else 0
    # A norm keeps its input in 32 bits, and if its scale is trained, the normalised values too.
    norms = model.norm_width * (4 if is_frozen else 4 + width)
    # The queries and the output, then the keys and values. With a mask, those are repeated for every query head.
    attention = 2 * model.query_width + 2 * (model.query_width if _is_masked(work) else model.key_width)
    # The last inner tensor is among the linear inputs. Each expert that a token passes keeps its input and output.
    inner = (model.inner_copies - 1) * model.inner_width + 2 * model.experts_per_token * model.hidden
    adapters = _adapters(work) if is_frozen else 0
    return norms + width * (attention + inner + linear_inputs) + _scores(work) + adapters


def _adapters(work: Workload) -> float:
    """Return the bytes that one layer's adapters keep for one token."""
    inputs, width = work.adapted.input_width, work.width
    if (work.recipe.lora or Lora()).dropout:
        # Dropout gives each adapter its own copy of the input, and a mask: a byte a value, or full width on a CPU.
        return inputs * (width + (width if work.specs.accelerator == "cpu" else 1))
    # In 16 bits each adapter casts its own copy. In 32 bits, adapters with the same input share it.
    return width * (inputs if width < 4 else min(inputs, 2 * work.model.hidden + work.model.inner_width))


def _is_masked(work: Workload) -> bool:
    """Return whether batches have padding or packed rows, so that attention gets an explicit mask."""
    return work.sequences > 1 or work.is_padded_fully or work.specs.accelerator == "gpu"


def _scores(work: Workload) -> float:
    """Return the bytes of attention scores, or of the mask under fused attention, for one token in one layer."""
    init_kwargs = work.args.get("model_init_kwargs")
    is_eager = isinstance(init_kwargs, dict) and init_kwargs.get("attn_implementation") == "eager"
    drops = work.model.drops_attention
    # torch's fused kernel has no attention sinks, which gpt_oss needs, and on a CPU it has no dropout.
    has_no_kernel = work.model.model_type == "gpt_oss" or (drops and work.specs.accelerator == "cpu")
    if is_eager or has_no_kernel or not work.trainer.fuses_attention:
        dropout = 2 * work.width if drops else 0  # its mask and its output
        return work.model.heads * work.length * (_fp32_and_cast(work) + dropout)
    return work.length * work.width if _is_masked(work) else 0
