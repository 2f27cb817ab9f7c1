"""Direct preference optimization: the model learns to prefer each row's chosen answer to its rejected one."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train import fields as rules
from podlaunch_payload.train.data import shapes
from podlaunch_payload.train.data.columns import Columns, part_named
from podlaunch_payload.train.data.transcript import common_prefix_length
from podlaunch_payload.train.data.turns import Row, Turn
from podlaunch_payload.train.objectives import answers, preference
from podlaunch_payload.train.objectives.answers import Answers
from podlaunch_payload.train.objectives.base import Cost, EncodedRow, ParseContext

SIDES = ("chosen", "rejected")
# The losses that use only the difference between the two answers' rewards. Only these take another f-divergence.
_MARGIN_LOSSES = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "udpo", "sft")
# These sort the rows of a device's batch.
_SORTING_LOSSES = ("aot", "aot_unpaired")
LOSSES = (*_MARGIN_LOSSES, "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", *_SORTING_LOSSES)
XLA_LOSSES = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "sft", "bco_pair", "apo_zero", "apo_down")
# The arguments that only some losses read.
_READ_BY = {"label_smoothing": ("robust", "exo_pair", "udpo", *_SORTING_LOSSES), "discopop_tau": ("discopop",)}
_DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")

IDENTICAL = "the chosen and the rejected answer are the same, so the pair teaches nothing. Remove the row"
IDENTICAL_WHEN_CUT = (
    "the two answers differ only after the cut, so the pair teaches nothing. Raise train.args.max_length"
)
OTHER_PROMPTS = (
    "the chosen and the rejected answer do not follow the same prompt, so they cannot be compared fairly. "
    "Give both the same start, or give it once as `prompt`"
)

_NOT_IN_XLA_LOSS = "the loss on XLA has no such option. Remove it."


class DirectPreference(preference.Preference):
    name = "dpo"
    parts = (*SIDES, *answers.PROMPT_PARTS)
    shape = shapes.PAIR
    engines = frozenset({"plain", "torchrun", "deepspeed", "xla-spmd"})
    engine_limit = "The JAX trainer has no DPO loss, and on XLA only SPMD shards a reference model."
    config_class = "DPOConfig"
    trainer = "podlaunch_payload.train.objectives.preference_trainer:build_dpo"
    field_rules = rules.Rules(
        *preference.FIELD_GROUPS,
        rules.except_keras("loss_weights label_smoothing", rules.USED),
        rules.on_xla(
            "loss_type", rules.refused(f"on XLA the losses are {', '.join(XLA_LOSSES)}. Choose one.", *XLA_LOSSES)
        ),
        rules.on_xla("ld_alpha discopop_tau f_alpha_divergence_coef", rules.refused(_NOT_IN_XLA_LOSS, None)),
        rules.on_xla("use_weighting", rules.refused(_NOT_IN_XLA_LOSS, False)),
        rules.on_xla("f_divergence_type", rules.refused(_NOT_IN_XLA_LOSS, "reverse_kl")),
        rules.except_keras("padding_free", rules.no_effect("trl's DPO trainer always pads its batches", False)),
    )

    def is_header(self, names: Sequence[str], columns: Columns) -> bool:
        try:
            _sides(dict.fromkeys(names, ""), columns)
        except InputError:
            return False
        return True

    def parse_row(self, place: str, fields: dict[str, Any], context: ParseContext) -> tuple[Answers, Columns]:
        fields = _with_openai_input(fields)
        sides = _sides(fields, context.columns)
        rows, layout = answers.parse(place, _with_whole_rejected(fields, sides), sides, context)
        plain_prompt = str(fields[layout["text"]]) if "text" in layout else None
        if isinstance(rows["chosen"], str) and not layout:
            layout = {"text": sides["chosen"]}  # so that later rows with a prompt show that this one has lost its own
        return _pair(rows["chosen"], rows["rejected"], plain_prompt), {**layout, **sides}

    def encoder(
        self, tokenizer: Any, args: Mapping[str, Any], max_length: int | None
    ) -> Callable[[Answers, Columns], EncodedRow]:
        encoder = answers.Encoder(tokenizer, args, max_length)

        def encode(row: Answers, _: Columns) -> EncodedRow:
            sequences, prompt, ids = encoder(row)
            chosen, rejected = (sequences[side] for side in SIDES)
            if chosen.input_ids[:max_length] == rejected.input_ids[:max_length]:
                chosen.warnings.append(IDENTICAL if chosen.input_ids == rejected.input_ids else IDENTICAL_WHEN_CUT)
            return EncodedRow(sequences, {"prompt_ids": prompt, **{f"{side}_ids": ids[side] for side in SIDES}})

        return encode

    def cost(self, args: Mapping[str, Any], is_adapter: bool) -> Cost:
        cost = preference.cost_of_reference(args, is_adapter, passes=1)
        return dataclasses.replace(
            cost,
            sequences_per_row=2,
            summary=f"each row is a chosen and a rejected sequence; {cost.summary}",
            # The `sft` loss is a mean over the tokens of a batch.
            depends_on_batch=not {*_SORTING_LOSSES, "sft"}.isdisjoint(losses_of(args)),
        )

    def unused_arguments(self, args: Mapping[str, Any]) -> dict[str, str]:
        unused = {
            name: f"it needs {' or '.join(readers)} under loss_type"
            for name, readers in _READ_BY.items()
            if args.get(name) and set(readers).isdisjoint(losses_of(args))
        }
        if args.get("f_divergence_type") != "alpha_divergence":
            unused["f_alpha_divergence_coef"] = "it needs `f_divergence_type: alpha_divergence`"
        return unused

    def conflicts(self, args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        losses, weights = losses_of(args), args.get("loss_weights")
        if not losses:
            yield "loss_type", "names no loss. Remove it, to use sigmoid."
        for loss in losses:
            if loss not in LOSSES:
                yield "loss_type", f"{loss!r:.80} is not a choice. {nearest(loss, LOSSES)}"
        if weights is not None and (len(weights) != len(losses) or any(type(w) not in (int, float) for w in weights)):
            yield "loss_weights", f"give one number for each loss under loss_type: {', '.join(losses)}."
        divergence = args.get("f_divergence_type", _DIVERGENCES[0])
        if divergence not in _DIVERGENCES:
            yield "f_divergence_type", f"{divergence!r:.80} is not a choice. {nearest(divergence, _DIVERGENCES)}"
        if divergence != _DIVERGENCES[0] and (others := [loss for loss in losses if loss not in _MARGIN_LOSSES]):
            yield "f_divergence_type", f"the {others[0]} loss works only with reverse_kl. Remove it."
        if args.get("use_weighting") and (sorting := [loss for loss in losses if loss in _SORTING_LOSSES]):
            yield "use_weighting", f"the {sorting[0]} loss sorts the rows, which then lose their weights. Remove it."
        if not 0 <= args.get("label_smoothing", 0) < 0.5:
            yield "label_smoothing", "is the chance that a pair is the wrong way round. Give one from 0 to below 0.5."
        if "exo_pair" in losses and not args.get("label_smoothing"):
            yield "loss_type", "exo_pair needs label_smoothing above 0, such as 0.001."
        if not 0 <= (args.get("ld_alpha") or 0) <= 1:
            yield "ld_alpha", "must be from 0 to 1."
        if args.get("discopop_tau", 1) <= 0:
            yield "discopop_tau", "must be above 0."


def losses_of(args: Mapping[str, Any]) -> list[str]:
    """Return the names of the losses that a job adds up."""
    given = args.get("loss_type", "sigmoid")
    return list(map(str, given)) if isinstance(given, list) else [str(given)]


def _sides(fields: Mapping[str, Any], columns: Columns) -> dict[str, str]:
    """Return the fields that hold the chosen and the rejected answer."""
    rejected = answers.field_for("rejected", fields, columns, shapes.named(fields, shapes.REJECTED))
    # ms-swift adds only the rejected answer to a row for supervised fine-tuning.
    usual = shapes.named(fields, shapes.CHOSEN) or answers.named_as("completion", fields)
    if not usual and shapes.of(fields) is shapes.PAIR:
        usual = answers.named_as("messages", fields)
    chosen = answers.field_for("chosen", fields, columns, usual if rejected else [])
    if not chosen or not rejected:
        raise InputError(
            f"a row for DPO needs `chosen` and `rejected`; this one has {', '.join(fields) or 'nothing':.300}. "
            "Rename them, or map them with train.data.columns, as in {chosen: MY_BETTER, rejected: MY_WORSE}."
        )
    if chosen == rejected:
        raise InputError(f"'{chosen}' cannot be both the chosen and the rejected answer. Change train.data.columns.")
    return {"chosen": chosen, "rejected": rejected}


def _with_openai_input(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the row with the keys of OpenAI's `input`, such as `messages` and `tools`, as fields of its own."""
    inner = fields.get("input")
    if not isinstance(inner, dict) or "messages" not in inner or not fields.keys().isdisjoint(inner):
        return fields
    return {name: value for name, value in fields.items() if name != "input"} | inner


