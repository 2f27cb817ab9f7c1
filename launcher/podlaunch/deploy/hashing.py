"""Hashes of this machine's large files, kept on disk so that a model is not read again for every run."""

import contextlib
import os
from pathlib import Path

from podlaunch import paths
from podlaunch_payload.helper import change_detection, files

_LARGE = 16 * 2**20


def hash_of(path: Path | str, status: os.stat_result) -> str:
    """A host hashes what it is sent, so a wrong one could only fail a transfer."""
    stamp = change_detection.of(status)
    if status.st_size < _LARGE or not change_detection.is_reliable(stamp):
        return files.sha256_of(path)
    note = paths.cache() / "hashes" / f"{status.st_dev}-{status.st_ino}"
    with contextlib.suppress(OSError, ValueError):
        digest, _, then = note.read_text().partition(" ")
        if then == str(stamp):
            return digest
    digest = files.sha256_of(path)
    with contextlib.suppress(OSError):
        files.write_atomically(note, f"{digest} {stamp}".encode(), durable=False)
    return digest
