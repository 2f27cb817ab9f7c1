"""Supervised fine-tuning: the model learns the answers of a conversation, or all of a plain text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import shapes, token_ids, tokens, turns, unread_values
from podlaunch_payload.train.data.advice import Adviser
from podlaunch_payload.train.data.agent_data import REASONING_NAMES, is_setting
from podlaunch_payload.train.data.columns import AGENT_PARTS, Columns, UnknownFormatError, fold, is_header, recognise
from podlaunch_payload.train.data.turns import Row, TokenIds
from podlaunch_payload.train.fields import FOR_TOKENIZING
from podlaunch_payload.train.objectives.base import Cost, EncodedRow, Objective, ParseContext


class SupervisedTuning(Objective):
    name = "sft"
    parts = (
        "messages",
        "prompt",
        "context",
        "completion",
        "system",
        "history",
        "text",
        *AGENT_PARTS,
        "input_ids",
        "labels",
    )
    shape = shapes.ANSWER
    engines: frozenset[str] | None = None
    config_class = "SFTConfig"
    token_arguments = (*FOR_TOKENIZING, "eos_token", "pad_token")
    trainer = "podlaunch_payload.train.objectives.sft_trainer:build"

    def is_header(self, names: Sequence[str], columns: Columns) -> bool:
        return is_header(names, columns) or (not columns and "input_ids" in map(fold, names))

    def parse_row(self, place: str, fields: dict[str, Any], context: ParseContext) -> tuple[Row | TokenIds, Columns]:
        if layout := token_ids.layout_of(fields, context.columns):
            rest = {name: value for name, value in fields.items() if name not in layout.values()}
            adviser = Adviser(fields, context.columns, layout, context.ignore)
            unread = [value for value in unread_values.of_fields(rest, "text row") if not context.ignore(value)]
            context.unused.add_unread(place, "", unread, adviser, context.ignore.names, context.strict)
            return token_ids.parse(fields, layout), layout
        layout = _with_reasoning(fields, _recognise(fields, context))
        row, unread = turns.parse(fields, layout, context.ignore, context.strict)
        adviser = Adviser(fields, context.columns, layout, context.ignore)
        context.unused.add_unread(place, row, unread, adviser, context.ignore.names, context.strict)
        turns.check_has_answer(row, layout)  # last, since an unread field such as `chosen` explains a missing answer
        return row, layout

    def sequences(self, row: Row | TokenIds) -> list[Row | TokenIds]:
        return [row]

    def encoder(
        self, tokenizer: Any, args: Mapping[str, Any], max_length: int | None
    ) -> Callable[[Row | TokenIds, Columns], EncodedRow]:
        loss = tokens.Loss.of(args)
        encoder, vocabulary_size = tokens.Encoder(tokenizer, max_length, loss), len(tokenizer)

        def encode(row: Row | TokenIds, layout: Columns) -> EncodedRow:
            if isinstance(row, TokenIds):
                encoded = token_ids.encode(row, layout, vocabulary_size, loss)
            else:
                encoded = encoder(row, is_pair="prompt" in layout)
            return EncodedRow({"": encoded}, {"input_ids": encoded.input_ids, "labels": encoded.labels})

        return encode

    def cost(self, args: Mapping[str, Any], is_adapter: bool) -> Cost:
        # The number of copies and the margin were fitted together, to the runs of benchmarks/memory.py.
        return Cost(
            has_tiled_loss=not args.get("label_smoothing_factor"),
            cpu_tile_copies=6,
            cpu_runtime=0.85,
            has_gradient_margin=True,
        )

    def default_args(self, args: Mapping[str, Any], method: str) -> dict[str, Any]:
        # A new model learns from text that is cut into blocks of equal length, across the ends of rows.
        if method == "scratch" and args.get("packing", True):
            return {"packing": True, "packing_strategy": "wrapped"}
        return {}


def _with_reasoning(fields: dict[str, Any], layout: Columns) -> Columns:
    """Add the row's field for its answer's reasoning to its layout, if it has one under a usual name."""
    if len(fields) == len(layout) or "text" in layout or "reasoning" in layout:
        return layout
    for name, value in fields.items():
        is_free = unread_values.snake_case(name) in REASONING_NAMES and name not in layout.values()
        if is_free and isinstance(value, str) and not is_setting(value):
            return {**layout, "reasoning": name}
    return layout


def _recognise(fields: dict[str, Any], context: ParseContext) -> Columns:
    """Return a row's layout. If the format is unknown, the error also says what kind of data the row seems to be."""
    try:
        return recognise(fields, context.columns, context.previous_layout)
    except UnknownFormatError as error:
        for unread in unread_values.of_fields(fields, "text row"):
            if kind := unread_values.kind_of(unread):
                step = Adviser(fields, context.columns, {}, context.ignore).next_step(unread, kind)
                otherwise = f" As it is, {error}" if step == kind.advice else ""
                raise InputError(f"{unread.name}: {kind.problem}. {step}.{otherwise}") from None
        raise
