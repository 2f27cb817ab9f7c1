"""Supervised fine-tuning: the model learns the answers of a conversation, or all of a plain text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import shapes, tokens, turns, unread_values
from podlaunch_payload.train.data.advice import Adviser
from podlaunch_payload.train.data.columns import Columns, UnknownFormatError, is_header, recognise
from podlaunch_payload.train.data.turns import Row
from podlaunch_payload.train.fields import FOR_TOKENIZING
from podlaunch_payload.train.objectives.base import Cost, EncodedRow, Objective, ParseContext


class SupervisedTuning(Objective):
    name = "sft"
    parts = ("messages", "prompt", "context", "completion", "system", "history", "text")
    shape = shapes.ANSWER
    engines: frozenset[str] | None = None
    config_class = "SFTConfig"
    token_arguments = (*FOR_TOKENIZING, "eos_token", "pad_token")
    trainer = "podlaunch_payload.train.objectives.sft_trainer:build"

    def is_header(self, names: Sequence[str], columns: Columns) -> bool:
        return is_header(names, columns)

    def parse_row(self, place: str, fields: dict[str, Any], context: ParseContext) -> tuple[Row, Columns]:
        layout = _recognise(fields, context)
        row, unread = turns.parse(fields, layout, context.ignore)
        adviser = Adviser(fields, context.columns, layout, context.ignore)
        context.unused.add_unread(place, row, unread, adviser, context.ignore.names, context.strict)
        turns.check_has_answer(row, layout)  # last, since an unread field such as `chosen` explains a missing answer
        return row, layout

    def sequences(self, row: Row) -> list[Row]:
        return [row]

    def encoder(
        self, tokenizer: Any, args: Mapping[str, Any], max_length: int | None
    ) -> Callable[[Row, Columns], EncodedRow]:
        encoder = tokens.Encoder(tokenizer, max_length, tokens.Loss.of(args))

        def encode(row: Row, layout: Columns) -> EncodedRow:
            encoded = encoder(row, is_pair="prompt" in layout)
            return EncodedRow({"": encoded}, {"input_ids": encoded.input_ids, "labels": encoded.labels})

        return encode

    def cost(self, args: Mapping[str, Any], is_adapter: bool) -> Cost:
        return Cost(has_tiled_loss=not args.get("label_smoothing_factor"), cpu_tile_copies=6)  # fitted to real runs

    def default_args(self, args: Mapping[str, Any], method: str) -> dict[str, Any]:
        # A new model learns from text that is cut into blocks of equal length, across the ends of rows.
        if method == "scratch" and args.get("packing", True):
            return {"packing": True, "packing_strategy": "wrapped"}
        return {}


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
