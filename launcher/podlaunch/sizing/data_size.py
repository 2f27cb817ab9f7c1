"""How many rows and tokens a job's data has: from a sample, or as `launch data` has counted them."""

import collections
import contextlib
import dataclasses
import hashlib
import time
from dataclasses import dataclass
from pathlib import Path

from podlaunch import paths
from podlaunch.deploy import bucket_cache
from podlaunch.progress import ignore
from podlaunch.sizing.modelfiles import ModelFiles
from podlaunch.sizing.tokenizing import BYTES_PER_TOKEN, TokenCounter
from podlaunch_payload import records
from podlaunch_payload.train.data import rows, turns
from podlaunch_payload.train.data.tokenizer import own_template
from podlaunch_payload.train.data.turns import Row, TokenIds
from podlaunch_payload.train.recipe import Recipe, is_local

# These limits keep a plan quick on a large data set.
_READ_CHARACTERS, _READ_ROWS = 16_000_000, 20_000
_TOKENIZED_CHARACTERS = 400_000
_LONGEST_ROWS = 8
# Changes to remote data cannot be seen from here, so its cached counts expire.
_REMOTE_CACHE_SECONDS = 24 * 3600
_HOW_TO_COUNT = "`launch data` counts them all, for later plans too"


@dataclass(frozen=True)
class DataSize:
    """The size of an epoch's rows and the held-out rows together, after truncation. Each source's is cached."""

    rows: int | None = None
    tokens: int | None = None
    lengths: list[list[int]] | None = None  # pairs of a length and how many rows have it, shortest first
    knows_longest: bool = True  # False if only the first rows were read
    note: str = ""
    held_out: int = 0  # how many of `rows` are held out
    source_rows: list[int] = dataclasses.field(default_factory=list)  # of each source, before repeating; 0 if unknown


def survey(recipe: Recipe, files: ModelFiles, profile: str) -> DataSize:
    """Return the data's size from the cache, or estimate it from a sample. Errors in reading the rows are raised."""
    return _of_epoch(recipe, [_survey_source(recipe, source, files, profile) for source in recipe.training_sources()])


def _of_epoch(recipe: Recipe, sizes: list[DataSize]) -> DataSize:
    """Combine the sizes of the recipe's sources, each counted as often as an epoch draws it."""
    totals = [size.rows or 0 for size in sizes]
    held = [min(total, data.held_out(total)) for data, total in zip(recipe.mixture, totals, strict=True)]
    is_counted = all(totals)
    if is_counted:
        drawn = recipe.rows_drawn([total - count for total, count in zip(totals, held, strict=True)])
        counts = [training + count for training, count in zip(drawn, held, strict=True)]
    else:  # only the shares matter then, for the lengths
        counts = recipe.rows_drawn([_READ_ROWS] * len(sizes))
    lengths, tokens = collections.Counter[int](), 0.0
    for size, count in zip(sizes, counts, strict=True):
        tokens += (size.tokens or 0) * count / (size.rows or 1)
        # A single source keeps the counts of its sample.
        scale = count / sum(number for _, number in size.lengths) if size.lengths and len(sizes) > 1 else 1
        for length, number in size.lengths or ():
            lengths[length] += max(1, round(number * scale))
    return DataSize(
        rows=sum(counts) if is_counted else None,
        tokens=round(tokens) if is_counted else None,
        lengths=[list(pair) for pair in sorted(lengths.items())],
        knows_longest=all(size.knows_longest for size in sizes),
        note="; ".join(dict.fromkeys(size.note for size in sizes if size.note)),
        held_out=sum(held) if is_counted else 0,
        source_rows=totals,
    )


