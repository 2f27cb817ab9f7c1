"""Finds a name for a run that is free here, among the results and in the store."""

import itertools
import re
import secrets
from collections.abc import Callable
from pathlib import Path

from podlaunch import paths
from podlaunch.errors import RefusedError
from podlaunch.runs import record
from podlaunch.runs.storage import staged_inputs
from podlaunch.spec.job import Job
from podlaunch.spec.jobfile import JobFile
from podlaunch_payload.locations import is_url


def names_in(root: str, profile: str) -> Callable[[str], str | None]:
    """Check that the bucket can be written, and return a function that gives a name's URL there if it is taken."""
    from podlaunch.providers import buckets

    store = buckets.open_store(root, profile)
    probe = f"{staged_inputs.STAGED}/probe-{secrets.token_hex(4)}"
    store.write(probe, b"")
    store.delete(probe)
    names = set(store.children())  # some servers go on listing a folder that has been emptied
    return lambda name: (
        store.where(name) if name in names and (store.read(f"{name}/run.json") or store.listing(name)) else None
    )


def choose_name(
    given: str | None,
    job: Job,
    job_file: JobFile,
    results_in: Path,
    in_bucket: Callable[[str], str | None] | None = None,
) -> str:
    """Return the given name if it is free. Without one, return the job's name, numbered if that is taken.

    `in_bucket` is from `names_in`, for a run that will be stored in a bucket.
    """
    in_bucket = in_bucket or (lambda _: None)
    if given is not None:
        taken = taken_by(results_in / paths.checked_name(given, "run"), job)
        if other_run := given if taken else in_bucket(given):
            raise RefusedError(
                f"the name {given} is taken: {taken or f'{other_run} exists'}. Choose another --name, or "
                f"continue with `launch resume {other_run}`."
            )
        return given
    # Most job files are called launch.yaml, so their folder tells them apart.
    stem = job_file.document.path.stem
    source = job_file.folder.name if stem == "launch" else stem
    base = job.name or re.sub(r"[^\w.-]+", "-", source).strip("._-") or "run"
    candidates = (base[:63] if count == 1 else f"{base[:56]}-{count}" for count in itertools.count(1))
    return next(name for name in candidates if not taken_by(results_in / name, job) and not in_bucket(name))


def taken_by(results: Path, job: Job) -> str | None:
    """Return what on this machine already has the name of this results folder, or None if the name is free."""
    if (record.runs_folder() / results.name / "run.json").exists():
        return "a run of that name exists"
    return next((f"{path} exists" for path in (results, store_of(results, job)) if path.exists()), None)


def folder_store(job: Job) -> str | None:
    """Return the job's `checkpoints.store` if it is a folder."""
    return None if is_url(job.checkpoints.store or "") else job.checkpoints.store


def store_of(results: Path, job: Job) -> Path:
    """Return the folder on this machine that holds the run's store, or mirrors its bucket."""
    chosen = Path(folder, results.name) if (folder := folder_store(job)) else None
    return chosen if chosen and chosen != results else results / "store"
