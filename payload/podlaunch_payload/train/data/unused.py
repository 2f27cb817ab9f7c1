"""Records what a job's data holds and training does not use: fields, keys, files, sheets and splits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import relevance, turns, unread_values
from podlaunch_payload.train.data.advice import Adviser
from podlaunch_payload.train.data.columns import fold
from podlaunch_payload.train.data.turns import Row
from podlaunch_payload.train.data.unread_values import Kind, UnreadValue

_MAX_LISTED = 20
_MAX_NEEDS = 200
# Under `train.data.ignore`, this name stands for all tools, calls, results, reasoning and template settings.
AGENT_DATA = "agent_data"


class IgnoreList:
    """The names under `train.data.ignore`. It remembers which of them have matched a value."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self._by_folded = {fold(name): name for name in names}
        self._matched: set[str] = set()

    def __call__(self, unread: UnreadValue) -> bool:
        """Return whether a value is ignored, by its name alone, by its path or as agent data."""
        if AGENT_DATA in self._by_folded and unread_values.is_agent_data(unread):
            return True
        return bool(self._by_folded) and self._matches(unread.name, unread.path)

    def without(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return a row's fields without the ignored ones."""
        return {name: value for name, value in fields.items() if not self._matches(name)} if self._by_folded else fields

    def update(self, other: "IgnoreList") -> None:
        self._matched |= other._matched

    def unmatched(self) -> list[str]:
        return [name for folded, name in self._by_folded.items() if folded not in (*self._matched, AGENT_DATA)]

    def _matches(self, *names: str) -> bool:
        matches = self._by_folded.keys() & map(fold, names)
        self._matched |= matches
        return bool(matches)


@dataclass
class Unused:
    """What was read and what was not. Reading rows fills it in, and several sources may share one."""

    rows: int = 0
    files: list[str] = field(default_factory=list)
    # Each file that may hold rows and was not read, with the reason.
    skipped_files: dict[str, str] = field(default_factory=dict)
    # The number of rows that have each unused field, by its path.
    fields: Counter[str] = field(default_factory=Counter)
    # Other things that do not change what the model learns, such as a README or a title above a table's header.
    extras: dict[str, None] = field(default_factory=dict)
    # For each value of `turns.needs_of`, the index of the first row that has it.
    first_rows: dict[str, int] = field(default_factory=dict)
    # Warnings that are not about one field. This dictionary and `extras` serve as ordered sets.
    _general_warnings: dict[str, None] = field(default_factory=dict)
    # The warning for each field that has one, by its path.
    _field_warnings: dict[str, str] = field(default_factory=dict)

    def note(self, what: str) -> None:
        self.extras[what] = None

    def note_needs(self, needs: str, index: int) -> None:
        if needs and len(self.first_rows) < _MAX_NEEDS:
            self.first_rows.setdefault(needs, index)

    def warn(self, warning: str) -> None:
        self._general_warnings[warning] = None

    def add_unread(
        self, place: str, row: Row, values: Sequence[UnreadValue], adviser: Adviser, ignore: Sequence[str], strict: bool
    ) -> None:
        """Record a row's unread values. If `strict`, raise InputError for any that change what the model learns."""
        if not values:
            return
        judged = list(relevance.judge(row, values, adviser.columns))
        errors = [(unread, kind) for unread, kind, is_error in judged if is_error]
        if strict and errors:
            raise InputError(_error_message(errors, adviser, ignore, turns.has_answer(row)))
        for unread, kind, _ in judged:
            if unread.path not in self._field_warnings:
                # Where a mapping can be suggested, the suggestion already says what the field seems to be.
                reason = f": {kind.problem}" if kind.problem and (not kind.parts or unread.parent) else ""
                self._field_warnings[unread.path] = (
                    f"'{unread.path}' is not read{reason}. {adviser.next_step(unread, kind)}. "
                    f"If it is not wanted, list it under train.data.ignore (first at {place})"
                )
        for path in dict.fromkeys(unread.path for unread in values):
            self.fields[path] += 1

    def update(self, other: "Unused") -> None:
        for needs, index in other.first_rows.items():
            self.note_needs(needs, self.rows + index)
        self.rows += other.rows
        self.files += other.files
        self.skipped_files |= other.skipped_files
        self.fields += other.fields
        self.extras |= other.extras
        self._general_warnings |= other._general_warnings
        for path, warning in other._field_warnings.items():
            self._field_warnings.setdefault(path, warning)

    def warnings(self) -> list[str]:
        """Return one line for each thing that may matter, and then one line for all the harmless things."""
        lines = []
        for reason in dict.fromkeys(self.skipped_files.values()):
            paths = [path for path, skip_reason in self.skipped_files.items() if skip_reason == reason]
            lines.append(f"{_listing(paths)} {'is' if len(paths) == 1 else 'are'} skipped: {reason}")
        lines += self._general_warnings
        lines += (f"{self.fields[path]} of {self.rows} rows: {text}" for path, text in self._field_warnings.items())
        if harmless := [*(f"'{path}'" for path in self.fields if path not in self._field_warnings), *self.extras]:
            lines.append(f"not used in training: {_listing(harmless)}")
        return lines


def _listing(names: Iterable[str]) -> str:
    listed = list(names)
    more = len(listed) - _MAX_LISTED
    return ", ".join(listed[:_MAX_LISTED]) + (f" and {more} more (see `launch data --json`)" if more > 0 else "")


def _error_message(
    errors: Sequence[tuple[UnreadValue, Kind]], adviser: Adviser, ignored: Sequence[str], has_answer: bool
) -> str:
    """Return the error for a row. It names all the fields in error, so that one change to the job fixes them."""
    by_kind: dict[Kind, dict[str, UnreadValue]] = {}
    for unread, kind in errors:
        by_kind.setdefault(kind, {}).setdefault(unread.path, unread)
    problems = []
    for kind, by_path in by_kind.items():
        first, *others = by_path.values()
        # A part is mapped to one field only, so no mapping can use several fields of this kind.
        step = kind.advice if others and kind.parts else adviser.next_step(first, kind)
        problems.append(f"{', '.join(unread.place for unread in by_path.values()):.300}: {kind.problem}. {step}.")
    names = dict.fromkeys([*ignored, *(unread.name for unread, _ in errors)])
    # Ignoring the fields would be another error if the row has no answer without them, or if the job maps them.
    if has_answer and names.keys().isdisjoint(adviser.columns.values()):
        pronoun = "it" if len(names) == len(ignored) + 1 else "them"
        problems.append(f"To train without {pronoun} on purpose, set train.data.ignore: [{', '.join(names):.300}].")
    return " ".join(problems)
