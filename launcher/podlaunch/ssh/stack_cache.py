"""What the pool remembers of stacks, so that a command need not read a stack's files again while none has changed."""

import time
from dataclasses import dataclass

from podlaunch_payload.helper import change_detection

_MOST = 64


@dataclass(frozen=True)
class Shortcut:
    cluster: str  # as a record
    targets: list[str]  # for each worker, what names its link
    variables: list[dict[str, str]]
    stamps: dict[str, list[int]]  # by path
    until: float | None

    @property
    def holds(self) -> bool:
        is_in_time = self.until is None or time.time() < self.until
        return is_in_time and all(change_detection.at(path) == tuple(stamp) for path, stamp in self.stamps.items())


class Shortcuts:
    def __init__(self) -> None:
        self._by_context: dict[str, Shortcut] = {}

    def remember(self, context: str, shortcut: Shortcut) -> None:
        if len(self._by_context) >= _MOST:
            self._by_context.clear()
        self._by_context[context] = shortcut

    def recall(self, context: str) -> Shortcut | None:
        found = self._by_context.get(context)
        return found if found and found.holds else None
