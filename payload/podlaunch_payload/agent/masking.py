"""Keeps secrets' values out of what is written or shown."""

import json
import os
import re
import urllib.parse
from collections.abc import Iterable

MASK = b"***"
MASKED_NAMES = "LAUNCH_MASKED"
_SHORTEST_LINE = 8


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {os.fsencode(form) for secret in secrets for form in _spellings(secret) if form}
        self._forms = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms))) if forms else None
        self._held = b""

    @classmethod
    def from_environment(cls) -> "Masker":
        return cls(os.environ.get(name, "") for name in os.environ.get(MASKED_NAMES, "").split())

    def mask(self, text: str) -> str:
        return self._mask(text.encode(errors="replace")).decode(errors="replace")

    def feed(self, data: bytes) -> bytes:
        """Mask a piece of a stream, holding back an end that may turn out to begin a secret."""
        if not self._pattern:
            return data
        data = self._held + data
        cut = min(_start_of_unfinished(data, form) for form in self._forms)
        for match in self._pattern.finditer(data):
            if match.start() < cut < match.end():
                cut = match.start()
        self._held = data[cut:]
        return self._mask(data[:cut])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self._mask(held)

    def _mask(self, data: bytes) -> bytes:
        return self._pattern.sub(MASK, data) if self._pattern else data


def _spellings(secret: str) -> set[str]:
    """The ways in which programs commonly print a value."""
    lines = {line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE}
    raw = os.fsencode(secret)
    quoted = {urllib.parse.quote(raw), urllib.parse.quote(raw, safe=""), urllib.parse.quote_plus(raw)}
    found = {secret, secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1], *quoted, *lines}
    if "://" in secret and (password := re.search(r"://(?:[^/@:]*:)?([^/@]+)@", secret)):
        found |= {password[1], urllib.parse.unquote(password[1])}
    return found


def _start_of_unfinished(data: bytes, form: bytes) -> int:
    start = data.find(form[:1], max(0, len(data) - len(form) + 1))
    while start != -1 and not form.startswith(data[start:]):
        start = data.find(form[:1], start + 1)
    return len(data) if start == -1 else start
