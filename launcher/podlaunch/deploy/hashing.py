"""Caches the hashes of this machine's large files, so that a model is not read again for every run."""

import contextlib
import os
from pathlib import Path

from podlaunch import paths
from podlaunch_payload.helper import change_detection, files

_LARGE = 16 * 2**20


def hash_of(path: Path | str, status: os.stat_result) -> str:
    """Return a file's SHA-256, from the cache if the file is large and unchanged.

    A host hashes what it receives, so a stale entry could only make a transfer fail.
    """
    stamp = change_detection.of(status)
    if status.st_size < _LARGE or not change_detection.is_reliable(stamp):
        return files.sha256_of(path)
    cache_file = paths.cache() / "hashes" / f"{status.st_dev}-{status.st_ino}"
    with contextlib.suppress(OSError, ValueError):
        digest, _, cached_stamp = cache_file.read_text().partition(" ")
        if cached_stamp == str(stamp):
            return digest
    digest = files.sha256_of(path)
    with contextlib.suppress(OSError):
        files.write_atomically(cache_file, f"{digest} {stamp}".encode(), durable=False)
    return digest
