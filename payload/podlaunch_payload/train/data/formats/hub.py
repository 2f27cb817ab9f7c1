"""Reads data sets from the Hugging Face Hub."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train import retrying
from podlaunch_payload.train.data.formats import delimited, folders, slices
from podlaunch_payload.train.data.formats.base import Options, Record

# `datasets` already retries a failed connection for a while, so one more retry is enough.
_FOR_ALL_ROWS = retrying.Retries(if_busy=retrying.FOR_A_DOWNLOAD.if_busy, if_silent=1)
_ASK_SECONDS = 20
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class HubSet:
    name: str
    split: str
    subset: str | None
    revision: str | None
    token: str | None = field(repr=False)
    # The splits that the job reads apart from `split`, in the same notation.
    other_splits: str = ""


def read(source: HubSet, options: Options, may_stop_early: bool, is_check: bool) -> Iterator[Record]:
    """Yield a data set's rows. Raise ConnectionError if the Hub is unreachable.

    With `may_stop_early`, rows are streamed where possible, and not downloaded. With `is_check`, there are fewer
    retries.
    """
    import datasets

    retries = retrying.FOR_A_CHECK if is_check else _FOR_ALL_ROWS
    try:
        yield from _records_with_retries(source, options, may_stop_early, retries)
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


def name_at(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}"


def commit_of(name: str, revision: str | None, token: str | None) -> str | None:
    """Return the commit that a data set's revision stands for, or None if the Hub does not say."""
    import huggingface_hub

    if _COMMIT.fullmatch(revision or ""):
        return revision
    ask = functools.partial(huggingface_hub.dataset_info, name, revision=revision, token=token, timeout=_ASK_SECONDS)
    try:
        return retrying.call(ask, retrying.FOR_A_CHECK).sha
    except Exception:  # reading the set gives the better error, or works from a copy on this machine
        return None


def _records_with_retries(
    source: HubSet, options: Options, may_stop_early: bool, retries: retrying.Retries
) -> Iterator[Record]:
    """Yield the rows. After a temporary error, start again and skip the rows that were already yielded."""
    yielded = failures = 0
    while True:
        yielded_before = yielded
        try:
            for record in itertools.islice(_records(source, options, may_stop_early), yielded, None):
                yielded += 1
                yield record
            return
        except Exception as error:  # an error that is not temporary is raised again
            if yielded > yielded_before:  # only consecutive failures count
                failures = 0
            if not retrying.pause_after(error, failures, retries):
                raise
            failures += 1


def _records(source: HubSet, options: Options, may_stop_early: bool) -> Iterator[Record]:
    import datasets

    builder = _builder(source)
    files, parts = builder.config.data_files or {}, slices.parse(source.split)
    for part in parts:
        if files and part.split not in files:
            raise InputError(f"{source.name} has no split '{part.split}'. {nearest(part.split, map(str, files))}")
    _report_unread_parts(source, builder, options)
    if not parts:
        yield from _downloaded(source, builder, source.split)
    for part in parts:
        needs_few_rows = may_stop_early or part.has_fixed_end
        if builder.name == "csv" and _has_header_rows(builder.config, files[part.split]):
            yield from part.cut(functools.partial(_read_tables, source, files[part.split], options))
        elif not (needs_few_rows and files) or datasets.config.HF_HUB_OFFLINE:
            yield from _downloaded(source, builder, str(part))
        elif part.has_fixed_start:
            yield from part.cut(functools.partial(_streamed, source, builder, part.split))
        else:
            # The split must be downloaded to be counted, but the other splits need not be.
            partial = _builder(source, data_files={part.split: list(files[part.split])}) if len(files) > 1 else builder
            yield from _downloaded(source, partial, str(part), is_whole_set=partial is builder)


def _report_unread_parts(source: HubSet, builder: Any, options: Options) -> None:
    """Report the splits, subsets and data files that the job does not read."""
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
            verb = "belongs" if len(skipped) == 1 else "belong"
            options.warn(
                f"{source.name}: {', '.join(skipped):.300} {verb} to none of the set's "
                "splits, and will be skipped. To train on such a file, download it and name it as train.data"
            )


def _builder(source: HubSet, **choices: Any) -> Any:
    import datasets

    # Otherwise `datasets` asks a second server for figures that are not needed. Behind a firewall that allows only the
    # Hub, that request takes a long time to fail.
    datasets.config.USE_PARQUET_EXPORT = False
    builder = datasets.load_dataset_builder(
        source.name, source.subset, revision=source.revision, token=source.token, **choices
    )
    # Without the Hub, `datasets` takes its latest download of any commit, whose tokens would be cached as this one's.
    if builder.name == "cache" and _COMMIT.fullmatch(source.revision or "") and builder.hash != source.revision:
        raise ConnectionError(f"this machine has no download of the commit {source.revision}")
    return builder


def _streamed(source: HubSet, builder: Any, split: str) -> Iterator[Record]:
    return _numbered(source, split, builder.as_streaming_dataset(split))


def _downloaded(source: HubSet, builder: Any, notation: str, is_whole_set: bool = True) -> Iterator[Record]:
    # `datasets` verifies that all splits in the data set's card are present, which fails if only one is downloaded.
    builder.download_and_prepare(verification_mode=None if is_whole_set else "no_checks")
    return _numbered(source, notation, builder.as_dataset(notation))


def _numbered(source: HubSet, split: str, rows: Iterable[Any]) -> Iterator[Record]:
    return (Record(f"{source.name}: {split}, row {number}", fields) for number, fields in enumerate(rows, 1))


def _has_header_rows(config: Any, urls: list[str]) -> bool:
    """Return whether these are plain CSV or TSV files whose columns are named in the files, and not in the card."""
    return not (config.names or config.column_names) and all(url.endswith((".csv", ".tsv")) for url in urls)


def _read_tables(source: HubSet, urls: list[str], options: Options) -> Iterator[Record]:
    """Download and read CSV files. `datasets` is not used to parse them: it reads `007` as 7, and `NA` as null."""
    import datasets

    manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(token=source.token))
    for url in urls:
        path = Path(manager.download(url))
        yield from _read_table(path, f"{source.name}: {url.rpartition('/')[2]}", options)


def _read_table(path: Path, name: str, options: Options) -> Iterator[Record]:
    """Read a downloaded table. Messages call it `name`, and not by its path in the cache."""
    renaming = dataclasses.replace(
        options,
        note=lambda what: options.note(what.replace(str(path), name)),
        warn=lambda warning: options.warn(warning.replace(str(path), name)),
    )
    for place, fields in delimited.read(path, renaming):
        yield Record(place.replace(str(path), name), fields)
