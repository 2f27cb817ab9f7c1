"""Streams tokenized rows and counts them. Training and `launch data` both use this module, so they agree."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import rows, tokens
from podlaunch_payload.train.data.unused import Unused

_MAX_TOKENS_WARNINGS = 5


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
    """A tokenized row. `columns` is what the trainer's data set holds for it.

    A row that needs no answer is a prompt, which is of no use if it is cut.
    """

    place: str
    sequences: list[TokenSequence]
    columns: Mapping[str, Any]
    needs_answer: bool = True

    @property
    def is_usable(self) -> bool:
        if self.needs_answer:
            return all(sequence.trained for sequence in self.sequences)
        return all(0 < sequence.kept == len(sequence.input_ids) for sequence in self.sequences)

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
    # The number of sequences of each name in the usable rows.
    sequence_counts: Counter[str] = field(default_factory=Counter)
    # The length of the shortest row that truncation made unusable.
    shortest_lost: int | None = None
    unused: Unused = field(default_factory=Unused)
    # The number of rows that each warning applies to, and the place of the first.
    _warning_counts: Counter[str] = field(default_factory=Counter)
    _first_places: dict[str, str] = field(default_factory=dict)
    # Each `TokensWarning` so far, and how many different ones may be counted by themselves. A part of a source has no
    # limit, since the first in the whole source are known only when the parts are added up.
    _tokens_warnings: dict[str, None] = field(default_factory=dict)
    max_tokens_warnings: int | None = _MAX_TOKENS_WARNINGS

    def warn(self, text: str, place: str) -> None:
        """Count a row towards a warning. `text` continues the words "3 of 10 rows"."""
        self._warning_counts[text] += 1
        self._first_places.setdefault(text, place)

    def update(self, later: "Tally") -> None:
        """Add the counts of the rows that follow. `unused` is left as it is."""
        self.rows += later.rows
        self.usable_rows += later.usable_rows
        self.truncated_rows += later.truncated_rows
        self.tokens += later.tokens
        self.trained_tokens += later.trained_tokens
        self.columns = later.columns | self.columns
        self.lengths.update(later.lengths)
        self.sequence_counts.update(later.sequence_counts)
        self.shortest_lost = min(filter(None, (self.shortest_lost, later.shortest_lost)), default=None)
        counted_as = {f": {text}": f": {self.limited(text)}" for text in later._tokens_warnings}
        for text, count in later._warning_counts.items():
            self._warning_counts[counted_as.get(text, text)] += count
            self._first_places.setdefault(counted_as.get(text, text), later._first_places[text])

    def limited(self, tokens_warning: str) -> str:
        """Return the warning under which a `TokensWarning` is counted."""
        if self.max_tokens_warnings is None or len(self._tokens_warnings) < self.max_tokens_warnings:
            self._tokens_warnings[str(tokens_warning)] = None
        return tokens_warning if tokens_warning in self._tokens_warnings else tokens.TokensWarning.GENERAL

    def warnings(self) -> list[str]:
        """Return the warnings from tokenizing. Those from reading are in `unused`."""
        return [
            f"{count} of {self.rows} rows{text} (first at {self._first_places[text]})"
            for text, count in self._warning_counts.items()
        ]


class Maker:
    """Tokenizes the parsed rows of one source. `args` are the job's trainer arguments."""

    def __init__(self, source: rows.Source, tokenizer: Any, max_length: int | None, args: Mapping[str, Any]) -> None:
        self._objective, self._max_length = source.objective, max_length
        self._encode = source.objective.encoder(tokenizer, args, max_length)

    def example(self, located: rows.LocatedRow, tally: Tally) -> Example:
        """Return a row's example, usable or not, and count it in `tally`."""
        try:
            encoded = self._encode(located.row, located.layout)
        except InputError as error:
            raise InputError(f"{located.place}: {error}") from None
        sequences = [_truncated(name, sequence, self._max_length) for name, sequence in encoded.sequences.items()]
        example = Example(located.place, sequences, encoded.columns, self._objective.rows_have_answers)
        length = example.length
        tally.columns = {**located.layout, **tally.columns}
        tally.rows += 1
        tally.lengths[length] += 1
        warnings = [
            tally.limited(text) if isinstance(text, tokens.TokensWarning) else text
            for sequence in encoded.sequences.values()
            for text in sequence.warnings
        ]
        if not example.is_usable:
            self._count_left_out(example, located.row, tally)
            return example
        tally.usable_rows += 1
        for sequence in sequences:
            tally.tokens += sequence.kept
            tally.trained_tokens += sequence.trained
            tally.sequence_counts[sequence.name] += 1
        if (kept := self._max_length) and kept < length:
            tally.truncated_rows += 1
            tally.warn(f" are cut at {kept} tokens, and lose their end. Raise train.args.max_length", example.place)
        for warning in dict.fromkeys(warnings):
            tally.warn(f": {warning}", example.place)
        return example

    def _count_left_out(self, example: Example, row: Any, tally: Tally) -> None:
        kept = max(sequence.kept for sequence in example.sequences)
        is_cut = kept < example.length
        if example.needs_answer and any(map(_has_only_context, self._objective.sequences(row))):
            reason = "every answer in them has weight 0"
        elif not is_cut:
            reason = "they are empty"
        elif example.needs_answer:
            reason = f"no answer within {kept} tokens. Raise train.args.max_length"
        else:
            reason = f"the prompt has more than {kept} tokens. Raise train.args.max_prompt_length"
        tally.warn(f" are left out: {reason}", example.place)
        if all(_count_trained(each.labels) for each in example.sequences) if example.needs_answer else is_cut:
            tally.shortest_lost = min(tally.shortest_lost or example.length, example.length)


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
    maker = Maker(source, tokenizer, max_length, args or {})
    for located in rows.read(source, token, may_stop_early, tally.unused):
        yield maker.example(located, tally)
    check_any_usable(source, tally, max_length)


def check_any_usable(source: rows.Source, tally: Tally, max_length: int | None) -> None:
    """Raise InputError if a source has no usable row."""
    if tally.usable_rows:
        return
    if tally.shortest_lost is None:
        raise InputError(
            f"{source.location}: all {tally.rows} rows are empty, or have only answers of weight 0. "
            "Fill them in, or map other columns."
        )
    if source.objective.rows_have_answers:
        problem = f"has an answer within its first {max_length} tokens. Raise train.args.max_length"
    else:
        problem = f"has a prompt of at most {max_length} tokens. Raise train.args.max_prompt_length"
    lengths = f"rows are {tally.shortest_lost} to {max(tally.lengths)} tokens long"
    raise InputError(f"{source.location}: none of {tally.rows} rows {problem}: {lengths}.")


def _truncated(name: str, encoded: tokens.Encoded, max_length: int | None) -> TokenSequence:
    kept_labels = encoded.labels[:max_length]
    return TokenSequence(name, encoded.input_ids, encoded.labels, len(kept_labels), _count_trained(kept_labels))


def _count_trained(labels: list[int]) -> int:
    predicted = labels[1:]  # the first token is never predicted
    return len(predicted) - predicted.count(tokens.IGNORED)


def _has_only_context(row: object) -> bool:
    return isinstance(row, list) and all("weight" in turn for turn in row if turn["role"] == "assistant")
