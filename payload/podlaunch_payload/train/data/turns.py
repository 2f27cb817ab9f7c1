"""Reads a record's values as a conversation or as plain text, and hands back whatever it has not read."""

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
from podlaunch_payload.train.data.unread_values import Holder, Leftover, is_empty

_HALF_CHARACTER = re.compile("[\\ud800-\\udfff]")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_TEXT_TYPES = ("text", "input_text", "output_text")
_TOOL_ROLES = re.compile(r"(tool|function)(_\w+|s)?|observation|ipython")
# Whether a turn bears loss, as OpenAI and ShareGPT, Axolotl, ms-swift, XTuner, LLaMA-Factory and others spell it.
_WEIGHT_KEYS = frozenset(
    ("weight", "train", "training", "trainable", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask")
)
# torchtune's, which is true of a turn that bears no loss.
_MASKED_KEY = "masked"


class Turn(TypedDict):
    """`weight` is 0 on an assistant turn that is only context, and absent from every other turn.

    `in_prompt` says that the turn is context for no other reason than that it lies inside a `prompt`.
    """

    role: str
    content: str
    weight: NotRequired[int]
    in_prompt: NotRequired[bool]


Row = list[Turn] | str


def row_of(
    fields: Mapping[str, Any], layout: Columns, ignores: Callable[[Leftover], bool]
) -> tuple[Row, list[Leftover]]:
    """Returns the row, and every value in `fields` that is not empty, not in the row and not ignored.

    The errors name the field, and leave the row's place to the caller.
    """
    reader = _Reader(fields, layout, ignores)
    return reader.row(), reader.left


def has_answer(row: Row) -> bool:
    return isinstance(row, str) or any(turn["role"] == "assistant" for turn in row[1:])


def check_has_answer(row: Row, layout: Columns) -> None:
    if not has_answer(row):
        name = layout.get("messages") or layout["completion"]
        raise InputError(f"{name}: no assistant turn follows a prompt, so there is nothing to learn. Add one.")


class _Reader:
    """Takes values out of copies of the row, its turns and their parts. What remains in a copy is left over."""

    def __init__(self, fields: Mapping[str, Any], layout: Columns, ignores: Callable[[Leftover], bool]) -> None:
        self._given = {part: (fields.get(name), name) for part, name in layout.items()}
        self._ignores = ignores
        rest = {name: value for name, value in fields.items() if name not in layout.values()}
        self.left = unread_values.of_fields(rest, "text row" if "text" in layout else "row")

    def row(self) -> Row:
        given = self._given
        if "text" in given:
            return _text(*given["text"])
        turns = self._conversation(*given["messages"]) if "messages" in given else self._pair()
        if "system" in given and (system := self._system(*given["system"])).strip():
            if turns and turns[0]["role"] == "system":
                self.left.append(Leftover("", given["system"][1], system, "row"))
            else:
                turns.insert(0, {"role": "system", "content": system})
        return turns

    def _pair(self) -> list[Turn]:
        turns = self._history(*self._given["history"]) if "history" in self._given else []
        for turn in self._side(*self._given["prompt"], "user"):
            if turn["role"] == "assistant" and "weight" not in turn:
                turn["weight"], turn["in_prompt"] = 0, True
            turns.append(turn)
        before, after = _around_prompt(turns, self._side(*self._given["completion"], "assistant"))
        if context := _context(*self._given.get("context", (None, ""))):
            if not turns:
                raise InputError(f"{self._given['prompt'][1]}: has no turns for the context to follow. Add one.")
            turns[-1]["content"] += f"\n\n{context}"
        return before + turns + after

    def _system(self, value: Any, name: str) -> str:
        """Bedrock gives a list of parts, and Gemini a turn."""
        if isinstance(value, dict):
            rest = dict(value)
            _take(rest, ROLE_KEYS)
            return "" if is_empty(rest) else self._body(rest, name, "turn", list(value))
        return self._content(value, name, "turn") if isinstance(value, list) else _optional(value, name)

    def _side(self, value: Any, name: str, role: str) -> list[Turn]:
        if isinstance(value, list):
            return self._conversation(value, name)
        if isinstance(value, dict) and _take(dict(value), ROLE_KEYS):  # one turn, as LLaMA-Factory's `chosen` is
            return [turn] if (turn := self._turn(value, name)) else []
        return [{"role": role, "content": _text(value, name)}]

    def _history(self, value: Any, name: str) -> list[Turn]:
        pairs = [] if _is_nothing(value) or value == "" else _listed(value, name)
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            return self._conversation(pairs, name)
        return [
            {"role": role, "content": _text(said, f"{name}[{index}]")}
            for index, pair in enumerate(pairs)
            for role, said in zip(("user", "assistant"), pair, strict=True)
        ]

    def _conversation(self, value: Any, name: str) -> list[Turn]:
        turns = _listed(value, name)
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise InputError(
                f"{name}: expected a list of turns, found {turns!r:.60}. "
                'Write [{"role": "user", "content": "..."}, ...].'
            )
        return [read for index, turn in enumerate(turns) if (read := self._turn(turn, f"{name}[{index}]"))]

    def _turn(self, given: dict[Any, Any], name: str) -> Turn | None:
        """Returns None for an item that is no message, such as the Responses API's `reasoning`."""
        rest = dict(given)
        if not (who := _take(rest, ROLE_KEYS)):
            if rest.get("type") in (None, "message", *_TEXT_TYPES):
                raise _lacks("role", list(given), unread_values.of_fields(rest, "turn", name), name)
            self._leave(Leftover(name, str(rest["type"]), rest, "turn", is_content=True))
            return None
        turn: Turn = {"role": _role(who[1], name, who[0]), "content": ""}
        is_answer = turn["role"] == "assistant"
        if len(rest) > 1 and not _bears_loss(rest, is_answer) and is_answer:
            turn["weight"] = 0
        if rest.get("type") == "message":
            del rest["type"]
        turn["content"] = self._body(rest, name, "answer" if is_answer else "turn", list(given))
        return turn

    def _body(self, rest: dict[Any, Any], name: str, holder: Holder, keys: list[Any]) -> str:
        """Returns a turn's text, and leaves over the other keys in `rest`. `keys` are all that the turn had."""
        if not (what := _take(rest, _CONTENT_KEYS)):
            if others := unread_values.of_fields(rest, holder, name):
                raise _lacks("text", keys, others, name)
            what = ("value" if "from" in keys else "content", None)
        if rest:
            self._leave(*unread_values.of_fields(rest, holder, name))
        return self._content(what[1], f"{name}.{what[0]}", holder)

    def _content(self, value: Any, name: str, holder: Holder) -> str:
        if not isinstance(value, list):
            return _text(value, name)
        return "".join(self._part(part, f"{name}[{index}]", holder) for index, part in enumerate(value))

    def _part(self, given: Any, name: str, holder: Holder) -> str:
        if not isinstance(given, dict):
            return _text(given, name)
        rest = dict(given)
        # Gemini marks reasoning with a flag beside its text.
        kind = "thought" if rest.get("thought") is True else rest.pop("type", None)
        if kind in (None, *_TEXT_TYPES) and (what := _take(rest, ("text", "value", "content"))):
            self._leave(*unread_values.of_fields(rest, holder, name))
            return _text(what[1], f"{name}.{what[0]}")
        # Bedrock's and Gemini's parts have no type: their one key says what they are.
        kind = kind or next((key for key, value in rest.items() if not is_empty(value)), "text")
        if kind in _TEXT_TYPES and is_empty(rest):
            return _text(None, f"{name}.text")
        if kind in _TEXT_TYPES:
            raise InputError(f"{name}: has {_listing(list(given))}, but no text. Give the part a `text` or `value`.")
        self._leave(Leftover(name, str(kind), given, holder, is_content=True))
        return ""

    def _leave(self, *found: Leftover) -> None:
        self.left += (left for left in found if not self._ignores(left))


def _around_prompt(prompt: list[Turn], completion: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Returns the completion's turns that go before the prompt, and those that go after it.

    A completion may be the whole conversation, as `chosen` often is. The turns that repeat the prompt are in neither.
    """
    if len(completion) < 2:
        return [], completion
    asked, said = ([(turn["role"], turn["content"].strip()) for turn in side] for side in (prompt, completion))
    # After a completion that opens with an answer, the user may well say the same thing again.
    starts = range(1 if said[0][0] == "assistant" else len(said))
    for skipped in range(len(asked)):  # the completion may lack the prompt's first turns, such as the system turn
        repeated = asked[skipped:]
        if all(role == "assistant" for role, _ in repeated):
            break
        for start in starts:
            if said[start : start + len(repeated)] == repeated:
                before = [
                    turn for turn, key in zip(completion[:start], said, strict=False) if key not in asked[:skipped]
                ]
                return before, completion[start + len(repeated) :]
    return [], completion


def _context(value: Any, name: str) -> str:
    """Returns a context as one text. A list of passages is joined with blank lines."""
    if not isinstance(value, list):
        return _optional(value, name)
    return "\n\n".join(filter(None, (_optional(each, f"{name}[{index}]") for index, each in enumerate(value))))


def _take(rest: dict[Any, Any], wanted: tuple[str, ...]) -> tuple[str, Any] | None:
    """Removes and returns the first of the wanted keys that has a value, however it is capitalized."""
    if rest.get(wanted[0]) is not None:  # nearly always so, and much quicker
        return wanted[0], rest.pop(wanted[0])
    for key in _matching(tuple(rest), wanted):
        if rest.get(key) is not None:
            return key, rest.pop(key)
    return None


@functools.lru_cache(maxsize=256)
def _matching(keys: tuple[Any, ...], wanted: tuple[str, ...]) -> list[Any]:
    return [key for name in wanted for key in keys if fold(str(key)) == name]


def _bears_loss(rest: dict[Any, Any], is_answer: bool) -> bool:
    """Takes the turn's weights out of `rest`. One that cannot be applied stays, and so is left over."""
    bears_loss = is_answer
    for key, value in list(rest.items()):
        if (folded := fold(str(key))) not in _WEIGHT_KEYS and folded != _MASKED_KEY:
            continue
        weight = unread_values.number(value)
        weight = 1 - weight if weight is not None and folded == _MASKED_KEY else weight
        if weight == 0 or (weight == 1 and is_answer):
            bears_loss = bears_loss and weight == 1
            del rest[key]
    return bears_loss


def _role(value: Any, name: str, key: str) -> str:
    role = fold(_text(value, f"{name}.{key}")[:60])
    if role in ROLES:
        return ROLES[role]
    if _TOOL_ROLES.fullmatch(role):
        kind = unread_values.TOOL_USE
        raise InputError(f"{name}: {kind.what}, and this turn's {key} is '{role}'. {kind.advice}.")
    offer = nearest(role, ("system", "user", "assistant", "human", "gpt"))
    raise InputError(f"{name}.{key}: '{role}' is not a role. {offer}")


def _lacks(what: str, keys: list[Any], rest: list[Leftover], name: str) -> InputError:
    """The error for a turn without a role or without text. It says which keys there are, and which are wanted."""
    advice = 'Write each turn as {"role": "user", "content": "..."}.'
    for left in rest:
        if (kind := unread_values.kind_of(left)) and kind in (unread_values.TOOL_USE, unread_values.REASONING):
            advice = f"As for {left.name}, {kind.what}. {kind.advice}."
    if {"input", "output"} <= set(keys) or {"human", "assistant"} <= set(keys):
        advice = "This is a pair of turns, as XTuner and ms-swift write them. Split it into a turn for each role."
    return InputError(
        f"{name}: has {_listing(keys)}, but no {what}. "
        f"A turn needs `role` and `content`, or `from` and `value`. {advice}"
    )


def _listing(keys: list[Any]) -> str:
    return f"the key{'s' * (len(keys) > 1)} {', '.join(map(str, keys)):.300}" if keys else "no keys"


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
