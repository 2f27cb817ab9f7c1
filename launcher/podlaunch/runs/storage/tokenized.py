"""Gives an attempt's hosts the tokenized data that earlier hosts have left in the bucket."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from podlaunch import paths
from podlaunch.errors import HostError
from podlaunch.progress import Event
from podlaunch.runs import models
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage.host_fetch import HostFetch
from podlaunch.runs.storage.staged_inputs import tokenized_name
from podlaunch.runs.storage.table import storage_of
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote, on_each
from podlaunch_payload import records
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.protocol import TokenizedCache
from podlaunch_payload.errors import StoreError
from podlaunch_payload.helper import filesystem
from podlaunch_payload.locations import is_url
from podlaunch_payload.store.access import BucketAccess
from podlaunch_payload.store.commits import Manifest
from podlaunch_payload.train.data import cache, rows
from podlaunch_payload.train.data.formats import hub


@dataclass(frozen=True)
class DataCommits:
    """The commit of each of a run's Hub data sets, by `NAME@REVISION`. It is fixed for the whole run."""

    commits: dict[str, str]


def provide(
    run: RunRecord,
    definition: Definition,
    hosts: list[Remote],
    folders: list[AttemptFolder],
    fetcher: HostFetch,
    access: BucketAccess | None,
) -> None:
    """Tell each host where it keeps tokenized data, and have it fetch what the bucket has for this job.

    `access` is how the hosts reach the run's store, if they do.
    """
    if not (name := tokenized_name(definition)):
        return
    url, commits = storage_of(run).staged_url(name), pin_commits(run.folder / "data.json", definition.job)

    def tell(remote: Remote) -> None:
        setup = TokenizedCache(str(_cache_on(remote)), url, commits)
        remote.write({str(folders[remote.worker].tokenized_cache): records.encode(setup).decode()})

    on_each(hosts, tell)
    if url and access:
        try:
            _fetch(run, hosts, fetcher, dataclasses.replace(access, url=url))
        except (HostError, StoreError, records.RecordError) as error:
            run.report(Event("warning", f"the hosts tokenize the data again, since {url} cannot be used: {error}"))


def _cache_on(remote: Remote) -> Path:
    """Return a host's cache. Local hosts share that of `launch data`."""
    return paths.tokenized() if remote.cluster.is_this_machine else remote.host.folders.tokenized


def pin_commits(path: Path, job: Job) -> dict[str, str]:
    """Return the commit of each Hub data set. It is kept in `path`, so that all hosts and attempts read the same."""
    assert job.train
    known = (records.load_if_present(DataCommits, path) or DataCommits({})).commits
    commits = {}
    for source in job.train.sources():
        if not rows.is_local(source.location) and not is_url(source.location):
            name = hub.name_at(source.location, source.revision)
            if commit := known.get(name) or hub.commit_of(source.location, source.revision, models.token_of(job)):
                commits[name] = known[name] = commit
                records.save(path, DataCommits(known))
    return commits


def _fetch(run: RunRecord, hosts: list[Remote], fetcher: HostFetch, access: BucketAccess) -> None:
    from podlaunch.providers import buckets

    store = buckets.open_store(access.url, run.header.profile)

    def fetch(key: str, manifest: Manifest) -> None:
        def fetch_on(remote: Remote) -> None:
            target = _cache_on(remote) / key
            there = remote.call(filesystem.glob, folder=str(target), pattern="*")
            if any(entry.path not in there for entry in manifest.files):
                remote.call(filesystem.make_private_folder, path=str(target.parent))
                fetcher.fetch(remote, access, dict.fromkeys(manifest.files, key), target, "tokenized data")

        on_each(hosts, fetch_on)

    for name in store.children():
        key = name.removesuffix(".json")
        if key != name and cache.is_key(key) and (raw := store.read(name)):
            try:
                fetch(key, records.decode(Manifest, raw, store.where(name)))
            except (HostError, records.RecordError) as error:
                if not isinstance(error, HostError) or error.cause == "mismatch":
                    store.delete(name)  # so that worker 0 uploads it again
                raise
