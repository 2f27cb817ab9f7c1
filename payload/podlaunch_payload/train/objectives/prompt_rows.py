"""The rows of objectives in which the model writes its own answers: each is a prompt, and perhaps other columns."""

import base64
import json
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.data import messages, shapes, tokens, turns, unread_values
from podlaunch_payload.train.data.columns import OPTIONAL, Columns, fold, is_header, part_named, recognise
from podlaunch_payload.train.data.turns import Row
from podlaunch_payload.train.data.unread_values import UnreadValue, is_empty
from podlaunch_payload.train.objectives.base import EncodedRow, ParseContext

PARTS = ("messages", "prompt", "context", "system", "history", "tools", "text")
_FOR_THE_TEMPLATE = frozenset(("tools", "functions", "tool_config", "chat_template_kwargs", "enable_thinking"))
_WRITES_ITS_OWN = "given answers are not trained on, since the model writes its own"
_IS_EMPTY = "the prompt is empty. Fill it in, or remove the row."
# Sets of mathematical problems give their prompt this name.
_PROBLEM = "problem"
# No JSON starts with this, so nothing that a row holds is ever taken for a pickle.
_PICKLED = "pickle:"


@dataclass(frozen=True)
class Prompt:
    """A parsed row. `columns` are the fields that reward functions get."""

    content: Row
    is_text: bool  # whether the row gave one string, and no other turn
    columns: Mapping[str, Any] = field(default_factory=dict)

    @property
    def turns(self) -> list[dict[str, Any]]:
        """The prompt as reward functions see it, if they get turns."""
        if isinstance(self.content, str):
            return [{"role": "user", "content": self.content}]
        return messages.of_agent(self.content, (), messages.ToolForm(ids="none"), "reasoning_content")


def has_prompt(names: Sequence[str], columns: Columns) -> bool:
    """Return whether a row with these field names has a prompt."""
    if columns.keys() - {*OPTIONAL, "tools"}:
        return is_header(names, columns)
    return is_header([*names, "completion"], {}) or _PROBLEM in map(fold, names)


def parse(fields: dict[str, Any], context: ParseContext, keeps_columns: bool) -> tuple[Prompt, Columns]:
    """Return a row's prompt, without columns, and the fields that it came from.

    `keeps_columns` says that the caller has a use for the other fields, so that they are not reported as unread.
    """
    if context.strict and shapes.of(fields) is shapes.PAIR:
        names = [name for pattern in (shapes.CHOSEN, shapes.REJECTED) for name in shapes.named(fields, pattern)]
        raise InputError(f"{', '.join(names)}: {_WRITES_ITS_OWN}. {_ignore_advice(names, context)}")
    layout = _layout_of(fields, context.columns)
    parsed = {name: value for name, value in fields.items() if not keeps_columns or is_in_prompt(name, layout)}
    if "prompt" in layout:
        parsed[layout["prompt"]] = shapes.turns_in_cell(parsed[layout["prompt"]])
    row, unread = turns.parse(parsed, layout, context.ignore, context.strict)
    _record_unread(unread, context)
    name = layout.get("messages") or layout.get("prompt") or layout["text"]
    if not isinstance(row, str) and row and row[-1]["role"] == "assistant":
        row = _without_answer(row, name, context)
    if not (row.strip() if isinstance(row, str) else any(turn["content"].strip() for turn in row)):
        raise InputError(f"{name}: {_IS_EMPTY}")
    is_text = isinstance(row, str) or (len(row) == 1 and "prompt" in layout and isinstance(parsed[name], str))
    return Prompt(row, is_text), layout


def is_in_prompt(name: str, layout: Columns) -> bool:
    """Return whether the model sees a field: as a part of the prompt, or as a setting of the chat template."""
    return name in layout.values() or unread_values.snake_case(name) in _FOR_THE_TEMPLATE


def _record_unread(values: list[UnreadValue], context: ParseContext) -> None:
    """Record the values that are not part of the prompt. Raise InputError for any that seem meant for training."""
    for unread in values:
        part, kind = None if unread.parent else part_named(unread.name), unread_values.kind_of(unread)
        if part == "completion":
            problem = _WRITES_ITS_OWN
        elif part in OPTIONAL:
            problem = f"the prompt would lack it. To use it, add {{{part}: {unread.name}}} to train.data.columns"
        else:
            problem = kind.problem if kind else ""
        if problem and context.strict:
            raise InputError(f"{unread.place}: {problem}. {_ignore_advice([unread.name], context)}")
        if problem or unread_values.holds_text(unread):
            context.unused.warn(
                f"'{unread.path}' is not read: {problem or 'it is not part of the prompt'}. "
                "If it is not wanted, list it under train.data.ignore"
            )
    context.unused.fields.update({unread.path for unread in values})


def _ignore_advice(names: list[str], context: ParseContext) -> str:
    listing = ", ".join(dict.fromkeys([*context.ignore.names, *names]))
    return f"To train on the prompts alone, set train.data.ignore: [{listing:.300}]."


