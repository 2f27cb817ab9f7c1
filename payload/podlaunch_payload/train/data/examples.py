"""Streams tokenized rows and counts them. Training and `launch data` both use this module, so they agree."""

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
    needs_answer: bool = True

    @property
    def is_usable(self) -> bool:
        return all(sequence.trained if self.needs_answer else sequence.kept for sequence in self.sequences)

    @property
    def length(self) -> int:
        """The length of its longest sequence, before truncation."""
        return max(len(sequence.input_ids) for sequence in self.sequences)


@dataclass
class Tally:
    """The counts of one source.

    `tokens` and `trained_tokens` cover the usable rows, after truncation. `lengths` covers all rows, before truncation.
    """

    rows: int = 0
    usable_rows: int = 0
    truncated_rows: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    columns: dict[str, str] = field(default_factory=dict)
    lengths: Counter[int] = field(default_factory=Counter)
    unused: Unused = field(default_factory=Unused)
    # The number of rows that each warning applies to, and the place of the first.
    _warning_counts: Counter[str] = field(default_factory=Counter)
    _first_places: dict[str, str] = field(default_factory=dict)

    def warn(self, text: str, place: str) -> None:
        """Count a row towards a warning. `text` continues the words "3 of 10 rows"."""
        self._warning_counts[text] += 1
        self._first_places.setdefault(text, place)

    def warnings(self) -> list[str]:
        """Return the warnings from tokenizing. Those from reading are in `unused`."""
        return [
            f"{count} of {self.rows} rows{text} (first at {self._first_places[text]})"
            for text, count in self._warning_counts.items()
        ]


def stream(
    source: rows.Source,
    tokenizer: Any,
    max_length: int | None,
    tally: Tally,
    token: str | None = None,
    may_stop_early: bool = False,
    args: Mapping[str, Any] | None = None,
) -> Iterator[Example]:
    """Yield every row, usable or not, and count it in `tally`. At the end, raise InputError if none was usable.

    `token` is the Hub's token, and `args` are the job's trainer arguments.
    """
    encode = source.objective.encoder(tokenizer, args or {}, max_length)
    shortest_lost = None  # the length of the shortest row that truncation made unusable
    for located in rows.read(source, token, may_stop_early, tally.unused):
        try:
            encoded = encode(located.row, located.layout)
        except InputError as error:
            raise InputError(f"{located.place}: {error}") from None
        sequences = [_truncated(name, sequence, max_length) for name, sequence in encoded.sequences.items()]
        example = Example(located.place, sequences, encoded.columns, source.objective.rows_have_answers)
        tally.columns = {**located.layout, **tally.columns}
        _count(tally, example, source.objective.sequences(located.row))
        if example.is_usable:
            for warning in dict.fromkeys(text for sequence in encoded.sequences.values() for text in sequence.warnings):
                tally.warn(f": {warning}", example.place)
        elif all(_count_trained(sequence.labels) for sequence in sequences):
            shortest_lost = min(shortest_lost or example.length, example.length)
        yield example
    if not tally.usable_rows and shortest_lost is None:
        raise InputError(
            f"{source.location}: all {tally.rows} rows are empty, or have only answers of weight 0. "
            "Fill them in, or map other columns."
        )
    if not tally.usable_rows:
        raise InputError(
            f"{source.location}: none of {tally.rows} rows has an answer within its first {max_length} tokens. "
            f"Raise train.args.max_length: rows are {shortest_lost} to {max(tally.lengths)} tokens long."
        )


def held_out(share: float, usable_rows: int) -> int:
    """Return how many rows are held out for evaluation. Raise InputError if that leaves none for training."""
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
        tally.warn(f" are left out: {reason}", example.place)
        return
    tally.usable_rows += 1
    tally.tokens += sum(sequence.kept for sequence in example.sequences)
    tally.trained_tokens += sum(sequence.trained for sequence in example.sequences)
    if is_cut:
        tally.truncated_rows += 1
        tally.warn(f" are cut at {kept} tokens, and lose their end. Raise train.args.max_length", example.place)


def _has_only_context(row: Row) -> bool:
    return not isinstance(row, str) and all("weight" in turn for turn in row if turn["role"] == "assistant")
