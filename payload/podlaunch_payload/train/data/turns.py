"""Parses a record's values as a conversation or as plain text, and returns the values that it did not read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.data import unread_values, values
from podlaunch_payload.train.data.agent_data import CALL_NAMES, RESULT_NAMES, AgentReader
from podlaunch_payload.train.data.columns import ROLE_KEYS, ROLES, Columns, fold
from podlaunch_payload.train.data.tools import Call
from podlaunch_payload.train.data.unread_values import Container, UnreadValue, is_empty

# The role of an entry that holds only calls, as in ShareGPT. It becomes an assistant turn, or joins the one before it.
_CALL_ROLE = "function_call"
_RESULT_ROLES = ("tool", "function", "observation", "ipython", "tool_output", *RESULT_NAMES)
# The keys that say whether a turn is trained, in OpenAI's format, ShareGPT, Axolotl, ms-swift, XTuner and others.
_WEIGHT_KEYS = frozenset(
    ("weight", "train", "training", "trainable", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask")
)
# torchtune's key has the opposite meaning: it is true for a turn that is not trained.
_MASKED_KEY = "masked"
_CHARACTERS_PER_TOKEN = 4
_AGENT_KEYS = frozenset(("reasoning", "tool_calls", "tools", "chat_template_kwargs"))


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


@dataclass(frozen=True)
class TokenIds:
    """A row that the user has tokenized."""

    input_ids: list[int]
    labels: list[int]


def size(row: Row | TokenIds) -> int:
    """Return about how many characters the model reads in a row."""
    if isinstance(row, TokenIds):
        return _CHARACTERS_PER_TOKEN * len(row.input_ids)
    if isinstance(row, str):
        return len(row)
    return sum(len(text_of(turn)) for turn in row)


def text_of(turn: Turn) -> str:
    """Return roughly what the model reads in a turn, for estimates that have no chat template."""
    return turn["content"] + "".join(str(value) for key, value in turn.items() if key in _AGENT_KEYS)


def parse(
    fields: Mapping[str, Any], layout: Columns, is_ignored: Callable[[UnreadValue], bool], strict: bool = True
) -> tuple[Row, list[UnreadValue]]:
    """Return the row, and every value in `fields` that is not empty, not part of the row and not ignored.

    Errors name the field. The caller adds the row's place. `strict` is `train.data.strict`.
    """
    parser = _RowParser(fields, layout, is_ignored, AgentReader(is_ignored, strict))
    row = parser.row()
    if isinstance(row, str):
        return row, parser.unread
    # Some data has its reasoning both in a field and in the answer's text. It must not be trained twice.
    contents = [turn["content"] for turn in row] if parser.agent.reasonings else []
    if repeated := [field.place for field in parser.agent.reasonings if unread_values.is_in(contents, field)]:
        agent = AgentReader(lambda field: field.place in repeated or is_ignored(field), strict)
        parser = _RowParser(fields, layout, is_ignored, agent)
        row = parser.conversation()
    if not strict and not is_plain(row):
        row[0]["strict"] = False
    return row, parser.unread


def is_plain(turns: list[Turn]) -> bool:
    """Return whether a conversation is only text, without tools, calls, results, reasoning or template settings."""
    return all(_AGENT_KEYS.isdisjoint(turn) and turn["role"] != "tool" for turn in turns)


def needs_of(row: Row | TokenIds) -> str:
    """Return what a row needs of a chat template besides text, or "". A template treats rows of equal needs alike."""
    if not isinstance(row, list) or is_plain(row):
        return ""
    needs = {f"{name}=" for name in row[0].get("chat_template_kwargs", ())} | ({"tools"} & row[0].keys())
    for turn in row:
        calls = ("", "+call", "+calls")[min(len(turn.get("tool_calls", ())), 2)]
        needs.add(turn["role"] + "+reasoning" * ("reasoning" in turn) + "+text" * bool(turn["content"]) + calls)
    return " ".join(sorted(needs))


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

    def __init__(
        self, fields: Mapping[str, Any], layout: Columns, is_ignored: Callable[[UnreadValue], bool], agent: AgentReader
    ) -> None:
        # For each part of the row, its value and the name of its field.
        self._parts = {part: (fields.get(name), name) for part, name in layout.items()}
        self._is_ignored, self.agent = is_ignored, agent
        rest = {name: value for name, value in fields.items() if name not in layout.values()}
        if "tools" in layout:
            agent.add_tools(*self._parts["tools"])
        if rest and "text" not in layout:
            agent.take_settings(rest)
        self.unread: list[UnreadValue] = []
        if rest:
            self._add_unread(*unread_values.of_fields(rest, "text row" if "text" in layout else "row"))

    def row(self) -> Row:
        return values.text(*self._parts["text"]) if "text" in self._parts else self.conversation()

    def conversation(self) -> list[Turn]:
        parts = self._parts
        turns = self._conversation(*parts["messages"]) if "messages" in parts else self._pair()
        system = self._system(*parts["system"]) if "system" in parts else ""
        if system.strip():
            if turns and turns[0]["role"] == "system":  # a row takes only one system prompt
                self.unread.append(UnreadValue("", parts["system"][1], system, "row"))
            else:
                turns.insert(0, {"role": "system", "content": system})
        if "reasoning" in parts:
            self._add_reasoning(turns, *parts["reasoning"])
        if turns:
            self.agent.put_settings(turns[0])
        self._add_unread(*self.agent.unread)
        return turns

    def _add_reasoning(self, turns: list[Turn], value: Any, name: str) -> None:
        """Give a row's own reasoning to its answer. With several answers, it is not known whose it is."""
        answers = [turn for turn in turns if turn["role"] == "assistant" and "weight" not in turn]
        for field in unread_values.of_fields({name: value}, "row"):
            if len(answers) != 1 or not self.agent.read_reasoning(field, answers[0]):
                self._add_unread(field)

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
            values.take(rest, ROLE_KEYS)
            return "" if is_empty(rest) else self._turn_text(rest, name, "turn", list(value))
        return self._content(value, name, "turn") if isinstance(value, list) else values.optional_text(value, name)

    def _as_turns(self, value: Any, name: str, role: str) -> list[Turn]:
        """Return a prompt or a completion as turns. Plain text becomes one turn of `role`."""
        if isinstance(value, list):
            return self._conversation(value, name)
        if (
            isinstance(value, dict) and values.take(dict(value), ROLE_KEYS)[0]
        ):  # one turn, as in LLaMA-Factory's `chosen`
            return self._turns(value, name)[0]
        return [{"role": role, "content": values.text(value, name)}]

    def _history(self, value: Any, name: str) -> list[Turn]:
        """Return the turns of a history, which is a list of turns or of [question, answer] pairs."""
        pairs = [] if values.is_null(value) or value == "" else values.decoded(value, name)
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            return self._conversation(pairs, name)
        return [
            {"role": role, "content": values.text(content, f"{name}[{index}]")}
            for index, pair in enumerate(pairs)
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]

    def _conversation(self, value: Any, name: str) -> list[Turn]:
        turns = values.decoded(value, name)
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise InputError(
                f"{name}: expected a list of turns, found {turns!r:.60}. "
                'Write [{"role": "user", "content": "..."}, ...].'
            )
        parsed: list[Turn] = []
        awaits_answer = False
        for index, given in enumerate(turns):
            new, is_piece = self._turns(given, f"{name}[{index}]")
            if not new:
                continue
            # Some formats split one answer into entries for its reasoning, its text and each of its calls.
            is_call = is_piece and "tool_calls" in new[0]
            if not ((is_call or awaits_answer) and parsed and _join(parsed[-1], new[0])):
                parsed += new
            awaits_answer = is_piece and not is_call
        return parsed

    def _turns(self, given: dict[Any, Any], name: str) -> tuple[list[Turn], bool]:
        """Return the turns of one entry of a conversation, and whether the entry is only a piece of an answer.

        That is usually one turn. Anthropic, Gemini and Bedrock put tool results into a user turn, which gives several.
        """
        rest = dict(given)
        role_key, given_role = values.take(rest, ROLE_KEYS)
        if not role_key:
            return self._item(rest, name)
        role = _role(given_role, name, role_key)
        is_answer = role in ("assistant", _CALL_ROLE)
        turn: Turn = {"role": "assistant" if is_answer else role, "content": ""}
        # Most turns have only their text left, and need no search for weights.
        if len(rest) > 1 and not _take_weights(rest, is_answer) and is_answer:
            turn["weight"] = 0
        if rest.get("type") == "message":
            del rest["type"]
        is_only_text = len(rest) == 1 and isinstance(rest.get("content", rest.get("value")), str)
        results = [] if is_only_text else self.agent.take_from_turn(rest, turn, name)
        if role == "tool" and not results:
            return [self.agent.take_result(rest, name, is_turn=True)], False
        if role == _CALL_ROLE and "tool_calls" not in turn:
            key, calls = values.take(rest, values.CONTENT_KEYS)
            self.agent.take_calls(calls, f"{name}.{key or 'content'}", turn)
            self._add_unread(*unread_values.of_fields(rest, "answer", name))
            return [turn], True
        turn["content"] = self._turn_text(rest, name, "answer" if is_answer else "turn", list(given))
        return results if results and not turn["content"].strip() else [*results, turn], False

    def _item(self, rest: dict[Any, Any], name: str) -> tuple[list[Turn], bool]:
        """Do the same as `_turns` for an entry without a role, such as the Responses API's `reasoning`."""
        if rest.get("type") in (None, "message", *values.TEXT_TYPES):
            raise _incomplete_turn_error("role", list(rest), unread_values.of_fields(rest, "turn", name), name)
        answer: Turn = {"role": "assistant", "content": ""}
        if not _take_weights(rest, is_answer=True):
            answer["weight"] = 0
        item = UnreadValue(name, str(rest["type"]), rest, "turn", is_content=True)
        if turn := self.agent.read_item(item, answer):
            return [turn], turn is answer
        self._add_unread(item)
        return [], False

    def _turn_text(self, rest: dict[Any, Any], name: str, container: Container, keys: list[Any]) -> str:
        """Return a turn's text, and record the other keys in `rest` as unread. `keys` are all that the turn had."""
        key, content = values.take(rest, values.CONTENT_KEYS)
        if not key:
            if others := unread_values.of_fields(rest, container, name):
                for ignored in filter(self._is_ignored, filter(unread_values.is_agent_data, others)):
                    raise InputError(
                        f"{name}: has no text, and train.data.ignore leaves out its {ignored.name}, so nothing is left "
                        "of the turn. Remove the row, or train on its agent data with a chat template that shows it."
                    )
                raise _incomplete_turn_error("text", keys, others, name)
            key = "value" if "from" in keys else "content"  # the error for null text names this key
        if rest:
            self._add_unread(*unread_values.of_fields(rest, container, name))
        return self._content(content, f"{name}.{key}", container)

    def _content(self, value: Any, name: str, container: Container) -> str:
        if not isinstance(value, list):
            return values.text(value, name)
        return "".join(self._part(part, f"{name}[{index}]", container) for index, part in enumerate(value))

    def _part(self, given: Any, name: str, container: Container) -> str:
        """Return the text of one part of a turn. A part that is not text is recorded as unread, and gives ""."""
        if not isinstance(given, dict):
            return values.text(given, name)
        rest = dict(given)
        kind = values.take_kind(rest)
        text_key, content = (
            values.take(rest, ("text", "value", "content")) if kind in (None, *values.TEXT_TYPES) else ("", None)
        )
        if text_key:
            self._add_unread(*unread_values.of_fields(rest, container, name))
            return values.text(content, f"{name}.{text_key}")
        kind = kind or values.first_filled_key(rest)
        if kind in values.TEXT_TYPES and is_empty(rest):
            return values.text(None, f"{name}.text")
        if kind in values.TEXT_TYPES:
            raise InputError(
                f"{name}: has {values.describe_keys(list(given))}, but no text. Give the part a `text` or `value`."
            )
        self._add_unread(UnreadValue(name, str(kind), given, container, is_content=True))
        return ""

    def _add_unread(self, *found: UnreadValue) -> None:
        self.unread += (unread for unread in found if not self._is_ignored(unread))