def _layout_of(fields: Mapping[str, Any], columns: Columns) -> Columns:
    """Return which field holds each part of the prompt, by the names that supervised tuning knows."""
    if columns.keys() & {"messages", "text"}:
        return recognise(fields, columns, {})
    # Here an answer is no part of a row's layout, and a text is a prompt only if the job says so.
    candidates = {
        name: value
        for name, value in fields.items()
        if name in columns.values() or part_named(name) not in ("completion", "text")
    }
    parts = {part_named(name) for name, value in candidates.items() if value is not None}
    if "prompt" in columns and fold(columns["prompt"]) not in map(fold, fields):
        raise InputError(f"no field '{columns['prompt']}' for columns.prompt. {nearest(columns['prompt'], fields)}")
    if "prompt" not in columns and not parts & {"prompt", "messages"}:
        name = next((name for wanted in (_PROBLEM, "input") for name in fields if fold(name) == wanted), None)
        if name is None:
            raise InputError(_no_prompt_message(fields))
        columns = {**columns, "prompt": name}
    if "messages" in parts and ("prompt" in columns or not is_empty(fields.get("prompt"))):
        candidates = {name: value for name, value in candidates.items() if part_named(name) != "messages"}
    layout = recognise({**candidates, "completion": None}, columns, {})
    return {part: name for part, name in layout.items() if part != "completion"}


def _no_prompt_message(fields: Mapping[str, Any]) -> str:
    if name := next((name for name in fields if part_named(name) in ("prompt", "messages")), None):
        return f"{name}: {_IS_EMPTY}"
    if name := next((name for name in fields if part_named(name) == "text"), None):
        return (
            f"{name}: this is plain text, and the row has no prompt. If the model should continue it, without a chat "
            f"template, set train.data.columns: {{text: {name}}}."
        )
    return (
        f"a row needs its prompt in a field named prompt, messages, instruction, question or {_PROBLEM}; this one has "
        f"{', '.join(fields) or 'nothing':.300}. Map it with train.data.columns, as in {{prompt: MY_FIELD}}."
    )


def _without_answer(row: list[turns.Turn], name: str, context: ParseContext) -> list[turns.Turn]:
    """Return a conversation without the answers at its end, unless the job is strict."""
    if context.strict:
        raise InputError(
            f"{name}: ends with an answer, and {_WRITES_ITS_OWN}. To use only the turns before it as the prompt, set "
            "train.data.strict: false."
        )
    context.unused.warn(f"the answer at the end of '{name}' is left out, since the model writes its own")
    last = max((index for index, turn in enumerate(row) if turn["role"] != "assistant"), default=-1)
    return row[: last + 1]


def encoder(tokenizer: Any, args: Mapping[str, Any]) -> Callable[[Prompt, Columns], EncodedRow]:
    """Return a function that tokenizes a prompt exactly as inference will."""
    conversations = tokens.Encoder(tokenizer, loss=tokens.Loss.of(args))
    job_variables = args.get("chat_template_kwargs") or {}

    def tokenized(row: Row) -> tokens.Encoded:
        if isinstance(row, str):
            ids = conversations.ids.with_special_tokens(row)
            return tokens.Encoded(ids, [tokens.IGNORED] * len(ids))
        if job_variables:
            first = row[0].copy()
            first["chat_template_kwargs"] = job_variables | first.get("chat_template_kwargs", {})
            row = [first, *row[1:]]
        return conversations.encode_prompt(row)

    def encode(prompt: Prompt, _: Columns) -> EncodedRow:
        encoded = tokenized(prompt.content)
        stored = {
            "prompt_ids": encoded.input_ids,
            "turns": _dumps(prompt.turns),
            "is_text": prompt.is_text,
            "columns": _dumps(prompt.columns),
            "column_names": json.dumps(list(prompt.columns)),
        }
        return EncodedRow({"": encoded}, stored)

    return encode


@dataclass(frozen=True)
class Form:
    """The form in which trl gets rows. It takes the form of a batch from its first row, so all rows share one."""

    is_text: bool
    column_names: tuple[str, ...]

    @classmethod
    def of(cls, are_texts: Iterable[bool], column_names: Iterable[Iterable[str]]) -> "Form":
        return cls(all(are_texts), tuple(sorted({name for names in column_names for name in names})))

    def row(self, prompt: list[dict[str, Any]], columns: Mapping[str, Any]) -> dict[str, Any]:
        """Return a row for trl. A column that only other rows have is None."""
        filled = {name: columns.get(name) for name in self.column_names}
        return {"prompt": prompt[0]["content"] if self.is_text else prompt, **filled}

    def stored_row(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return a row of the tokenized data set as a row for trl."""
        return self.row(_loads(stored["turns"]), _loads(stored["columns"]))


def _dumps(value: Any) -> str:
    """Return a value as JSON, which is the same text in every process, or else pickled."""
    try:
        return json.dumps(value)
    except TypeError:  # it holds a date, a decimal or bytes, as a Parquet file may
        return _PICKLED + base64.b64encode(pickle.dumps(value)).decode()


def _loads(stored: str) -> Any:
    if stored.startswith(_PICKLED):
        return pickle.loads(base64.b64decode(stored.removeprefix(_PICKLED)))
    return json.loads(stored)
