"""Turns a row into token ids and labels. Only answers and their stop token are trained, unless the job asks for more.

Labels are chosen by position and never by id, so a stop token that is also the padding token is still trained.
"""

import enum
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import templates, transcript, visibility
from podlaunch_payload.train.data.memoized import MemoizedTokenizer
from podlaunch_payload.train.data.templates import Template
from podlaunch_payload.train.data.transcript import Transcript, Writer
from podlaunch_payload.train.data.turns import Row, Turn, is_plain

# The label of a token that has no loss, as in torch and transformers.
IGNORED = -100
# Text may have been prepared for another model, whose tokens this tokenizer does not know.
_USUAL_SPECIAL_TOKENS = r"<[|\uff5c][\w\u2581]{1,40}[|\uff5c]>|\[/?INST\]|<</?SYS>>|<(?:start|end)_of_turn>"
_MAX_TOKENS_LISTED = 6

_SPECIAL_TOKENS_WARNING = (
    "the text has the special tokens {}, and the chat template adds its own around it. "
    "If it is already in a template's form, remove them, or give the whole row as `text`"
)

_FindAnswer = Callable[[list[Turn], int, str], tuple[int, int, bool] | None]


class RowWarning(enum.StrEnum):
    """A warning about a row that is still trained on."""

    SYSTEM_JOINED = "the chat template takes no system turn, so its text leads the first user turn"
    SYSTEM_DROPPED = "the chat template leaves the system turn out. Put its text into the user turn"
    TEXT_DROPPED = "the chat template drops or rewrites part of the text, such as the reasoning of earlier answers"
    REASONING_DROPPED = (
        "the chat template removes the reasoning of earlier answers, as it does at inference, so that reasoning is not "
        "trained. To train it, end a row with each such answer, or give a template that keeps it with "
        "train.args.chat_template_path"
    )
    TEXT_AFTER_RESULT = "the chat template moves the text beside a call to after its result, where it is not trained"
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
        "If it has reasoning, turn thinking on, at inference and in the row's chat_template_kwargs"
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


class TokensWarning(str):
    """A warning that lists a row's special tokens. Past a few different lists, rows are counted under `GENERAL`."""

    __slots__ = ()
    GENERAL = _SPECIAL_TOKENS_WARNING.format("of other kinds")


@dataclass(frozen=True)
class Loss:
    """SFTConfig's settings for which tokens are trained. None means that the job does not set one."""

    assistant_only: bool | None = None
    completion_only: bool | None = None
    eos_token: str | None = None

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> "Loss":
        return cls(args.get("assistant_only_loss"), args.get("completion_only_loss"), args.get("eos_token"))

    def trains_prompts(self, is_pair: bool) -> bool:
        """Return whether the text outside the answers is trained too.

        If the job sets either option, this follows trl. With neither, trl would train on all of a chat, but podlaunch
        trains only on its answers.
        """
        if self.assistant_only:
            return False
        return self.completion_only is False or (self.assistant_only is False and not is_pair)

    def is_context(self, turn: Turn) -> bool:
        """Return whether an assistant turn is shown to the model without being trained."""
        return turn.get("weight") == 0 and not (turn.get("in_prompt") and self.completion_only is False)


@dataclass
class Encoded:
    """A tokenized conversation or text. A label is the token's id, or `IGNORED` if the token is not trained."""

    input_ids: list[int]
    labels: list[int]
    warnings: list[str] = field(default_factory=list)


def prompt_ids(tokenizer: Any, turns: list[Turn]) -> list[int]:
    """Return the token ids of the prompt that asks the model for the next answer."""
    text = Template.of(tokenizer).accepted(turns, as_prompt=True)[1]
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def stop_token(tokenizer: Any) -> int | None:
    """Return the id of the token that ends a trained answer: the chat template's own, or else the end-of-text token."""
    stop: int | None = tokenizer.convert_tokens_to_ids(_writer_of(tokenizer).closing.stop)
    return stop


