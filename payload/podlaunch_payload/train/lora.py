"""Turns `train.lora` and `train.special_tokens` into peft's config, and completes the model that peft makes of it."""

from typing import Any

import peft
import torch
import transformers
from torch.utils._pytree import tree_map_only

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train import architecture
from podlaunch_payload.train.recipe import Lora, Recipe


def config_of(recipe: Recipe, tokenizer: Any = None, targets: str | list[str] | None = None) -> Any:
    """Return the LoraConfig of a recipe. `targets` replace its `target_modules`.

    The tokenizer is needed only for a recipe that trains single rows of the embedding.
    """
    lora = recipe.lora or Lora()
    # Only what the job asks for is passed, since the user's own version of peft may lack the other fields.
    options: dict[str, Any] = {
        name: value for name in ("use_dora", "use_rslora", "modules_to_save") if (value := getattr(lora, name))
    }
    if lora.saves_embeddings and getattr(architecture.config_of(recipe), "tie_word_embeddings", False):
        # Otherwise peft trains the embedding and the head apart, and a merged model would lose one of them.
        options["ensure_weight_tying"] = True
    if recipe.trains_token_rows:
        options["trainable_token_indices"] = _token_rows(recipe, tokenizer.convert_tokens_to_ids(recipe.special_tokens))
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=targets or lora.target_modules,
        **options,
    )


def check(model: Any, recipe: Recipe) -> None:
    """Raise InputError for a name under `train.lora` that matches nothing in the model, which peft would ignore."""
    lora = recipe.lora or Lora()
    architecture.check_targets(model, lora.target_modules)
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for wanted in lora.modules_to_save:
        if not any(f".{name}".endswith(f".{wanted}") for name in names):
            endings = {name.rpartition(".")[2] for name in names if "lora_" not in name}
            raise InputError(f"train.lora.modules_to_save: the model has no '{wanted}'. {nearest(wanted, endings)}")


def widen_whole_modules(model: Any) -> None:
    """Give the trained copies of `modules_to_save` weights of 32 bits, if the base model has 16.

    peft does that only for the adapter's matrices. In bf16 a usual update is too small to change a norm's weight, and
    the loss scaler of fp16 refuses gradients of 16 bits. DeepSpeed needs none of this, since it has a master copy.
    """
    wrappers = (module for module in model.modules() if isinstance(module, peft.utils.ModulesToSaveWrapper))
    # All types are read first, since a tied head shares its weight.
    narrow = {
        copy: weight.dtype
        for wrapper in wrappers
        for copy in wrapper.modules_to_save.values()
        for weight in copy.parameters()
        if weight.dtype in (torch.bfloat16, torch.float16)
    }
    for copy, dtype in narrow.items():
        _compute_in_32_bits(copy, dtype)


def _compute_in_32_bits(module: Any, dtype: Any) -> None:
    """Convert a module to 32 bits. It still takes and returns `dtype`, since trl generates without autocast."""

    def cast(values: Any, old: Any, new: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, values)

    for weight in module.parameters():
        if weight.dtype == dtype:
            weight.data = weight.data.float()
    module.register_forward_pre_hook(lambda _, *inputs: cast(inputs, dtype, torch.float32), with_kwargs=True)
    module.register_forward_hook(lambda _, __, output: cast(output, torch.float32, dtype))


def expose_bias_of_head(model: Any) -> None:
    """Give a `bias` to the wrapper in which peft trains single rows of a head. trl's losses read it."""
    head = model.get_output_embeddings()
    vars(head)["bias"] = head.original_module.bias  # an assignment would register the parameter a second time


def _token_rows(recipe: Recipe, ids: list[int]) -> list[int] | dict[str, list[int]]:
    """Return peft's setting that trains these rows of the embedding and of the head."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            architecture.config_of(recipe), trust_remote_code=recipe.trusts_code
        )
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    if tables[0].weight is tables[1].weight:
        return ids  # a plain list is for the embedding, and peft shares its rows with a tied head
    return {name.rpartition(".")[2]: ids for name, module in model.named_modules() if module in tables}
