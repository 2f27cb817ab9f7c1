"""Estimates the bytes of one device's activations, from the tensors that autograd keeps for each operation.

A bare 4 is the size of a 32-bit value, and `work.width` is that of a value in the layers' own precision.
"""

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import state_bytes
from podlaunch.sizing.model_shape import ModelShape
from podlaunch.sizing.workload import Workload
from podlaunch_payload.train.recipe import Lora

# trl computes the loss in tiles of this many tokens and vocabulary entries.
_TILE_TOKENS, _TILE_VOCABULARY = 4096, 32768
# Without trl's GPU kernels, each operation on a tile makes a 32-bit copy of it. These are the most that exist at once
# in a forward pass, and in the backward pass of a divergence from a teacher.
_CPU_FORWARD_COPIES, _CPU_DIVERGENCE_COPIES = 4.25, 12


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
    gradients = work.width * (2 * work.model.inner_width + 2 * work.model.hidden) + _kept_scores(work) / 2
    recomputed = _layer(work, sharding) if sharding.checkpointing else 0
    return work.sequences * work.length * (gradients + recomputed)


def without_gradients(work: Workload, model: ModelShape, sequences: int, length: int) -> float:
    """Return the bytes of a forward pass that keeps nothing, and so needs only what one layer has at a time."""
    # The embeddings, and the layer's input before and after attention and its norm.
    hidden_states = 4 * model.hidden
    # Two inner tensors and their product. An adapter adds its own output, and then the sum.
    inner = (4 if work.recipe.is_adapter and model is work.model else 3) * model.inner_width
    # The queries, the keys and values, those repeated for every query head, and the output.
    attention = work.width * (4 * model.query_width + 2 * model.key_width) + _scores(work, model, length)
    return sequences * length * (work.width * hidden_states + max(work.width * inner, attention))


def scoring(work: Workload, sequences: int) -> float:
    """Return the bytes of a forward pass without gradients that gives the log-probabilities of some sequences."""
    layer, tokens = without_gradients(work, work.model, sequences, work.length), sequences * work.length
    if not work.trainer.tiles_logits:
        return max(layer, tokens * work.model.vocabulary * (work.width + 4))
    copies = _CPU_FORWARD_COPIES if work.specs.accelerator == "cpu" else 0
    return max(layer, _tile(work, sequences) * (work.width + 4 * copies))


def logits(work: Workload) -> float:
    """Return the bytes that computing the loss takes."""
    model, tokens = work.model, work.sequences * work.length
    if not work.trainer.tiles_logits or not work.cost.has_tiled_loss:
        return tokens * model.vocabulary * (work.width + 8)  # the logits, and their softmax and its gradient in 32 bits
    is_on_cpu = work.specs.accelerator == "cpu"
    if work.teacher:  # each model has a 32-bit tile, and on a GPU the gradient is then cast
        value: float = 2 * 4 + (4 * _CPU_DIVERGENCE_COPIES if is_on_cpu else work.width)
    else:
        value = work.width + (4 * work.cost.cpu_tile_copies if is_on_cpu else 0)
    # The head's gradient is summed over the tiles in 32 bits.
    head_gradient = model.head_size * _fp32_and_cast(work) if work.trains_head else 0
    # To train single rows, peft puts them into a copy of the head at each step.
    head_copy = model.head_size * work.width if work.recipe.trains_token_rows else 0
    return _tile(work, work.sequences) * value + head_gradient + head_copy


def _tile(work: Workload, sequences: int) -> int:
    """Return the number of logits in a tile."""
    # trl's GPU kernel skips the prompts, and so does the comparison with a teacher on any device.
    skips_prompts = work.rollouts and (work.teacher or work.specs.accelerator != "cpu")
    tokens = sequences * (work.completion_length if skips_prompts else work.length)
    return min(tokens, _TILE_TOKENS) * min(work.model.vocabulary, _TILE_VOCABULARY)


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
    # DoRA keeps the outputs of the frozen weight and of the adapter, for the gradient of its magnitudes.
    adapters = _adapters(work) + 2 * width * work.adapted.dora_width if is_frozen else 0
    return norms + width * (attention + inner + linear_inputs) + _kept_scores(work) + adapters


def _adapters(work: Workload) -> float:
    """Return the bytes that one layer's adapters keep for one token."""
    inputs, width = work.adapted.input_width, work.width
    if (work.recipe.lora or Lora()).dropout and work.cost.has_dropout:
        # Dropout gives each adapter its own copy of the input, and a mask: a byte a value, or full width on a CPU.
        return inputs * (width + (width if work.specs.accelerator == "cpu" else 1))
    # In 16 bits each adapter casts its own copy. In 32 bits, adapters with the same input share it.
    return width * (inputs if width < 4 else min(inputs, 2 * work.model.hidden + work.model.inner_width))


def _is_masked(work: Workload) -> bool:
    """Return whether batches have padding or packed rows, so that attention gets an explicit mask."""
    return work.sequences > 1 or work.is_padded_fully or work.specs.accelerator == "gpu"


def _kept_scores(work: Workload) -> float:
    return _scores(work, work.model, work.length)


def _scores(work: Workload, model: ModelShape, length: int) -> float:
    """Return the bytes of attention scores, or of the mask under fused attention, for one token in one layer."""
    init_kwargs = work.args.get("model_init_kwargs")
    is_eager = isinstance(init_kwargs, dict) and init_kwargs.get("attn_implementation") == "eager"
    # Only GPT-2 keeps this probability in a dropout layer, where a trainer can turn it off. A teacher never drops.
    drops = model.drops_attention and model is work.model and (work.cost.has_dropout or model.model_type != "gpt2")
    # torch's fused kernel has no attention sinks, which gpt_oss needs, and on a CPU it has no dropout.
    has_no_kernel = model.model_type == "gpt_oss" or (drops and work.specs.accelerator == "cpu")
    if is_eager or has_no_kernel or not work.trainer.fuses_attention:
        dropout = 2 * work.width if drops else 0  # its mask and its output
        return model.heads * length * (_fp32_and_cast(work) + dropout)
    return length * work.width if _is_masked(work) else 0
