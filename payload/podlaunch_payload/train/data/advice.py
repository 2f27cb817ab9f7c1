"""Finds the `train.data.columns` that would make use of an unread field, by trying each on the row itself."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import columns as shapes
from podlaunch_payload.train.data import relevance, turns, unread_values
from podlaunch_payload.train.data.columns import Columns
from podlaunch_payload.train.data.unread_values import Kind, Leftover

_PURPOSES = {
    "context": "To add it to the prompt",
    "system": "To use it as the system prompt",
    "history": "To put these turns before the prompt",
    "completion": "To learn it as the answer",
}


@dataclass(frozen=True)
class Adviser:
    """Gives the next step for one row. `layout` is empty if the row has no shape."""

    fields: Mapping[str, Any]
    columns: Columns
    layout: Columns
    ignores: Callable[[Leftover], bool]

    def next_step(self, left: Leftover, kind: Kind) -> str:
        """Returns a mapping that works on this row, or else the kind's own advice."""
        if left.within:
            return kind.advice
        if kind is unread_values.PREFERENCE:
            return self._for_preference() or kind.advice
        for part in kind.parts:
            if part == "system" and len(kind.parts) > 1 and not isinstance(left.value, str):
                continue  # passages would be read as the parts of one text, and joined with nothing between them
            changes = self._as_answer(left.name) if part == "completion" else [{part: left.name}]
            for change in changes:
                if setting := self._tried({**self.columns, **change}):
                    return f"{_PURPOSES[part]}, set {setting}"
        return kind.advice

    def _as_answer(self, name: str) -> list[dict[str, str]]:
        """Returns the ways in which a field could answer what the row now has as its text or its conversation."""
        named = {shapes.part_named(field): field for field in self.fields}
        layout = self.layout or named
        if not (asked := layout.get("text") or layout.get("messages")):
            return []
        return [{"context": asked, "completion": name}, {"prompt": asked, "completion": name}]

    def _for_preference(self) -> str | None:
        if not (chosen := next(filter(unread_values.names_better_answer, self.fields), None)):
            return None
        kept = {part: name for part, name in self.columns.items() if part not in ("messages", "completion", "text")}
        for change in ({"messages": chosen}, {"completion": chosen}, *self._as_answer(chosen)):
            if setting := self._tried(kept | change):
                return f"To learn the better answers alone, set {setting}"
        if setting := self._tried({"text": chosen}):
            return f"To learn the better texts alone, prompts included, set {setting}"
        return None

    def _tried(self, columns: dict[str, str]) -> str | None:
        """Returns the setting as the user should write it, or None if it is refused or loses a part of the row."""
        lost = self._lost_with(columns)
        if lost:
            # Once the answer is mapped, a system prompt or a context has to be mapped too.
            columns = {part: name for name in lost if (part := shapes.part_named(name)) in shapes.OPTIONAL} | columns
            lost = self._lost_with(columns)
        return f"train.data.columns: {_in_yaml(columns)}" if lost == [] else None

    def _lost_with(self, columns: Columns) -> list[str] | None:
        """Returns the parts of the row that this mapping leaves unread, or None if the mapping is an error."""
        if shapes.without_effect(columns):
            return None
        try:
            layout = shapes.recognise(self.fields, columns, {})
            row, left = turns.row_of(self.fields, layout, self.ignores)
            turns.check_has_answer(row, layout)
        except InputError:
            return None
        needed = {*columns.values(), *(self.layout.values() or filter(shapes.part_named, self.fields))}
        return [each.name for each in left if each.path in needed and not relevance.is_repeated_in(row, each)]


def _in_yaml(columns: Columns) -> str:
    pairs = (
        f"{part}: {name if name.isidentifier() else json.dumps(name, ensure_ascii=False)}"
        for part, name in columns.items()
    )
    return f"{{{', '.join(pairs)}}}"
