"""The part of SFTConfig that the Keras trainer follows, with the same defaults. The rest is refused before billing."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from podlaunch_payload.errors import nearest
from podlaunch_payload.train import arguments
from podlaunch_payload.train.recipe import Lora, Recipe
from podlaunch_payload.yamlfile import Document, Section

MODEL_TYPES = ("gemma3", "gemma3_text")
WRONG_MODEL = "train.model: `engine: jax` trains Gemma 3, and this is {}. Use another engine, or a script of your own."
# By their names in transformers.
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
Tracker = Literal["none", "tensorboard", "wandb"]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Settings(Section):
    learning_rate: NonNegativeFloat = 2e-5
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    warmup_steps: NonNegativeFloat = 0
    num_train_epochs: PositiveFloat = 3
    max_steps: int = -1
    per_device_train_batch_size: PositiveInt = 8
    per_device_eval_batch_size: PositiveInt = 8
    gradient_accumulation_steps: PositiveInt = 1
    dataloader_drop_last: bool = False
    max_length: Annotated[int, Field(ge=2)] = 1024
    optim: Literal["adamw_torch", "adamw_torch_fused"] = "adamw_torch"
    weight_decay: NonNegativeFloat = 0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: PositiveFloat = 1e-8
    max_grad_norm: NonNegativeFloat = 1
    bf16: bool | None = None
    activation_checkpointing: bool | None = None
    gradient_checkpointing: bool | None = None
    seed: NonNegativeInt = 42
    logging_steps: PositiveFloat = 10
    save_strategy: Literal["no", "steps", "epoch"] = "steps"
    save_steps: PositiveFloat = 500
    eval_strategy: Literal["no", "steps", "epoch"] | None = None
    eval_steps: PositiveFloat | None = None
    report_to: Tracker | list[Tracker] = "none"
    # These are applied as the rows are tokenized.
    chat_template_path: str | None = None
    eos_token: str | None = None
    completion_only_loss: bool | None = None
    assistant_only_loss: bool | None = None
    dataset_text_field: str | None = None


def steps_of(amount: float, total: int) -> int:
    """Return an amount as a number of steps. An amount below 1 is a fraction of `total`."""
    return int(amount) if amount >= 1 else math.ceil(amount * total)


def targets_of(lora: Lora) -> list[str]:
    return list(TARGETS) if isinstance(lora.target_modules, str) else sorted(set(lora.target_modules))


def check(recipe: Recipe, document: Document) -> None:
    """Refuse a recipe that the Keras trainer cannot follow."""
    if recipe.method != "lora":
        raise document.error(("train", "method"), "`engine: jax` tunes with LoRA. Set `method: lora`.")
    arguments.refuse_for("keras", recipe.objective_entry, recipe.args, document)
    document.validate(Settings, ("train", "args"))
    lora = recipe.lora or Lora()
    if lora.dropout not in (0, Lora().dropout):  # the default is let through, since the user did not ask for it
        raise document.error(("train", "lora", "dropout"), "Keras's LoRA has no dropout. Remove it.")
    for name in ("modules_to_save", "use_dora", "use_rslora"):
        if getattr(lora, name):
            raise document.error(
                ("train", "lora", name), "Keras has only plain LoRA. Remove it, or use another engine."
            )
    if recipe.special_tokens:
        problem = "the Keras trainer cannot train embeddings. Remove it, or use another engine."
        raise document.error(("train", "special_tokens"), problem)
    targets, keys = lora.target_modules, ("train", "lora", "target_modules")
    if not targets or (isinstance(targets, str) and targets != "all-linear"):
        raise document.error(keys, f"give all-linear, or a list from {', '.join(TARGETS)}.")
    for name in sorted(set(targets_of(lora)) - set(TARGETS)):
        raise document.error(keys, f"Keras cannot adapt '{name}'. {nearest(name, TARGETS)}")
