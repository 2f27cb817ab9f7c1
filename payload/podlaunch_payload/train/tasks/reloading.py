"""Loads a saved model or adapter with torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from podlaunch_payload.train import devices
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG, base_name_of
from podlaunch_payload.train.tasks import messages


def load(folder: Path, base: str | None, on_gpu: bool | None = None, four_bit: bool = False, **loading: Any) -> Any:
    """Load a model, or an adapter on top of `base`.

    With `four_bit`, an adapter's base model is quantized as it was for training, but only on a GPU.
    """
    on_gpu = devices.has_gpu() if on_gpu is None else on_gpu
    placement: dict[str, Any] = {"dtype": "auto", "device_map": "auto"} if on_gpu else {"dtype": torch.float32}
    loading = devices.without_hub_kernels() | loading
    if not (folder / ADAPTER_CONFIG).exists():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **placement | loading)
    import peft  # a job without adapters need not have it

    base = base or base_name_of(folder)
    if on_gpu and four_bit:
        placement = devices.four_bit(torch.bfloat16 if devices.has_bf16() else torch.float16, 0)
    base_model = transformers.AutoModelForCausalLM.from_pretrained(base, **placement | loading)
    model = peft.PeftModel.from_pretrained(base_model, str(folder))
    if (folder / "generation_config.json").exists():
        model.get_base_model().generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def load_generator(request: messages.GenerateRequest) -> Callable[[list[int]], list[int]]:
    """Load the model, and return a function from a prompt's token ids to the ids that follow them."""
    options: dict[str, Any] = {"revision": request["revision"], "trust_remote_code": request["trust_remote_code"]}
    model = load(Path(request["model"]), request["base"], four_bit=request["four_bit"], **options).eval()

    def generate(ids: list[int]) -> list[int]:
        prompt, limit = torch.tensor([ids], device=model.device), request["max_new_tokens"]
        output = model.generate(
            input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=limit, do_sample=False
        )
        return list(output[0, len(ids) :].tolist())

    return generate
