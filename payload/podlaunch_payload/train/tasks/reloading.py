"""Loads a saved model or adapter afresh, with torch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from podlaunch_payload.train import devices


def load(folder: Path, base: str | None, on_gpu: bool | None = None, four_bit: bool = False, **loading: Any) -> Any:
    """`four_bit` is for an adapter's base. On a GPU that is loaded as it was for training."""
    on_gpu = devices.has_gpu() if on_gpu is None else on_gpu
    placing: dict[str, Any] = {"dtype": "auto", "device_map": "auto"} if on_gpu else {"dtype": torch.float32}
    loading = devices.without_hub_kernels() | loading
    adapter_config = folder / "adapter_config.json"
    if not adapter_config.exists():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **placing | loading)
    import peft  # a job without adapters need not have it

    base = base or json.loads(adapter_config.read_text())["base_model_name_or_path"]
    if on_gpu and four_bit:
        placing = devices.four_bit(torch.bfloat16 if devices.has_bf16() else torch.float16, 0)
    whole = transformers.AutoModelForCausalLM.from_pretrained(base, **placing | loading)
    model = peft.PeftModel.from_pretrained(whole, str(folder))
    if (folder / "generation_config.json").exists():
        model.get_base_model().generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def continuer(request: dict[str, Any]) -> Callable[[list[int]], list[int]]:
    options = {name: request[name] for name in ("four_bit", "revision", "trust_remote_code")}
    model = load(Path(request["model"]), request["base"], **options).eval()

    def go_on(ids: list[int]) -> list[int]:
        prompt, most = torch.tensor([ids], device=model.device), request["max_new_tokens"]
        made = model.generate(
            input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=most, do_sample=False
        )
        return list(made[0, len(ids) :].tolist())

    return go_on
