"""Data sets on the Hugging Face Hub."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train import retrying
from podlaunch_payload.train.data.formats import delimited, folders, slices
from podlaunch_payload.train.data.formats.base import Options, Record

# `datasets` itself tries again for a while when a connection fails.
_FOR_ALL_ROWS = retrying.Retries(if_busy=retrying.FOR_A_DOWNLOAD.if_busy, if_silent=1)


@dataclass(frozen=True)
class HubSet:
    name: str
    split: str
    subset: str | None
    revision: str | None
    token: str | None = field(repr=False)
    # The splits that the job reads apart from `split`, in the same notation.
    other_splits: str = ""


def read(source: HubSet, options: Options, only_the_start: bool, is_a_check: bool) -> Iterator[Record]:
    """Yields the set's rows. Raises ConnectionError when the Hub is out of reach, which a check waits less for."""
    import datasets

    try:
        yield from _retried(source, options, only_the_start, retrying.FOR_A_CHECK if is_a_check else _FOR_ALL_ROWS)
    except InputError:
        raise
    except datasets.exceptions.DatasetNotFoundError as error:
        raise InputError(
            f"{source.name} is neither a file here nor a data set that the Hub lets you read. Check the name"
            f"{' and the revision' if source.revision else ''}. "
            "If it is private or gated, set HF_TOKEN and list it under `secrets`."
        ) from error
    except Exception as error:  # `datasets` has no error of its own for most failures
        if retrying.is_unreachable(error):
            raise ConnectionError(
                f"{source.name}: the Hub does not answer. Check the network and HF_ENDPOINT."
            ) from error
        reason = str(error.__cause__ or error).strip().partition("\nExample")[0].replace("\n", " ").rstrip(".")
        advice = "Set train.data.subset." if "config" in reason.lower() else "Download its files, and name those."
        raise InputError(f"{source.name} cannot be read: {reason:.600}. {advice}") from error


def _retried(source: HubSet, options: Options, only_the_start: bool, retries: retrying.Retries) -> Iterator[Record]:
    """Starts again after an error that passes, and skips the rows that it has given."""
    given = failures = 0
    while True:
        before = given
        try:
            for record in itertools.islice(_records(source, options, only_the_start), given, None):
                given += 1
                yield record
            return
        except Exception as error:  # all that does not pass is raised again
            failures = failures if given == before else 0
            if not retrying.pause_after(error, failures, retries):
                raise
            failures += 1


def _records(source: HubSet, options: Options, only_the_start: bool) -> Iterator[Record]:
    import datasets

    builder = _builder(source)
    files, parts = builder.config.data_files or {}, slices.parse(source.split)
    for part in parts:
        if files and part.split not in files:
            raise InputError(f"{source.name} has no split '{part.split}'. {nearest(part.split, map(str, files))}")
    _report_the_rest(source, builder, options)
    if not parts:
        yield from _downloaded(source, builder, source.split)
    for part in parts:
        is_short = only_the_start or part.has_fixed_end
        if builder.name == "csv" and _has_usual_form(builder.config, files[part.split]):
            yield from part.cut(functools.partial(_tables, source, files[part.split], options))
        elif not (is_short and files) or datasets.config.HF_HUB_OFFLINE:
            yield from _downloaded(source, builder, str(part))
        elif part.has_fixed_start:
            yield from part.cut(functools.partial(_streamed, source, builder, part.split))
        else:
            # The split must be counted, but the other splits can stay where they are.
            alone = _builder(source, data_files={part.split: list(files[part.split])}) if len(files) > 1 else builder
            yield from _downloaded(source, alone, str(part), is_whole_set=alone is builder)


def _report_the_rest(source: HubSet, builder: Any, options: Options) -> None:
    """Tells of the set's splits, subsets and data files that the job does not read."""
    import datasets
    import huggingface_hub

    files, subsets = builder.config.data_files or {}, builder.builder_configs
    if options.encoding and builder.name != "csv":
        options.warn(f"train.data.encoding has no effect on {source.name}, which is not made of CSV files")
    if parts := slices.parse(source.split):
        used = {part.split for part in parts + slices.parse(source.other_splits)}
        for split in sorted(map(str, files.keys() - used)):
            options.note(f"the split {split} of {source.name}")
    if len(subsets) > 1 and not source.subset:
        options.note(f"the subsets of {source.name} other than {builder.config.name}")
    # With several subsets, the set's card says which files belong to each. Otherwise `datasets` goes by their names.
    if len(subsets) <= 1 and files and not datasets.config.HF_HUB_OFFLINE:
        listed = huggingface_hub.dataset_info(source.name, revision=source.revision, token=source.token).siblings
        in_splits = {url.partition("@")[2].partition("/")[2] for urls in files.values() for url in urls}
        names = [file.rfilename for file in listed or () if file.rfilename not in in_splits]
        if skipped := [name for name in names if folders.may_hold_rows(name)]:
            options.warn(
                f"{source.name}: {', '.join(skipped):.300} belong{'s' * (len(skipped) == 1)} to none of the set's "
                "splits, and will be skipped. To train on such a file, download it and name it as train.data"
            )


def _builder(source: HubSet, **choices: Any) -> Any:
    import datasets

    # Or it asks a second server for figures that are not needed, and waits long where only the Hub is let through.
    datasets.config.USE_PARQUET_EXPORT = False
    return datasets.load_dataset_builder(
        source.name, source.subset, revision=source.revision, token=source.token, **choices
    )


def _streamed(source: HubSet, builder: Any, split: str) -> Iterator[Record]:
    return _numbered(source, split, builder.as_streaming_dataset(split))


def _downloaded(source: HubSet, builder: Any, notation: str, is_whole_set: bool = True) -> Iterator[Record]:
    # The check is that every split of the set's card is there.
    builder.download_and_prepare(verification_mode=None if is_whole_set else "no_checks")
    return _numbered(source, notation, builder.as_dataset(notation))


def _numbered(source: HubSet, split: str, rows: Iterable[Any]) -> Iterator[Record]:
    return (Record(f"{source.name}: {split}, row {number}", fields) for number, fields in enumerate(rows, 1))


def _has_usual_form(config: Any, urls: list[str]) -> bool:
    return not (config.names or config.column_names) and all(url.endswith((".csv", ".tsv")) for url in urls)


def _tables(source: HubSet, urls: list[str], options: Options) -> Iterator[Record]:
    """`datasets` would read `007` as 7, and `NA` as nothing."""
    import datasets

    manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(token=source.token))
    for url in urls:
        path = Path(manager.download(url))
        yield from _table(path, f"{source.name}: {url.rpartition('/')[2]}", options)


def _table(path: Path, name: str, options: Options) -> Iterator[Record]:
    """Reads a downloaded table, and calls it `name` and not by its path in the cache."""
    renaming = dataclasses.replace(
        options,
        note=lambda what: options.note(what.replace(str(path), name)),
        warn=lambda warning: options.warn(warning.replace(str(path), name)),
    )
    for place, fields in delimited.read(path, renaming):
        yield Record(place.replace(str(path), name), fields)
