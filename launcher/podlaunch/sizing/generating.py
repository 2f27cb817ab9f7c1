"""Estimates the memory and the time of generating completions, as transformers' `generate` does it.

A device first passes all its prompts through the model at once, which is called the prefill. It then adds one token
to every sequence at a time, until the longest ends. The estimates take that one to reach the limit.
"""

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import activations, state_bytes
from podlaunch.sizing.workload import Rollouts, Workload

# For each sequence, sampling holds the logits, a 32-bit copy, the scores, their softmax and the noise of the draw.
_SAMPLING_COPIES = 4
# `top_p` also sorts the scores, with 64-bit indices, and sums their softmax.
_SORTING_COPIES = 4
# Each pair below is (best case, worst case). They are assumptions, and not measurements.
# The share of its memory's peak bandwidth that a device reaches.
BANDWIDTH_SHARE = (0.8, 0.5)
# The seconds that Python takes to start one layer's operations, however fast the device is.
_LAYER_SECONDS = (0.3e-3, 0.8e-3)
_ADAPTER_SLOWDOWN = 2.5  # of that time, since an adapter adds five operations to each linear layer


def _cached_values(work: Workload, rollouts: Rollouts) -> float:
    """Return the number of values in the cache of keys and values, when all sequences have their last token."""
    model = work.model
    # The prefill leaves a sliding layer with the whole prompt, and the next token cuts that down to the window.
    tokens = model.cached_tokens(work.length, at_least=work.longest_row)
    # Each token makes a longer copy of one layer's keys before it frees the old ones.
    return rollouts.sequences * model.cache_width * (tokens + work.length / 2)


def peak(work: Workload, sharding: Sharding) -> tuple[float, dict[str, float]]:
    """Return the most bytes that generating adds to a device, and their parts by name."""
    if not (rollouts := work.rollouts):
        return 0, {}
    # Under autocast, the keys take the precision of the weights from the position embedding.
    width, model = state_bytes.weight_width(work, sharding), work.model
    whole_cache = width * _cached_values(work, rollouts)
    prompts_cache = width * rollouts.sequences * model.cache_width * model.layers * work.longest_row
    prefill = activations.without_gradients(work, model, rollouts.sequences, work.longest_row)
    copies = _SAMPLING_COPIES + (_SORTING_COPIES if work.args.get("top_p") not in (None, 1) else 0)
    sampling = rollouts.sequences * model.vocabulary * (work.width + 4 * copies)
    parts = {"generation cache": whole_cache, "prefill": prefill, "sampling": sampling}
    return max(prompts_cache + prefill, whole_cache + sampling), parts


def gathered(work: Workload, sharding: Sharding) -> float:
    """Return the bytes of weights that a device holds beside its own slice, while it generates."""
    is_whole = work.cost.generation and work.cost.generation.gathers_weights and sharding.shards_weights
    return state_bytes.loaded_bytes(work, sharding) if is_whole else 0


def token_seconds(work: Workload, sharding: Sharding, rollouts: Rollouts) -> tuple[float, float]:
    """Return the seconds in which a device adds one token to each sequence, as (best, worst), without traffic."""
    model, width = work.model, state_bytes.weight_width(work, sharding)
    # Each sequence chooses its own experts, so a batch reads more of them than one token passes through.
    dense = model.text_parameters - model.expert_parameters
    weights = min(model.text_parameters, dense + rollouts.sequences * (model.active_parameters - dense))
    # A weight that is dequantized or cast is written and read once more.
    is_converted = work.recipe.method == "qlora" or width > work.width
    stored = state_bytes.loaded_bytes(work, sharding) / model.parameters
    # The cache is read and written to lengthen it, and read again by attention. On average it is half grown.
    cached = rollouts.sequences * model.cache_width * model.cached_tokens(work.usual_row + work.completion_length / 2)
    moved = weights * (stored + 2 * work.width * is_converted) + 3 * width * cached
    best, worst = (moved / work.specs.memory_rate / share for share in BANDWIDTH_SHARE)
    layers = model.layers * (_ADAPTER_SLOWDOWN if work.recipe.is_adapter else 1)
    # At best, Python starts the next operations while the device works on the last ones.
    return max(best, layers * _LAYER_SECONDS[0]), worst + layers * _LAYER_SECONDS[1]
