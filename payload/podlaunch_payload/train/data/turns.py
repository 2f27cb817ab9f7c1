"""Parses a record's values as a conversation or as plain text, and returns the values that it did not read."""

import ast
import functools
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NotRequired, TypedDict

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.data import unread_values
from podlaunch_payload.train.data.columns import ROLE_KEYS, ROLES, Columns, fold
from podlaunch_payload.train.data.formats.base import Unreadable
from podlaunch_payload.train.data.formats.jsonfile import DECODER
from podlaunch_payload.train.data.unread_values import Container, UnreadValue, is_empty

# A lone surrogate, which is left when text is cut in the middle of an emoji.
_LONE_SURROGATE = re.compile("[\\ud800-\\udfff]")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_TEXT_TYPES = ("text", "input_text", "output_text")
_TOOL_ROLES = re.compile(r"(tool|function)(_\w+|s)?|observation|ipython")
# The keys that say whether a turn is trained, in OpenAI's format, ShareGPT, Axolotl, ms-swift, XTuner and others.
_WEIGHT_KEYS = frozenset(
    ("weight", "train", "training", "trainable", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask")
)
# torchtune's key has the opposite meaning: it is true for a turn that is not trained.
_MASKED_KEY = "masked"
_AGENT_KEYS = frozenset(("reasoning", "tool_calls", "tools", "chat_template_kwargs"))


class Call(TypedDict):
    """One call of a tool."""

    name: str
    arguments: dict[str, Any]
    id: NotRequired[str]


class Turn(TypedDict):
    """One message of a conversation.

    `weight` is 0 on an assistant turn that is only context, and absent from every other turn. `in_prompt` says that the
    turn is context only because it lies inside a `prompt` field.

    The first turn also holds the `tools` and the `chat_template_kwargs` of the whole conversation. So any prompt that
    is cut from the start of a conversation keeps them.
    """

    role: str
    content: str
    weight: NotRequired[int]
    in_prompt: NotRequired[bool]
    # On an assistant turn:
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[Call]]
    # On a tool's result, whose role is `tool`:
    name: NotRequired[str]
    tool_call_id: NotRequired[str]
    # On the first turn:
    tools: NotRequired[list[dict[str, Any]]]
    chat_template_kwargs: NotRequired[dict[str, Any]]
    strict: NotRequired[bool]  # false if what the template cannot show is a warning and not an error


# A conversation, or plain text.
Row = list[Turn] | str


def parse(
    fields: Mapping[str, Any], layout: Columns, is_ignored: Callable[[UnreadValue], bool]
) -> tuple[Row, list[UnreadValue]]:
    """Return the row, and every value in `fields` that is not empty, not part of the row and not ignored.

    Errors name the field. The caller adds the row's place.
    """
    parser = _RowParser(fields, layout, is_ignored)
    return parser.row(), parser.unread


def is_plain(turns: list[Turn]) -> bool:
    """Return whether a conversation is only text, without tools, calls, results, reasoning or template settings."""
    return all(_AGENT_KEYS.isdisjoint(turn) and turn["role"] != "tool" for turn in turns)


def has_answer(row: Row) -> bool:
    """Return whether a row has something to train on. An assistant turn that opens a conversation does not count."""
    return isinstance(row, str) or any(turn["role"] == "assistant" for turn in row[1:])


def check_has_answer(row: Row, layout: Columns) -> None:
    if not has_answer(row):
        name = layout.get("messages") or layout["completion"]
        raise InputError(f"{name}: no assistant turn follows a prompt, so there is nothing to learn. Add one.")


