"""Which weights LoRA adapts, by peft's rules."""

import dataclasses
import functools
import re
from dataclasses import dataclass

from podlaunch.errors import nearest
from podlaunch.sizing.model_shape import ModelShape, Weight
from podlaunch_payload.train.recipe import Lora, Recipe

# peft matches fused expert weights by the names that they had as separate modules.
_EXPERT_NAMES = {
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3", "gate_up_proj"),
    "down_proj": ("down_proj", "w2"),
}
# The families whose experts and routers peft does not adapt.
_EXPERTS_NOT_ADAPTED = ("gpt_oss",)


@dataclass(frozen=True)
class Adapted:
    """The size of a model's LoRA adapters."""

    parameters: int
    input_width: int  # of a layer's adapters together, each of which keeps a copy of its input
    problem: str = ""  # what is wrong with `train.lora`, if anything
    dora_width: int = 0  # of the outputs of a layer's adapters together, if they are DoRA's
    trains_head: bool = False  # all of it, or the rows of special tokens


def of_recipe(model: ModelShape, recipe: Recipe, only_text: bool) -> Adapted:
    """Return the size of all that a recipe trains beside a frozen model."""
    lora = recipe.lora or Lora()
    targets = lora.target_modules if isinstance(lora.target_modules, str) else tuple(lora.target_modules)
    size = adapted(model, lora.r, targets, only_text, tuple(lora.modules_to_save), lora.use_dora)
    if not recipe.trains_token_rows:
        return size
    rows = len(recipe.special_tokens) * (1 if model.is_tied else 2)
    return dataclasses.replace(size, parameters=size.parameters + rows * model.hidden, trains_head=True)


@functools.lru_cache(maxsize=64)
def adapted(
    model: ModelShape,
    rank: int,
    targets: str | tuple[str, ...],
    only_text: bool,
    whole: tuple[str, ...] = (),
    is_dora: bool = False,
) -> Adapted:
    """Return the size of adapters of this rank on `targets`: a list of names, a pattern or "all-linear".

    The modules that `whole` names are copied and trained, and get no adapter.
    """
    candidates = [weight for weight in model.weights if weight.is_text or not only_text]
    if model.is_tied:
        candidates.append(Weight("lm_head", (model.vocabulary, model.hidden), "head"))
    named = [(weight, _names_of(weight, model)) for weight in candidates if weight.kind != "other"]
    if targets == "all-linear":
        chosen, problem = [weight for weight, names in named if names and weight.kind not in ("embedding", "head")], ""
    else:
        try:
            chosen, problem = _matching(named, targets)
        except re.error as error:
            chosen, problem = [], f"is not a regular expression: {error}. Fix it, or give a list of names."
    copied, problem_of_whole = _inside_modules(candidates, whole)
    copied_modules = {weight.module for weight in copied}
    chosen = [weight for weight in chosen if weight.module not in copied_modules]
    tables = {weight.kind for weight in copied if weight.is_text and weight.shape == (model.vocabulary, model.hidden)}
    shared = model.head_size if model.is_tied and len(tables) > 1 else 0  # tied copies stay one weight
    size = sum(_adapter_size(weight, rank) for weight in chosen) + sum(weight.size for weight in copied) - shared
    linear = [weight for weight in chosen if weight.is_text and weight.kind == "linear"]
    magnitudes = sum(weight.shape[0] for weight in chosen if weight.kind == "linear") if is_dora else 0
    return Adapted(
        size + magnitudes,
        input_width=sum(weight.shape[-1] for weight in linear) // model.layers,
        problem=f"train.lora.target_modules: {problem}" if problem else problem_of_whole,
        dora_width=sum(weight.shape[0] for weight in linear) // model.layers if is_dora else 0,
        trains_head="head" in tables or (model.is_tied and bool(tables)),
    )


def _inside_modules(weights: list[Weight], names: tuple[str, ...]) -> tuple[list[Weight], str]:
    """Return the weights inside the modules with these names, and a message if one of the names matches none."""
    inside = [weight for weight in weights if any(f".{name}." in f".{weight.module}." for name in names)]
    # A shape does not have the true names of norms, or of all parts of a vision tower. The host checks those.
    is_all_text = all(weight.is_text for weight in weights)
    for name in names:
        is_checked = is_all_text and not re.search("norm|ln_", name)
        if is_checked and not any(f".{name}." in f".{weight.module}." for weight in inside):
            known = {part for weight in weights for part in weight.module.split(".") if not part.isdigit()}
            return inside, f"train.lora.modules_to_save: the model has no module {name!r:.80}. {nearest(name, known)}"
    return inside, ""


def _names_of(weight: Weight, model: ModelShape) -> list[str]:
    """Return the module names by which `target_modules` can select this weight."""
    if weight.kind in ("experts", "router") and model.model_type in _EXPERTS_NOT_ADAPTED:
        return []
    parent, _, own = weight.module.rpartition(".")
    return [f"{parent}.{name}" for name in _EXPERT_NAMES[own]] if weight.kind == "experts" else [weight.module]


def _matching(named: list[tuple[Weight, list[str]]], targets: str | tuple[str, ...]) -> tuple[list[Weight], str]:
    """Return the weights that `targets` select, and a message if one of the targets selects none."""
    # As in peft, a string is a pattern for the whole name, and a list holds the last parts of names.
    patterns = {targets: targets} if isinstance(targets, str) else {t: rf"(.*\.)?{re.escape(t)}" for t in targets}
    matches = {
        target: [weight for weight, names in named if any(map(re.compile(pattern).fullmatch, names))]
        for target, pattern in patterns.items()
    }
    endings = {name.rpartition(".")[2] for _, names in named for name in names}
    missed = [target for target, weights in matches.items() if not weights]
    problem = f"the model has no layer {missed[0]!r:.80}. {nearest(missed[0], endings)}" if missed else ""
    return list({id(weight): weight for weights in matches.values() for weight in weights}.values()), problem


def _adapter_size(weight: Weight, rank: int) -> int:
    """Return the parameters of one adapter, whose two matrices are rank x inputs and outputs x rank."""
    if weight.kind != "experts":
        return rank * sum(weight.shape)
    matrices = 2 if weight.module.endswith("gate_up_proj") else 1  # each of the fused two has its own rank
    return weight.shape[0] * rank * matrices * sum(weight.shape[1:])
