"""Merges an adapter into its base, a shard at a time, on a host without torch."""

from pathlib import Path

import safetensors
import safetensors.numpy

from podlaunch_payload.train.keras.weights import Weights
from podlaunch_payload.train.modelfolder import copy_companions, copy_configs


def merge(adapter: Path, base: Path, target: Path, _trust_remote_code: bool) -> None:
    target.mkdir(parents=True)
    with Weights(base, adapter) as weights:
        for shard in sorted(base.glob("model*.safetensors")):
            print(f"merging {shard.name}", flush=True)
            stored = safetensors.numpy.load_file(shard)
            tensors = {name: weights.adapted(name, tensor) for name, tensor in stored.items()}
            safetensors.numpy.save_file(tensors, target / shard.name, metadata={"format": "pt"})
    copy_configs(base, target)
    copy_companions(adapter, target)
