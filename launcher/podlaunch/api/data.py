"""Shows a job's rows as the model will see them, by the code that training uses. Needs no torch and no host."""

import itertools
import time
from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from podlaunch import paths
from podlaunch.deploy import bucket_cache
from podlaunch.errors import InputError
from podlaunch.progress import Event, Report, ignore
from podlaunch.runs.chains import pinning
from podlaunch.runs.submit import data_checks, generation_checks
from podlaunch.sizing import data_size
from podlaunch.spec.jobfile import find_job, load_job
from podlaunch_payload.train.data import dataset, mixture, precheck, rows, tokenized, tokens
from podlaunch_payload.train.data.examples import Example, TokenSequence
from podlaunch_payload.train.recipe import Recipe

_PROGRESS_SECONDS = 5
_DEFAULT_SEED = 42  # of every trainer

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
    source: int = 0  # its index in `DataSummary.sources`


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
class SourceSummary:
    """One source of `train.data`. Its rows and tokens are counted once each, including those that are held out.

    An epoch draws `drawn_rows` rows from it, which is `share` of the epoch's rows, and each of its training rows
    `repeats` times on average. `token_share` is its share of the epoch's tokens, from its rows' mean length.
    """

    path: str
    rows: int
    share: float
    weight: float | None
    usable_rows: int
    held_out_rows: int
    drawn_rows: int
    repeats: float
    tokens: int
    trained_tokens: int
    token_share: float
    columns: dict[str, str]
    files: list[str]


@dataclass(frozen=True)
class DataSummary:
    """What a job's data holds.

    The counts cover each row of each source once, including held-out rows. Only `train_rows`, which is the size of an
    epoch, counts a mixture's repeats. Tokens are those of usable rows, after truncation.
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
    sources: list[SourceSummary] = field(default_factory=list)


def inspect_data(
    job: str | Path | None = None, *, overrides: Sequence[str] = (), show: int = 3, report: Report = ignore
) -> DataSummary:
    """Tokenize every row of a job's data, and return a summary.

    Args:
        job: A job file or a bundled recipe's name. None is this folder's job, or the default recipe if there is none.
        overrides: Changes to the job, each `key=value` as for --set.
        show: How many of each source's first rows to return in full. Its first row that is left out is returned too.
        report: Called with each progress event.
    """
    path = find_job(job)
    try:
        return _inspect(path, overrides, show, report)
    except InputError:
        # Tokenizing parses every row, so loading the job did not. A run would report an error from that first.
        load_job(path, overrides)
        raise


def _inspect(path: Path, overrides: Sequence[str], show: int, report: Report) -> DataSummary:
    job_file = pinning.pin(load_job(path, overrides, check_rows=False))[0]
    recipe = job_file.job.train
    if recipe is None:
        raise InputError(f"{path} has no `train` section, and a script reads its own data. Name a job that has one.")
    given, recipe = recipe, bucket_cache.of_recipe(recipe, "", report)
    max_length = recipe.length_limit
    with data_checks.reaching_the_hub():
        tokenizer, progress = precheck.load_tokenizer(recipe, None), _progress(report)

        def load(source: rows.Source) -> tokenized.Tokenized:
            args, wanted = recipe.trainer_args, 0 if source.is_evaluation else show
            return tokenized.of(
                source, tokenizer, max_length, args, cache=paths.tokenized(), show=wanted, progress=progress
            )

        sets = dataset.divide(recipe, load, recipe.trainer_args.get("seed", _DEFAULT_SEED))
    tallies, unused = [part.source.tally for part in sets.training], sets.unused()
    for source, tally in zip(given.training_sources(), tallies, strict=True):
        size = data_size.DataSize(tally.usable_rows, tally.tokens, _truncated_lengths(tally.lengths, max_length))
        data_size.remember(given, source, size)
    about_generation = generation_checks.check(job_file, None, "", report)
    return DataSummary(
        rows=sum(tally.rows for tally in tallies),
        usable_rows=sum(tally.usable_rows for tally in tallies),
        tokens=sum(tally.tokens for tally in tallies),
        trained_tokens=sum(tally.trained_tokens for tally in tallies),
        truncated_rows=sum(tally.truncated_rows for tally in tallies),
        train_rows=sum(sets.drawn),
        eval_rows=sum(len(part.indices) for part in sets.evaluation),
        max_length=max_length,
        lengths=_summarize_lengths(sum((tally.lengths for tally in tallies), Counter[int]())),
        source=", ".join(data.path for data in given.mixture),
        model=given.model,
        columns=dict(ChainMap(*(tally.columns for tally in tallies))),
        warnings=given.warnings()
        + mixture.twice_read_warnings(recipe.training_sources())
        + sets.warnings()
        + about_generation,
        shown=[
            _shown_row(example, sequence, tokenizer, index)
            for index, part in enumerate(sets.training)
            for example in part.source.shown
            for sequence in example.sequences
        ],
        files=list(dict.fromkeys(unused.files)),
        skipped_files=list(unused.skipped_files),
        unused_fields=dict(unused.fields),
        sources=_summarize_sources(given, sets),
    )


def _summarize_sources(given: Recipe, sets: dataset.Sets) -> list[SourceSummary]:
    tallies = [part.source.tally for part in sets.training]
    drawn_tokens = [count * tally.tokens / tally.usable_rows for count, tally in zip(sets.drawn, tallies, strict=True)]
    return [
        SourceSummary(
            path=data.path,
            rows=tally.rows,
            share=drawn / sum(sets.drawn),
            weight=data.weight,
            usable_rows=tally.usable_rows,
            held_out_rows=tally.usable_rows - len(part.indices),
            drawn_rows=drawn,
            repeats=drawn / len(part.indices),
            tokens=tally.tokens,
            trained_tokens=tally.trained_tokens,
            token_share=own_tokens / sum(drawn_tokens),
            columns=tally.columns,
            files=tally.unused.files,
        )
        for data, part, tally, drawn, own_tokens in zip(
            given.mixture, sets.training, tallies, sets.drawn, drawn_tokens, strict=True
        )
    ]


def _progress(report: Report) -> Callable[[int], None]:
    reported = time.monotonic()

    def note(count: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            report(Event("detail", f"{count:,} rows so far; --set train.data.limit=N looks at the first N"))

    return note


def _shown_row(example: Example, sequence: TokenSequence, tokenizer: Any, source: int) -> ShownRow:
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
    return ShownRow(place, example.is_usable, spans, sequence.input_ids[kept], sequence.labels[kept], source)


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
