"""Parses and tokenizes rows whose answers have been judged: a pair for DPO, or a labelled answer for KTO.

Each answer is parsed with its prompt as one conversation, by the code that supervised fine-tuning uses. So the rows
take the same turns, tools and reasoning, and the model gets the same prompt as at inference.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.data import shapes, tokens, turns, values
from podlaunch_payload.train.data.advice import Adviser
from podlaunch_payload.train.data.agent_data import REASONING_NAMES, is_setting
from podlaunch_payload.train.data.columns import OPTIONAL, Columns, UnknownFormatError, fold, part_named, recognise
from podlaunch_payload.train.data.relevance import is_repeated_in
from podlaunch_payload.train.data.tokens import IGNORED, Encoded
from podlaunch_payload.train.data.transcript import common_prefix_length
from podlaunch_payload.train.data.turns import Row, Turn
from podlaunch_payload.train.data.unread_values import Kind, UnreadValue, holds_text
from podlaunch_payload.train.objectives.base import ParseContext

# The parts of a row that make up its prompt. `text` is a prompt that gets no chat template.
PROMPT_PARTS = ("prompt", *OPTIONAL, "tools", "text")
# Anthropic's hh-rlhf, and the data sets made from it, write a conversation as one text with these marks.
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


@dataclass(frozen=True)
class Answers:
    """A parsed row: the whole conversation or text of each answer, by the answer's name."""

    rows: Mapping[str, Row]
    plain_prompt: str | None = None  # the start that the rows share, if they are plain text
    warnings: tuple[str, ...] = ()


def field_for(part: str, fields: Mapping[str, Any], columns: Columns, usual: Sequence[str] = ()) -> str | None:
    """Return the field that holds a part of a row: the one that the job maps, or else the one in `usual`."""
    if part in columns:
        name = columns[part]
        found = name if name in fields else next((other for other in fields if fold(other) == fold(name)), None)
        if found is None:
            raise InputError(f"no field '{name}' for columns.{part}. {nearest(name, fields)}")
        return found
    if len(usual) > 1:
        usual = [name for name in usual if fold(name) == part] or [name for name in usual if fields[name] is not None]
    if len(usual) > 1:
        raise InputError(
            f"both '{usual[0]}' and '{usual[1]}' could be the {part}. "
            f"Choose with train.data.columns, as in {{{part}: {usual[0]}}}."
        )
    return usual[0] if usual else None


def named_as(part: str, fields: Mapping[str, Any]) -> list[str]:
    """Return the fields whose names usually hold this part of a row."""
    return [name for name in fields if part_named(name) == part]


def parse(
    place: str, fields: Mapping[str, Any], answers: Mapping[str, str], context: ParseContext
) -> tuple[dict[str, Row], Columns]:
    """Return each answer's whole conversation or text, and the fields that the prompt came from.

    `answers` maps each answer's name to its field. Without a prompt, each of those fields holds the whole row.
    """
    rest = {name: value for name, value in fields.items() if name not in answers.values()}
    if text_field := _plain_field(fields, rest, answers, context.columns):
        return _parse_plain(place, fields, rest, answers, text_field, context)
    given = {name: _as_turns(fields[name]) for name in answers.values()}
    layout = _prompt_layout(rest, context.columns, all(map(_is_whole_conversation, given.values())))
    if "prompt" in layout:
        rest[layout["prompt"]] = _as_turns(rest[layout["prompt"]], is_prompt=True)
        if isinstance(fields[layout["prompt"]], str) and _speeches(fields[layout["prompt"]]):
            given = {name: value.lstrip(" ") if isinstance(value, str) else value for name, value in given.items()}
    elif any(isinstance(value, str) for value in given.values()):
        return _parse_plain(place, fields, rest, answers, None, context)
    reasonings = {name: _reasoning_field(rest, name, context.columns, len(answers) == 1) for name in answers.values()}
    rest = {name: value for name, value in rest.items() if name not in reasonings.values()}
    rows: dict[str, Row] = {}
    unread: dict[tuple[str, str], UnreadValue] = {}
    for answer, name in answers.items():
        own_layout = layout | {"completion" if "prompt" in layout else "messages": name}
        own_fields = rest | {name: given[name]}
        if reasoning := reasonings[name]:
            own_layout["reasoning"], own_fields[reasoning] = reasoning, fields[reasoning]
        rows[answer], own_unread = turns.parse(own_fields, own_layout, context.ignore, context.strict)
        turns.check_has_answer(rows[answer], own_layout)
        unread |= {(value.parent, value.name): value for value in own_unread}
    every_turn = [turn for row in rows.values() for turn in conversation(row)]
    _report(place, every_turn, list(unread.values()), layout, answers, context)
    return rows, layout


