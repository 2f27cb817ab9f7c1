"""Reads the parts of a row that are not the text of its turns: tools, calls, results, reasoning and template settings.

Each method removes what it reads from `rest`, the caller's copy of a row or a turn. So a value that is ignored, or that
has an unknown form, stays there and is handled like any other unread value.
"""

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import tools, unread_values, values
from podlaunch_payload.train.data.unread_values import Container, UnreadValue, is_empty, snake_case

if TYPE_CHECKING:
    from podlaunch_payload.train.data.turns import Turn

# These names are in snake case. Each is that of a key, of a part's type or of a role.
REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
CALL_NAMES = ("tool_calls", "tool_call", "function_call", "function_calls", "tool_use")
RESULT_NAMES = ("tool_result", "tool_response", "function_response", "function_result", "function_call_output")
_TOOLS_NAMES = ("tools", "functions", "tool_config")
_REASONING_TEXT_KEYS = ("thinking", "reasoning", "reasoningtext", "text", "value", "content", "summary")
_SETTING_WORDS = ("yes", "no", "enabled", "disabled", "auto", "none", "minimal", "low", "medium", "high")
# LLaMA-Factory allows reasoning before the JSON of a `function_call` turn.
_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class AgentReader:
    """Reads one row. `unread` collects the other keys of its calls and results, and `reasonings` those that it read."""

    def __init__(self, is_left_out: Callable[[UnreadValue], bool], strict: bool) -> None:
        self._is_left_out, self._strict = is_left_out, strict
        self._tools: list[dict[str, Any]] = []
        self._kwargs: dict[str, Any] = {}
        self.unread: list[UnreadValue] = []
        self.reasonings: list[UnreadValue] = []

    def take_settings(self, rest: dict[str, Any]) -> None:
        """Read a row's tools and template settings. Call this first, since the tools help to read the calls."""
        for field in unread_values.of_fields(rest, "row"):
            name = snake_case(field.name)
            if name in _TOOLS_NAMES and not self._tools:
                is_read = self._try(field, functools.partial(self.add_tools, field.value, field.name))
            elif name in ("chat_template_kwargs", "enable_thinking"):
                is_read = self._try(field, functools.partial(self._add_kwargs, field))
            else:
                continue
            if is_read:
                del rest[field.name]

    def add_tools(self, value: Any, name: str) -> None:
        self._tools += [] if is_empty(value) else tools.definitions(value, name)

    def put_settings(self, first: "Turn") -> None:
        if self._tools:
            first["tools"] = self._tools
        if self._kwargs:
            first["chat_template_kwargs"] = self._kwargs

    def take_from_turn(self, rest: dict[Any, Any], turn: "Turn", name: str) -> list["Turn"]:
        """Move a turn's reasoning and calls from `rest` into `turn`, and return the results among its parts."""
        container: Container = "answer" if turn["role"] == "assistant" else "turn"
        if container == "answer":
            for field in unread_values.of_fields(rest, container, name):
                if self._read_key(field, turn):
                    del rest[field.name]
        results: list[Turn] = []
        key, parts = values.take(dict(rest), values.CONTENT_KEYS)
        if isinstance(parts, list):
            # An empty text takes the place of each part that is read, so that errors give the others' true indices.
            rest[key] = [
                "" if self._read_part(part, f"{name}.{key}[{index}]", container, turn, results) else part
                for index, part in enumerate(parts)
            ]
        if not key and ("tool_calls" in turn or "reasoning" in turn):
            rest["content"] = ""
        return results

    def take_calls(self, value: Any, name: str, turn: "Turn") -> None:
        """Add one call, or a list of them, to a turn. They may be given as JSON text."""
        if isinstance(value, str):
            if reasoning := _LEADING_REASONING.match(value):
                _add_reasoning(turn, values.text(reasoning[1].strip(), name))
                value = value[reasoning.end() :]
            if not _TAGGED_CALL.sub("", value).strip():
                value = _TAGGED_CALL.findall(value)
        given = values.decoded(value, name)
        named = (
            [(each, f"{name}[{at}]") for at, each in enumerate(given)] if isinstance(given, list) else [(given, name)]
        )
        calls = [self._call(values.decoded(each, place), place) for each, place in named]
        if not calls:
            raise InputError(f"{name}: holds no call. Fill it in, or remove the turn.")
        turn["tool_calls"] = [*turn.get("tool_calls", []), *calls]

    def read_item(self, item: UnreadValue, turn: "Turn") -> "Turn | None":
        """Read an item of the Responses API, which has a type and no role. Return `turn`, a result, or None."""
        results: list[Turn] = []
        if not self._read_part(item.value, item.parent, item.container, turn, results):
            return None
        return results[0] if results else turn

    def take_result(self, rest: dict[Any, Any], name: str, is_turn: bool) -> "Turn":
        """Return a tool's result as a turn, and record the other keys in `rest` as unread. A part may lack content."""
        result: Turn = {"role": "tool", "content": ""}
        if call_id := values.take(rest, ("tool_call_id", "call_id", "tool_use_id", "tooluseid", "id"))[1]:
            result["tool_call_id"] = values.text(call_id, f"{name}.tool_call_id")
        if tool := values.take(rest, ("name",))[1]:
            result["name"] = values.text(tool, f"{name}.name")
        key, content = values.take(rest, (*values.CONTENT_KEYS, "output", "response"))
        others = unread_values.of_fields(rest, "turn", name)
        if not key and (is_turn or any(map(unread_values.holds_text, others))):
            raise InputError(f'{name}: this tool result has no content. Give it as `content`, or "" if it is empty.')
        result["content"] = self._result_text(content, f"{name}.{key}") if key else ""
        self.unread += others
        return result

    def read_reasoning(self, field: UnreadValue, turn: "Turn") -> bool:
        """Give a turn the reasoning in a field. Return False if it is not text, or the turn has another."""
        if not isinstance(field.value, str) or turn.get("reasoning", field.value) != field.value:
            return False
        if self._is_left_out(field):
            return False
        turn["reasoning"] = values.text(field.value, field.place)
        self.reasonings.append(field)
        return True

    def _try(self, field: UnreadValue, read: Callable[[], None]) -> bool:
        """Call `read` unless the value is ignored, and return whether the value has been read."""
        if not unread_values.is_agent_data(field) or self._is_left_out(field):
            return False
        try:
            read()
        except InputError:
            if self._strict:
                raise
            return False  # it becomes a warning
        return True

    def _add_kwargs(self, field: UnreadValue) -> None:
        if snake_case(field.name) == "chat_template_kwargs":
            given = tools.json_object(field.value, field.name)
        elif (flag := unread_values.number(field.value)) in (0, 1):
            given = {"enable_thinking": bool(flag)}
        else:
            raise InputError(f"{field.name}: expected true or false, found {field.value!r:.60}. Write one of them.")
        given = {key: value for key, value in given.items() if value is not None}
        if any(self._kwargs.get(key, value) != value for key, value in given.items()):
            raise InputError("enable_thinking: chat_template_kwargs gives it another value. Keep one of the two.")
        self._kwargs |= given

    def _read_key(self, field: UnreadValue, turn: "Turn") -> bool:
        name = snake_case(field.name)
        if name in REASONING_NAMES:
            return unread_values.is_agent_data(field) and self.read_reasoning(field, turn)
        return name in CALL_NAMES and self._try(field, lambda: self.take_calls(field.value, field.place, turn))

    def _read_part(self, part: Any, name: str, container: Container, turn: "Turn", results: list["Turn"]) -> bool:
        """Read a part if it is reasoning, a call or a result, and return whether it was."""
        if not isinstance(part, dict):
            return False
        rest = dict(part)
        kind = values.take_kind(rest) or values.first_filled_key(rest)
        field, folded = UnreadValue(name, str(kind), part, container, is_content=True), snake_case(str(kind))
        is_answer = turn["role"] == "assistant"

        def read() -> None:
            # Bedrock and Gemini put a part's fields under its one key.
            inner = dict(rest.pop(kind)) if isinstance(rest.get(kind), dict) else rest
            if folded in RESULT_NAMES:
                results.append(self.take_result(inner, name, is_turn=False))
            elif folded in CALL_NAMES and inner.get("value"):  # LLaMA-Factory's part holds the call as JSON
                self.take_calls(inner.pop("value"), name, turn)
                self.unread += unread_values.of_fields(inner, container, name)
            elif folded in CALL_NAMES:
                self.take_calls(inner, name, turn)
            else:
                _add_reasoning(turn, self._reasoning_text(inner, name))
                self.reasonings.append(field)
            if inner is not rest:
                self.unread += unread_values.of_fields(rest, "turn", name)

        if folded in (*REASONING_NAMES, "thought"):
            return is_answer and self._try(field, read)
        is_result = folded in RESULT_NAMES and (not is_answer or container == "turn")
        return (is_result or (folded in CALL_NAMES and is_answer)) and self._try(field, read)

    def _call(self, given: Any, name: str) -> tools.Call:
        if not isinstance(given, dict):
            raise InputError(
                f'{name}: expected a call, found {given!r:.60}. Write it as {{"name": "...", "arguments": {{...}}}}.'
            )
        rest = dict(given)
        call = tools.take_call(rest, name, tools.parameter_names(self._tools))
        self.unread += unread_values.of_fields(rest, "answer", name)
        return call

    def _reasoning_text(self, rest: dict[Any, Any], name: str) -> str:
        """Return the text of a part that is reasoning. Services nest it in objects and lists."""
        rest = {key: value for key, value in rest.items() if key not in ("type", "thought") and not is_empty(value)}
        key, inner = values.take(rest, _REASONING_TEXT_KEYS)
        if not key:
            raise InputError(
                f"{name}: this reasoning has no text that could be trained. "
                "To train without it, list its type under train.data.ignore."
            )
        pieces = [
            self._reasoning_text(piece, f"{name}.{key}") if isinstance(piece, dict) else values.text(piece, name)
            for piece in (inner if isinstance(inner, list) else [inner])
        ]
        self.unread += unread_values.of_fields(rest, "turn", name)
        return "\n\n".join(pieces)

    def _result_text(self, content: Any, name: str) -> str:
        """Return a result as text. It may be text, a list of parts, or any other JSON value."""
        if isinstance(content, list) and content and all(map(_is_part, content)):
            return "".join(self._result_part(part, f"{name}[{index}]") for index, part in enumerate(content))
        return tools.json_text(content, name) if isinstance(content, dict | list | bool) else values.text(content, name)

    def _result_part(self, part: dict[Any, Any], name: str) -> str:
        rest = dict(part)
        kind = values.take_kind(rest)
        key, inner = values.take(rest, ("text", "value", "json")) if kind in (None, *values.TEXT_TYPES) else ("", None)
        if not key:
            self.unread.append(UnreadValue(name, str(kind or values.first_filled_key(rest)), part, "turn", True))
            return ""
        self.unread += unread_values.of_fields(rest, "turn", name)
        return tools.json_text(inner, name) if key == "json" else values.text(inner, f"{name}.{key}")


def is_setting(value: Any) -> bool:
    """Return whether a field with a name for reasoning says only whether to reason or how hard, as `reasoning: off`."""
    return unread_values.number(value) is not None or (isinstance(value, str) and value.lower() in _SETTING_WORDS)


def _is_part(value: Any) -> bool:
    """Return whether a list's item is a part of a message, and not a record that a tool has returned."""
    if not isinstance(value, dict):
        return False
    keys = {key for key, inner in value.items() if inner is not None}
    if value.get("type") in values.TEXT_TYPES:
        return bool(keys & {"text", "value"})
    if value.get("type") in ("image", "image_url", "input_image", "document"):
        return bool(keys & {"source", "image_url"})
    return keys in ({"text"}, {"json"})


def _add_reasoning(turn: "Turn", text: str) -> None:
    if text.strip():
        turn["reasoning"] = f"{turn['reasoning']}\n\n{text}" if "reasoning" in turn else text
