"""Shows a job's rows as the model will see them, by the code that training uses. Needs no torch and no host."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from podlaunch import paths
from podlaunch.deploy import bucket_cache
from podlaunch.errors import InputError
from podlaunch.progress import Event, Report, ignore
from podlaunch.runs.submit import data_checks
from podlaunch.sizing import data_size
from podlaunch.spec.jobfile import find_job, load_job
from podlaunch_payload.train.data import examples, precheck, tokenized, tokens
from podlaunch_payload.train.data.examples import Example, Tally, TokenSequence
from podlaunch_payload.train.data.unused import Unused

_PROGRESS_SECONDS = 5

SpanKind = Literal["context", "trained", "cut"]


@dataclass(frozen=True)
class Span:
    """A run of tokens that are all context, all trained on, or all cut off."""

    kind: SpanKind
    text: str
    tokens: int


@dataclass(frozen=True)
class ShownRow:
    """One row after tokenizing. `input_ids` and `labels` are as the trainer sees them, after truncation."""

    place: str
    usable: bool
    spans: list[Span]
    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Lengths:
    """The lengths of all rows before truncation. `up_to` counts them in bands, each named by its longest length."""

    min: int
    median: int
    p90: int
    p99: int
    max: int
    up_to: dict[int, int]


@dataclass(frozen=True)
class DataSummary:
    """What a job's data holds.

    The counts cover `train.data.path`, including held-out rows. Tokens are those of usable rows, after truncation.
    `files`, `skipped_files` and `unused_fields` cover the data for evaluation too. The last counts rows by field.
    """

    rows: int
    usable_rows: int
    tokens: int
    trained_tokens: int
    truncated_rows: int
    train_rows: int
    eval_rows: int
    max_length: int | None
    lengths: Lengths
    source: str
    model: str
    columns: dict[str, str]
    warnings: list[str]
    shown: list[ShownRow]
    files: list[str] = field(default_factory=list)
    skipped_files: list[str] = field(default_factory=list)
    unused_fields: dict[str, int] = field(default_factory=dict)


def inspect_data(
    job: str | Path | None = None, *, overrides: Sequence[str] = (), show: int = 3, report: Report = ignore
) -> DataSummary:
    """Tokenize every row of a job's data, and return a summary.

    Args:
        job: A job file or a bundled recipe's name. None is this folder's job, or the default recipe if there is none.
        overrides: Changes to the job, each `key=value` as for --set.
        show: How many of the first rows to return in full. The first row that is left out is returned too.
        report: Called with each progress event.
    """
    path = find_job(job)
    recipe = load_job(path, overrides).job.train
    if recipe is None:
        raise InputError(f"{path} has no `train` section, and a script reads its own data. Name a job that has one.")
    given, recipe = recipe, bucket_cache.of_recipe(recipe, "", report)
    data, max_length = recipe.mixture[0], recipe.length_limit
    with data_checks.reaching_the_hub():
        tokenizer = precheck.load_tokenizer(recipe, None)
        load = functools.partial(
            tokenized.of,
            tokenizer=tokenizer,
            max_length=max_length,
            args=recipe.trainer_args,
            cache=paths.tokenized(),
            progress=_progress(report),
        )
        training = load(recipe.training_sources()[0], show=show)
        eval_tally = load(source).tally if (source := next(iter(recipe.evaluation_sources()), None)) else Tally()
    tally, unused = training.tally, Unused()
    unused.update(tally.unused)
    unused.update(eval_tally.unused)
    shown = [_shown_row(example, sequence, tokenizer) for example in training.shown for sequence in example.sequences]
    data_size.remember(
        given,
        given.training_sources()[0],
        data_size.DataSize(tally.usable_rows, tally.tokens, _truncated_lengths(tally.lengths, max_length)),
    )
    held_out = examples.held_out(data.eval, tally.usable_rows) if isinstance(data.eval, float) else 0
    return DataSummary(
        rows=tally.rows,
        usable_rows=tally.usable_rows,
        tokens=tally.tokens,
        trained_tokens=tally.trained_tokens,
        truncated_rows=tally.truncated_rows,
        train_rows=tally.usable_rows - held_out,
        eval_rows=held_out or eval_tally.usable_rows,
        max_length=max_length,
        lengths=_summarize_lengths(tally.lengths),
        source=given.mixture[0].path,
        model=given.model,
        columns=tally.columns,
        warnings=given.warnings() + tally.warnings() + eval_tally.warnings() + unused.warnings(),
        shown=shown,
        files=unused.files,
        skipped_files=list(unused.skipped_files),
        unused_fields=dict(unused.fields),
    )


def _progress(report: Report) -> Callable[[int], None]:
    reported = time.monotonic()

    def note(count: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            report(Event("detail", f"{count:,} rows so far; --set train.data.limit=N looks at the first N"))

    return note


def _shown_row(example: Example, sequence: TokenSequence, tokenizer: Any) -> ShownRow:
    def kind_at(index: int) -> SpanKind:
        if index >= sequence.kept:
            return "cut"
        return "context" if sequence.labels[index] == tokens.IGNORED else "trained"

    spans = []
    for kind, indices in itertools.groupby(range(len(sequence.input_ids)), kind_at):
        ids = [sequence.input_ids[index] for index in indices]
        spans.append(Span(kind, tokenizer.decode(ids, clean_up_tokenization_spaces=False), len(ids)))
    place = f"{example.place} ({sequence.name})" if sequence.name else example.place
    kept = slice(sequence.kept)
    return ShownRow(place, example.is_usable, spans, sequence.input_ids[kept], sequence.labels[kept])


def _truncated_lengths(lengths: Counter[int], max_length: int | None) -> list[list[int]]:
    return [[min(length, max_length or length), count] for length, count in sorted(lengths.items())]


def _summarize_lengths(lengths: Counter[int]) -> Lengths:
    ordered = sorted(lengths)
    running = list(itertools.accumulate(lengths[length] for length in ordered))

    def percentile(percent: int) -> int:
        pairs = zip(ordered, running, strict=True)
        return next(length for length, count in pairs if count * 100 >= percent * running[-1])

    first, last = ((max(length, 1) - 1).bit_length() for length in (ordered[0], ordered[-1]))
    bands = {1 << power: 0 for power in range(first, last + 1)}
    for length, count in lengths.items():
        bands[1 << (max(length, 1) - 1).bit_length()] += count
    return Lengths(ordered[0], percentile(50), percentile(90), percentile(99), ordered[-1], bands)