def conversation(row: Row) -> list[Turn]:
    """Return a row that is known to be a conversation as one."""
    assert not isinstance(row, str)
    return row


def with_prompt(row: list[Turn], length: int) -> list[Turn]:
    """Return a conversation whose first `length` turns are the prompt, so that their answers are not scored."""
    return [
        {**turn, "weight": 0} if index < length and turn["role"] == "assistant" else turn
        for index, turn in enumerate(row)
    ]


def last_answer_start(row: list[Turn]) -> int:
    """Return the index of the turn that follows the last user turn. An answer with tool calls has several turns."""
    last = max(index for index, turn in enumerate(row) if turn["role"] == "assistant")
    return max((index + 1 for index in range(last) if row[index]["role"] in ("user", "system")), default=last)


class Encoder:
    """Tokenizes parsed rows as trl's trainers take them: the ids of one prompt, and those of each answer."""

    def __init__(self, tokenizer: Any, args: Mapping[str, Any], max_length: int | None) -> None:
        self._encode = tokens.Encoder(tokenizer, max_length, tokens.Loss.of(args))

    def __call__(self, row: Answers) -> tuple[dict[str, Encoded], list[int], dict[str, list[int]]]:
        """Return the whole sequences, the prompt's ids and each answer's ids.

        A token inside an answer that is only context, such as a tool's result, is stored as `~id`, which is negative.
        """
        whole = {name: self._encode(content) for name, content in row.rows.items()}
        if row.plain_prompt is None:
            first = next(iter(whole.values()))
            prompt = first.input_ids[: min(map(_first_scored, whole.values()))]
        else:
            prompt = self._encode.ids.with_special_tokens(row.plain_prompt)
        start = min(common_prefix_length(prompt, encoded.input_ids) for encoded in whole.values())
        sequences, answers = {}, {}
        for name, encoded in whole.items():
            ids, labels = encoded.input_ids, encoded.labels[start:]
            answers[name] = [~id_ if label == IGNORED else id_ for id_, label in zip(ids[start:], labels, strict=True)]
            # An empty answer is a fault only if the model is to learn it.
            is_wanted = name not in ("rejected", "undesirable")
            warnings = [text for text in encoded.warnings if is_wanted or text != tokens.RowWarning.EMPTY_ANSWER]
            sequences[name] = Encoded(ids, [IGNORED] * start + labels, [*warnings, *row.warnings])
        return sequences, list(prompt[:start]), answers


def _first_scored(encoded: Encoded) -> int:
    return next((index for index, label in enumerate(encoded.labels) if label != IGNORED), len(encoded.labels))


def _reasoning_field(rest: Mapping[str, Any], answer_field: str, columns: Columns, is_only_answer: bool) -> str | None:
    """Return the field with an answer's reasoning, such as `chosen_reasoning`. A row's only answer needs no prefix."""
    if "reasoning" in columns:
        return next((name for name in rest if fold(name) == fold(columns["reasoning"])), None)
    usual = [f"{fold(answer_field)}_{name}" for name in REASONING_NAMES] + list(REASONING_NAMES) * is_only_answer
    return next((name for name, value in rest.items() if fold(name) in usual and not is_setting(value)), None)


def _plain_field(
    fields: Mapping[str, Any], rest: Mapping[str, Any], answers: Mapping[str, str], columns: Columns
) -> str | None:
    """Return the field that holds a prompt as plain text, if the row has one. It may be an answer's own field."""
    has_other_prompt = "prompt" in columns or any(
        part_named(name) in ("prompt", "messages") or fold(name) == "input" for name in rest
    )
    is_text = not has_other_prompt and all(isinstance(fields[name], str) for name in answers.values())
    return field_for("text", fields, columns, named_as("text", rest) if is_text else [])


