"""What DPO and KTO share: both compare how likely the trained model and a reference model find judged answers."""

import abc
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from podlaunch_payload.train import fields
from podlaunch_payload.train.data.columns import OPTIONAL, Columns
from podlaunch_payload.train.data.turns import Row
from podlaunch_payload.train.objectives.answers import Answers
from podlaunch_payload.train.objectives.base import Cost, Objective, describe_reference
from podlaunch_payload.yamlfile import Document

if TYPE_CHECKING:
    from podlaunch_payload.train.recipe import Recipe

FIELD_GROUPS = (
    fields.except_keras("beta disable_dropout", fields.USED),
    fields.on_xla(
        "precompute_ref_log_probs precompute_ref_batch_size",
        fields.refused("on XLA the reference model scores each batch as it is trained. Remove it.", None, False),
    ),
    fields.on_xla(
        "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps",
        fields.refused("on XLA the reference model stays as it is. Remove it.", None, False),
    ),
    fields.except_keras("dataset_num_proc", fields.no_effect("podlaunch tokenizes the rows itself")),
    fields.except_keras(
        "label_names label_smoothing_factor", fields.no_effect("it belongs to the loss of supervised fine-tuning", 0)
    ),
    fields.except_keras("average_tokens_across_devices", fields.no_effect("the loss is a mean over rows, not tokens")),
)


class Preference(Objective):
    """An objective whose parsed rows are `Answers`, and whose reference model is the model as training starts."""

    needs = ("trl>=1.8",)  # for DataCollatorForUnpairedPreference
    token_arguments = ("chat_template_path", "eos_token", "pad_token")
    own_fields: Mapping[str, list[str]] = {name: ["null", "str"] for name in token_arguments}

    def sequences(self, row: Answers) -> list[Row]:
        return list(row.rows.values())

    def conflicting_parts(self, columns: Columns) -> tuple[str, str] | None:
        others = [part for part in ("prompt", *OPTIONAL, "tools", "reasoning") if part in columns]
        return (others[0], "text") if others and "text" in columns else None

    def validate(self, recipe: "Recipe", document: Document) -> "Recipe":
        if recipe.method == "scratch":
            problem = f"`objective: {self.name}` keeps a model close to its start, and a new model is only noise."
            raise document.error(("train", "method"), f"{problem} Train it with `objective: sft` first.")
        if recipe.lora:
            recipe.lora.refuse_adapter_on_head(document)
        # In the user's own environment the types are unchecked, and trl reports a value of the wrong one.
        numbers = {name for name, field in self.pinned_fields().items() if {"int", "float"} & set(field["types"])}
        args = {
            name: value for name, value in recipe.args.items() if name not in numbers or type(value) in (int, float)
        }
        for name, problem in (*_conflicts(args, recipe.is_adapter), *self.conflicts(args)):
            raise document.error(("train", "args", name), problem)
        return recipe

    def warnings(self, recipe: "Recipe") -> list[str]:
        sets_dropout = recipe.lora and "dropout" in recipe.lora.model_fields_set and recipe.lora.dropout
        if sets_dropout and recipe.args.get("disable_dropout", True):
            return ["train.lora.dropout has no effect: it needs `disable_dropout: false` under train.args"]
        return []

    @abc.abstractmethod
    def conflicts(self, args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """Yield each argument that this objective's loss cannot work with, with the reason and the fix."""


def cost_of_reference(args: Mapping[str, Any], is_adapter: bool, passes: int) -> Cost:
    """Return the work of a row of one sequence, for which the reference model makes this many forward passes."""
    precomputes, moves = bool(args.get("precompute_ref_log_probs")), bool(args.get("sync_ref_model"))
    return Cost(
        model_copies=1 if is_adapter or precomputes else 2,
        extra_forward_passes=0 if precomputes else passes,
        scores_itself=is_adapter and not precomputes,
        single_forward_passes=passes if precomputes else 0,
        single_pass_batch=args.get("precompute_ref_batch_size"),
        has_tiled_loss=True,
        has_dropout=not args.get("disable_dropout", True),
        has_moving_reference=moves,
        summary=(
            "the reference's log-probabilities are precomputed, so there is no reference model"
            if precomputes
            else describe_reference(is_adapter, moves)
        ),
    )


def _conflicts(args: Mapping[str, Any], is_adapter: bool) -> Iterator[tuple[str, str]]:
    for name in ("beta", "precompute_ref_batch_size", "ref_model_sync_steps"):
        if args.get(name) is not None and args[name] <= 0:
            yield name, "must be above 0."
    if not 0 <= args.get("ref_model_mixup_alpha", 0) <= 1:
        yield "ref_model_mixup_alpha", "is the trained model's share of the new reference. Give one from 0 to 1."
    if args.get("sync_ref_model") and is_adapter:
        problem = "an adapter's reference is the base model itself, which cannot move."
        yield "sync_ref_model", f"{problem} Remove it, or use `method: full`."
    if args.get("sync_ref_model") and args.get("precompute_ref_log_probs"):
        problem = "precompute_ref_log_probs scores the rows once, so a reference that moves would have no effect."
        yield "sync_ref_model", f"{problem} Keep one of the two."
    if args.get("train_sampling_strategy", "random") not in ("random", "sequential"):
        yield "train_sampling_strategy", "Trainer cannot tell the length of these rows. Remove it."
    if (args.get("liger_kernel_config") or {}).get("fused_linear_cross_entropy"):
        yield "liger_kernel_config", "fused_linear_cross_entropy would replace this objective's loss. Remove it."
