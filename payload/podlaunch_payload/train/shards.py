"""Joins the shards of an XLA FSDP checkpoint into an ordinary model, a block at a time and without torch.

A tensor is sharded either flattened or along dimension 0. In both cases its bytes are the bytes of its shards in rank
order, without the padding at the end.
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

from podlaunch_payload.agent import modelcheck
from podlaunch_payload.errors import InputError
from podlaunch_payload.helper.files import read_range
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG

FORMAT = "1"
_NAME = re.compile(r"rank(\d+)-of-(\d+)-model\.safetensors")
_MAX_FILE_BYTES = 5_000_000_000


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str  # as safetensors spells it
    shape: list[int]

    @property
    def size(self) -> int:
        """Its size in bytes. The only dtype without a number of bits in its name is BOOL, which takes one byte."""
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) // 8 if bits else 1)


def file_name(rank: int, ranks: int) -> str:
    return f"rank{rank}-of-{ranks}-model.safetensors"


def is_shard(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def metadata(shapes: dict[str, list[int]]) -> dict[str, str]:
    """Return the metadata of a shard file. `shapes` are those of the whole tensors."""
    return {"format": "pt", "podlaunch_format": FORMAT, "whole_shapes": json.dumps(shapes)}


def consolidate(checkpoint: Path, target: Path) -> None:
    """Write a checkpoint's whole weights into `target`, which must already hold the model's or adapter's config."""
    ranks = max(int(match[2]) for path in checkpoint.iterdir() if (match := _NAME.fullmatch(path.name)))
    paths = [checkpoint / file_name(rank, ranks) for rank in range(ranks)]
    headers = [_read_header(path) for path in paths]
    first = headers[0][0]
    if first["__metadata__"].get("podlaunch_format") != FORMAT:
        raise InputError(f"{paths[0]} is in a format that this podlaunch does not read. Upgrade it.")
    shapes = json.loads(first["__metadata__"]["whole_shapes"])
    tensors = [TensorInfo(name, first[name]["dtype"], shape) for name, shape in shapes.items()]

    def blocks(tensor: TensorInfo) -> Iterator[bytes]:
        remaining = tensor.size
        for path, (header, data_start) in zip(paths, headers, strict=True):
            if tensor.name not in header:
                raise InputError(f"{path} lacks {tensor.name}. Choose another checkpoint.")
            start, end = (data_start + offset for offset in header[tensor.name]["data_offsets"])
            yield from read_range(path, start, min(end, start + remaining))
            remaining -= min(remaining, end - start)

    write_model(target, tensors, map(blocks, tensors), is_adapter=(target / ADAPTER_CONFIG).exists())


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    try:
        return modelcheck.read_header(path)
    except (FileNotFoundError, ValueError):
        raise InputError(f"{path} is missing or damaged. Choose another checkpoint.") from None


def write_model(
    folder: Path, tensors: list[TensorInfo], contents: Iterator[Iterable[bytes | memoryview]], is_adapter: bool
) -> None:
    """Write tensors as safetensors files, named as transformers and peft expect.

    `contents` yields each tensor's bytes in turn. It is read only as fast as the files are written.
    """
    groups = [tensors] if is_adapter else _grouped(tensors)
    names = [f"model-{number:05}-of-{len(groups):05}.safetensors" for number in range(1, len(groups) + 1)]
    if len(groups) == 1:
        names = ["adapter_model.safetensors" if is_adapter else "model.safetensors"]
    for name, group in zip(names, groups, strict=True):
        _write_file(folder / name, group, contents)
    if len(groups) > 1:
        weight_map = {tensor.name: name for name, group in zip(names, groups, strict=True) for tensor in group}
        index = {"metadata": {"total_size": sum(tensor.size for tensor in tensors)}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _grouped(tensors: list[TensorInfo]) -> list[list[TensorInfo]]:
    """Split the tensors into one group for each file."""
    groups: list[list[TensorInfo]] = [[]]
    size = 0
    for tensor in tensors:
        if groups[-1] and size + tensor.size > _MAX_FILE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.size
    return groups


def _write_file(path: Path, tensors: list[TensorInfo], contents: Iterator[Iterable[bytes | memoryview]]) -> None:
    """Write one safetensors file. The safetensors library is not used, since it needs all tensors in memory at once."""
    offsets = itertools.pairwise(itertools.accumulate((tensor.size for tensor in tensors), initial=0))
    header = {
        tensor.name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        for tensor, span in zip(tensors, offsets, strict=True)
    }
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors to 8 bytes
    path.unlink(missing_ok=True)  # the old file may be hard-linked into a checkpoint, which must not change
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors:
            if sum(map(file.write, next(contents))) != tensor.size:
                raise InputError(f"the shards of {tensor.name} are cut short. Choose another checkpoint.")
