"""Writes turns as the messages that a chat template takes. Templates differ in the form that they expect."""

import itertools
import json
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

from podlaunch_payload.train.data.tools import Call
from podlaunch_payload.train.data.turns import Turn

Message = dict[str, Any]


class ToolForm(NamedTuple):
    """How a template expects calls and their results.

    `ids` says which calls get an id made for them: none, those without one, or all. Mistral's templates refuse an id
    of any length but nine.
    """

    arguments_as_text: bool = False
    empty_text: str | None = ""  # the content of a turn that is only calls
    results_in_parts: bool = False
    ids: Literal["none", "missing", "all"] = "missing"


# The likeliest form comes first.
TOOL_FORMS = [
    ToolForm(as_text, empty_text, in_parts, ids)
    for as_text in (False, True)
    for ids in ("missing", "all")
    for empty_text in ("", None)
    for in_parts in (False, True)
]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")


def of_text(turns: list[Turn], roles_with_parts: Collection[str]) -> list[Message]:
    """Return each turn's role and text. The text of `roles_with_parts` is a list of parts."""
    return [
        {"role": role, "content": _parts(content) if role in roles_with_parts else content}
        for role, content in ((turn["role"], turn["content"]) for turn in turns)
    ]


def of_agent(turns: list[Turn], roles_with_parts: Collection[str], form: ToolForm, reasoning_key: str) -> list[Message]:
    """Return each turn with its reasoning and its calls, and each result with the name and the id of its call."""
    messages = of_text(turns, {*roles_with_parts, "tool"} if form.results_in_parts else roles_with_parts)
    new_ids = (f"call{number:05}" for number in itertools.count(1))
    unanswered: list[tuple[Call, Message]] = []
    for turn, message in zip(turns, messages, strict=True):
        if "reasoning" in turn:
            message[reasoning_key] = turn["reasoning"]
        if "tool_calls" in turn:
            unanswered = [(call, _call(call, form, new_ids)) for call in turn["tool_calls"]]
            message["tool_calls"] = [written for _, written in unanswered]
            if not turn["content"] and form.empty_text is None:
                message["content"] = None
        elif turn["role"] == "tool":
            message.update(_link_to_call(turn, unanswered))
    return messages


def variables(turns: list[Turn]) -> dict[str, Any]:
    """Return what a conversation passes to the template besides its messages."""
    tools = {"tools": turns[0]["tools"]} if "tools" in turns[0] else {}
    return {name: value for name, value in turns[0].get("chat_template_kwargs", {}).items() if name != "tools"} | tools


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _call(call: Call, form: ToolForm, new_ids: Iterator[str]) -> Message:
    arguments = json.dumps(call["arguments"], ensure_ascii=False) if form.arguments_as_text else call["arguments"]
    written: Message = {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
    if "id" in call and form.ids != "all":
        written["id"] = call["id"]
    elif form.ids != "none":
        written["id"] = next(new_ids)
    return written


def _link_to_call(result: Turn, unanswered: list[tuple[Call, Message]]) -> Message:
    """Return a result's `name` and `tool_call_id`, and remove its call from `unanswered`.

    Its call is the one with its id, or else the first with its name, or else the first.
    """
    own: Message = {key: value for key, value in result.items() if key in ("name", "tool_call_id")}
    if not unanswered:
        return own

    def likeness(index: int) -> tuple[bool, bool]:
        call = unanswered[index][0]
        return "id" in call and call["id"] == own.get("tool_call_id"), call["name"] == own.get("name")

    call, written = unanswered.pop(max(range(len(unanswered)), key=likeness))
    return {"name": call["name"]} | own | ({"tool_call_id": written["id"]} if "id" in written else {})
