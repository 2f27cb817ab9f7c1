"""The check of a saved model's tensors."""

import json
import math
import struct

import pytest

from podlaunch_payload.agent.modelcheck import ModelError, check_model


def save_tensors(folder, tensors):
    header, data = {}, b""
    for name, (dtype, shape, values) in tensors.items():
        packed = {"F32": "<f", "F16": "<e", "F64": "<d", "BF16": "<f"}[dtype]
        raw = b"".join(struct.pack(packed, value)[2 * (dtype == "BF16") :] for value in values)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    encoded = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)


@pytest.mark.parametrize(("dtype", "largest"), [("F32", 3.4e38), ("BF16", 3.38e38), ("F16", 65504), ("F64", 1.7e308)])
def test_finite_extremes_pass_and_nan_and_infinity_do_not(tmp_path, dtype, largest):
    save_tensors(tmp_path, {"w": (dtype, [3], [largest, -largest, 0])})
    check_model(tmp_path, {"w": [3]})
    for bad in (math.nan, math.inf, -math.inf):
        save_tensors(tmp_path, {"w": (dtype, [2], [largest, bad])})
        with pytest.raises(ModelError, match="NaN or infinite"):
            check_model(tmp_path, {})


def test_a_model_must_have_what_the_live_one_had(tmp_path):
    with pytest.raises(ModelError, match="no weights"):
        check_model(tmp_path, {})
    save_tensors(tmp_path, {"a": ("F32", [2], [1, 2]), "renamed": ("F32", [1], [3])})
    check_model(tmp_path, {"a": [2], "b": [1]})
    for expected, problem in (
        ({"a": [1, 2]}, "has shape"),
        ({"a": [2], "b": [1], "c": [4]}, "2 of 3 tensors are missing"),
    ):
        with pytest.raises(ModelError, match=problem):
            check_model(tmp_path, expected)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-1])
    with pytest.raises(ModelError, match="cut short"):
        check_model(tmp_path, {})
