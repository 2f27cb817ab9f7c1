"""Turns a row into token ids and labels. Loss falls on answers and their stop token, unless the job asks for more.

Labels go by position and never by id, so a stop token that doubles as padding is trained like any other.
"""

import enum
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import templates, transcript
from podlaunch_payload.train.data.templates import Template
from podlaunch_payload.train.data.transcript import Transcript, Writer
from podlaunch_payload.train.data.turns import Row, Turn

IGNORED = -100
# Text may have been prepared for another model, whose tokens this tokenizer does not know.
_USUAL_SPECIAL_TOKENS = r"<[|\uff5c][\w\u2581]{1,40}[|\uff5c]>|\[/?INST\]|<</?SYS>>|<(?:start|end)_of_turn>"
_MOST_TOKENS_NAMED = 6
_MOST_REMARKS_ON_TOKENS = 5


class Remark(enum.StrEnum):
    """What a user should know about a row that is trained on all the same."""

    SYSTEM_JOINED = "the chat template takes no system turn, so its text leads the first user turn"
    SYSTEM_DROPPED = "the chat template leaves the system turn out. Put its text into the user turn"
    TEXT_DROPPED = "the chat template drops or rewrites part of the text, such as the reasoning of earlier answers"
    LATER_TURNS_DROPPED = "the turns after the last trained answer are left out"
    OPENING_NOT_TRAINED = (
        "an assistant turn opens the conversation, and is not trained since no prompt leads to it. "
        "To train it, put a system or user turn before it; to keep it as context, give it `weight: 0`"
    )
    OTHER_PROMPT = (
        "the chat template opens reasoning at inference, or adds other text that the answer lacks. "
        "The answer is trained after that opening, with empty reasoning"
    )
    PROMPT_NOT_AS_AT_INFERENCE = (
        "the answer cannot follow the chat template's prompt of inference, so it is trained after another opening. "
        "If it has reasoning, turn thinking on at inference"
    )
    EARLIER_PROMPT = (
        "the chat template rewrites a conversation as it grows, so only the last answer follows exactly its prompt of "
        "inference. To have that for an earlier answer, end a row with it"
    )
    EMPTY_ANSWER = "an answer is empty, which teaches the model to say nothing"
    EMPTY_PROMPT = "a user turn is empty"
    PROMPT_NOT_TRAINED = (
        "train.args.assistant_only_loss: false has no effect on a prompt and its completion. "
        "To train on the prompt too, set completion_only_loss: false"
    )
    NO_COMPLETION = "train.args.completion_only_loss: true has no effect without a completion, so all is trained"


@dataclass(frozen=True)
class Loss:
    """SFTConfig's settings for which tokens are trained. None means that the job does not set one."""

    assistant_only: bool | None = None
    completion_only: bool | None = None
    eos_token: str | None = None

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> "Loss":
        return cls(args.get("assistant_only_loss"), args.get("completion_only_loss"), args.get("eos_token"))

    def covers_prompts(self, is_pair: bool) -> bool:
        """Follows trl once either is set. With neither, trl trains all of a chat, and podlaunch only its answers."""
        if self.assistant_only:
            return False
        return self.completion_only is False or (self.assistant_only is False and not is_pair)

    def is_context(self, turn: Turn) -> bool:
        return turn.get("weight") == 0 and not (turn.get("in_prompt") and self.completion_only is False)


@dataclass
class Encoded:
    input_ids: list[int]
    labels: list[int]
    remarks: list[str] = field(default_factory=list)


def prompt_ids(tokenizer: Any, turns: list[Turn]) -> list[int]:
    return _ids(tokenizer, Template.of(tokenizer).accepted(turns, as_prompt=True)[1])


def stop_token(tokenizer: Any) -> int | None:
    """The token with which a trained answer ends: the chat template's own, else the end of text."""
    stop: int | None = tokenizer.convert_tokens_to_ids(_writer_of(tokenizer).closing.stop)
    return stop


