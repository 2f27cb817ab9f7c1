"""Copies one host's sealed part into the store: its files first, its manifest last."""

from pathlib import Path

from podlaunch.errors import HostError
from podlaunch.progress import Report
from podlaunch.ssh.remote import Remote
from podlaunch.ssh.transfer import download
from podlaunch_payload import records
from podlaunch_payload.agent.layout import manifest_of
from podlaunch_payload.agent.protocol import Manifest
from podlaunch_payload.helper.files import MismatchError
from podlaunch_payload.store import commits
from podlaunch_payload.store.base import FolderStore


class PartGoneError(HostError):
    """The host no longer has the part as it was sealed."""


def fetch_part(remote: Remote, part: Path, store: FolderStore, prefix: str, what: str, report: Report) -> None:
    try:
        (raw,), _ = remote.peek([(manifest_of(part), 0)], limit=-1)
        if not raw:
            raise MismatchError("it has no manifest")
        manifest = records.decode(Manifest, raw, f"{remote.label}: {manifest_of(part)}")
        target = store.path(commits.part_key(prefix, remote.worker))
        download(remote, part, manifest.files, target, what, report, durable=True)
    except (HostError, MismatchError, records.RecordError) as error:
        if isinstance(error, HostError) and error.cause not in ("mismatch", "ENOENT"):
            raise
        raise PartGoneError(f"{remote.label} no longer has {what} as it was sealed: {error}", "mismatch") from None
    store.write(commits.manifest_key(prefix, remote.worker), raw)
