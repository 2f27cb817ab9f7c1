"""Streams tokenized rows and keeps count. Training and `launch data` both go through here."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import rows, tokens
from podlaunch_payload.train.data.turns import Row
from podlaunch_payload.train.data.unused import Unused


@dataclass(frozen=True)
class TokenSequence:
    """`input_ids` and `labels` are whole. The trainer cuts them to `kept` tokens, of which `trained` have a loss."""

    name: str
    input_ids: list[int]
    labels: list[int]
    kept: int
    trained: int


@dataclass(frozen=True)
class Example:
    """A tokenized row. `columns` is what the trainer's data set holds for it."""

    place: str
    sequences: list[TokenSequence]
    columns: Mapping[str, Any]

    @property
    def is_usable(self) -> bool:
        return all(sequence.trained for sequence in self.sequences)

    @property
    def length(self) -> int:
        """The length of its longest sequence, before truncation."""
        return max(len(sequence.input_ids) for sequence in self.sequences)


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


def stream(
    source: rows.Source,
    tokenizer: Any,
    max_length: int | None,
    tally: Tally,
    token: str | None = None,
    only_the_start: bool = False,
    args: Mapping[str, Any] | None = None,
) -> Iterator[Example]:
    """Yields every row, also those with nothing to learn, and raises at the end if all were so."""
    encode = source.objective.encoder(tokenizer, args or {}, max_length)
    shortest_need = None
    for found in rows.read(source, token, only_the_start, tally.unused):
        try:
            encoded = encode(found.row, found.layout)
        except InputError as error:
            raise InputError(f"{found.place}: {error}") from None
        sequences = [_truncated(name, sequence, max_length) for name, sequence in encoded.sequences.items()]
        example = Example(found.place, sequences, encoded.columns)
        tally.columns = {**found.layout, **tally.columns}
        _count(tally, example, source.objective.sequences(found.row))
        if example.is_usable:
            for remark in dict.fromkeys(text for sequence in encoded.sequences.values() for text in sequence.remarks):
                tally.remark(f": {remark}", example.place)
        elif all(_count_trained(sequence.labels) for sequence in sequences):  # so truncation made it unusable
            shortest_need = min(shortest_need or example.length, example.length)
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


def _truncated(name: str, encoded: tokens.Encoded, max_length: int | None) -> TokenSequence:
    kept_labels = encoded.labels[:max_length]
    return TokenSequence(name, encoded.input_ids, encoded.labels, len(kept_labels), _count_trained(kept_labels))


def _count_trained(labels: list[int]) -> int:
    predicted = labels[1:]  # the first token is never predicted
    return len(predicted) - predicted.count(tokens.IGNORED)


def _count(tally: Tally, example: Example, contents: list[Row]) -> None:
    """Add an example to the tally. `contents` are the conversations or texts that it was made from."""
    tally.rows += 1
    tally.lengths[example.length] += 1
    kept = max(sequence.kept for sequence in example.sequences)
    is_cut = kept < example.length
    if not example.is_usable:
        if any(map(_has_only_context, contents)):
            reason = "every answer in them has weight 0"
        elif is_cut:
            reason = f"no answer within {kept} tokens. Raise train.args.max_length"
        else:
            reason = "they are empty"
        tally.remark(f" are left out: {reason}", example.place)
        return
    tally.usable_rows += 1
    tally.tokens += sum(sequence.kept for sequence in example.sequences)
    tally.trained_tokens += sum(sequence.trained for sequence in example.sequences)
    if is_cut:
        tally.truncated_rows += 1
        tally.remark(f" are cut at {kept} tokens, and lose their end. Raise train.args.max_length", example.place)


def _has_only_context(row: Row) -> bool:
    return not isinstance(row, str) and all("weight" in turn for turn in row if turn["role"] == "assistant")
