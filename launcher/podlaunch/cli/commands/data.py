import math
import re

import click

from podlaunch import api
from podlaunch.cli import options, output
from podlaunch_payload.train.data import globs

_BAR_WIDTH = 30
_LONGEST_SPAN = 1200
_MAX_FILES = 30
# Control characters and text direction marks. The model sees them, so they are printed as escapes and not dropped.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@click.command()
@options.job
@options.overrides
@click.option(
    "--show", type=click.IntRange(0), default=3, show_default=True, metavar="N", help="Print N rows of each source."
)
@options.as_json
def command(job: str | None, overrides: tuple[str, ...], show: int, as_json: bool) -> None:
    """JOB is a job file or the name of a bundled recipe, and defaults to ./launch.yaml. Every row is tokenized on this
    machine, as it would be in training. The model learns only from the lines marked `trained`.
    """
    with output.Reporter(stdout_is_taken=True) as report:
        summary = api.inspect_data(job, overrides=overrides, show=show, report=report)
    if as_json:
        output.as_json(summary)
    else:
        for row in summary.shown:
            _print_row(row)
        _print_sources(summary)
        _print_counts(summary)
        if len(summary.sources) > 1:
            _print_mixture(summary.sources)
    for warning in summary.warnings:
        output.note(f"warning: {warning}")


def _print_row(row: api.ShownRow) -> None:
    output.line(f"{row.place}: {sum(span.tokens for span in row.spans):,} tokens{'' if row.usable else ', left out'}")
    for span in row.spans:
        text, half = span.text, _LONGEST_SPAN // 2
        if len(text) > _LONGEST_SPAN + 100:
            text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
        text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
        for line in text.replace("\n", "\\n\n").removesuffix("\n").split("\n"):
            output.line(f"  {span.kind:>7} {'>' if span.kind == 'trained' else '|'} {line}")
    output.line("")


def _print_source(label: str, source: api.SourceSummary, paths: list[str]) -> None:
    fields = ", ".join(part if part == name else f"{name} as {part}" for part, name in source.columns.items())
    output.line(f"{label:<8} {source.path} ({fields})")
    if paths != [source.path]:
        glob = globs.of_path(source.path)
        _print_files("Files", [path.removeprefix(f"{glob.root if glob else source.path}/") for path in paths])


def _print_files(label: str, names: list[str]) -> None:
    if len(names) > _MAX_FILES:
        names = [*names[:_MAX_FILES], f"and {len(names) - _MAX_FILES:,} more, which --json lists"]
    for index, name in enumerate(names):
        output.line(f"{'' if index else label:<9}{name}")


def _print_sources(summary: api.DataSummary) -> None:
    if len(summary.sources) == 1:
        _print_source("Data", summary.sources[0], summary.files)
        return
    for index, source in enumerate(summary.sources):
        _print_source(f"Source {index}", source, source.files)
    trained = {path for source in summary.sources for path in source.files}
    _print_files("Eval", [path for path in summary.files if path not in trained])


def _print_mixture(sources: list[api.SourceSummary]) -> None:
    header = ("SOURCE", "WEIGHT", "USABLE ROWS", "TOKENS", "HELD OUT", "DRAWN", "SHARE", "TOKEN SHARE", "REPEATS")
    rows = [
        (
            index,
            f"{source.weight:g}" if source.weight else "-",
            *(f"{count:,}" for count in (source.usable_rows, source.tokens, source.held_out_rows, source.drawn_rows)),
            *(f"{share:.1%}" for share in (source.share, source.token_share)),
            f"{source.repeats:,.2f}",
        )
        for index, source in enumerate(sources)
    ]
    output.line("")
    output.table(header, rows)


def _print_counts(summary: api.DataSummary) -> None:
    lengths = summary.lengths
    limit = f"rows are cut at {summary.max_length:,}" if summary.max_length else "rows are counted whole"
    use = "drawn in an epoch" if len(summary.sources) > 1 else "for training"
    output.line(f"Model    {summary.model}")
    output.line(
        f"Rows     {summary.rows:,} read, {summary.usable_rows:,} usable, {summary.truncated_rows:,} of them cut; "
        f"{summary.train_rows:,} {use}, {summary.eval_rows:,} for evaluation"
    )
    share = summary.trained_tokens / summary.tokens
    trained = f"of which {summary.trained_tokens:,} are trained ({share:.0%}); {limit}"
    if not summary.trained_tokens:  # a usable row has none only if it is a prompt
        trained = "all in prompts; the model is trained on the completions that it writes"
    output.line(f"Tokens   {summary.tokens:,}, {trained}")
    output.line(
        f"Lengths  shortest {lengths.min:,}, median {lengths.median:,}, 90% within {lengths.p90:,}, "
        f"99% within {lengths.p99:,}, longest {lengths.max:,}"
    )
    for longest, count in lengths.up_to.items():
        bar = "#" * math.ceil(_BAR_WIDTH * count / max(lengths.up_to.values()))
        output.line(f"  up to {longest:>7,}  {bar:<{_BAR_WIDTH}}  {count:,}")