def stop_where_trained_to(generation_config: Any, tokenizer: Any) -> None:
    """Adds to the tokens that end generation: the one that ends answers, and the one that ends plain text."""
    listed = generation_config.eos_token_id
    stops = [stop for stop in (listed if isinstance(listed, list) else [listed]) if stop is not None]
    trained = [tokenizer.eos_token_id, stop_token(tokenizer) if tokenizer.chat_template else None]
    if missing := [stop for stop in dict.fromkeys(trained) if stop is not None and stop not in stops]:
        generation_config.eos_token_id = stops + missing


class Encoder:
    """Encodes rows. Labels past `max_length` may be wrong, since they are cut off.

    At the first conversation, the tokenizer gets the template that it will be saved with.
    """

    def __init__(self, tokenizer: Any, max_length: int | None = None, loss: Loss | None = None) -> None:
        self._tokenizer, self._max_length, self._loss = tokenizer, max_length, loss or Loss()
        self._remarks_on_tokens: set[str] = set()

    def __call__(self, row: Row, is_pair: bool = False) -> Encoded:
        """`is_pair` says that the row was a prompt and a completion, which trl treats differently from a chat."""
        return self._plain_text(row) if isinstance(row, str) else self._conversation(row, is_pair)

    def _plain_text(self, text: str) -> Encoded:
        if self._loss.assistant_only:
            raise InputError(
                "train.args.assistant_only_loss is true, but this row is plain text, with no answer to single out. "
                "Remove the setting to train on all of it, or give the row as turns."
            )
        start, end = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        if end is None:
            raise InputError("the tokenizer has no eos_token, so the model could not learn to stop. Give it one.")
        ids = list(self._tokenizer(text, verbose=False)["input_ids"])
        if ids[:2] == [start, start] and _ids(self._tokenizer, text)[:2] != [start, start]:
            del ids[0]  # the text has its own, and the tokenizer has added one
        if ids[-2:] == [end, end] and _ids(self._tokenizer, text)[-2:] != [end, end]:
            del ids[-1]
        ids += [] if ids[-1:] == [end] else [end]
        return Encoded(ids, ids, [Remark.NO_COMPLETION] if self._loss.completion_only else [])

    def _conversation(self, row: list[Turn], is_pair: bool) -> Encoded:
        turns, rendered = self._writer.template.accepted(row)
        answers = [index for index, turn in enumerate(turns) if index and turn["role"] == "assistant"]
        trained = [index for index in answers if not self._loss.is_context(turns[index])]
        last = (trained or answers)[-1]
        shown, later = turns[: last + 1], turns[last + 1 :]
        written = self._writer.write(shown, self._writer.template.render(shown) if later else rendered)
        keeps_later = bool(later) and rendered.startswith(written.text)
        text = rendered if keeps_later else written.text
        ids, position, follows_prompt = self._tokenize(text, written)

        covers_prompts = self._loss.covers_prompts(is_pair)
        labels = list(ids) if covers_prompts else [IGNORED] * len(ids)
        # The answers whose labels differ from those of the text around them.
        apart = [index for index in answers if (index in trained) != covers_prompts and (index <= last or keeps_later)]
        all_follow_prompts = True
        for *offsets, is_as_at_inference in self._spans(turns, apart, last, written):
            start, end = map(position, offsets)
            labels[start:end] = [IGNORED] * (end - start) if covers_prompts else ids[start:end]
            all_follow_prompts &= is_as_at_inference or covers_prompts
            if self._max_length and end >= self._max_length:
                break  # each answer costs a pass over all before it, and the rest would be cut off

        drops_system = shown[0]["role"] == "system" and bool(shown[0]["content"].strip()) and self._drops_system
        drops_text = not all(_is_kept(turn["content"], text) for turn in shown[drops_system:])
        remarks = {
            Remark.SYSTEM_JOINED: len(turns) < len(row),
            Remark.SYSTEM_DROPPED: drops_system,
            Remark.TEXT_DROPPED: drops_text or (keeps_later and not all(_is_kept(t["content"], text) for t in later)),
            Remark.LATER_TURNS_DROPPED: bool(later) and not keeps_later,
            Remark.OPENING_NOT_TRAINED: turns[0]["role"] == "assistant"
            and not covers_prompts
            and turns[0].get("weight") != 0,
            Remark.OTHER_PROMPT: written.has_other_opening,
            Remark.PROMPT_NOT_AS_AT_INFERENCE: not follows_prompt,
            Remark.EARLIER_PROMPT: not all_follow_prompts and not drops_text,
            Remark.EMPTY_ANSWER: not all(turns[index]["content"].strip() for index in trained),
            Remark.EMPTY_PROMPT: not all(turn["content"].strip() for turn in turns if turn["role"] == "user"),
            Remark.PROMPT_NOT_TRAINED: self._loss.assistant_only is False
            and self._loss.completion_only is None
            and is_pair,
            Remark.NO_COMPLETION: covers_prompts and bool(self._loss.completion_only),
        }
        return Encoded(ids, labels, [*(each for each, applies in remarks.items() if applies), *self._on_tokens(row)])

    def _tokenize(self, text: str, written: Transcript) -> tuple[list[int], Callable[[int], int], bool]:
        """Returns the ids, a map from offsets in the text to places in them, and whether the prompt leads them."""
        ids, prompt = _ids(self._tokenizer, text), _ids(self._tokenizer, written.prompt)
        known = {}
        if text.startswith(written.prompt):
            ids = _starting_with(self._tokenizer, prompt, ids, text[len(written.prompt) :])
            known[len(written.prompt)] = prompt

        def position(offset: int) -> int:
            if offset == len(text):
                return len(ids)
            before = known.get(offset) or _ids(self._tokenizer, text[:offset])
            # A token that straddles the offset goes with what follows.
            return len(before) if ids[: len(before)] == before else transcript.shared_length(before, ids)

        return ids, position, ids[: len(prompt)] == prompt

    def _spans(
        self, turns: list[Turn], answers: list[int], last: int, written: Transcript
    ) -> Iterator[tuple[int, int, bool]]:
        """Yields each answer's offsets in the text, and whether it follows its own prompt of inference."""
        for index in answers:
            if index == last:
                yield written.answer_start, len(written.text), True
            elif index > last:
                through = self._writer.write(turns[: index + 1], self._writer.template.render(turns[: index + 1]))
                yield through.answer_start, len(through.text), True
            elif found := self._writer.earlier_answer(turns[:last], index, written.prompt):
                yield found

    def _on_tokens(self, row: list[Turn]) -> list[str]:
        """Returns a remark if the row's text looks as if a template had already been applied to it."""
        found = sorted({token for turn in row for token in self._special_tokens.findall(turn["content"])})
        if not found:
            return []
        named = " ".join(found[:_MOST_TOKENS_NAMED]) + " and more" * (len(found) > _MOST_TOKENS_NAMED)
        if len(self._remarks_on_tokens) < _MOST_REMARKS_ON_TOKENS:
            self._remarks_on_tokens.add(named)
        return [
            f"the text has the special tokens {named if named in self._remarks_on_tokens else 'of other kinds'}, and "
            "the chat template adds its own around it. If it is already in a template's form, remove them, or give "
            "the whole row as `text`"
        ]

    @functools.cached_property
    def _writer(self) -> Writer:
        templates.prepare(self._tokenizer)
        writer, wanted = _writer_of(self._tokenizer), self._loss.eos_token
        if wanted and wanted not in writer.closing.last:
            raise InputError(
                f"train.args.eos_token is {wanted}, but the chat template ends answers with {writer.closing.stop}, so "
                "the model would not learn it. Remove it, or give a template that uses it with chat_template_path."
            )
        return writer

    @functools.cached_property
    def _drops_system(self) -> bool:
        sample: list[Turn] = [{"role": role, "content": "a"} for role in ("system", "user")]
        try:
            return self._writer.template.around(sample, 0, as_prompt=True) is None
        except InputError:
            return False

    @functools.cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        """Some tokenizers do not call their template's tokens special. Those of reasoning belong in an answer."""
        framing = self._writer.template.render([{"role": role, "content": "a"} for role in ("user", "assistant")])
        special = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        tokens = (special | set(self._writer.tokens_in(framing))) - {transcript.THINK, transcript.END_THINK}
        return re.compile(
            f"{transcript.any_of([each for each in tokens if each.strip()]).pattern}|{_USUAL_SPECIAL_TOKENS}"
        )


def _writer_of(tokenizer: Any) -> Writer:
    added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
    return Writer(Template.of(tokenizer), added, tokenizer.eos_token)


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


def _ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