def _join(answer: Turn, piece: Turn) -> bool:
    """Add a piece of an answer to that answer's earlier pieces. Return False if they are not one answer."""
    if answer["role"] != "assistant" or piece["role"] != "assistant":
        return False
    if answer["content"] or "tool_calls" in answer:
        if "reasoning" in piece or answer.get("weight") != piece.get("weight"):
            return False
    elif "weight" in piece:
        answer["weight"] = 0
    answer["content"] += piece["content"]
    if "reasoning" in piece:
        answer["reasoning"] = "\n\n".join(filter(None, (answer.get("reasoning"), piece["reasoning"])))
    if "tool_calls" in piece:
        answer["tool_calls"] = answer.get("tool_calls", []) + piece["tool_calls"]
    return True


def _split_around_prompt(prompt: list[Turn], completion: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Return the completion's turns that go before the prompt, and those that go after it.

    A completion may hold the whole conversation, as `chosen` often does. The turns that repeat the prompt are in
    neither list.
    """
    if len(completion) < 2:
        return [], completion
    prompt_keys, completion_keys = (
        [(turn["role"], (turn["content"].strip(), turn.get("tool_calls"))) for turn in turns]
        for turns in (prompt, completion)
    )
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
        return values.optional_text(value, name)
    passages = (values.optional_text(passage, f"{name}[{index}]") for index, passage in enumerate(value))
    return "\n\n".join(filter(None, passages))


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
    role = fold(values.text(value, f"{name}.{key}")[:60])
    if role in ROLES:
        return ROLES[role]
    if role in CALL_NAMES:
        return _CALL_ROLE
    if role in _RESULT_ROLES:
        return "tool"
    if role in ("tools", "functions"):
        raise InputError(f"{name}.{key}: '{role}' is not a role. Move the list of tools to the row's `tools`.")
    suggestion = nearest(role, ("system", "user", "assistant", "tool", "human", "gpt"))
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
        f"{name}: has {values.describe_keys(keys)}, but no {missing}. "
        f"A turn needs `role` and `content`, or `from` and `value`. {advice}"
    )
