"""Loads a saved model or adapter with torch."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
import transformers

from podlaunch_payload.train import devices, releases, vocabulary
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_name_of
from podlaunch_payload.train.tasks import messages


def load(folder: Path, base: str | None, on_gpu: bool | None = None, four_bit: bool = False, **loading: Any) -> Any:
    """Load a model, or an adapter on top of `base`.

    With `four_bit`, an adapter's base model is quantized as it was for training, but only on a GPU.
    """
    on_gpu = devices.has_gpu() if on_gpu is None else on_gpu
    placement: dict[str, Any] = {"dtype": "auto", "device_map": "auto"} if on_gpu else {"dtype": torch.float32}
    loading = devices.without_hub_kernels() | loading
    if not (folder / ADAPTER_CONFIG).exists():
        return _auto_class(folder, loading).from_pretrained(folder, **releases.loading_options(**placement | loading))
    import peft  # a job without adapters need not have it

    base = base or base_name_of(folder)
    if on_gpu and four_bit:
        placement = devices.four_bit(torch.bfloat16 if devices.has_bf16() else torch.float16, 0)
    options = releases.loading_options(**placement | loading)
    base_model = _auto_class(base, loading, folder).from_pretrained(base, **options)
    embedding = base_model.get_input_embeddings()
    names = [f"{name}.weight" for name, module in base_model.named_modules() if module is embedding]
    if (rows := rows_needed(folder, names)) > len(embedding.weight):
        # The adapter has the new rows, so they need none of the starting values that releases since 4.46 work out.
        quickly = {} if releases.is_transformers_before("4.46") else {"mean_resizing": False}
        base_model.resize_token_embeddings(rows, **quickly)
    model = peft.PeftModel.from_pretrained(base_model, str(folder))
    if (folder / "generation_config.json").exists():
        model.get_base_model().generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _auto_class(model: Path | str, loading: dict[str, Any], adapter: Path | None = None) -> Any:
    """Return the Auto class that loads a language model, or a vision-language model that a script has trained.

    Some models have both. Their language model alone names its layers differently, so the adapter's names decide.
    """
    location = {name: loading[name] for name in ("revision", "trust_remote_code") if name in loading}
    kind = type(transformers.AutoConfig.from_pretrained(model, **location))
    if kind in getattr(transformers, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", ()):
        names = vocabulary.stored_shapes(list(adapter.glob(ADAPTER_WEIGHTS))) if adapter else ()
        if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or any(".language_model." in name for name in names):
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def rows_needed(adapter: Path, tables: Collection[str]) -> int:
    """Return how many tokens an adapter needs embeddings for, or 0 if it holds none. `tables` name the embeddings.

    The tokenizer's length would not do: some tokenizers have tokens that their own model has no embedding for.
    """
    indices = json.loads((adapter / ADAPTER_CONFIG).read_text()).get("trainable_token_indices") or []
    lists = indices.values() if isinstance(indices, dict) else [indices]
    shapes = vocabulary.stored_shapes(list(adapter.glob(ADAPTER_WEIGHTS)))
    whole = [shape[0] for name, shape in shapes.items() if name.replace(".base_layer", "").endswith(tuple(tables))]
    return max([0, *whole, *(max(ids) + 1 for ids in lists if ids)])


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
