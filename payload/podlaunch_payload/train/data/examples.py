"""Streams tokenized rows and keeps count. Training and `launch data` both go through here."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import rows, tokens
from podlaunch_payload.train.data.unused import Unused

# SFTConfig's own.
_DEFAULT_MAX_LENGTH = 1024


@dataclass(frozen=True)
class Example:
    """`input_ids` and `labels` are whole; the trainer cuts them to `kept` tokens, of which `trained` bear loss."""

    place: str
    input_ids: list[int]
    labels: list[int]
    kept: int
    trained: int


@dataclass
class Tally:
    """`tokens` and `trained_tokens` are those of usable rows, after truncation. `lengths` are of all, before it."""

    rows: int = 0
    usable_rows: int = 0
    truncated_rows: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    columns: dict[str, str] = field(default_factory=dict)
    lengths: Counter[int] = field(default_factory=Counter)
    unused: Unused = field(default_factory=Unused)
    _remarks: Counter[str] = field(default_factory=Counter)
    _first_places: dict[str, str] = field(default_factory=dict)

    def remark(self, what: str, place: str) -> None:
        self._remarks[what] += 1
        self._first_places.setdefault(what, place)

    def warnings(self) -> list[str]:
        """The warnings that come from tokenizing. `unused` has those that come from reading."""
        return [
            f"{count} of {self.rows} rows{what} (first at {self._first_places[what]})"
            for what, count in self._remarks.items()
        ]


def length_limit(args: Mapping[str, Any]) -> int | None:
    """How many of a row's first tokens the trainer keeps, given `train.args`. None where it keeps the end."""
    # trl's default way of packing cuts a long row too.
    if args.get("packing") and args.get("packing_strategy", "bfd") != "bfd":
        return None
    if not args.get("packing") and args.get("truncation_mode") == "keep_end":
        return None
    limit = args.get("max_length", _DEFAULT_MAX_LENGTH)
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise InputError(f"train.args.max_length: {limit!r:.60} is not a number of tokens. Give one above 0, or null.")
    return limit


def stream(
    source: rows.Source,
    tokenizer: Any,
    max_length: int | None,
    tally: Tally,
    token: str | None = None,
    only_the_start: bool = False,
    loss: tokens.Loss | None = None,
) -> Iterator[Example]:
    """Yields every row, also those with nothing to learn, and raises at the end if all were so."""
    encode = tokens.Encoder(tokenizer, max_length, loss)
    shortest_need = None
    for found in rows.read(source, token, only_the_start, tally.unused):
        try:
            encoded = encode(found.row, is_pair="prompt" in found.layout)
        except InputError as error:
            raise InputError(f"{found.place}: {error}") from None
        labels = encoded.labels[:max_length]
        # The first token is never predicted.
        trained = len(labels[1:]) - labels[1:].count(tokens.IGNORED)
        example = Example(found.place, encoded.input_ids, encoded.labels, len(labels), trained)
        _count(tally, example, found, encoded.remarks)
        if not trained and any(label != tokens.IGNORED for label in encoded.labels[1:]):
            shortest_need = min(shortest_need or len(encoded.labels), len(encoded.labels))
        yield example
    if not tally.usable_rows and shortest_need is None:
        raise InputError(
            f"{source.location}: all {tally.rows} rows are empty, or have only answers of weight 0. "
            "Fill them in, or map other columns."
        )
    if not tally.usable_rows:
        raise InputError(
            f"{source.location}: none of {tally.rows} rows has an answer within its first {max_length} tokens. "
            f"Raise train.args.max_length: rows are {shortest_need} to {max(tally.lengths)} tokens long."
        )


def held_out(share: float, usable_rows: int) -> int:
    held = rows.held_out(share, usable_rows)
    if held >= usable_rows:
        raise InputError(f"train.data.eval leaves none of {usable_rows} usable rows to train on. Lower it.")
    return held


def _count(tally: Tally, example: Example, found: rows.LocatedRow, remarks: Sequence[str]) -> None:
    tally.rows += 1
    tally.lengths[len(example.input_ids)] += 1
    tally.columns = {**found.layout, **tally.columns}
    is_cut = example.kept < len(example.input_ids)
    if not example.trained:
        why = f"no answer within {example.kept} tokens. Raise train.args.max_length" if is_cut else "they are empty"
        if not isinstance(found.row, str) and all(
            "weight" in turn for turn in found.row if turn["role"] == "assistant"
        ):
            why = "every answer in them has weight 0"
        tally.remark(f" are left out: {why}", example.place)
        return
    tally.usable_rows += 1
    tally.tokens += example.kept
    tally.trained_tokens += example.trained
    if is_cut:
        tally.truncated_rows += 1
        tally.remark(
            f" are cut at {example.kept} tokens, and lose their end. Raise train.args.max_length", example.place
        )
    for remark in remarks:
        tally.remark(f": {remark}", example.place)
