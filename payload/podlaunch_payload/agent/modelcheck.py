"""Checks a saved model without torch: the expected tensors and shapes, none empty, all finite."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlaunch_payload.errors import Code, PodlaunchError
from podlaunch_payload.helper.files import read_range

# Bytes per value, and the exponent's bits within the top two bytes: all set means infinite or NaN.
_FLOATS = {"F16": (2, 0x7C00), "BF16": (2, 0x7F80), "F32": (4, 0x7F80), "F64": (8, 0x7FF0)}
_PICKLES = "*model*.bin"
WEIGHT_FILES = ("*.safetensors", _PICKLES)
_MAX_HEADER_BYTES = 100_000_000


class ModelError(PodlaunchError):
    """A saved model did not pass its check."""

    def __init__(self, message: str, code: Code = Code.MODEL_INVALID) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Tensor:
    file: Path
    dtype: str
    shape: list[int]
    start: int
    end: int


def check_model(folder: Path, expected: dict[str, list[int]]) -> None:
    """Raise ModelError unless the folder holds usable weights with the `expected` names and shapes.

    `expected` is empty for a model that did not come from a Trainer.
    """
    tensors = _tensors_in(folder)
    if not tensors:
        if (pickles := list(folder.glob(_PICKLES))) and all(file.stat().st_size for file in pickles):
            return  # pickled weights cannot be read without running them
        raise ModelError("it holds no weights", Code.WEIGHTS_EMPTY)
    for name, tensor in tensors.items():
        if math.prod(tensor.shape) == 0 and expected.get(name) != tensor.shape:
            raise ModelError(f"{name} is empty (shape {tensor.shape})", Code.WEIGHTS_EMPTY)
    _check_names_and_shapes(tensors, expected)
    for name, tensor in tensors.items():
        if not _is_finite(tensor):
            raise ModelError(f"{name} holds NaN or infinite values", Code.WEIGHTS_NOT_FINITE)


def read_header(file: Path) -> tuple[dict[str, Any], int]:
    """Return a safetensors file's header, and the offset at which its tensors start. Raise ValueError if damaged."""
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        return json.loads(opened.read(min(length, _MAX_HEADER_BYTES))), 8 + length


def _tensors_in(folder: Path) -> dict[str, Tensor]:
    return {
        name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in _tensors_in_file(file).items()
    }


def _tensors_in_file(file: Path) -> dict[str, Tensor]:
    try:
        header, data_start = read_header(file)
        header.pop("__metadata__", None)
        tensors = {
            name: Tensor(file, entry["dtype"], entry["shape"], *(data_start + at for at in entry["data_offsets"]))
            for name, entry in header.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{file.name} is not a safetensors file") from error
    if any(tensor.end > file.stat().st_size for tensor in tensors.values()):
        raise ModelError(f"{file.name} is cut short")
    return tensors


def check_index(folder: Path) -> None:
    """Raise ModelError if an index names a tensor that is in no shard. Only the headers are read."""
    for index in folder.rglob("*.safetensors.index.json"):
        tensors = _tensors_in(index.parent)
        try:
            shards = json.loads(index.read_bytes())["weight_map"]
        except (ValueError, KeyError) as error:
            raise ModelError(f"{index.name} is damaged") from error
        for name, shard in shards.items():
            if name not in tensors:
                raise ModelError(f"{name} is missing from {shard}")


def _check_names_and_shapes(tensors: dict[str, Tensor], expected: dict[str, list[int]]) -> None:
    for name in expected.keys() & tensors.keys():
        if tensors[name].shape != expected[name]:
            raise ModelError(f"{name} has shape {tensors[name].shape} instead of {expected[name]}")
    missing = sorted(expected.keys() - tensors.keys())
    # transformers renames, splits or fuses some architectures' weights on saving; then the count must hold.
    renamed_values = sum(math.prod(tensor.shape) for name, tensor in tensors.items() if name not in expected)
    if sum(math.prod(expected[name]) for name in missing) > renamed_values:
        raise ModelError(f"{len(missing)} of {len(expected)} tensors are missing, among them {missing[0]}")


def _is_finite(tensor: Tensor) -> bool:
    if tensor.dtype not in _FLOATS:
        return True
    width, exponent = _FLOATS[tensor.dtype]
    high_bits, low_bits = divmod(exponent, 256)
    # `translate` and `find` scan the top byte of every value in C. Only values that match there are checked in Python.
    suspects = bytes(byte & high_bits == high_bits for byte in range(256))
    for block in read_range(tensor.file, tensor.start, tensor.end):
        flags = block[width - 1 :: width].translate(suspects)
        index = flags.find(1)
        while index != -1:
            if block[index * width + width - 2] & low_bits == low_bits:
                return False
            index = flags.find(1, index + 1)
    return True
