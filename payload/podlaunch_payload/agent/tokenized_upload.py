"""Leaves a job's tokenized data in the bucket, so that the hosts of a later attempt or run tokenize nothing.

Each entry of the host's cache becomes a folder `KEY`, and then a manifest `KEY.json`, which says that it is whole.
"""

import sys
import threading
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.protocol import Status
from podlaunch_payload.helper import files
from podlaunch_payload.store.bucket import BucketStore
from podlaunch_payload.store.commits import Manifest

_LOOK_SECONDS = 1
# Hosts bill while a job that has ended waits for this upload.
_FINISH_SECONDS = 30


class TokenizedUpload:
    """Uploads in a thread, so that it never delays a checkpoint. A failure costs only the time to tokenize again."""

    def __init__(self, store: BucketStore, folder: AttemptFolder, cache: Path) -> None:
        self._store, self._folder, self._cache = store, folder, cache
        self._job_has_ended = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Wait a limited time for the upload, once."""
        if not self._job_has_ended.is_set():
            self._job_has_ended.set()
            self._thread.join(_FINISH_SECONDS)

    def _run(self) -> None:
        sent: set[str] = set()
        try:
            while True:
                has_ended = self._job_has_ended.wait(_LOOK_SECONDS)
                # Once the job has made a step, it has opened all its data.
                has_all = records.load(Status, self._folder.status).step > 0
                for key in sorted({path.name for path in self._folder.tokenized_used.glob("[!.]*")} - sent):
                    self._send(key)
                    sent.add(key)
                if has_all and sent:
                    self._delete_all_but(sent)
                if has_all or has_ended:
                    return
        except (OSError, records.RecordError) as error:
            sys.stderr.write(f"the tokenized data is not kept in {self._store.url}: {error}\n")

    def _send(self, key: str) -> None:
        if self._store.read(f"{key}.json") is None:
            entry = self._cache / key
            listed = [file for file in files.describe(entry) if not file.path.startswith(".")]
            self._store.delete(key)  # what a host left that was lost while it uploaded
            self._store.send(entry, listed, key)
            self._store.write(f"{key}.json", records.encode(Manifest(0, 1, listed)))

    def _delete_all_but(self, keys: set[str]) -> None:
        """Delete what another version of podlaunch, of a library or of a Hub set has left for the same job."""
        for name in sorted(self._store.children(), reverse=True):  # a manifest goes before its folder
            if name.removesuffix(".json") not in keys:
                self._store.delete(name)
