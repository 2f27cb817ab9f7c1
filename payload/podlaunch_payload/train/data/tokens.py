"""Turns a row into token ids and labels. Loss falls on answers and their stop token.

Labels go by position and never by id, so a stop token that doubles as padding is trained like any other.
"""

import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import templates
from podlaunch_payload.train.data.turns import Row, Turn

IGNORED = -100
# Stands in for an answer, to see what the template puts around one.
_MARK = "\ue000answer\ue001"


class Remark(enum.StrEnum):
    """What a user should know about a row that is trained on all the same."""

    SYSTEM_JOINED = "the chat template takes no system turn, so its text leads the first user turn"
    TEXT_DROPPED = "the chat template drops or rewrites part of the text, such as the reasoning of earlier answers"
    OTHER_PROMPT = "the chat template opens an answer differently in training than at inference"
    EMPTY_ANSWER = "an answer is empty, which teaches the model to say nothing"
    EMPTY_PROMPT = "a user turn is empty"


@dataclass(frozen=True)
class Loss:
    """SFTConfig's two settings for which tokens are trained. None means that the job does not set one."""

    assistant_only: bool | None = None
    completion_only: bool | None = None

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> "Loss":
        return cls(args.get("assistant_only_loss"), args.get("completion_only_loss"))


@dataclass
class Encoded:
    input_ids: list[int]
    labels: list[int]
    remarks: list[Remark] = field(default_factory=list)


def prompt_ids(tokenizer: Any, turns: list[Turn]) -> list[int]:
    return _ids(tokenizer, templates.accepted(tokenizer, turns, as_prompt=True)[1])


def stop_token(tokenizer: Any) -> int | None:
    """The token with which a trained answer ends: the chat template's own, else the end of text."""
    own = _templates_stop(tokenizer)
    return tokenizer.eos_token_id if own is None else own


def stop_where_trained_to(generation_config: Any, tokenizer: Any) -> None:
    listed = generation_config.eos_token_id
    stops = listed if isinstance(listed, list) else [listed]
    trained = stop_token(tokenizer) if tokenizer.chat_template else tokenizer.eos_token_id
    if trained is not None and trained not in stops:
        generation_config.eos_token_id = [stop for stop in stops if stop is not None] + [trained]


