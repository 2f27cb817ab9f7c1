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

FileFilter = Callable[[str], bool]  # given a file's path in a part, says whether to copy it


def all_files(_: str) -> bool:
    return True


def warn_of_download(bucket: "BucketStore", action: str, size: int, report: Report) -> None:
    """Report what the cloud charges for sending `size` bytes to this machine, if that is worth mentioning."""
    if cost := cloud_at(bucket.url).download_cost(size):
        report(Event("warning", f"{action} ({size_text(size)}) costs {cost}"))


def download_parts(
    bucket: "BucketStore",
    mirror: FolderStore,
    prefix: str,
    manifests: list[Manifest],
    label: str,
    report: Report,
    selects: FileFilter = all_files,
) -> None:
    """Copy the selected files of each host's part. The mirror's manifest lists only the files that it has."""
    parts = []
    for manifest in manifests:
        part = commits.part_key(prefix, manifest.worker)
        mirrored = commits.read_manifest(mirror, prefix, manifest.worker)
        present = set(mirrored.files) - set(mirror.missing_files(part, mirrored.files)) if mirrored else set()
        chosen = [entry for entry in manifest.files if entry in present or selects(entry.path)]
        parts.append((manifest, part, mirrored, chosen, [entry for entry in chosen if entry not in present]))
    warn_of_download(bucket, f"fetching {label}", sum(entry.size for *_, missing in parts for entry in missing), report)
    for manifest, part, mirrored, chosen, missing in parts:
        if missing:
            size = sum(entry.size for entry in missing)
            files.check_room(mirror.root, size, label)
            bucket.on_bytes = Meter(report, label, size, manifest.worker).add
            bucket.fetch(part, missing, mirror.path(part))
        if mirrored is None or mirrored.files != chosen:
            updated = dataclasses.replace(manifest, files=chosen)
            mirror.write(commits.manifest_key(prefix, manifest.worker), records.encode(updated))


def download_appended(bucket: "BucketStore", mirror: FolderStore, key: str) -> None:
    """Copy the new end of a file that only grows, such as a log."""
    remote_file, path = bucket.describe(key), mirror.path(key)
    if remote_file and remote_file.size > (offset := path.stat().st_size if path.exists() else 0):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.writelines(bucket.blocks(key, remote_file, offset))
