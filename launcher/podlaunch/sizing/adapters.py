"""Which weights LoRA adapts, by peft's rules."""

import functools
import re
from dataclasses import dataclass

from podlaunch.errors import nearest
from podlaunch.sizing.model_shape import ModelShape, Weight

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
    problem: str = ""  # what is wrong with `target_modules`, if anything


@functools.lru_cache(maxsize=64)
def adapted(model: ModelShape, rank: int, targets: str | tuple[str, ...], only_text: bool) -> Adapted:
    """Return the size of adapters of this rank on `targets`: a list of names, a pattern or "all-linear"."""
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
    size = sum(_adapter_size(weight, rank) for weight in chosen)
    inputs = sum(weight.shape[-1] for weight in chosen if weight.is_text and weight.kind == "linear")
    return Adapted(size, inputs // model.layers, f"train.lora.target_modules: {problem}" if problem else "")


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
