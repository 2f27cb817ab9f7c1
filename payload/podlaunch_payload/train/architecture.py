"""Answers questions about a model's structure by inspecting the model, with no list of architectures.

It does not import torch.
"""

import re
from typing import TYPE_CHECKING, Any

from podlaunch_payload.errors import InputError, nearest

if TYPE_CHECKING:  # a script's model is also loaded with this, in an environment that may lack pydantic
    from podlaunch_payload.train.recipe import Recipe


def config_of(recipe: "Recipe", token: str | None = None) -> Any:
    """Return the model's config, with the changes in `train.config`.

    The config is built again from its file, so that fields that are derived from the changed ones are updated too.
    """
    import transformers

    hub_options = {"revision": recipe.revision, "token": token}
    original = transformers.AutoConfig.from_pretrained(
        recipe.model, trust_remote_code=recipe.trusts_code, **hub_options
    )
    if not recipe.config:
        return original
    fields, stored_fields = original.to_dict(), type(original).get_config_dict(recipe.model, **hub_options)[0]
    changes = {original.attribute_map.get(name, name): value for name, value in recipe.config.items()}
    for name in changes.keys() - fields.keys():
        raise InputError(f"train.config.{name}: {original.model_type} has no such field. {nearest(name, fields)}")
    if "num_hidden_layers" in changes:
        stored_fields.pop("layer_types", None)  # it has an entry for each of the old layers
    try:
        return type(original).from_dict(stored_fields | changes)
    except Exception as error:  # each architecture has validators and errors of its own
        raise InputError(f"train.config: {' '.join(str(error).split())}") from None


def text_prefix(model: Any) -> str:
    """Return the name of the language model inside a multimodal model, with a final dot.

    For other models, return "".
    """
    if model.config.get_text_config() is model.config:
        return ""
    decoder = model.get_decoder()
    return next((f"{name}." for name, module in model.named_modules() if module is decoder and name), "")


def freeze_all_but_text(model: Any) -> None:
    """Freeze the parts of a multimodal model, such as a vision tower, that get no gradient from text."""
    if prefix := text_prefix(model):
        head = set(model.get_output_embeddings().parameters())
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.startswith(prefix) or parameter in head)


def lora_targets(model: Any, targets: str | list[str]) -> str | list[str]:
    """Return LoRA's targets, limited to the language model. A vision tower has layers of the same names."""
    prefix = text_prefix(model)
    if not prefix or (isinstance(targets, str) and targets != "all-linear"):
        return targets
    if isinstance(targets, str):
        inside = ((name, module) for name, module in model.named_modules() if name.startswith(prefix))
        targets = sorted({name.rpartition(".")[2] for name, module in inside if hasattr(module, "in_features")})
    return rf"{re.escape(prefix)}(.*\.)?({'|'.join(map(re.escape, targets))})"


def check_targets(model: Any, targets: str | list[str]) -> None:
    """Raise InputError for a LoRA target that matches no layer. peft ignores it as long as another target matches."""
    names = [name for name, _ in model.named_modules()]
    has_experts = any(name.endswith(".experts") for name in names)  # peft also takes experts' older names
    for target in targets if isinstance(targets, list) else ():
        is_expert = has_experts and target in ("gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
        if not is_expert and not any(f".{name}".endswith(f".{target}") for name in names):
            layers = {name.rpartition(".")[2] for name in names if "lora_" not in name and "base_layer" not in name}
            raise InputError(f"train.lora.target_modules: the model has no layer '{target}'. {nearest(target, layers)}")


def layer_classes(model: Any) -> set[type]:
    """Return the classes of the decoder's layers, which are in the list of modules that holds the most weights."""
    lists = [module for module in model.modules() if type(module).__name__ == "ModuleList"]
    largest = max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()), default=())
    return {type(layer) for layer in largest}