def _parse_plain(
    place: str,
    fields: Mapping[str, Any],
    rest: Mapping[str, Any],
    answers: Mapping[str, str],
    prompt_field: str | None,
    context: ParseContext,
) -> tuple[dict[str, Row], Columns]:
    """Parse a row whose answers continue a text. If that has no field of its own, each answer's field includes it."""
    layout = {"text": prompt_field} if prompt_field and prompt_field in rest else {}
    prompt = values.text(fields[layout["text"]], layout["text"]) if layout else ""
    rows: dict[str, Row] = {answer: prompt + values.text(fields[name], name) for answer, name in answers.items()}
    name = next(iter(answers.values()))
    others = {other: value for other, value in rest.items() if other != prompt_field}
    _, unread = turns.parse(others | {name: ""}, {"text": name}, context.ignore)
    both = "\n".join(map(str, rows.values()))
    if not prompt_field:
        lost = [value.name for value in unread if holds_text(value) and not is_repeated_in(both, value)]
        if lost or "prompt" in context.previous_layout:
            raise InputError(
                f"no field holds the prompt; this row has {', '.join(fields):.300}. Add `prompt`, or map it with "
                f"train.data.columns, as in {{prompt: {lost[0] if lost else 'MY_QUESTION'}}}. If the answers' fields "
                f"hold whole texts, prompts included, set {{text: {name}}}."
            )
    _report(place, both, unread, {"text": name}, answers, context)
    return rows, layout


def _prompt_layout(rest: Mapping[str, Any], columns: Columns, answers_are_whole: bool) -> dict[str, str]:
    """Return which fields make up the prompt. If the answers' own fields hold it, only its settings are left."""
    mapped = {part: name for part, name in columns.items() if part in PROMPT_PARTS}
    candidates = {
        name: value
        for name, value in rest.items()
        if part_named(name) not in ("messages", "completion", "text") or fold(name) in map(fold, mapped.values())
    }
    with contextlib.suppress(UnknownFormatError):
        # `recognise` knows the names of a prompt's parts, but only in a row that also has an answer.
        layout = recognise(candidates | {"assistant": ""}, mapped, {})
        if "prompt" in layout:
            return {part: name for part, name in layout.items() if part != "completion"}
    chat = None if answers_are_whole else field_for("prompt", rest, {}, named_as("messages", rest))
    layout = recognise(candidates | {"conversation": []}, mapped, {})
    return {part: name for part, name in layout.items() if part != "messages"} | ({"prompt": chat} if chat else {})


def _as_turns(value: Any, is_prompt: bool = False) -> Any:
    """Return the turns that a text stands for: a table's cell with a list of them, or a transcript of hh-rlhf.

    Any other value is returned as it is.
    """
    if not isinstance(value := shapes.turns_in_cell(value), str):
        return value
    speeches = _speeches(value)
    if is_prompt and speeches and not speeches[-1]["content"]:
        del speeches[-1]  # the prompt ends by opening the answer
    return speeches or value


def _speeches(text: str) -> list[dict[str, str]]:
    """Return the turns of a transcript in the format of hh-rlhf, or none if the text is not one."""
    if not text.lstrip().startswith("Human:") or "\n\nAssistant:" not in text:
        return []
    _, *pieces = _SPEAKER.split(text)
    return [{"role": role, "content": said.strip()} for role, said in zip(pieces[::2], pieces[1::2], strict=True)]


def _is_whole_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and shapes.role_of(value[0]) in ("user", "system")


@dataclass(frozen=True)
class _Adviser(Adviser):
    """Suggests only mappings that these rows have. `mapped` is the job's own `train.data.columns`."""

    mapped: Columns

    def next_step(self, unread: UnreadValue, kind: Kind) -> str:
        free = [part for part in kind.parts if part in OPTIONAL and part not in self.layout]
        if unread.parent or not free or "prompt" not in self.layout:
            return kind.advice
        pairs = ", ".join(f"{part}: {name}" for part, name in {**self.mapped, free[0]: unread.name}.items())
        return f"To use it as the prompt's {free[0]}, set train.data.columns: {{{pairs}}}"


def _report(
    place: str, row: Row, unread: list[UnreadValue], layout: Columns, answers: Mapping[str, str], context: ParseContext
) -> None:
    columns = dict(context.columns)
    if mapped := [name for name in answers.values() if fold(name) in map(fold, columns.values())]:
        columns["completion"] = mapped[0]  # as in supervised fine-tuning, the user has then chosen among the answers
    adviser = _Adviser({}, columns, layout, context.ignore, context.columns)
    context.unused.add_unread(place, row, unread, adviser, context.ignore.names, context.strict)
