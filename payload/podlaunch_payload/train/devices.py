"""Finds out which device this rank computes on, and chooses how a model is loaded onto it."""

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
    """Return the arguments that limit from_pretrained to the kernels in the locked packages.

    On a GPU, transformers otherwise downloads the newest kernels from the Hub, and runs without them if that fails.
    Hosts and attempts could then compute different results.
    """
    return {"use_kernels": False} if hasattr(transformers.PreTrainedModel, "use_kernels") else {}


def four_bit(dtype: Any, device: Any) -> dict[str, Any]:
    """Return from_pretrained's arguments for QLoRA.

    They name one device, so that a model that does not fit is an error, and is not partly moved to the CPU.
    """
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": quantization, "dtype": dtype, "device_map": {"": device}}


def require_on_device(model: Any, device: Any) -> None:
    """Raise InputError if any weight is on another kind of device, which happens when the model does not fit."""
    for name, parameter in model.named_parameters():
        if parameter.device.type != device.type:
            raise InputError(
                f"{name} was put on {parameter.device}, not on {device}: the model does not fit. Use a larger GPU."
            )
