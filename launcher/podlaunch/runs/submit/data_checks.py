"""Checks a job's training data on this machine, so that bad rows are refused before hosts bill."""

import contextlib
from collections.abc import Iterator, Sequence

from podlaunch import paths
from podlaunch.deploy import bucket_cache
from podlaunch.errors import UnreachableError
from podlaunch.progress import Event, Report, ignore
from podlaunch.runs import job_files, models
from podlaunch.spec.job import Job
from podlaunch_payload.train.data import globs, mixture, overlap, precheck, rows
from podlaunch_payload.train.recipe import Recipe, is_local


def warn_of_unused(job: Job, report: Report) -> list[str]:
    """Report what the job's local data holds and training will not use or may misuse, and return those warnings."""
    warnings = local_warnings(job.train) if job.train else []
    for warning in warnings:
        report(Event("warning", warning))
    return warnings


def check_with_tokenizer(job: Job, profile: str, report: Report, already_reported: Sequence[str] = ()) -> None:
    """Tokenize the job's data, refuse what cannot be trained on, and report new warnings. This can be slow."""
    # A run that was taken over has its local files on another machine.
    if job.train and all(map(globs.files_of, filter(is_local, job_files.places_of(job).values()))):
        report(Event("phase", "Checking the data with the model's tokenizer"))
        for warning in check_usable(job.train, models.token_of(job), profile):
            if warning not in already_reported:
                report(Event("warning", warning))


def check_usable(recipe: Recipe, token: str | None, profile: str = "") -> list[str]:
    """Raise InputError if a row is refused or none has anything to learn, and return warnings.

    Every local row is read, and the first rows of a Hub set. Large data is tokenized only in part.
    """
    sources, unchecked = [], []
    for data, keys in zip(recipe.mixture, recipe.mixture_keys, strict=True):
        try:
            sources.append(bucket_cache.of_source(data, keys, profile, ignore, bucket_cache.CHECKED_BYTES))
        except bucket_cache.TooLargeError as error:
            unchecked.append(f"{error} is too large to be checked here first. `launch data` downloads and checks it")
    if not sources:
        return unchecked
    model = bucket_cache.of_model(recipe.model, profile, ignore)
    recipe = recipe.with_mixture(sources).model_copy(update={"model": model})
    with reaching_the_hub():
        unused = _unused(recipe.sources(), token)
        return precheck.check(recipe, token, paths.tokenized()) + unused + _overlap(recipe) + unchecked


def local_warnings(recipe: Recipe) -> list[str]:
    """Return the warnings about the job's local data that need no tokenizer."""
    local = [source for source in recipe.sources() if rows.is_local(source.location)]
    twice_read = mixture.twice_read_warnings(recipe.training_sources())
    return _unused(local, None) + twice_read + _repeats(recipe) + _overlap(recipe)


def _unused(sources: list[rows.Source], token: str | None) -> list[str]:
    return mixture.unused_by_all(rows.check(source, token, paths.tokenized()) for source in sources).warnings()


def _repeats(recipe: Recipe) -> list[str]:
    locations = [data.path for data in recipe.mixture]
    if not all(map(is_local, locations)):
        return []
    totals = [rows.check(source, cache=paths.tokenized()).rows for source in recipe.training_sources()]
    sizes = [total - data.held_out(total) for data, total in zip(recipe.mixture, totals, strict=True)]
    return mixture.repeat_warnings(locations, sizes, recipe.rows_drawn(sizes))


def _overlap(recipe: Recipe) -> list[str]:
    """Return warnings of evaluation rows that are also trained on, among the sources that are quick to read again."""
    if not recipe.has_evaluation:
        return []
    pairs = zip(recipe.mixture, recipe.training_sources(), strict=True)
    small = [(data, source) for data, source in pairs if precheck.is_small(source)]
    return overlap.warnings_from_text(
        [source for _, source in small],
        list(filter(precheck.is_small, recipe.evaluation_sources())),
        [source for data, source in small if isinstance(data.eval, float)],
    )


@contextlib.contextmanager
def reaching_the_hub() -> Iterator[None]:
    """Turn a failed connection to the Hub into UnreachableError."""
    try:
        yield
    except BrokenPipeError:  # a ConnectionError too, but from a closed standard output
        raise
    except ConnectionError as error:
        raise UnreachableError(str(error)) from error
