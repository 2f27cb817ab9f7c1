"""Hashes that are worked out once."""

from __future__ import annotations

import os
from pathlib import Path

from podlaunch_payload.helper import change_detection
from podlaunch_payload.helper.files import sha256_of


class Hashes:
    """Remembers the hashes of files for as long as they stay unchanged. What travels is always hashed anew."""

    _MOST = 100_000

    def __init__(self) -> None:
        self._known: dict[change_detection.Stamp, str] = {}

    def __call__(self, path: Path | str, status: os.stat_result) -> str:
        stamp = change_detection.of(status)
        known = self._known.get(stamp)
        if known:
            return known
        is_settled, digest = change_detection.is_settled(stamp), sha256_of(path)
        if len(self._known) >= self._MOST:
            self._known.clear()
        if is_settled:
            self._known[stamp] = digest
        return digest