def add_trained_stop_tokens(generation_config: Any, tokenizer: Any) -> None:
    """Make generation stop at the tokens that end answers, calls and plain text in training."""
    listed = generation_config.eos_token_id
    stops = [stop for stop in (listed if isinstance(listed, list) else [listed]) if stop is not None]
    trained = [tokenizer.eos_token_id]
    if tokenizer.chat_template:
        trained += tokenizer.convert_tokens_to_ids(_writer_of(tokenizer).stop_tokens())
    if missing := [stop for stop in dict.fromkeys(trained) if stop is not None and stop not in stops]:
        generation_config.eos_token_id = stops + missing


class Encoder:
    """Tokenizes conversations and plain text. Labels past `max_length` may be wrong, since those tokens are cut off.

    Encoding the first conversation gives the tokenizer the template that it will be saved with. `ids` tokenizes any
    other text.
    """

    def __init__(self, tokenizer: Any, max_length: int | None = None, loss: Loss | None = None) -> None:
        self._tokenizer, self._max_length, self._loss = tokenizer, max_length, loss or Loss()
        self._text_ends = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.ids = MemoizedTokenizer(tokenizer)

    def __call__(self, row: Row, is_pair: bool = False) -> Encoded:
        """Encode a row.

        `is_pair` says that it was a prompt and a completion, which trl treats differently from a chat.
        """
        return self._plain_text(row) if isinstance(row, str) else self._conversation(row, is_pair)

    def prompt(self, turns: list[Turn]) -> str:
        """Return the text that asks the model for the next answer. It already has the template's special tokens."""
        return self._prompt(turns)[0]

    def encode_prompt(self, turns: list[Turn]) -> Encoded:
        """Return the tokens of that text, of which none is trained."""
        text, warnings = self._prompt(turns)
        ids = self.ids(text)
        return Encoded(ids, [IGNORED] * len(ids), warnings + self._special_token_warnings(turns))

    def _prompt(self, row: list[Turn]) -> tuple[str, list[str]]:
        turns, text = self._writer.template.accepted(row, as_prompt=True)
        warnings: list[str] = [] if is_plain(turns) else visibility.check(self._writer, turns, as_prompt=True).warnings
        if len(turns) < len(row):
            warnings.append(RowWarning.SYSTEM_JOINED)
        elif turns[0]["role"] == "system" and turns[0]["content"].strip() and self._drops_system:
            warnings.append(RowWarning.SYSTEM_DROPPED)
        return text, warnings

    def _plain_text(self, text: str) -> Encoded:
        if self._loss.assistant_only:
            raise InputError(
                "train.args.assistant_only_loss is true, but this row is plain text, with no answer to single out. "
                "Remove the setting to train on all of it, or give the row as turns."
            )
        start, end = self._text_ends
        if end is None:
            raise InputError("the tokenizer has no eos_token, so the model could not learn to stop. Give it one.")
        ids = self.ids.with_special_tokens(text)
        if ids[:2] == [start, start] and self.ids(text)[:2] != [start, start]:
            del ids[0]  # the text had a start token, and the tokenizer has added another
        if ids[-2:] == [end, end] and self.ids(text)[-2:] != [end, end]:
            del ids[-1]  # likewise for the end token
        if ids[-1:] != [end]:
            ids.append(end)
        return Encoded(ids, ids, [RowWarning.NO_COMPLETION] if self._loss.completion_only else [])

    def _conversation(self, row: list[Turn], is_pair: bool) -> Encoded:
        turns, rendered = self._writer.template.accepted(row)
        checked = None if is_plain(turns) else visibility.check(self._writer, turns)
        if checked and checked.turns is not turns:
            turns, rendered = checked.turns, self._writer.template.render(checked.turns)
        answers = [index for index, turn in enumerate(turns) if index and turn["role"] == "assistant"]
        trained = [index for index in answers if not self._loss.is_context(turns[index])]
        last = (trained or answers)[-1]
        # The transcript ends at the last trained answer. Later turns are kept only if the template appends them to it.
        leading, later = turns[: last + 1], turns[last + 1 :]
        writer = self._writer if checked else self._writer.quickest_for(turns, rendered)
        written = writer.write(leading, writer.template.render(leading) if later else rendered)
        keeps_later = bool(later) and rendered.startswith(written.text)
        text = rendered if keeps_later else written.text
        ids, position, follows_prompt = self._tokenize(text, written)

        trains_prompts = self._loss.trains_prompts(is_pair)
        labels = list(ids) if trains_prompts else [IGNORED] * len(ids)
        in_text = answers if keeps_later else [index for index in answers if index <= last]
        # These answers get the opposite labels: trained answers in untrained text, or context answers in trained text.
        opposite = [index for index in in_text if (index in trained) != trains_prompts]
        all_follow_prompts, moves_text = True, False
        find = writer.earlier_agent_answer if checked else writer.earlier_answer
        for index, *offsets, is_as_at_inference in self._answer_spans(turns, opposite, last, written, find):
            start, end = map(position, offsets)
            if "tool_calls" in turns[index] and not trains_prompts:
                turn = turns[index : index + 1]
                moves_text |= not _all_kept(turn, text[slice(*offsets)]) and _all_kept(turn, text[offsets[1] :])
            labels[start:end] = [IGNORED] * (end - start) if trains_prompts else ids[start:end]
            all_follow_prompts &= is_as_at_inference or trains_prompts
            if self._max_length and end >= self._max_length:
                break  # each answer costs a pass over all before it, and the rest would be cut off

        drops_system = leading[0]["role"] == "system" and bool(leading[0]["content"].strip()) and self._drops_system
        drops_text = not _all_kept(leading[1:] if drops_system else leading, text)
        drops_reasoning = bool(checked and checked.drops_reasoning)
        if drops_reasoning and later and not keeps_later:  # the turns that are left out may have been the cause
            drops_reasoning = visibility.check(self._writer, leading).drops_reasoning
        conditions = {
            RowWarning.SYSTEM_JOINED: len(turns) < len(row),
            RowWarning.SYSTEM_DROPPED: drops_system,
            RowWarning.TEXT_DROPPED: drops_text or (keeps_later and not _all_kept(later, text)),
            RowWarning.REASONING_DROPPED: drops_reasoning,
            RowWarning.TEXT_AFTER_RESULT: moves_text,
            RowWarning.LATER_TURNS_DROPPED: bool(later) and not keeps_later,
            RowWarning.OPENING_NOT_TRAINED: turns[0]["role"] == "assistant"
            and not trains_prompts
            and turns[0].get("weight") != 0,
            RowWarning.OTHER_PROMPT: written.has_other_opening,
            RowWarning.PROMPT_NOT_AS_AT_INFERENCE: not follows_prompt,
            RowWarning.EARLIER_PROMPT: not (all_follow_prompts or drops_text or drops_reasoning),
            RowWarning.EMPTY_ANSWER: not all(turns[i]["content"].strip() or "tool_calls" in turns[i] for i in trained),
            RowWarning.EMPTY_PROMPT: not all(turn["content"].strip() for turn in turns if turn["role"] == "user"),
            RowWarning.PROMPT_NOT_TRAINED: self._loss.assistant_only is False
            and self._loss.completion_only is None
            and is_pair,
            RowWarning.NO_COMPLETION: trains_prompts and bool(self._loss.completion_only),
        }
        warnings: list[str] = [warning for warning, applies in conditions.items() if applies]
        return Encoded(
            ids, labels, warnings + (checked.warnings if checked else []) + self._special_token_warnings(row)
        )

    def _tokenize(self, text: str, written: Transcript) -> tuple[list[int], Callable[[int], int], bool]:
        """Tokenize a conversation's text.

        Return its ids, a function from an offset in the text to an index in the ids, and whether the ids start with
        those of the prompt.
        """
        ids, ids_before = self.ids.with_prefixes(text)
        if text.startswith(written.prompt):
            prompt = ids_before(len(written.prompt))
            ids = self._ids_starting_with(prompt, ids, text[len(written.prompt) :])
        else:
            prompt = self.ids(written.prompt)

        def position(offset: int) -> int:
            if offset == len(text):
                return len(ids)
            before = ids_before(offset)
            # A token that straddles the offset goes with what follows.
            return len(before) if ids[: len(before)] == before else transcript.common_prefix_length(before, ids)

        return ids, position, ids[: len(prompt)] == prompt

    def _ids_starting_with(self, prompt: list[int], ids: list[int], rest: str) -> list[int]:
        """Return ids for the same text as `ids` that start with `prompt`, if any. `rest` is the answer's text.

        At inference, the prompt's last token cannot merge with the answer's first, so it must not do so in training.
        """
        if ids[: len(prompt)] == prompt:
            return ids
        # Some tokenizers put a space before any text. Tokenizing after a line break, and dropping its ids, avoids that.
        lead = self.ids("\n")
        for answer in (self.ids(rest), self.ids("\n" + rest)[len(lead) :]):
            if self._tokenizer.decode(prompt + answer) == self._tokenizer.decode(ids):
                return prompt + answer
        return ids

    def _answer_spans(
        self, turns: list[Turn], answers: list[int], last: int, written: Transcript, find_earlier: _FindAnswer
    ) -> Iterator[tuple[int, int, int, bool]]:
        """Yield each answer's index, its start and end offsets, and whether it follows its prompt of inference."""
        for index in answers:
            if index == last:
                yield index, written.answer_start, len(written.text), True
            elif index > last:
                partial = self._writer.write(turns[: index + 1], self._writer.template.render(turns[: index + 1]))
                yield index, partial.answer_start, len(partial.text), True
            elif span := find_earlier(turns[:last], index, written.prompt):
                yield index, *span

    def _special_token_warnings(self, row: list[Turn]) -> list[str]:
        """Return a warning if the row's text looks as if a chat template had already been applied to it."""
        special = sorted({token for turn in row for token in self._special_tokens.findall(turn["content"])})
        if not special:
            return []
        listing = " ".join(special[:_MAX_TOKENS_LISTED]) + (" and more" if len(special) > _MAX_TOKENS_LISTED else "")
        return [TokensWarning(_SPECIAL_TOKENS_WARNING.format(listing))]

    @functools.cached_property
    def _writer(self) -> Writer:
        templates.prepare(self._tokenizer)
        writer, eos_token = _writer_of(self._tokenizer), self._loss.eos_token
        if eos_token and eos_token not in writer.closing.last:
            raise InputError(
                f"train.args.eos_token is {eos_token}, but the chat template ends answers with {writer.closing.stop}, "
                "so the model would not learn it. Remove it, or give a template that uses it with chat_template_path."
            )
        return writer

    @functools.cached_property
    def _drops_system(self) -> bool:
        """Whether the template silently leaves a system turn out."""
        sample: list[Turn] = [{"role": role, "content": "a"} for role in ("system", "user")]
        try:
            return self._writer.template.around(sample, 0, as_prompt=True) is None
        except InputError:
            return False

    @functools.cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        """A pattern for the tokens that should not occur in a turn's text.

        It includes the template's tokens, which some tokenizers do not mark as special. It excludes the reasoning tags,
        which belong in an answer.
        """
        framing = self._writer.template.render([{"role": role, "content": "a"} for role in ("user", "assistant")])
        special = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        tokens = (special | set(self._writer.tokens_in(framing))) - {transcript.THINK, transcript.END_THINK}
        own_pattern = transcript.any_of([token for token in tokens if token.strip()]).pattern
        return re.compile(f"{own_pattern}|{_USUAL_SPECIAL_TOKENS}")


def _writer_of(tokenizer: Any) -> Writer:
    added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
    return Writer(Template.of(tokenizer), added, tokenizer.eos_token)


def _all_kept(turns: list[Turn], text: str) -> bool:
    """Return whether `text` holds every turn's content. White space is ignored, since templates may change it.

    Tool results do not count: a template may write them as JSON strings, and `visibility` has checked them.
    """
    changed = [turn["content"] for turn in turns if turn["content"] not in text and turn["role"] != "tool"]
    return all("".join(content.split()) in "".join(text.split()) for content in changed)
