"""Which weights LoRA adapts, by peft's rules."""

import functools
import re
from dataclasses import dataclass

from podlaunch.errors import nearest
from podlaunch.sizing.model_shape import Anatomy, Weight

# peft takes an expert's weights under the names that they had as modules.
_EXPERT_NAMES = {
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3", "gate_up_proj"),
    "down_proj": ("down_proj", "w2"),
}
_UNCONVERTED = ("gpt_oss",)


@dataclass(frozen=True)
class Adapted:
    parameters: int
    input_width: int  # of a layer's adapters together, each of which keeps a copy of its input
    problem: str = ""


@functools.lru_cache(maxsize=64)
def adapted(model: Anatomy, rank: int, targets: str | tuple[str, ...], only_text: bool) -> Adapted:
    within_reach = [weight for weight in model.weights if weight.is_text or not only_text]
    if model.is_tied:
        within_reach.append(Weight("lm_head", (model.vocabulary, model.hidden), "head"))
    named = [(weight, _names_of(weight, model)) for weight in within_reach if weight.kind != "other"]
    if targets == "all-linear":
        chosen, problem = [weight for weight, names in named if names and weight.kind not in ("embedding", "head")], ""
    else:
        try:
            chosen, problem = _matching(named, targets)
        except re.error as error:
            chosen, problem = [], f"is not a regular expression: {error}. Mend it, or give a list of names."
    size = sum(_adapter_size(weight, rank) for weight in chosen)
    inputs = sum(weight.shape[-1] for weight in chosen if weight.is_text and weight.kind == "linear")
    return Adapted(size, inputs // model.layers, problem and f"train.lora.target_modules: {problem}")


def _names_of(weight: Weight, model: Anatomy) -> list[str]:
    if weight.kind in ("experts", "router") and model.model_type in _UNCONVERTED:
        return []
    parent, _, own = weight.module.rpartition(".")
    return [f"{parent}.{name}" for name in _EXPERT_NAMES[own]] if weight.kind == "experts" else [weight.module]


def _matching(named: list[tuple[Weight, list[str]]], targets: str | tuple[str, ...]) -> tuple[list[Weight], str]:
    wanted = [targets] if isinstance(targets, str) else targets
    patterns = [re.compile(each if isinstance(targets, str) else rf"(.*\.)?{re.escape(each)}") for each in wanted]
    found = [[weight for weight, names in named if any(map(each.fullmatch, names))] for each in patterns]
    endings = {name.rpartition(".")[2] for _, names in named for name in names}
    missed = [name for name, weights in zip(wanted, found, strict=True) if not weights]
    problem = f"the model has no layer {missed[0]!r:.80}. {nearest(missed[0], endings)}" if missed else ""
    return list({id(weight): weight for weights in found for weight in weights}.values()), problem


def _adapter_size(weight: Weight, rank: int) -> int:
    if weight.kind != "experts":
        return rank * sum(weight.shape)
    is_fused = weight.module.endswith("gate_up_proj")  # two matrices, each with a rank of its own
    return weight.shape[0] * rank * (1 + is_fused) * sum(weight.shape[1:])
