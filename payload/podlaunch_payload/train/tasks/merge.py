"""Merges a LoRA adapter into its base model, a shard at a time, so that a host with little memory can do it."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG, copy_companions, copy_configs
from podlaunch_payload.train.tasks import reloading

_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication", "target_parameters")


def merge(adapter: Path, base: Path, target: Path, trust_remote_code: bool) -> None:
    """Write the base model with the adapter merged into it to `target`.

    Plain LoRA is merged one shard at a time. Any other adapter needs peft, which loads the whole model.
    """
    target.mkdir(parents=True)
    settings = json.loads((adapter / ADAPTER_CONFIG).read_text())
    shards = sorted(base.glob("model*.safetensors"))
    if (pairs := _plain_pairs(adapter, settings, shards)) is not None:
        _merge_shards(pairs, settings, shards, target)
        copy_configs(base, target)
        for path in base.glob("*.py"):
            shutil.copyfile(path, target / path.name)
    else:
        model = reloading.load(adapter, str(base), on_gpu=False, dtype="auto", trust_remote_code=trust_remote_code)
        model.merge_and_unload().save_pretrained(target)
    copy_companions(adapter, target)


def _plain_pairs(adapter: Path, settings: dict[str, Any], shards: list[Path]) -> dict[str, Any] | None:
    """Return the two LoRA matrices of each weight, by the weight's name.

    Return None unless the adapter is plain LoRA and uses the names that the base model's shards use.
    """
    file = adapter / "adapter_model.safetensors"
    if settings["peft_type"] != "LORA" or any(map(settings.get, _VARIANTS)) or not file.exists():
        return None
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian"):
        return None  # PiSSA and its like are relative to a base that peft changes as it loads
    tensors = safetensors.torch.load_file(file)
    stems = [name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)]
    pairs = {f"{stem.removeprefix(_PREFIX)}.weight": (tensors[stem + _DOWN], tensors[stem + _UP]) for stem in stems}
    stored: set[str] = set()
    for shard in shards:
        with safetensors.safe_open(shard, "pt") as opened:
            stored.update(opened.keys())
    return pairs if 2 * len(pairs) == len(tensors) and pairs.keys() <= stored else None


def _merge_shards(pairs: dict[str, Any], settings: dict[str, Any], shards: list[Path], target: Path) -> None:
    scale = settings["lora_alpha"] / (math.sqrt(settings["r"]) if settings.get("use_rslora") else settings["r"])
    for shard in shards:
        print(f"merging {shard.name}", flush=True)
        tensors = safetensors.torch.load_file(shard)
        for name in tensors.keys() & pairs.keys():
            down, up = pairs[name]
            change = up.float() @ down.float() * scale
            change = change.T if settings.get("fan_in_fan_out") else change
            tensors[name] = (tensors[name].to(torch.float32) + change).to(tensors[name].dtype).contiguous()
        safetensors.torch.save_file(tensors, target / shard.name, metadata={"format": "pt"})
