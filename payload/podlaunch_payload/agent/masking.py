"""Keeps secrets' values out of what is written or shown."""

import functools
import json
import os
import re
import urllib.parse
from collections.abc import Iterable

MASK = b"***"
MASKED_NAMES = "LAUNCH_MASKED"
_MIN_LINE_LENGTH = 8


class Masker:
    """Replaces secrets, as they are or escaped for a URL, JSON or Python.

    Encoders disagree on which characters they escape, so each character is matched by itself, in any of its spellings.
    """

    def __init__(self, secrets: Iterable[str]) -> None:
        # Longest first, so that a secret which contains another is masked whole.
        values = sorted({part for secret in secrets for part in _secret_parts(secret) if part}, key=len, reverse=True)
        self._whole = re.compile(b"|".join(map(_whole_pattern, values))) if values else None
        self._unfinished = re.compile(b"|".join(map(_unfinished_pattern, values)))
        self._longest = max((sum(len(_spellings(character)[0]) for character in value) for value in values), default=0)
        self._held = b""

    @classmethod
    def from_environment(cls) -> "Masker":
        """Return a masker for the secrets that the agent gave to this process."""
        return cls(os.environ.get(name, "") for name in os.environ.get(MASKED_NAMES, "").split())

    def mask(self, text: str) -> str:
        return self._mask(text.encode(errors="backslashreplace")).decode(errors="replace")

    def feed(self, data: bytes) -> bytes:
        """Mask a piece of a stream, holding back an end that may turn out to begin a secret."""
        if not self._whole:
            return data
        data = self._held + data
        unfinished = self._unfinished.search(data, max(0, len(data) - self._longest))
        cut = unfinished.start() if unfinished else len(data)
        # Never cut inside a whole secret, since neither half would be masked.
        for match in self._whole.finditer(data):
            if match.start() < cut < match.end():
                cut = match.start()
        self._held = data[cut:]
        return self._mask(data[:cut])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self._mask(held)

    def _mask(self, data: bytes) -> bytes:
        return self._whole.sub(MASK, data) if self._whole else data


def _secret_parts(secret: str) -> set[str]:
    """Return the secret, and those parts of it that programs print alone: its longer lines, and a URL's password."""
    lines = {line.strip() for line in secret.splitlines() if len(line.strip()) >= _MIN_LINE_LENGTH}
    parts = {secret, secret.strip(), *lines}
    if password := re.search(r"://(?:[^/@:]*:)?([^/@]+)@", secret):
        parts |= {password[1], urllib.parse.unquote(password[1])}
    return parts


@functools.cache
def _spellings(character: str) -> list[bytes]:
    """Return the ways to print a character, the longest first.

    It may be escaped twice, as in a URL that is another URL's parameter, or JSON in a JSON log.
    """
    once = _escapes(character)
    twice = {"".join(map(escape, spelling)) for spelling in once for escape in (_for_url, _for_json)}
    return sorted(map(os.fsencode, once | twice), key=len, reverse=True)


def _escapes(character: str) -> set[str]:
    if character.isascii() and character.isalnum():
        return {character}
    raw, units = os.fsencode(character), character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    in_url = {"".join(f"%{byte:02{case}}" for byte in raw) for case in "xX"}
    in_json = {"".join(rf"\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)}
    in_python = {repr(character)[1:-1], ascii(character)[1:-1], repr(raw)[2:-1]}
    short = {" ": "+", "/": r"\/", "'": r"\'"}.get(character, character)
    return {character, short, _for_json(character), *in_url, *in_json, *in_python}


def _for_url(text: str) -> str:
    return urllib.parse.quote(os.fsencode(text), safe="")


def _for_json(text: str) -> str:
    return json.dumps(text)[1:-1]


def _whole_pattern(value: str) -> bytes:
    return b"".join(_any_of(map(re.escape, _spellings(character))) for character in value)


def _unfinished_pattern(value: str) -> bytes:
    """Return a pattern for a start of `value` that the data ends in, perhaps halfway through an escape."""
    patterns = []
    for position, character in enumerate(value, 1):
        spellings = _spellings(character)
        starts = {spelling[:length] for spelling in spellings for length in range(len(spelling))}
        cut_off = _any_of(map(re.escape, starts)) + rb"\Z"
        patterns.append(cut_off if position == len(value) else _any_of([*map(re.escape, spellings), cut_off]))
    return b"".join(patterns)


def _any_of(patterns: Iterable[bytes]) -> bytes:
    return b"(?:" + b"|".join(patterns) + b")"
