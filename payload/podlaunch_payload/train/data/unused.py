"""Keeps account of what a job's data holds and training does not use: fields, keys, files, sheets and splits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import leftovers, shapes
from podlaunch_payload.train.data.leftovers import Kind, Leftover
from podlaunch_payload.train.data.shapes import Columns
from podlaunch_payload.train.data.turns import Row

_MOST_NAMED = 20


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
        self, place: str, row: Row, left: Sequence[Leftover], columns: Columns, ignore: Sequence[str], strict: bool
    ) -> None:
        """Counts a row's leftovers. If `strict`, raises InputError where the model would learn something else."""
        self.rows += 1
        if not left:
            return
        refused = []
        for each in left:
            kind = leftovers.kind_of(each)
            part = None if each.within else shapes.part_named(each.name)
            is_for_model = _seems_for_model(each, part, columns)
            if (kind is leftovers.REASONING or is_for_model) and _is_repeated_in(row, each):
                continue
            if kind is leftovers.PREFERENCE and _is_chosen_by(columns):
                continue
            if kind := kind or (_missing_part(each, part, columns) if is_for_model else None):
                refused.append((each, kind))
            elif is_for_model and each.path not in self._of_fields:
                advice = "move it into the turn's text" if each.within else "map it with train.data.columns"
                self._of_fields[each.path] = (
                    f"'{each.path}' is not read. To use it, {advice}; if it is not wanted, "
                    f"list it under train.data.ignore (first at {place})"
                )
        if refused and strict:
            raise InputError(leftovers.refusal(refused, ignore))
        for each, kind in refused:
            self._of_fields.setdefault(each.path, f"'{each.path}' is not read: {kind.what} (first at {place})")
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


def _seems_for_model(left: Leftover, part: str | None, columns: Columns) -> bool:
    """Whether a leftover's name, place or form suggests that the user wanted the model to see it."""
    if left.within:
        return leftovers.has_prose(left.value)
    if part or _is_mapped(left, columns):
        return True
    first = left.value[0] if isinstance(left.value, list) else None
    return isinstance(first, dict) and bool({"role", "from"} & first.keys())


def _is_mapped(left: Leftover, columns: Columns) -> bool:
    return shapes.fold(left.name) in map(shapes.fold, columns.values())


def _is_repeated_in(row: Row, left: Leftover) -> bool:
    """Whether the row has this text anyway, as where `prompt` repeats the first user turn, or the other way round."""
    said = [row] if isinstance(row, str) else [turn["content"] for turn in row]
    given = [text.strip() for text in leftovers.texts(left.value) if text not in shapes.ROLES]
    if left.name == "text" and len(given) == 1 and all(text.strip() in given[0] for text in said[-1:]):
        return True  # copies of Alpaca also have each row as one text, in a prompt format that is not the model's
    return bool(given) and all(any(text in whole for whole in said) for text in given)


def _is_chosen_by(columns: Columns) -> bool:
    """Whether the user has said which field holds the answers."""
    return bool(columns.keys() & {"completion", "messages", "text"})


def _missing_part(left: Leftover, part: str | None, columns: Columns) -> Kind | None:
    """Describes an unread field that belongs in the prompt. Whoever chose the answers' field only gets a warning."""
    if not left.within and _is_mapped(left, columns):
        return Kind("this is mapped under train.data.columns, but this row has no place for it", "Remove the mapping")
    if part not in shapes.OPTIONAL or left.holder != "row" or _is_chosen_by(columns):
        return None
    if part == "system" and left.name != "instructions":
        advice = "A row takes one system prompt: a turn, or a field that train.data.columns maps as `system`"
    else:
        advice = f"Write it into the prompt's text, or map it with train.data.columns, as in {{{part}: {left.name}}}"
    return Kind("this is not read, so the prompt would lack it", advice)
