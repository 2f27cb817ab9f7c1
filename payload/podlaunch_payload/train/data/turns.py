"""Turns a record's values into one of two things: a conversation, or plain text."""

import ast
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.data.formats.base import Unreadable
from podlaunch_payload.train.data.formats.jsonfile import DECODER
from podlaunch_payload.train.data.shapes import Columns, fold

_HALF_CHARACTER = re.compile("[\\ud800-\\udfff]")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
}
_TOOL_ROLES = ("tool", "function", "function_call", "observation", "ipython")
_NO_TOOLS = "tool calls are not supported. Write them into an assistant turn's text, or remove the row."


class Turn(TypedDict):
    """`weight` is 0 on an assistant turn that is only context, and absent from every other turn."""

    role: str
    content: str
    weight: NotRequired[int]


Row = list[Turn] | str


def row_of(fields: Mapping[str, Any], layout: Columns) -> Row:
    """The errors name the field, and leave the row to the caller."""
    given = {part: (fields.get(name), name) for part, name in layout.items()}
    if "text" in given:
        return _text(*given["text"])
    if "messages" in given:
        turns = _conversation(*given["messages"])
    else:
        turns = _history(*given["history"]) if "history" in given else []
        turns += (prompt := _side(*given["prompt"], "user"))
        if turns and (context := _optional(*given.get("context", (None, "")))):
            turns[-1]["content"] += f"\n\n{context}"
        for turn in prompt:
            if turn["role"] == "assistant":
                turn["weight"] = 0
        turns += _side(*given["completion"], "assistant")
    if not any(turn["role"] == "assistant" for turn in turns[1:]):
        name = layout.get("messages") or layout["completion"]
        raise InputError(f"{name}: no assistant turn follows a prompt, so there is nothing to learn. Add one.")
    if turns[0]["role"] != "system" and (system := _optional(*given.get("system", (None, "")))):
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _text(value: Any, name: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and _HALF_CHARACTER.search(value):
            raise InputError(
                f"{name}: holds half of an emoji or similar character, which no tokenizer takes. Remove it."
            )
        return value
    if isinstance(value, Unreadable):
        raise InputError(f"{name}: {value.problem}")
    if _is_nothing(value):
        raise InputError(f"{name}: expected text, found nothing. Fill it in, or remove the row.")
    if type(value) in (int, float):
        return str(value)
    raise InputError(f"{name}: expected text, found {value!r:.60}. Write it as one string, or remove the row.")


def _optional(value: Any, name: str) -> str:
    content = "" if _is_nothing(value) else _text(value, name)
    return content if content.strip() else ""


def _side(value: Any, name: str, role: str) -> list[Turn]:
    return _conversation(value, name) if isinstance(value, list) else [{"role": role, "content": _text(value, name)}]


def _listed(value: Any, name: str) -> Any:
    """A table holds a list as JSON or, when pandas wrote it, as Python."""
    if isinstance(value, list | dict):
        return value
    source = _text(value, name).strip()
    for parse in (DECODER.decode, _python_literal):
        try:
            return parse(source)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return source


def _python_literal(source: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(source)


def _history(value: Any, name: str) -> list[Turn]:
    pairs = [] if _is_nothing(value) or value == "" else _listed(value, name)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return _conversation(pairs, name)
    return [
        {"role": role, "content": _text(said, f"{name}[{index}]")}
        for index, pair in enumerate(pairs)
        for role, said in zip(("user", "assistant"), pair, strict=True)
    ]


def _conversation(value: Any, name: str) -> list[Turn]:
    turns = _listed(value, name)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(
            f'{name}: expected a list of turns, found {turns!r:.60}. Write [{{"role": "user", "content": "..."}}, ...].'
        )
    return [_turn(turn, f"{name}[{index}]") for index, turn in enumerate(turns)]


def _turn(turn: dict[Any, Any], name: str) -> Turn:
    if "role" not in turn or "content" not in turn:
        turn = {str(key).strip().lower(): value for key, value in turn.items()}
    who = next((key for key in ("role", "from", "speaker") if turn.get(key) is not None), "role")
    what = next((key for key in ("content", "value", "text") if turn.get(key) is not None), None)
    role = fold(_text(turn.get(who), f"{name}.{who}"))
    if role in _TOOL_ROLES or (what is None and turn.get("tool_calls")):
        raise InputError(f"{name}: {_NO_TOOLS}")
    if role not in _ROLES:
        offer = nearest(role, ("system", "user", "assistant", "human", "gpt"))
        raise InputError(f"{name}.{who}: '{role:.60}' is not a role. {offer}")
    what = what or ("value" if who == "from" else "content")
    read: Turn = {"role": _ROLES[role], "content": _content(turn.get(what), f"{name}.{what}")}
    if read["role"] == "assistant" and turn.get("weight") in ("0", 0):
        read["weight"] = 0
    return read


def _content(value: Any, name: str) -> str:
    if not isinstance(value, list):
        return _text(value, name)
    for index, piece in enumerate(value):
        if not isinstance(piece, dict) or piece.get("type") != "text":
            raise InputError(f"{name}[{index}]: only text is trained on, found {piece!r:.60}. Remove it.")
    return "".join(_text(piece.get("text"), f"{name}[{index}].text") for index, piece in enumerate(value))
