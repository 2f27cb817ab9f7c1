"""Caches the hashes of this machine's large files, so that a model is not read again for every run."""

import os
from pathlib import Path

from podlaunch import paths
from podlaunch_payload.helper import change_detection


def hash_of(path: Path | str, status: os.stat_result) -> str:
    """Return a file's SHA-256, from the cache if the file is large and unchanged.

    A host hashes what it receives, so a stale entry could only make a transfer fail.
    """
    return change_detection.remembered_hash(path, status, paths.cache() / "hashes")