class _RowParser:
    """Parses one row.

    It copies each turn and each part of a turn, and removes the keys that it reads from the copy, which is called
    `rest`. Whatever remains is added to `unread`. In all methods, `name` is the value's path, for error messages.
    """

    def __init__(self, fields: Mapping[str, Any], layout: Columns, is_ignored: Callable[[UnreadValue], bool]) -> None:
        # For each part of the row, its value and the name of its field.
        self._parts = {part: (fields.get(name), name) for part, name in layout.items()}
        self._is_ignored = is_ignored
        rest = {name: value for name, value in fields.items() if name not in layout.values()}
        self.unread = unread_values.of_fields(rest, "text row" if "text" in layout else "row")

    def row(self) -> Row:
        parts = self._parts
        if "text" in parts:
            return _text(*parts["text"])
        turns = self._conversation(*parts["messages"]) if "messages" in parts else self._pair()
        system = self._system(*parts["system"]) if "system" in parts else ""
        if system.strip():
            if turns and turns[0]["role"] == "system":  # a row takes only one system prompt
                self.unread.append(UnreadValue("", parts["system"][1], system, "row"))
            else:
                turns.insert(0, {"role": "system", "content": system})
        return turns

    def _pair(self) -> list[Turn]:
        """Return the turns of a row that has a prompt, and perhaps a completion, a history and a context."""
        turns = self._history(*self._parts["history"]) if "history" in self._parts else []
        for turn in self._as_turns(*self._parts["prompt"], "user"):
            if turn["role"] == "assistant" and "weight" not in turn:  # as in trl, these are only context
                turn["weight"], turn["in_prompt"] = 0, True
            turns.append(turn)
        completion = self._as_turns(*self._parts["completion"], "assistant") if "completion" in self._parts else []
        before, after = _split_around_prompt(turns, completion)
        if context := _context(*self._parts.get("context", (None, ""))):
            if not turns:
                raise InputError(f"{self._parts['prompt'][1]}: has no turns for the context to follow. Add one.")
            turns[-1]["content"] += f"\n\n{context}"
        return before + turns + after

    def _system(self, value: Any, name: str) -> str:
        """Return the system prompt. It may be text, a list of parts (Bedrock) or a turn (Gemini)."""
        if isinstance(value, dict):
            rest = dict(value)
            _take(rest, ROLE_KEYS)
            return "" if is_empty(rest) else self._turn_text(rest, name, "turn", list(value))
        return self._content(value, name, "turn") if isinstance(value, list) else _optional_text(value, name)

    def _as_turns(self, value: Any, name: str, role: str) -> list[Turn]:
        """Return a prompt or a completion as turns. Plain text becomes one turn of `role`."""
        if isinstance(value, list):
            return self._conversation(value, name)
        if isinstance(value, dict) and _take(dict(value), ROLE_KEYS)[0]:  # one turn, as in LLaMA-Factory's `chosen`
            turn = self._turn(value, name)
            return [turn] if turn else []
        return [{"role": role, "content": _text(value, name)}]

    def _history(self, value: Any, name: str) -> list[Turn]:
        """Return the turns of a history, which is a list of turns or of [question, answer] pairs."""
        pairs = [] if _is_null(value) or value == "" else _parse_list(value, name)
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            return self._conversation(pairs, name)
        return [
            {"role": role, "content": _text(content, f"{name}[{index}]")}
            for index, pair in enumerate(pairs)
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]

    def _conversation(self, value: Any, name: str) -> list[Turn]:
        turns = _parse_list(value, name)
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise InputError(
                f"{name}: expected a list of turns, found {turns!r:.60}. "
                'Write [{"role": "user", "content": "..."}, ...].'
            )
        return list(filter(None, (self._turn(turn, f"{name}[{index}]") for index, turn in enumerate(turns))))

    def _turn(self, given: dict[Any, Any], name: str) -> Turn | None:
        """Return one turn, or None for an item that is not a message, such as the Responses API's `reasoning`."""
        rest = dict(given)
        role_key, role = _take(rest, ROLE_KEYS)
        if not role_key:
            if rest.get("type") in (None, "message", *_TEXT_TYPES):
                raise _incomplete_turn_error("role", list(given), unread_values.of_fields(rest, "turn", name), name)
            self._add_unread(UnreadValue(name, str(rest["type"]), rest, "turn", is_content=True))
            return None
        turn: Turn = {"role": _role(role, name, role_key), "content": ""}
        is_answer = turn["role"] == "assistant"
        # Most turns have only their text left, and need no search for weights.
        if len(rest) > 1 and not _take_weights(rest, is_answer) and is_answer:
            turn["weight"] = 0
        if rest.get("type") == "message":
            del rest["type"]
        turn["content"] = self._turn_text(rest, name, "answer" if is_answer else "turn", list(given))
        return turn

    def _turn_text(self, rest: dict[Any, Any], name: str, container: Container, keys: list[Any]) -> str:
        """Return a turn's text, and record the other keys in `rest` as unread. `keys` are all that the turn had."""
        key, content = _take(rest, _CONTENT_KEYS)
        if not key:
            if others := unread_values.of_fields(rest, container, name):
                raise _incomplete_turn_error("text", keys, others, name)
            key = "value" if "from" in keys else "content"  # the error for null text names this key
        if rest:
            self._add_unread(*unread_values.of_fields(rest, container, name))
        return self._content(content, f"{name}.{key}", container)

    def _content(self, value: Any, name: str, container: Container) -> str:
        if not isinstance(value, list):
            return _text(value, name)
        return "".join(self._part(part, f"{name}[{index}]", container) for index, part in enumerate(value))

    def _part(self, given: Any, name: str, container: Container) -> str:
        """Return the text of one part of a turn. A part that is not text is recorded as unread, and gives ""."""
        if not isinstance(given, dict):
            return _text(given, name)
        rest = dict(given)
        # Gemini marks reasoning with a flag beside its text.
        kind = "thought" if rest.get("thought") is True else rest.pop("type", None)
        text_key, content = _take(rest, ("text", "value", "content")) if kind in (None, *_TEXT_TYPES) else ("", None)
        if text_key:
            self._add_unread(*unread_values.of_fields(rest, container, name))
            return _text(content, f"{name}.{text_key}")
        # Bedrock's and Gemini's parts have no type: their one key says what they are.
        kind = kind or next((key for key, value in rest.items() if not is_empty(value)), "text")
        if kind in _TEXT_TYPES and is_empty(rest):
            return _text(None, f"{name}.text")
        if kind in _TEXT_TYPES:
            raise InputError(
                f"{name}: has {_describe_keys(list(given))}, but no text. Give the part a `text` or `value`."
            )
        self._add_unread(UnreadValue(name, str(kind), given, container, is_content=True))
        return ""

    def _add_unread(self, *values: UnreadValue) -> None:
        self.unread += (unread for unread in values if not self._is_ignored(unread))