class Encoder:
    """Labels past `max_length` may be left unset.

    At the first conversation, the tokenizer gets the template that it will be saved with.
    """

    def __init__(self, tokenizer: Any, max_length: int | None = None, loss: Loss | None = None) -> None:
        self._tokenizer, self._max_length, self._loss = tokenizer, max_length, loss or Loss()
        self._template_stops: bool | None = None

    def __call__(self, row: Row, is_pair: bool = False) -> Encoded:
        if isinstance(row, str):
            ids = list(self._tokenizer(row, verbose=False)["input_ids"])
            ids += [] if ids[-1:] == [self._end_of_text()] else [self._end_of_text()]
            return Encoded(ids, ids)
        if self._template_stops is None:
            templates.prepare(self._tokenizer)
            self._template_stops = _templates_stop(self._tokenizer) is not None
        if self._template_stops:
            return _conversation(self._tokenizer, row, self._max_length)
        encoded = _conversation(self._tokenizer, row[: _answers(row)[-1] + 1], self._max_length)
        end = [self._end_of_text()]
        return Encoded(
            encoded.input_ids + end,
            encoded.labels + (end if row[_answers(row)[-1]].get("weight") != 0 else [IGNORED]),
            encoded.remarks,
        )

    def _end_of_text(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise InputError("the tokenizer has no eos_token, so the model could not learn to stop. Give it one.")
        return int(self._tokenizer.eos_token_id)


def _conversation(tokenizer: Any, row: list[Turn], max_length: int | None) -> Encoded:
    turns, text = templates.accepted(tokenizer, [{"role": turn["role"], "content": turn["content"]} for turn in row])
    # Counted from the end, since a system turn may have been joined to the next.
    context = {len(turns) - len(row) + index for index, turn in enumerate(row) if turn.get("weight") == 0}
    *earlier, last = _answers(turns)
    prompt = templates.render(tokenizer, turns[:last], as_prompt=True)
    rendered = text
    if last == len(turns) - 1:
        text = _with_reasoning(tokenizer, turns, prompt, text)
    ids, known = _ids(tokenizer, text), {}
    if text.startswith(prompt):
        known[len(prompt)] = _ids(tokenizer, prompt)
        ids = _starting_with(tokenizer, known[len(prompt)], ids, text[len(prompt) :])

    def position(offset: int) -> int:
        if offset == len(text):
            return len(ids)
        before = known.get(offset) or _ids(tokenizer, text[:offset])
        # A token that straddles the offset goes with what follows.
        return len(before) if ids[: len(before)] == before else _shared_length(before, ids)

    labels = [IGNORED] * len(ids)
    start, end = map(position, _span(tokenizer, turns, last, prompt, text))
    if last not in context:
        labels[start:end] = ids[start:end]
    for index in sorted(set(earlier) - context):
        opening = templates.render(tokenizer, turns[:index], as_prompt=True)
        start, end = map(position, _span(tokenizer, turns, index, opening, rendered))
        labels[start:end] = ids[start:end]
        if max_length and end >= max_length:
            break  # each answer costs a pass over all before it, and these would be cut off
    remarks = {
        Remark.SYSTEM_JOINED: len(turns) < len(row),
        Remark.TEXT_DROPPED: not all(_is_kept(turn["content"], text) for turn in turns),
        Remark.OTHER_PROMPT: not known or ids[: len(known[len(prompt)])] != known[len(prompt)],
        Remark.EMPTY_ANSWER: not all(turns[index]["content"].strip() for index in (*earlier, last)),
        Remark.EMPTY_PROMPT: not all(turn["content"].strip() for turn in turns if turn["role"] == "user"),
    }
    return Encoded(ids, labels, [remark for remark, applies in remarks.items() if applies])


def _answers(turns: list[Turn]) -> list[int]:
    return [index for index, turn in enumerate(turns) if index and turn["role"] == "assistant"]


def _span(tokenizer: Any, turns: list[Turn], index: int, prompt: str, text: str) -> tuple[int, int]:
    """Where in `text` an answer starts, and where what closes it ends."""
    through = text if index == len(turns) - 1 else templates.render(tokenizer, turns[: index + 1])
    if text.startswith(prompt) and text.startswith(through):
        return len(prompt), len(through)
    # The template treats a turn differently once others follow it, so find the answer by swapping it for a mark.
    before, after = _around(tokenizer, turns, index)
    closing = _around(tokenizer, turns[: index + 1], index)[1]
    start = len(prompt) if text.startswith(prompt) else _shared_length(before, text)
    end = len(text) - _shared_length(after[::-1], text[::-1])
    return start, end + _shared_length(closing, text[end:])


def _around(tokenizer: Any, turns: list[Turn], index: int) -> tuple[str, str]:
    marked: list[Turn] = [*turns[:index], {"role": "assistant", "content": _MARK}, *turns[index + 1 :]]
    before, found, after = templates.render(tokenizer, marked).rpartition(_MARK)
    if not found:
        raise InputError("the model's chat template leaves answers out. Choose another model, or mend its template.")
    return before, after


def _with_reasoning(tokenizer: Any, turns: list[Turn], prompt: str, text: str) -> str:
    """Some templates open the reasoning in the prompt, yet strip it from every answer, even the one to learn."""
    if text.startswith(prompt):
        return text
    opened, answer = prompt[_shared_length(prompt, text) :].strip(), turns[-1]["content"].lstrip()
    if not opened or not answer.startswith(opened):
        return text
    return prompt + answer.removeprefix(opened).lstrip() + _around(tokenizer, turns, len(turns) - 1)[1]


def _starting_with(tokenizer: Any, prompt: list[int], ids: list[int], rest: str) -> list[int]:
    """At inference, the prompt's last token cannot merge with the answer's first, so it must not here."""
    if ids[: len(prompt)] == prompt:
        return ids
    # Some tokenizers put a space before any text, which a line break in front keeps from happening.
    lead = _ids(tokenizer, "\n")
    for answer in (_ids(tokenizer, rest), _ids(tokenizer, "\n" + rest)[len(lead) :]):
        if tokenizer.decode(prompt + answer) == tokenizer.decode(ids):
            return prompt + answer
    return ids


def _is_kept(content: str, text: str) -> bool:
    """Templates may trim text, and lay out the space around reasoning in their own way."""
    return content in text or "".join(content.split()) in "".join(text.split())


def _templates_stop(tokenizer: Any) -> int | None:
    closing = _around(tokenizer, [{"role": "user", "content": "a"}], 1)[1]
    added = tokenizer.added_tokens_decoder
    found = [id_ for id_ in _ids(tokenizer, closing) if id_ in added and added[id_].content.strip()]
    return next((id_ for id_ in found if added[id_].special), found[-1] if found else None)


def _ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _shared_length(first: Any, second: Any) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)
