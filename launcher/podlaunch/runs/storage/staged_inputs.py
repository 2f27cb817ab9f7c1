"""Where in a bucket runs are kept, and the local inputs that are uploaded beside them for hosts to fetch."""

from pathlib import Path

from podlaunch.deploy.bundles import Bundle
from podlaunch.errors import InputError
from podlaunch.progress import Event, Meter, Report, size_text
from podlaunch.providers.registry import is_bucket_url
from podlaunch.spec.job import Job
from podlaunch_payload.helper.files import MismatchError
from podlaunch_payload.locations import is_url

STAGED = ".staged"  # no run's name starts with a dot


def root_for(job: Job, stack_store: str) -> str:
    """Return the URL below which each run has a folder, or "" if the job is stored on this machine."""
    if is_url(job.checkpoints.store or ""):
        return job.checkpoints.store or ""
    return f"{stack_store.rstrip('/')}/runs" if is_bucket_url(stack_store) else ""


def url_of(root: str, bundle: Bundle) -> str:
    """Return where a bundle is staged. Runs with the same input share one copy."""
    return f"{root}/{STAGED}/{bundle.digest}"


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