def _survey_source(recipe: Recipe, given: rows.Source, files: ModelFiles, profile: str) -> DataSize:
    """Return the size of one source, with each of its rows counted once."""
    with contextlib.suppress(OSError, records.RecordError):
        path = _cache_path(recipe, given)
        if is_local(given.location) or time.time() - path.stat().st_mtime < _REMOTE_CACHE_SECONDS:
            return records.load(DataSize, path)
    place = bucket_cache.of_data("train.data", given.location, profile, ignore, bucket_cache.CHECKED_BYTES)
    source = dataclasses.replace(given, location=place)
    sample, is_whole = _first_rows(source)
    count = TokenCounter(files, recipe.args, recipe.special_tokens, not source.objective.rows_have_answers)
    lengths, is_sampled = _lengths(sample, count)
    limit = recipe.length_limit
    if limit and not source.objective.rows_have_answers:  # a prompt is never cut, so a longer one is left out
        lengths = [row for row in lengths if max(row) <= limit] or lengths
    kept_by_row = [[min(length, limit or length) for length in row] for row in lengths]
    kept = [max(row) for row in kept_by_row]  # a row's sequences are padded to one length
    total = len(sample) if is_whole else _count_rows(source)
    total = total and round(total * len(lengths) / len(sample))
    note = f"tokens are estimated from a sample; {_HOW_TO_COUNT}" if is_sampled or not is_whole else ""
    if not count.has_tokenizer:
        note = f"without the model's tokenizer.json, a token is taken as {BYTES_PER_TOKEN} bytes"
        longest = 2 * max(map(max, lengths))  # code and non-Latin text have more tokens for each byte
        kept.append(min(longest, limit or longest))
    size = DataSize(
        rows=total,
        tokens=round(total * sum(map(sum, kept_by_row)) / len(lengths)) if total else None,
        lengths=[list(pair) for pair in sorted(collections.Counter(kept).items())],
        knows_longest=is_whole,
        note=note if total else f"the Hub does not say how many rows {source.location} has; {_HOW_TO_COUNT}",
    )
    if count.has_tokenizer:
        remember(recipe, given, size)
    return size


def remember(recipe: Recipe, source: rows.Source, size: DataSize) -> None:
    """Cache the size of one of the recipe's sources for later plans."""
    with contextlib.suppress(OSError):
        records.save(_cache_path(recipe, source), size, durable=False)


def _cache_path(recipe: Recipe, source: rows.Source) -> Path:
    """Return a path whose name changes with the data, the tokenizer and the settings that affect tokens."""
    read = rows.local_files(source) if is_local(source.location) else []
    read += sorted(Path(recipe.model).glob("*.j*")) if is_local(recipe.model) else []
    stats = [(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in read]
    settings = (recipe.length_limit, own_template(recipe.args), recipe.token_args, recipe.special_tokens)
    key = (source, stats, recipe.model, recipe.revision, settings)
    return paths.cache() / "counts" / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:24]}.json"


def _first_rows(source: rows.Source) -> tuple[list[list[Row | TokenIds]], bool]:
    """Return the sequences of each of the first rows, and whether those rows are the whole data set."""
    sample, characters = list[list[Row | TokenIds]](), 0
    for located in rows.read(source, may_stop_early=True):
        if characters > _READ_CHARACTERS or len(sample) == _READ_ROWS:
            return sample, False
        sample.append(list(source.objective.sequences(located.row)))
        characters += _size(sample[-1])
    return sample, True


def _size(sequences: list[Row | TokenIds]) -> int:
    """Return the number of characters in a row's sequences."""
    return sum(map(turns.size, sequences))


def _lengths(sample: list[list[Row | TokenIds]], count: TokenCounter) -> tuple[list[list[int]], bool]:
    """Return the lengths in tokens of each row's sequences, and whether some of them are estimates.

    The rows are sorted by size and grouped, and the middle row of a group stands for the group. The longest rows
    decide the peak memory, so each of those is tokenized.
    """
    ordered = sorted(sample, key=_size)
    stride = 1 + sum(map(_size, ordered)) // _TOKENIZED_CHARACTERS
    usual, longest = ordered[:-_LONGEST_ROWS], ordered[-_LONGEST_ROWS:]
    groups = [usual[start : start + stride] for start in range(0, len(usual), stride)] + [[row] for row in longest]
    middles = [group[len(group) // 2] for group in groups]
    counts = iter(count([sequence for row in middles for sequence in row]))
    lengths = []
    for middle, group in zip(middles, groups, strict=True):
        lengths += [[next(counts) for _ in middle]] * len(group)
    return lengths, stride > 1


def _count_rows(source: rows.Source) -> int | None:
    if is_local(source.location):
        total: int | None = sum(_rows_in(path, source) for path in rows.local_files(source))
    else:
        total = _rows_on_hub(source)
    return min(filter(None, (total, source.limit)), default=None)


def _rows_in(path: Path, source: rows.Source) -> int:
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        with path.open("rb") as file:
            return sum(not line.isspace() for line in file)
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet

        return int(pyarrow.parquet.read_metadata(path).num_rows)
    return rows.count(dataclasses.replace(source, location=str(path)))


def _rows_on_hub(source: rows.Source) -> int | None:
    import huggingface_hub

    with contextlib.suppress(Exception):  # a data set's card may hold anything
        card = huggingface_hub.dataset_info(source.location, revision=source.revision, timeout=10).card_data
        info = card["dataset_info"] if card else []
        subsets = [info] if isinstance(info, dict) else info
        subset = next(entry for entry in subsets if source.subset in (None, entry.get("config_name")))
        return int(next(split["num_examples"] for split in subset["splits"] if split["name"] == source.split))
    return None
