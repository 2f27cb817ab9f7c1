"""Checks a job's training data on this machine, so that bad rows are refused before hosts bill."""

import contextlib
from collections.abc import Iterator, Sequence

from podlaunch.deploy import bucket_cache
from podlaunch.errors import UnreachableError
from podlaunch.progress import Event, Report, ignore
from podlaunch.runs import job_files, models
from podlaunch.spec.job import Job
from podlaunch_payload.train.data import globs, precheck, rows
from podlaunch_payload.train.data.unused import Unused
from podlaunch_payload.train.recipe import Recipe, is_local


def warn_of_unused(job: Job, report: Report) -> list[str]:
    """Report what the job's local data holds and training will not use, and return those warnings."""
    warnings = unused_locally(job.train) if job.train else []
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
    try:
        recipe = bucket_cache.of_recipe(recipe, profile, ignore, bucket_cache.CHECKED_BYTES)
    except bucket_cache.TooLargeError as error:
        return [f"{error} is too large to be checked here first. `launch data` downloads and checks it"]
    with reaching_the_hub():
        unused = _unused(recipe.sources(), token)
        return precheck.check(recipe, token) + unused


def unused_locally(recipe: Recipe) -> list[str]:
    """Return warnings of what the job's local data holds and training will not use. This needs no tokenizer."""
    return _unused([source for source in recipe.sources() if rows.is_local(source.location)], None)


def _unused(sources: list[rows.Source], token: str | None) -> list[str]:
    unused = Unused()
    for source in sources:
        unused.update(rows.check(source, token))
    return unused.warnings()


@contextlib.contextmanager
def reaching_the_hub() -> Iterator[None]:
    """Turn a failed connection to the Hub into UnreachableError."""
    try:
        yield
    except BrokenPipeError:  # a ConnectionError too, but from a closed standard output
        raise
    except ConnectionError as error:
        raise UnreachableError(str(error)) from error
