"""Kahneman-Tversky optimization: the model learns from single answers, each marked as wanted or unwanted."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train import fields as rules
from podlaunch_payload.train.data import shapes
from podlaunch_payload.train.data.columns import Columns
from podlaunch_payload.train.data.unread_values import is_empty
from podlaunch_payload.train.objectives import answers, preference
from podlaunch_payload.train.objectives.answers import Answers
from podlaunch_payload.train.objectives.base import Cost, EncodedRow, ParseContext

# The names of a wanted and an unwanted answer. Mapped under `columns`, either is a field whose answers all have that
# label.
DESIRABLE, UNDESIRABLE = "desirable", "undesirable"
_ANSWER_PARTS = ("completion", "messages", DESIRABLE, UNDESIRABLE)
# The total weight of the wanted answers over that of the unwanted ones, outside which a job gets a warning. KTO's paper
# recommends 1 to 4/3, and this leaves a margin around that.
_FAIR_BALANCE = (0.8, 1.7)


class KahnemanTversky(preference.Preference):
    name = "kto"
    parts = (*_ANSWER_PARTS, "label", "reasoning", *answers.PROMPT_PARTS)
    shape = shapes.LABELLED
    engines = frozenset({"plain", "torchrun", "deepspeed"})
    engine_limit = "trl's KTO loss changes its shapes with each batch's labels, which XLA and JAX would compile anew."
    config_class = "KTOConfig"
    trainer = "podlaunch_payload.train.objectives.preference_trainer:build_kto"
    field_rules = rules.Rules(
        *preference.FIELD_GROUPS, rules.except_keras("loss_type desirable_weight undesirable_weight", rules.USED)
    )

    def is_header(self, names: Sequence[str], columns: Columns) -> bool:
        try:
            _answer_and_label(dict.fromkeys(names, ""), columns)
        except InputError:
            return False
        return True

    def conflicting_parts(self, columns: Columns) -> tuple[str, str] | None:
        mapped = [part for part in _ANSWER_PARTS if part in columns]
        if len(mapped) > 1:
            return mapped[1], mapped[0]
        if "label" in columns and mapped in ([DESIRABLE], [UNDESIRABLE]):
            return "label", mapped[0]
        return super().conflicting_parts(columns)

    def parse_row(self, place: str, fields: dict[str, Any], context: ParseContext) -> tuple[Answers, Columns]:
        part, field, label_field = _answer_and_label(fields, context.columns)
        name = _name_by_label(fields, label_field) if label_field else part
        rest = {other: value for other, value in fields.items() if other != label_field}
        rows, layout = answers.parse(place, rest, {name: field}, context)
        row, layout = rows[name], {**layout, part: field, **({"label": label_field} if label_field else {})}
        if not isinstance(row, str):
            # The label of a whole conversation judges its last answer.
            return Answers({name: answers.with_prompt(row, answers.last_answer_start(row))}), layout
        if "text" not in layout:
            raise InputError(
                f"{field}: this answer has no prompt; the row has {', '.join(fields):.300}. "
                "Add `prompt`, or map it with train.data.columns, as in {prompt: MY_QUESTION}."
            )
        return Answers(rows, str(fields[layout["text"]])), layout

    def encoder(
        self, tokenizer: Any, args: Mapping[str, Any], max_length: int | None
    ) -> Callable[[Answers, Columns], EncodedRow]:
        encoder = answers.Encoder(tokenizer, args, max_length)

        def encode(row: Answers, _: Columns) -> EncodedRow:
            sequences, prompt, by_name = encoder(row)
            ((name, ids),) = by_name.items()
            return EncodedRow(sequences, {"prompt_ids": prompt, "completion_ids": ids, "label": name == DESIRABLE})

        return encode

    def cost(self, args: Mapping[str, Any], is_adapter: bool) -> Cost:
        if not _estimates_kl(args):
            return preference.cost_of_reference(args, is_adapter, passes=1)
        # To estimate the KL divergence, both models also score each prompt with another row's answer.
        cost = preference.cost_of_reference(args, is_adapter, passes=2)
        return dataclasses.replace(
            cost,
            extra_forward_passes=cost.extra_forward_passes + 1,
            scores_itself=True,
            pass_name="KL batch",
            depends_on_batch=True,
            min_batch=2,
            summary=f"each batch has a KL batch of the same size, which needs no gradients; {cost.summary}",
        )

    def data_warnings(self, counts: Mapping[str, int], args: Mapping[str, Any]) -> list[str]:
        rare, common = sorted((DESIRABLE, UNDESIRABLE), key=lambda name: counts.get(name, 0))
        if not counts.get(rare):
            return [f"every answer is {common}, and KTO learns from the contrast of both labels. Add {rare} answers"]
        weights = {name: args.get(f"{name}_weight", 1) for name in (rare, common)}
        wanted, unwanted = (weights[name] * counts[name] for name in (DESIRABLE, UNDESIRABLE))
        if _FAIR_BALANCE[0] * unwanted <= wanted <= _FAIR_BALANCE[1] * unwanted:
            return []
        even = (weights[common] or 1) * counts[common] / counts[rare]
        return [
            f"an epoch has {counts[DESIRABLE]} desirable and {counts[UNDESIRABLE]} undesirable answers, and with their "
            f"weights the {DESIRABLE if wanted > unwanted else UNDESIRABLE} ones dominate the loss. "
            f"To balance them, set train.args.{rare}_weight: {even:.3g}"
        ]

    def conflicts(self, args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name in ("desirable_weight", "undesirable_weight"):
            if args.get(name, 0) < 0:
                yield name, "must be at least 0."
        if not _estimates_kl(args):
            return
        reason = "KTO compares each prompt with the answer of another row in the same device's batch"
        otherwise = "or use `loss_type: apo_zero_unpaired`, which does not."
        if args.get("per_device_train_batch_size", 2) < 2:
            yield "per_device_train_batch_size", f"{reason}. Give at least 2, {otherwise}"
        if args.get("train_sampling_strategy", "sequential") != "sequential":
            yield "train_sampling_strategy", f"{reason}, so the rows are shuffled only once. Remove it, {otherwise}"
        if args.get("auto_find_batch_size"):
            yield "auto_find_batch_size", f"{reason}, so the batch cannot shrink. Remove it, {otherwise}"


def _estimates_kl(args: Mapping[str, Any]) -> bool:
    return bool(args.get("loss_type", "kto") != "apo_zero_unpaired")


def _answer_and_label(fields: Mapping[str, Any], columns: Columns) -> tuple[str, str, str | None]:
    """Return the part of the row that holds the answer, its field, and the label's field if the part needs one."""
    mapped = [part for part in _ANSWER_PARTS if part in columns]
    part = next(iter(mapped), "completion" if answers.named_as("completion", fields) else "messages")
    field = answers.field_for(part, fields, columns, answers.named_as(part, fields))
    if field and part in (DESIRABLE, UNDESIRABLE):
        return part, field, None
    label = answers.field_for("label", fields, columns, shapes.named(fields, shapes.LABEL))
    if field and label:
        return part, field, label
    if shapes.of(fields) is shapes.PAIR:
        raise InputError(
            "KTO takes one answer a row. To split pairs for it, list the data twice under train.data, with "
            "`columns: {desirable: chosen}` and with `columns: {undesirable: rejected}`."
        )
    raise InputError(
        f"a row for KTO needs `prompt`, `completion` and `label`; this one has {', '.join(fields) or 'nothing':.300}. "
        "Rename them, or map them with train.data.columns, as in {completion: MY_ANSWER, label: MY_VERDICT}."
    )


def _name_by_label(fields: Mapping[str, Any], field: str) -> str:
    value = fields[field]
    is_wanted = shapes.label_of(value)
    if is_wanted is None:
        found = "nothing" if is_empty(value) else f"{value!r:.60}"
        raise InputError(
            f"{field}: expected a label, found {found}. Write true or 1 for a wanted answer, and false or 0 for an "
            "unwanted one."
        )
    return DESIRABLE if is_wanted else UNDESIRABLE
