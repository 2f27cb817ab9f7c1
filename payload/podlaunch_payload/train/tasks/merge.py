"""Merges a LoRA adapter into its base model, a shard at a time, so that a host with little memory can do it."""

import collections
import json
import math
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from podlaunch_payload.train import vocabulary
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, copy_companions, copy_configs
from podlaunch_payload.train.tasks import reloading

_PREFIX = "base_model.model."
# The endings of the names in an adapter's file. Any other tensor replaces the base model's tensor of the same name.
_DOWN, _UP, _MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_WHOLE = ""
_VARIANTS = ("rank_pattern", "alpha_pattern", "lora_bias", "layer_replication", "target_parameters")

# The adapter's tensors for one of the base model's, by the endings of their names.
Change = dict[str, torch.Tensor]


def merge(adapter: Path, base: Path, target: Path, trust_remote_code: bool) -> None:
    """Write the base model with the adapter merged into it to `target`.

    The adapters that podlaunch trains are merged one shard at a time. Other kinds need peft, which loads the whole
    model.
    """
    target.mkdir(parents=True)
    settings = json.loads((adapter / ADAPTER_CONFIG).read_text())
    shards = vocabulary.shards_of(base)
    shapes = vocabulary.stored_shapes(shards)
    if (changes := _changes(adapter, settings, shapes)) is None:
        model = reloading.load(adapter, str(base), on_gpu=False, dtype="auto", trust_remote_code=trust_remote_code)
        model.merge_and_unload().save_pretrained(target)
    else:
        copy_configs(base, target)
        for path in base.glob("*.py"):
            shutil.copyfile(path, target / path.name)
        lengths: dict[str, int] = {}
        if any(change.keys() & {_WHOLE, _TOKEN_ROWS} for change in changes.values()):
            old_rows = vocabulary.size_of(base, trust_remote_code)
            tables = vocabulary.token_tables(shapes, old_rows)
            config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
            is_tied = getattr(config, "tie_word_embeddings", False)
            if is_tied and isinstance(settings.get("trainable_token_indices"), list):
                changes |= _of_stored_head(changes, {name: shapes[name] for name in tables})
            if (rows := reloading.rows_needed(adapter, tables)) > old_rows:
                lengths = dict.fromkeys(tables, rows)
                vocabulary.write_config(base, target, rows, trust_remote_code)
        for shard in shards:
            _merge_shard(shard, changes, lengths, settings, target)
    copy_companions(adapter, target)


def _changes(adapter: Path, settings: dict[str, Any], shapes: dict[str, list[int]]) -> dict[str, Change] | None:
    """Return the change to each of the base model's tensors, by the tensor's name.

    Return None for another kind of adapter, or if the base model's shards use other names than the adapter.
    """
    file = adapter / ADAPTER_WEIGHTS
    if settings["peft_type"] != "LORA" or any(map(settings.get, _VARIANTS)) or not file.exists():
        return None
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian"):
        return None  # PiSSA and its like are relative to a base that peft changes as it loads
    changes: dict[str, Change] = collections.defaultdict(dict)
    for name, tensor in safetensors.torch.load_file(file).items():
        ending = next(filter(name.endswith, (_DOWN, _UP, _MAGNITUDE, _TOKEN_ROWS, _WHOLE)), _WHOLE)
        stem = name.removeprefix(_PREFIX).removesuffix(ending)
        changes[f"{stem}.weight" if ending else stem][ending] = tensor
    # A head that is tied to the embedding is not in the shards, and follows the embedding.
    for tied in settings.get("modules_to_tie") or ():
        if f"{tied}.weight" not in shapes:
            changes.pop(f"{tied}.weight", None)
    return changes if changes.keys() <= shapes.keys() else None


def _of_stored_head(changes: dict[str, Change], tables: dict[str, list[int]]) -> dict[str, Change]:
    """Return the embedding's trained rows as a change to a tied head, if the shards hold that too.

    The adapter has those rows once. transformers unties a stored head that differs from the embedding.
    """
    return {
        head: changes[embedding]
        for embedding in tables
        if _TOKEN_ROWS in changes.get(embedding, {})
        for head in tables
        if head not in changes and tables[head] == tables[embedding]
    }


def _merge_shard(
    shard: Path, changes: dict[str, Change], lengths: dict[str, int], settings: dict[str, Any], target: Path
) -> None:
    """Write one merged shard. `lengths` has the new number of rows of each tensor that new tokens lengthen."""
    print(f"merging {shard.name}", flush=True)
    tensors = safetensors.torch.load_file(shard)
    for name in tensors.keys() & lengths.keys():
        tensors[name] = vocabulary.lengthened(tensors[name], lengths[name])
    for name in tensors.keys() & changes.keys():
        tensors[name] = _changed(name, tensors[name], changes[name], settings).to(tensors[name].dtype).contiguous()
    safetensors.torch.save_file(tensors, target / shard.name, metadata={"format": "pt"})


def _changed(name: str, weight: torch.Tensor, change: Change, settings: dict[str, Any]) -> torch.Tensor:
    if _WHOLE in change:
        return change[_WHOLE]
    if _TOKEN_ROWS in change:  # despite their name, these are the rows themselves
        ids = settings["trainable_token_indices"]
        if isinstance(ids, dict):
            ids = next(ids[module] for module in ids if f".{name}".endswith(f".{module}.weight"))
        return weight.index_copy(0, torch.tensor(ids), change[_TOKEN_ROWS].to(weight.dtype))
    scale = settings["lora_alpha"] / (math.sqrt(settings["r"]) if settings.get("use_rslora") else settings["r"])
    is_transposed = settings.get("fan_in_fan_out")
    # In 64 bits, the order of a processor's sums almost never shows in the rounded result, so hosts merge alike.
    merged: torch.Tensor = (weight.T if is_transposed else weight).double()
    merged = merged + change[_UP].double() @ change[_DOWN].double() * scale
    if _MAGNITUDE in change:  # DoRA learns the length of each output's row apart from its direction
        merged = merged * (change[_MAGNITUDE].double() / merged.norm(dim=1))[:, None]
    return merged.T if is_transposed else merged