def _with_whole_rejected(fields: dict[str, Any], sides: Columns) -> dict[str, Any]:
    """Return the row with a whole rejected conversation, if it has `messages` and only a text in place of their end."""
    chosen, rejected = (fields[sides[side]] for side in SIDES)
    if part_named(sides["chosen"]) != "messages" or not isinstance(chosen, list) or not isinstance(rejected, str):
        return fields
    return fields | {sides["rejected"]: [*chosen[:-1], {"role": "assistant", "content": rejected}]}


def _pair(chosen: Row, rejected: Row, plain_prompt: str | None) -> Answers:
    """Return the pair. All that the two rows have in common at their start is the prompt, unless the data gives one."""
    if isinstance(chosen, str):
        pair = Answers({"chosen": chosen, "rejected": rejected}, plain_prompt)
        if plain_prompt is not None:
            return pair
        # As in trl, a space goes with the word that follows it.
        shared = chosen[: common_prefix_length(chosen, rejected)].removesuffix(" ")
        return dataclasses.replace(pair, plain_prompt=shared, warnings=() if shared else (OTHER_PROMPTS,))
    both = (chosen, answers.conversation(rejected))
    last_answers = [max(index for index, turn in enumerate(row) if turn["role"] == "assistant") for row in both]
    length = min(*last_answers, _shared_turns(*both))
    has_one_prompt = length > 0 and all(row[length]["role"] == "assistant" for row in both)
    rows = {side: answers.with_prompt(row, length) for side, row in zip(SIDES, both, strict=True)}
    return Answers(rows, warnings=() if has_one_prompt else (OTHER_PROMPTS,))


def _shared_turns(first: list[Turn], second: list[Turn]) -> int:
    """Return how many first turns are the same. `strict` does not count: only a side with agent data has that key."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if {**one, "strict": True} != {**other, "strict": True}:
            return index
    return min(len(first), len(second))
