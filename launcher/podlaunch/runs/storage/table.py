"""The kinds of storage, and the one place that decides which of them a run has."""

from podlaunch.engines.plan import Deployment
from podlaunch.errors import InputError
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage.base import RunStorage
from podlaunch.runs.storage.bucket import BucketStorage
from podlaunch.runs.storage.folder import FolderStorage

# The first that handles a run's URL is used. BucketStorage takes any URL, and leaves the scheme to the table of clouds.
STORAGES: list[type[RunStorage]] = [FolderStorage, BucketStorage]


def storage_of(run: RunRecord) -> RunStorage:
    """Return the storage that the run has now."""
    return _storage_at(run, run.header.bucket)


def storage_of_attempt(run: RunRecord, deployment: Deployment) -> RunStorage:
    """Return the storage that an attempt was started with. The run may have moved from a folder to a bucket since."""
    return _storage_at(run, deployment.store.url if deployment.store else "")


def _storage_at(run: RunRecord, url: str) -> RunStorage:
    if url not in run.storages:
        storage_class = next((candidate for candidate in STORAGES if candidate.handles(url)), None)
        if storage_class is None:
            raise InputError(f"run {run.name} is stored at {url}, which this podlaunch cannot use. Upgrade podlaunch.")
        run.storages[url] = storage_class(run)
    storage: RunStorage = run.storages[url]
    return storage