def _split_around_prompt(prompt: list[Turn], completion: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Return the completion's turns that go before the prompt, and those that go after it.

    A completion may hold the whole conversation, as `chosen` often does. The turns that repeat the prompt are in
    neither list.
    """
    if len(completion) < 2:
        return [], completion
    prompt_keys = [(turn["role"], turn["content"].strip()) for turn in prompt]
    completion_keys = [(turn["role"], turn["content"].strip()) for turn in completion]
    # If the completion opens with an answer, a later copy of the prompt is the user really asking again.
    starts = range(1 if completion_keys[0][0] == "assistant" else len(completion_keys))
    for skipped in range(len(prompt_keys)):  # the completion may lack the prompt's first turns, such as the system turn
        omitted, repeated = prompt_keys[:skipped], prompt_keys[skipped:]
        if all(role == "assistant" for role, _ in repeated):
            break
        for start in starts:
            if completion_keys[start : start + len(repeated)] == repeated:
                before = [completion[index] for index in range(start) if completion_keys[index] not in omitted]
                return before, completion[start + len(repeated) :]
    return [], completion


def _context(value: Any, name: str) -> str:
    """Return a context as one text. A list of passages is joined with blank lines."""
    if not isinstance(value, list):
        return _optional_text(value, name)
    passages = (_optional_text(passage, f"{name}[{index}]") for index, passage in enumerate(value))
    return "\n\n".join(filter(None, passages))


def _take(rest: dict[Any, Any], keys_to_try: tuple[str, ...]) -> tuple[str, Any]:
    """Remove the first of `keys_to_try` that has a value, in any case. Return the key and value, or ("", None)."""
    if rest.get(keys_to_try[0]) is not None:  # the usual case, which needs no search
        return keys_to_try[0], rest.pop(keys_to_try[0])
    for key in _matching_keys(tuple(rest), keys_to_try):
        if rest.get(key) is not None:
            return key, rest.pop(key)
    return "", None


@functools.lru_cache(maxsize=256)
def _matching_keys(keys: tuple[Any, ...], keys_to_try: tuple[str, ...]) -> list[Any]:
    return [key for name in keys_to_try for key in keys if fold(str(key)) == name]


def _take_weights(rest: dict[Any, Any], is_answer: bool) -> bool:
    """Remove a turn's weights from `rest`, and return whether the turn is trained.

    A weight that cannot be applied, such as 0.5, stays in `rest`, and so is reported as unread.
    """
    is_trained = is_answer
    for key, value in list(rest.items()):
        folded = fold(str(key))
        if folded not in _WEIGHT_KEYS and folded != _MASKED_KEY:
            continue
        weight = unread_values.number(value)
        if weight is not None and folded == _MASKED_KEY:
            weight = 1 - weight
        if weight == 0 or (weight == 1 and is_answer):
            is_trained = is_trained and weight == 1
            del rest[key]
    return is_trained


def _role(value: Any, name: str, key: str) -> str:
    role = fold(_text(value, f"{name}.{key}")[:60])
    if role in ROLES:
        return ROLES[role]
    if _TOOL_ROLES.fullmatch(role):
        kind = unread_values.TOOL_USE
        raise InputError(f"{name}: {kind.problem}, and this turn's {key} is '{role}'. {kind.advice}.")
    suggestion = nearest(role, ("system", "user", "assistant", "human", "gpt"))
    raise InputError(f"{name}.{key}: '{role}' is not a role. {suggestion}")


def _incomplete_turn_error(missing: str, keys: list[Any], others: list[UnreadValue], name: str) -> InputError:
    """Return the error for a turn without a role or without text. It lists the keys that the turn has and needs."""
    advice = 'Write each turn as {"role": "user", "content": "..."}.'
    for unread in others:
        kind = unread_values.kind_of(unread)
        if kind and kind in (unread_values.TOOL_USE, unread_values.REASONING):
            advice = f"As for {unread.name}, {kind.problem}. {kind.advice}."
    if {"input", "output"} <= set(keys) or {"human", "assistant"} <= set(keys):
        advice = "This is a pair of turns, as XTuner and ms-swift write them. Split it into a turn for each role."
    return InputError(
        f"{name}: has {_describe_keys(keys)}, but no {missing}. "
        f"A turn needs `role` and `content`, or `from` and `value`. {advice}"
    )


def _describe_keys(keys: list[Any]) -> str:
    noun = "key" if len(keys) == 1 else "keys"
    return f"the {noun} {', '.join(map(str, keys)):.300}" if keys else "no keys"


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _text(value: Any, name: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and _LONE_SURROGATE.search(value):
            raise InputError(
                f"{name}: holds half of an emoji or similar character, which no tokenizer takes. Remove it."
            )
        return value
    if isinstance(value, Unreadable):
        raise InputError(f"{name}: {value.problem}")
    if _is_null(value):
        raise InputError(f"{name}: expected text, found nothing. Fill it in, or remove the row.")
    if type(value) in (int, float):
        return str(value)
    raise InputError(f"{name}: expected text, found {value!r:.60}. Write it as one string, or remove the row.")


def _optional_text(value: Any, name: str) -> str:
    content = "" if _is_null(value) else _text(value, name)
    return content if content.strip() else ""


def _parse_list(value: Any, name: str) -> Any:
    """Return a list that may be stored as text: a table's cell holds it as JSON or, from pandas, as Python.

    Text that is neither is returned as it is, for the caller to refuse.
    """
    if isinstance(value, list | dict):
        return value
    source = _text(value, name).strip()
    for decode in (DECODER.decode, _python_literal):
        try:
            return decode(source)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return source


def _python_literal(source: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(source)
