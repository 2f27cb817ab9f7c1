"""Tells from a row's field names what kind of data it is, so that an error can name the objective that takes it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from podlaunch_payload.train.data import unread_values, values
from podlaunch_payload.train.data.columns import ROLE_KEYS, ROLES, fold, part_named

_ANSWER = r"(_(response|messages|output|completion|answer))?"
# Patterns for the whole names, in snake case, of the fields that say which answer is better or wanted.
CHOSEN = re.compile(rf"(chosen|preferred){_ANSWER}|(response|answer|text)_chosen")
REJECTED = re.compile(rf"(rejected|non_preferred){_ANSWER}|(response|answer|text)_rejected")
LABEL = re.compile(r"label|kto_tag|(is_)?desirable|thumbs_up")

# The spellings of a label, other than numbers. A spreadsheet writes true and false in the language of its user.
_WANTED = "true t yes y good desirable chosen positive up thumbs_up like 👍 wahr vrai verdadero"
_UNWANTED = "false f no n bad undesirable rejected negative down thumbs_down dislike 👎 falsch faux falso"
_LABELS: dict[str | float | None, bool] = {
    **dict.fromkeys([*_WANTED.split(), 1], True),
    **dict.fromkeys([*_UNWANTED.split(), 0, -1], False),
}


@dataclass(frozen=True)
class Shape:
    """What a row holds. `is_reduced` says that a row of another shape looks like this one when it lacks a field."""

    description: str
    is_reduced: bool = False


PAIR = Shape("a chosen and a rejected answer")
LABELLED = Shape("an answer with a label that says whether it is wanted")
ANSWER = Shape("an answer or a text to learn", is_reduced=True)
PROMPT = Shape("a prompt and no answer", is_reduced=True)


def of(fields: Mapping[str, Any]) -> Shape | None:
    """Return a row's shape, or None if its field names do not show it."""
    parts = {part_named(name): value for name, value in fields.items()}
    has_answer = "completion" in parts or _ends_with_answer(parts.get("messages"))
    if named(fields, REJECTED) and (has_answer or named(fields, CHOSEN)):
        return PAIR
    if has_answer and any(label_of(fields[name]) is not None for name in named(fields, LABEL)):
        return LABELLED
    if has_answer or "text" in parts:
        return ANSWER
    return PROMPT if parts.keys() & {"prompt", "messages"} and not named(fields, CHOSEN) else None


def named(fields: Mapping[str, Any], pattern: re.Pattern[str]) -> list[str]:
    """Return the fields whose names match one of this module's patterns."""
    return [name for name in fields if pattern.fullmatch(unread_values.snake_case(name))]


def label_of(value: Any) -> bool | None:
    """Return whether a label marks its answer as wanted, or None if the value is not a label."""
    if isinstance(value, str) and fold(value[:20]) in _LABELS:
        return _LABELS[fold(value[:20])]
    return _LABELS.get(unread_values.number(value))


def role_of(turn: Any) -> str | None:
    """Return the role of a turn as the data has it, or None if it is not a turn of a user, an assistant or a system."""
    if not isinstance(turn, dict):
        return None
    return next((ROLES.get(fold(str(value))) for key, value in turn.items() if fold(str(key)) in ROLE_KEYS), None)


def turns_in_cell(value: Any) -> Any:
    """Return the turn or the turns that a table's cell holds as text. Any other value is returned as it is."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("[", "{"):
        return value
    decoded = values.decoded(value, "")
    listed = decoded if isinstance(decoded, list) else [decoded]
    return decoded if listed and role_of(listed[0]) else value


def _ends_with_answer(conversation: Any) -> bool:
    if isinstance(conversation, list):
        return bool(conversation) and role_of(conversation[-1]) not in ("user", "system")
    return conversation is not None  # a table's cell holds a conversation as text
