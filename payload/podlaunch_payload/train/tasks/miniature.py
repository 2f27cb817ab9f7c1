"""The task that makes a model of the same architecture with a few small layers and random weights."""

import copy
from pathlib import Path
from typing import Any

from podlaunch_payload.helper import files, locks
from podlaunch_payload.train.tasks import messages

MARK = "podlaunch_miniature"  # an attribute of a config that has been shrunk already
_LAYERS, _HEADS, _HIDDEN, _EXPERTS = 2, 2, 64, 4
_LIMITS = {
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim", "d_ff", "hidden_dim"), 128),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "kv_lora_rank", "q_lora_rank"), 64),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), _EXPERTS),
    **dict.fromkeys(("num_experts_per_tok", "num_decoder_layers", "decoder_layers", "depth"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "decoder_sparse_step"), 1),
}


def shrunk(config: Any) -> Any:
    """Return a copy of a config with fewer and narrower layers.

    The vocabulary stays, and so does the width of a head, on which rotary settings depend.
    """
    if getattr(config, MARK, False):
        return config
    small = copy.deepcopy(config)
    for name in getattr(small, "sub_configs", {}):
        if hasattr(part := getattr(small, name, None), "to_dict"):
            setattr(small, name, shrunk(part))
    _reduce_layers(small)
    _reduce_width(small)
    for name, limit in _LIMITS.items():
        if isinstance(value := getattr(small, name, None), int) and value > limit:
            setattr(small, name, limit)
    vars(small).pop("quantization_config", None)
    setattr(small, MARK, True)
    return small


def _reduce_layers(config: Any) -> None:
    """Reduce the number of layers in a config, keeping one layer of each type."""
    layers = getattr(config, "num_hidden_layers", None)
    if not isinstance(layers, int) or layers <= _LAYERS:
        return
    kinds = getattr(config, "layer_types", None) or []
    kept = sorted({kinds.index(kind) for kind in kinds} | {0})
    kept = kept if len(kept) >= _LAYERS else list(range(_LAYERS))
    for name, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == layers and "layer" in name:
            setattr(config, name, [value[index] for index in kept])
    config.num_hidden_layers = len(kept)


def _reduce_width(config: Any) -> None:
    hidden, heads = (getattr(config, name, None) for name in ("hidden_size", "num_attention_heads"))
    if not isinstance(hidden, int) or not isinstance(heads, int) or hidden <= _HIDDEN or heads <= _HEADS:
        return
    config.hidden_size = _HIDDEN if vars(config).get("head_dim") else _HEADS * (hidden // heads)
    config.num_attention_heads = _HEADS
    if key_value_heads := vars(config).get("num_key_value_heads"):
        config.num_key_value_heads = 1 if key_value_heads < heads else _HEADS


def make(request: messages.MiniatureRequest) -> messages.MiniatureReply:
    """Write the miniature model, with the tokenizer of the full one, to the request's target."""
    import transformers

    from podlaunch_payload.train.tasks import fetch, frameworks

    transformers.logging.disable_progress_bar()
    source, target, trusts_code = Path(request["source"]), Path(request["target"]), request["trust_remote_code"]
    config = shrunk(_config_of(source, request["changes"], trusts_code))
    draft = files.temporary_beside(target)
    if frameworks.is_keras():
        parameters = frameworks.import_module("miniature").write_random(config, draft)
    else:
        parameters = _write_random(config, trusts_code, request.get("seed", 0), draft)
    for path in source.rglob("*"):
        relative = path.relative_to(source)
        describes_full_model = relative.name == "config.json" or relative.name.endswith(".index.json")
        is_companion = path.is_file() and fetch.needed([relative.as_posix()]) and path.name.endswith(fetch.COMPANIONS)
        if is_companion and not describes_full_model:
            files.write_atomically(draft / relative, path.read_bytes(), durable=False)
    with locks.holding(target.with_suffix(".lock")):
        files.remove(target)
        draft.rename(target)
    return {"parameters": parameters}


def _config_of(source: Path, changes: dict[str, Any], trusts_code: bool) -> Any:
    import transformers

    if not changes:  # as for every script, whose environment need not have the packages that a recipe imports
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=trusts_code)
    from podlaunch_payload.train import architecture
    from podlaunch_payload.train.recipe import Data, Recipe

    data, args = Data(path="", eval=None), {"trust_remote_code": trusts_code}
    return architecture.config_of(Recipe(model=str(source), data=data, config=changes, args=args))


def _write_random(config: Any, trusts_code: bool, seed: int, folder: Path) -> int:
    """Save a model with random weights to `folder`, and return its number of parameters."""
    import transformers

    transformers.set_seed(seed)
    model_class = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if model_class and not (trusts_code and getattr(config, "auto_map", None)):
        model = model_class._from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trusts_code)
    model.save_pretrained(folder)
    return int(model.num_parameters())


if __name__ == "__main__":
    print("\n" + messages.MINIATURE.serve(make))
