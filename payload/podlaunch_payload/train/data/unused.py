"""Keeps account of what a job's data holds and training does not use: fields, keys, files, sheets and splits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import relevance, turns
from podlaunch_payload.train.data.advice import Adviser
from podlaunch_payload.train.data.columns import fold
from podlaunch_payload.train.data.turns import Row
from podlaunch_payload.train.data.unread_values import Kind, Leftover

_MOST_NAMED = 20


class IgnoreList:
    """Says whether `train.data.ignore` names a value, by its key alone or by its path."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self._names = {fold(name): name for name in names}
        self._matched: set[str] = set()

    def __call__(self, left: Leftover) -> bool:
        return bool(self._names) and self._lists(left.name, left.path)

    def without(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if not self._lists(name)} if self._names else fields

    def unmatched(self) -> list[str]:
        return [name for folded, name in self._names.items() if folded not in self._matched]

    def _lists(self, *names: str) -> bool:
        found = self._names.keys() & map(fold, names)
        self._matched |= found
        return bool(found)


@dataclass
class Unused:
    """What was read and what was not. Reading rows fills it in, and one may serve several sources."""

    rows: int = 0
    files: list[str] = field(default_factory=list)
    # Each file that may hold rows and was not read, with the reason.
    skipped_files: dict[str, str] = field(default_factory=dict)
    # The number of rows that have each unused field, by its path.
    fields: Counter[str] = field(default_factory=Counter)
    # Other things that do not change what is learnt, such as a README or a title above a table's header.
    extras: dict[str, None] = field(default_factory=dict)
    # Warnings that are not about one field, and those that are, by its path.
    _general: dict[str, None] = field(default_factory=dict)
    _of_fields: dict[str, str] = field(default_factory=dict)

    def note(self, what: str) -> None:
        self.extras[what] = None

    def warn(self, warning: str) -> None:
        self._general[warning] = None

    def take(
        self, place: str, row: Row, left: Sequence[Leftover], adviser: Adviser, ignore: Sequence[str], strict: bool
    ) -> None:
        """Counts a row's leftovers. If `strict`, raises InputError where the model would learn something else."""
        if not left:
            return
        judged = list(relevance.judge(row, left, adviser.columns))
        if strict and (refused := [(each, kind) for each, kind, is_error in judged if is_error]):
            raise InputError(_refusal(refused, adviser, ignore, turns.has_answer(row)))
        for each, kind, _ in judged:
            if each.path not in self._of_fields:
                why = f": {kind.what}" if kind.what and not kind.parts else ""
                self._of_fields[each.path] = (
                    f"'{each.path}' is not read{why}. {adviser.next_step(each, kind)}. "
                    f"If it is not wanted, list it under train.data.ignore (first at {place})"
                )
        for path in dict.fromkeys(each.path for each in left):
            self.fields[path] += 1

    def update(self, other: "Unused") -> None:
        self.rows += other.rows
        self.files += other.files
        self.skipped_files |= other.skipped_files
        self.fields += other.fields
        self.extras |= other.extras
        self._general |= other._general
        self._of_fields = other._of_fields | self._of_fields

    def warnings(self) -> list[str]:
        """One line for each thing that may matter, and then one line for all the harmless ones."""
        found = []
        for reason in dict.fromkeys(self.skipped_files.values()):
            paths = [path for path, why in self.skipped_files.items() if why == reason]
            found.append(f"{_named(paths)} {'is' if len(paths) == 1 else 'are'} skipped: {reason}")
        found += self._general
        found += (f"{self.fields[path]} of {self.rows} rows: {text}" for path, text in self._of_fields.items())
        if harmless := [*(f"'{path}'" for path in self.fields if path not in self._of_fields), *self.extras]:
            found.append(f"not used in training: {_named(harmless)}")
        return found


def _named(things: Iterable[str]) -> str:
    listed = list(things)
    more = len(listed) - _MOST_NAMED
    return ", ".join(listed[:_MOST_NAMED]) + (f" and {more} more (see `launch data --json`)" if more > 0 else "")


def _refusal(
    refused: Sequence[tuple[Leftover, Kind]], adviser: Adviser, ignored: Sequence[str], has_answer: bool
) -> str:
    """Returns an error's text. It names all of a row's refused fields, so that one change to the job settles them."""
    by_kind: dict[Kind, dict[str, Leftover]] = {}
    for left, kind in refused:
        by_kind.setdefault(kind, {}).setdefault(left.path, left)
    problems = []
    for kind, named in by_kind.items():
        first, *others = named.values()
        # A part takes one field, so no mapping serves several.
        step = kind.advice if others and kind.parts else adviser.next_step(first, kind)
        problems.append(f"{', '.join(left.place for left in named.values()):.300}: {kind.what}. {step}.")
    names = dict.fromkeys([*ignored, *(left.name for left, _ in refused)])
    if has_answer and names.keys().isdisjoint(adviser.columns.values()):  # or else ignoring them is an error too
        it = "it" if len(names) == len(ignored) + 1 else "them"
        problems.append(f"To train without {it} on purpose, set train.data.ignore: [{', '.join(names):.300}].")
    return " ".join(problems)
