"""What this rank computes on, and in which precision."""

import os
from typing import Any

import torch
import transformers

from podlaunch_payload.errors import InputError


def has_gpu() -> bool:
    # DeepSpeed's launcher makes a GPU visible even to a job in the `cpu` environment.
    return os.environ.get("DS_ACCELERATOR") != "cpu" and bool(torch.cuda.is_available())


def has_bf16() -> bool:
    return has_gpu() and bool(torch.cuda.is_bf16_supported(including_emulation=False))


def without_hub_kernels() -> dict[str, Any]:
    """Returns the arguments that keep from_pretrained to the kernels of the locked packages.

    On a GPU, transformers otherwise downloads the Hub's newest, and does without them where that fails. Hosts and
    attempts could then compute differently.
    """
    return {"use_kernels": False} if hasattr(transformers.PreTrainedModel, "use_kernels") else {}


def four_bit(dtype: Any, device: Any) -> dict[str, Any]:
    """Arguments for from_pretrained. With one device named, what does not fit is an error, and never spills."""
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": quantization, "dtype": dtype, "device_map": {"": device}}


def refuse_spill(model: Any, device: Any) -> None:
    for name, parameter in model.named_parameters():
        if parameter.device.type != device.type:
            raise InputError(
                f"{name} was put on {parameter.device}, not on {device}: the model does not fit. Use a larger GPU."
            )
