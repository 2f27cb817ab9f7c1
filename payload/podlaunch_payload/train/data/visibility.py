"""Checks that a chat template shows a row's tools, calls, results and reasoning, and reads its `chat_template_kwargs`.

A template skips what it does not know, without an error. So each such item gets a mark of its own, and the marks are
looked for in the text.
"""

import enum
from typing import Any, NamedTuple

from podlaunch_payload.errors import InputError, closest
from podlaunch_payload.train.data.templates import ASCII_MARK
from podlaunch_payload.train.data.transcript import Writer
from podlaunch_payload.train.data.turns import Turn


class Part(enum.StrEnum):
    """A kind of item, in the words of its error."""

    TOOLS = "the row's tools"
    CALLS = "the tool calls"
    RESULT = "the tool result"
    REASONING = "the reasoning"
    TEXT = "the text beside the tool calls"


class Item(NamedTuple):
    turn: int
    part: Part


class Checked(NamedTuple):
    """The turns to encode. `drops_reasoning` says that the template shows some reasoning only in a shorter row."""

    turns: list[Turn]
    warnings: list[str]
    drops_reasoning: bool


def check(writer: Writer, turns: list[Turn], as_prompt: bool = False) -> Checked:
    """Raise InputError if the template cannot show something in the turns.

    Under `strict: false`, return the turns without it, and a warning. A result is always an error, since the next
    answer makes no sense without it.
    """
    is_strict, warnings = turns[0].get("strict", True), []
    readable = writer.template.variables_read(turns)
    if unread := [name for name in turns[0].get("chat_template_kwargs", {}) if name not in readable]:
        problem = f"the chat template never reads {', '.join(map(repr, unread)):.200} of chat_template_kwargs"
        if is_strict:
            intended = closest(unread[0], sorted(readable), 0.8)
            step = f"Write '{intended}' if you meant that" if intended else "Remove it"
            raise InputError(f"{problem}. {step}, or give a template that reads it with train.args.chat_template_path.")
        warnings.append(problem)
    missing = _missing(writer, turns, as_prompt)
    if not (never := [item for item in missing if not _shows_at_first(writer, turns, item)]):
        return Checked(turns, warnings, any(item.part is Part.REASONING for item in missing))
    if is_strict or any(item.part is Part.RESULT for item in never):
        raise InputError(_error_message(never))
    for part in dict.fromkeys(item.part for item in never):
        warnings.append(f"the chat template cannot show {part}. Give one that can with train.args.chat_template_path")
    drops_reasoning = any(item.part is Part.REASONING and item not in never for item in missing)
    return Checked(_without(turns, never), warnings, drops_reasoning)


def _missing(writer: Writer, turns: list[Turn], as_prompt: bool) -> list[Item]:
    """Return the items that the text of the turns lacks."""
    marks: dict[str, Item] = {}
    marked = [_marked(turn, index, marks) for index, turn in enumerate(turns)]
    if not marks:
        return []
    text = writer.template.render(marked, as_prompt)
    if not as_prompt and len(turns) > 1 and turns[-1]["role"] == "assistant":
        text = writer.write(marked, text).text
    return list(dict.fromkeys(item for mark, item in marks.items() if mark not in text))


def _marked(turn: Turn, index: int, marks: dict[str, Item]) -> Turn:
    """Return a copy of a turn with a new mark in each item, and add those marks to `marks`."""

    def mark(part: Part) -> str:
        text = f"{ASCII_MARK}{len(marks)}x"
        marks[text] = Item(index, part)
        return text

    marked = turn.copy()
    if "tools" in turn:
        marked["tools"] = [_renamed(tool, mark(Part.TOOLS)) for tool in turn["tools"]]
    if "reasoning" in turn:
        marked["reasoning"] += mark(Part.REASONING)
    if "tool_calls" in turn:
        # A mark in the name would not do, since some templates repeat the name in the result.
        marked["tool_calls"] = [
            {**call, "arguments": call["arguments"] | {ASCII_MARK: mark(Part.CALLS)}} for call in turn["tool_calls"]
        ]
        if turn["content"].strip():
            marked["content"] += mark(Part.TEXT)
    elif turn["role"] == "tool":
        marked["content"] += mark(Part.RESULT)
    return marked


def _renamed(tool: dict[str, Any], suffix: str) -> dict[str, Any]:
    return tool | {"function": tool["function"] | {"name": tool["function"]["name"] + suffix}}


def _shows_at_first(writer: Writer, turns: list[Turn], item: Item) -> bool:
    """Return whether the template shows an answer's reasoning or text for as long as that answer is the last.

    Many templates remove reasoning when the conversation goes on, and the model is used that way too.
    """
    if item.part not in (Part.REASONING, Part.TEXT):
        return False
    return item not in _missing(writer, turns[: item.turn + 1], as_prompt=False)


def _without(turns: list[Turn], items: list[Item]) -> list[Turn]:
    kept = [turn.copy() for turn in turns]
    for index, part in items:
        if part is Part.TOOLS:
            del kept[index]["tools"]
        elif part is Part.CALLS:
            del kept[index]["tool_calls"]
        elif part is Part.REASONING:
            del kept[index]["reasoning"]
        else:
            kept[index]["content"] = ""
    return kept


def _error_message(items: list[Item]) -> str:
    first_turns: dict[Part, int] = {}
    for index, part in items:
        first_turns.setdefault(part, index + 1)
    *others, last = (part if part is Part.TOOLS else f"{part} of turn {number}" for part, number in first_turns.items())
    listing = f"{', '.join(others)} or {last}" if others else last
    can_ignore = first_turns.keys() <= {Part.TOOLS, Part.REASONING}
    ignoring = " To train without that on purpose, list its field under train.data.ignore." if can_ignore else ""
    return (
        f"the chat template cannot show {listing}. "
        f"Give a template that can with train.args.chat_template_path, or choose a model that has one.{ignoring}"
    )
