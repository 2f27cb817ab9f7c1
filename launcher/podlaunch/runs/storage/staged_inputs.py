"""Where in a bucket runs are kept, and the local inputs that are uploaded beside them for hosts to fetch."""

import dataclasses
from pathlib import Path

from podlaunch.deploy.bundles import Bundle
from podlaunch.errors import InputError
from podlaunch.progress import Event, Meter, Report, size_text
from podlaunch.providers.registry import is_bucket_url
from podlaunch.runs.definition import Definition
from podlaunch.spec.job import Job
from podlaunch_payload.helper.files import MismatchError
from podlaunch_payload.locations import is_url
from podlaunch_payload.train.data import cache, rows
from podlaunch_payload.train.recipe import TEMPLATE_ARGUMENT

STAGED = ".staged"  # no run's name starts with a dot


def root_for(job: Job, stack_store: str) -> str:
    """Return the URL below which each run has a folder, or "" if the job is stored on this machine."""
    if is_url(job.checkpoints.store or ""):
        return job.checkpoints.store or ""
    return f"{stack_store.rstrip('/')}/runs" if is_bucket_url(stack_store) else ""


def url_of(root: str, bundle: Bundle) -> str:
    """Return where a bundle is staged. Runs with the same input share one copy."""
    return f"{root}/{STAGED}/{bundle.digest}"


def names_of(definition: Definition) -> set[str]:
    """Return the names of all that a run may have below `STAGED`."""
    digests = {bundle.digest for bundle in definition.bundles_to_stage.values()}
    return digests | {name for name in [tokenized_name(definition)] if name}


def tokenized_name(definition: Definition) -> str | None:
    """Return the name under which hosts leave a job's tokenized data, or None if the job has a script.

    Jobs that are likely to have the same tokens share the name. A host still uses only what suits its own tokenizer.
    """
    if not (recipe := definition.job.train):
        return None
    digests = {name: definition.inputs[name].digest for name in recipe.locations() if name in definition.inputs}
    sources = [
        dataclasses.replace(source, location="", also_read=None) if rows.is_local(source.location) else source
        for source in recipe.sources()
    ]
    model = None if rows.is_local(recipe.model) else recipe.model
    args = sorted((recipe.token_args | {TEMPLATE_ARGUMENT: None}).items())
    return "tokenized-" + cache.key_of(digests, sources, model, args, recipe.special_tokens, recipe.length_limit)


def stage(root: str, profile: str, bundles: dict[str, Bundle], report: Report) -> None:
    """Upload whatever is missing of the local bundles, which are given by name."""
    from podlaunch.providers import buckets

    for name, bundle in bundles.items():
        if is_url(bundle.root):
            continue
        store = buckets.open_store(url_of(root, bundle), profile)
        # Each file counts for a byte more than it has, so that empty files are staged too.
        if size := sum(entry.size + 1 for entry in store.missing_files("", bundle.entries)):
            report(Event("phase", f"Staging {name} ({size_text(size)}) in {root}"))
            store.on_bytes = Meter(report, name, size, None).add
            try:
                store.send(Path(bundle.root), bundle.entries, "")
            except (MismatchError, FileNotFoundError) as error:
                raise InputError(f"{name}: {bundle.root} has changed ({error}). Put the original back.") from None
