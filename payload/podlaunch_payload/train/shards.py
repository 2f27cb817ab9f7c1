"""Joins the shards of an XLA FSDP checkpoint into an ordinary model, a block at a time and without torch.

Flat or along dimension 0, a tensor's bytes are its shards' in rank order, less the padding at the end.
"""

import itertools
import json
import math
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.helper.files import read_range

FORMAT = "1"
_NAME = re.compile(r"rank(\d+)-of-(\d+)-model\.safetensors")
_FILE_BYTES = 5_000_000_000


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str  # as safetensors spells it
    shape: list[int]

    @property
    def size(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) // 8 if bits else 1)


def file_name(rank: int, ranks: int) -> str:
    return f"rank{rank}-of-{ranks}-model.safetensors"


def is_shard(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def metadata(shapes: dict[str, list[int]]) -> dict[str, str]:
    return {"format": "pt", "podlaunch_format": FORMAT, "whole_shapes": json.dumps(shapes)}


def consolidate(checkpoint: Path, target: Path) -> None:
    """`target` has the config already, which tells a model from an adapter."""
    ranks = max(int(found[2]) for path in checkpoint.iterdir() if (found := _NAME.fullmatch(path.name)))
    paths = [checkpoint / file_name(rank, ranks) for rank in range(ranks)]
    headers = [_read_header(path) for path in paths]
    first = headers[0][0]
    if first["__metadata__"].get("podlaunch_format") != FORMAT:
        raise InputError(f"{paths[0]} is in a format that this podlaunch does not read. Upgrade it.")
    shapes = json.loads(first["__metadata__"]["whole_shapes"])
    described = [TensorInfo(name, first[name]["dtype"], shape) for name, shape in shapes.items()]

    def blocks(tensor: TensorInfo) -> Iterator[bytes]:
        left = tensor.size
        for path, (header, data_start) in zip(paths, headers, strict=True):
            if tensor.name not in header:
                raise InputError(f"{path} lacks {tensor.name}. Choose another checkpoint.")
            start, end = (data_start + offset for offset in header[tensor.name]["data_offsets"])
            yield from read_range(path, start, min(end, start + left))
            left -= min(left, end - start)

    write_model(target, described, map(blocks, described), is_adapter=(target / "adapter_config.json").exists())


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            return json.loads(file.read(min(length, path.stat().st_size))), 8 + length
    except (FileNotFoundError, ValueError, struct.error):
        raise InputError(f"{path} is missing or damaged. Choose another checkpoint.") from None


def write_model(
    folder: Path, tensors: list[TensorInfo], contents: Iterator[Iterable[bytes | memoryview]], is_adapter: bool
) -> None:
    """`contents` gives each tensor's bytes in turn, and is asked only when they can be written."""
    groups = [tensors] if is_adapter else _grouped(tensors)
    names = [f"model-{number:05}-of-{len(groups):05}.safetensors" for number in range(1, len(groups) + 1)]
    if len(groups) == 1:
        names = ["adapter_model.safetensors" if is_adapter else "model.safetensors"]
    for name, group in zip(names, groups, strict=True):
        _write_file(folder / name, group, contents)
    if len(groups) > 1:
        places = {tensor.name: name for name, group in zip(names, groups, strict=True) for tensor in group}
        index = {"metadata": {"total_size": sum(tensor.size for tensor in tensors)}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _grouped(tensors: list[TensorInfo]) -> list[list[TensorInfo]]:
    groups: list[list[TensorInfo]] = [[]]
    size = 0
    for tensor in tensors:
        if groups[-1] and size + tensor.size > _FILE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.size
    return groups


def _write_file(path: Path, tensors: list[TensorInfo], contents: Iterator[Iterable[bytes | memoryview]]) -> None:
    """By hand, since the safetensors library takes all of a file's tensors at once."""
    offsets = itertools.pairwise(itertools.accumulate((tensor.size for tensor in tensors), initial=0))
    header = {
        tensor.name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        for tensor, span in zip(tensors, offsets, strict=True)
    }
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    path.unlink(missing_ok=True)  # it may be linked into a checkpoint
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors:
            if sum(map(file.write, next(contents))) != tensor.size:
                raise InputError(f"the shards of {tensor.name} are cut short. Choose another checkpoint.")
