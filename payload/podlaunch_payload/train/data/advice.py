"""Finds a value of `train.data.columns` that would use an unread field, by trying candidates on the row itself."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import relevance, turns, unread_values
from podlaunch_payload.train.data.columns import OPTIONAL, Columns, conflicting_parts, part_named, recognise
from podlaunch_payload.train.data.unread_values import Kind, UnreadValue

_PURPOSES = {
    "context": "To add it to the prompt",
    "system": "To use it as the system prompt",
    "history": "To put these turns before the prompt",
    "completion": "To learn it as the answer",
    "reasoning": "To learn it as the answer's reasoning",
    "tools": "To use it as the row's tools",
}


@dataclass(frozen=True)
class Adviser:
    """Suggests how to fix one row. `layout` is empty if the row's format is unknown."""

    fields: Mapping[str, Any]
    columns: Columns
    layout: Columns
    is_ignored: Callable[[UnreadValue], bool]

    def next_step(self, unread: UnreadValue, kind: Kind) -> str:
        """Return a sentence with a mapping that works on this row, or else the kind's general advice."""
        if unread.parent:
            return kind.advice
        if kind is unread_values.PREFERENCE:
            return self._advice_for_preference() or kind.advice
        for part in kind.parts:
            if part == "system" and len(kind.parts) > 1 and not isinstance(unread.value, str):
                continue  # passages would be read as the parts of one text, and joined with nothing between them
            if part == "tools" and not unread_values.snake_case(unread.name).endswith("tools"):
                continue  # a call has a name too, and would pass for a tool
            changes = self._mappings_as_answer(unread.name) if part == "completion" else [{part: unread.name}]
            for change in changes:
                if setting := self._try_mapping({**self.columns, **change}):
                    return f"{_PURPOSES[part]}, set {setting}"
        return kind.advice

    def _mappings_as_answer(self, name: str) -> list[dict[str, str]]:
        """Return the mappings that make field `name` the answer to the row's text or conversation."""
        named = {part_named(field): field for field in self.fields}
        layout = self.layout or named
        question_field = layout.get("text") or layout.get("messages")
        if not question_field:
            return []
        return [{"context": question_field, "completion": name}, {"prompt": question_field, "completion": name}]

    def _advice_for_preference(self) -> str | None:
        chosen = next(filter(unread_values.names_better_answer, self.fields), None)
        if not chosen:
            return None
        kept = {part: name for part, name in self.columns.items() if part not in ("messages", "completion", "text")}
        for change in ({"messages": chosen}, {"completion": chosen}, *self._mappings_as_answer(chosen)):
            if setting := self._try_mapping(kept | change):
                return f"To learn the better answers alone, set {setting}"
        if setting := self._try_mapping({"text": chosen}):
            return f"To learn the better texts alone, prompts included, set {setting}"
        return None

    def _try_mapping(self, columns: dict[str, str]) -> str | None:
        """Return a mapping as the user should write it, or None if it is an error or loses a part of the row."""
        lost = self._fields_lost_with(columns)
        if lost:
            # Once the answer is mapped, a system prompt or a context has to be mapped too.
            columns = {part: name for name in lost if (part := part_named(name)) in OPTIONAL} | columns
            lost = self._fields_lost_with(columns)
        return f"train.data.columns: {_as_yaml(columns)}" if lost == [] else None

    def _fields_lost_with(self, columns: Columns) -> list[str] | None:
        """Return the needed fields that a mapping leaves unread, or None if the mapping is an error."""
        if conflicting_parts(columns):
            return None
        try:
            layout = recognise(self.fields, columns, {})
            row, unread = turns.parse(self.fields, layout, self.is_ignored)
            turns.check_has_answer(row, layout)
        except InputError:
            return None
        needed = {*columns.values(), *(self.layout.values() or filter(part_named, self.fields))}
        return [value.name for value in unread if value.path in needed and not relevance.is_repeated_in(row, value)]


def _as_yaml(columns: Columns) -> str:
    pairs = (
        f"{part}: {name if name.isidentifier() else json.dumps(name, ensure_ascii=False)}"
        for part, name in columns.items()
    )
    return f"{{{', '.join(pairs)}}}"
