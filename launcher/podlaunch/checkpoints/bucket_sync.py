"""Copies parts between a run's bucket and the folder on this machine that mirrors it."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from podlaunch.progress import Event, Meter, Report, size_text
from podlaunch.providers.registry import cloud_at
from podlaunch_payload import records
from podlaunch_payload.helper import files
from podlaunch_payload.store import commits
from podlaunch_payload.store.base import FolderStore
from podlaunch_payload.store.commits import Manifest

if TYPE_CHECKING:
    from podlaunch_payload.store.bucket import BucketStore

FileFilter = Callable[[str], bool]  # of a file, by its path in a part


def all_files(_: str) -> bool:
    return True


def warn_of_download(bucket: "BucketStore", doing: str, size: int, report: Report) -> None:
    """Say what the cloud charges for sending this much to this machine, if it is worth mentioning."""
    if cost := cloud_at(bucket.url).download_cost(size):
        report(Event("warning", f"{doing} ({size_text(size)}) costs {cost}"))


def download_claims(bucket: "BucketStore", mirror: FolderStore) -> None:
    for claim in commits.claims(bucket):
        mirror.write(commits.claim_key(claim.attempt), records.encode(claim))


def download_checkpoints(
    bucket: "BucketStore", mirror: FolderStore, report: Report, selects: FileFilter = all_files, step: int | None = None
) -> None:
    download_claims(bucket, mirror)
    for commit in reversed(commits.committed(bucket)):
        if step in (None, commit.id.step):
            download_parts(
                bucket, mirror, commit.id.prefix, commit.manifests, f"checkpoint {commit.id.step}", report, selects
            )


def download_parts(
    bucket: "BucketStore",
    mirror: FolderStore,
    prefix: str,
    manifests: list[Manifest],
    what: str,
    report: Report,
    selects: FileFilter = all_files,
) -> None:
    """The mirror's manifest lists what has been brought."""
    parts = []
    for manifest in manifests:
        part, before = commits.part_key(prefix, manifest.worker), commits.read_manifest(mirror, prefix, manifest.worker)
        had = set(before.files) - set(mirror.lacking(part, before.files)) if before else set()
        chosen = [entry for entry in manifest.files if entry in had or selects(entry.path)]
        parts.append((manifest, part, before, chosen, [entry for entry in chosen if entry not in had]))
    warn_of_download(bucket, f"fetching {what}", sum(entry.size for *_, missing in parts for entry in missing), report)
    for manifest, part, before, chosen, missing in parts:
        if missing:
            size = sum(entry.size for entry in missing)
            files.check_room(mirror.root, size, what)
            bucket.on_bytes = Meter(report, what, size, manifest.worker).add
            bucket.fetch(part, missing, mirror.path(part))
        if before is None or before.files != chosen:
            brought = dataclasses.replace(manifest, files=chosen)
            mirror.write(commits.manifest_key(prefix, manifest.worker), records.encode(brought))


def download_appended(bucket: "BucketStore", mirror: FolderStore, key: str) -> None:
    """Of a file that only grows."""
    found, path = bucket.describe(key), mirror.path(key)
    if found and found.size > (offset := path.stat().st_size if path.exists() else 0):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.writelines(bucket.blocks(key, found, offset))


def upload_store(mirror: FolderStore, bucket: "BucketStore", report: Report) -> None:
    """For a run that moves to a cloud. Until this returns, the folder is still its store."""
    entries = [entry for entry in files.describe(mirror.root) if entry.path != "run.json"]
    bucket.on_bytes = Meter(report, "checkpoints", sum(entry.size for entry in entries), None).add
    bucket.send(mirror.root, entries, "")
