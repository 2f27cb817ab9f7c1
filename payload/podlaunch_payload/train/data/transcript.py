"""Builds the text that a conversation is trained as, and finds its answers in that text.

The text is the prompt that inference would build for the last answer, then that answer, then its closing. Rendering the
whole conversation does not always give that text: some templates then move or drop the system turn, open the answer
differently, or go on to open the next answer.
"""

import copy
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.frames import FramedTemplate
from podlaunch_payload.train.data.templates import ASCII_MARK, CALL_SAMPLE, MARK, Template
from podlaunch_payload.train.data.turns import Turn

THINK, END_THINK = "<think>", "</think>"
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*$")
_SAMPLE: list[Turn] = [{"role": role, "content": "a"} for role in ("user", "assistant")]
# An answer whose text, a private-use character, cannot be mistaken for a part of the template.
_ANY_ANSWER: Turn = {"role": "assistant", "content": "\ue002"}


@dataclass(frozen=True)
class Closing:
    """The text that follows an answer, such as an end-of-turn token. It is trained with the answer."""

    last: str  # after the conversation's last answer
    earlier: str  # after an answer that a user turn follows
    stop: str  # the token at which generation should stop
    rendered: str  # what the template itself puts after the last answer, in place of `last`

    def applied_to(self, text: str) -> str:
        """Return a text with the template's own closing replaced by the closing that is trained."""
        if not text.endswith(self.rendered):  # the template closes this answer in a way of its own
            return text
        return text.removesuffix(self.rendered) + self.last


@dataclass(frozen=True)
class Transcript:
    """A conversation's text. It ends with the last answer, which begins at `answer_start`, and that answer's closing.

    `prompt` is the text that inference would build for that answer.
    """

    text: str
    prompt: str
    answer_start: int
    has_other_opening: bool = False  # the answer follows an opening that the template uses only in prompts


class Writer:
    """Builds transcripts with one chat template. `added_tokens` maps each added token to whether it is special."""

    def __init__(self, template: Template, added_tokens: Mapping[str, bool], end_of_text: str | None) -> None:
        self.template = template
        self._added = {token: is_special for token, is_special in added_tokens.items() if token.strip()}
        self._added_pattern = any_of(list(self._added))
        self.closing = self._find_closing(end_of_text)

    def write(self, turns: list[Turn], rendered: str) -> Transcript:
        """Return the transcript of a conversation that ends with an answer.

        `rendered` is the template's text for it.
        """
        prompt = self.template.render(turns[:-1], as_prompt=True)
        closing = self.call_closing if "tool_calls" in turns[-1] else self.closing
        if rendered.startswith(prompt):
            return Transcript(closing.applied_to(rendered), prompt, len(prompt))
        # The two may differ long before the answer, so compare only what follows the turn before it.
        opening = self._text_after(turns[:-1], len(turns) - 2, as_prompt=True)
        answer = self._text_after(turns, len(turns) - 2)
        if answer.startswith(opening):
            return Transcript(closing.applied_to(prompt + answer[len(opening) :]), prompt, len(prompt))
        is_thinking = opening.rstrip().endswith(THINK)
        # The template opens an answer one way in a prompt and another way in a finished conversation. Reasoning is
        # the usual cause.
        content = turns[-1]["content"]
        reasoning = turns[-1].get("reasoning", "").strip()
        shows_reasoning = bool(reasoning) and self._shows_reasoning(turns)
        if is_thinking and shows_reasoning and THINK in answer:  # the prompt has already opened the reasoning
            return Transcript(closing.applied_to(prompt + answer.partition(THINK)[2].lstrip()), prompt, len(prompt))
        if is_thinking and END_THINK in content and not reasoning and "tool_calls" not in turns[-1]:
            from_reasoning = content.lstrip().removeprefix(THINK).lstrip()
            return Transcript(prompt + from_reasoning + closing.last, prompt, len(prompt))
        if shows_reasoning or (END_THINK in content and END_THINK in opening):
            # No reasoning can follow this prompt, so the template's own text is kept.
            start = len(rendered) - len(answer) + _common_prefix_in_tags(opening, answer)
            return Transcript(closing.applied_to(rendered), prompt, start)
        # Replace the template's opening with the prompt's. Rendering a neutral answer shows where the opening ends.
        neutral = self._text_after([*turns[:-1], _ANY_ANSWER], len(turns) - 2)
        answer = answer[min(_common_prefix_in_tags(opening, neutral), _common_prefix_in_tags(opening, answer)) :]
        if is_thinking and END_THINK not in answer:  # close the reasoning that the prompt has opened
            line_break = "\n" if opening.endswith("\n") else ""
            answer = END_THINK + 2 * line_break + answer
            if reasoning:  # DeepSeek-R1's template has no key for reasoning, but its prompt asks for some
                return Transcript(closing.applied_to(prompt + reasoning + line_break + answer), prompt, len(prompt))
        return Transcript(closing.applied_to(prompt + answer), prompt, len(prompt), has_other_opening=True)

    def quickest_for(self, turns: list[Turn], rendered: str) -> "Writer":
        """Return the quickest writer for a plain conversation and its parts. `rendered` is the template's text."""
        frames, writer = self._framed
        return writer if frames.suits(turns, rendered) else self

    @functools.cached_property
    def _framed(self) -> tuple[FramedTemplate, "Writer"]:
        writer = copy.copy(self)
        writer.template = frames = FramedTemplate(self.template)
        return frames, writer

    def earlier_answer(self, turns: list[Turn], index: int, prompt: str) -> tuple[int, int, bool] | None:
        """Find the answer `turns[index]` in `prompt`, which is the text of `turns`.

        Return where the answer starts, where its closing ends, and whether it follows the prompt that inference would
        build for it. Return None if the template leaves the answer out.
        """
        around = self.template.around(turns, index, as_prompt=True)
        if not around:
            return None
        before, after = around
        own_prompt = self.template.render(turns[:index], as_prompt=True)
        is_as_at_inference = prompt.startswith(own_prompt)
        start = len(own_prompt) if is_as_at_inference else common_prefix_length(before, prompt)
        # The text after the answer is matched from the end, since the template may have rewritten the answer itself.
        end = _start_of_suffix(after, prompt)
        return start, end + common_prefix_length(self.closing.earlier, prompt[end:]), is_as_at_inference

    def earlier_agent_answer(self, turns: list[Turn], index: int, prompt: str) -> tuple[int, int, bool] | None:
        """Do the same as `earlier_answer`, in a conversation whose answers may also have reasoning and calls."""
        if "tool_calls" in turns[index]:
            end = self._end_of_calls(turns, index, prompt)
        elif around := self.template.around(turns, index, as_prompt=True):
            end = _start_of_suffix(around[1], prompt)
            end += common_prefix_length(self.closing.earlier, prompt[end:])
        else:
            return None
        own_prompt = self.template.render(turns[:index], as_prompt=True)
        if prompt.startswith(own_prompt):
            return len(own_prompt), end, True
        # The template has rewritten something, so compare only what follows the turn before the answer.
        start = _start_of_suffix(self._text_after(turns, index - 1, as_prompt=True), prompt)
        opening = self._text_after(turns[:index], index - 1, as_prompt=True)
        return start + _common_prefix_in_tags(opening, prompt[start:]), end, False

    def _end_of_calls(self, turns: list[Turn], index: int, prompt: str) -> int:
        """Return where the calls of `turns[index]` and their closing end in `prompt`."""
        *others, call = turns[index]["tool_calls"]
        marked = list(turns)
        marked[index] = {**turns[index], "tool_calls": [*others, {**call, "name": call["name"] + ASCII_MARK}]}

        def after_name(text: str) -> str:
            return text.partition(ASCII_MARK)[2].replace(ASCII_MARK, "")  # a result may repeat the name

        closing = self.call_closing
        end = _start_of_suffix(after_name(self.template.render(marked, as_prompt=True)), prompt)
        rest_of_call = after_name(self.template.render(marked[: index + 1])).removesuffix(closing.rendered)
        end += _common_prefix_in_tags(rest_of_call, prompt[end:])
        # A call that has no result is closed like any other answer.
        return end + max(_common_prefix_in_tags(each.earlier, prompt[end:]) for each in (closing, self.closing))

    def stop_tokens(self) -> list[str]:
        """Return the tokens at which generation should stop: the end of an answer, and the ends of a call."""
        calls = self._own_call_closing
        return [self.closing.stop, *([calls.stop, *self._stops_in(calls.earlier)[-1:]] if calls else [])]

    @property
    def call_closing(self) -> Closing:
        """How the template closes an answer that has calls. Some have a token that hands over to the tool."""
        return self._own_call_closing or self.closing

    @functools.cached_property
    def _own_call_closing(self) -> Closing | None:
        """The closing of a sample call, or None if the template does not show calls."""
        usual = self.closing
        try:
            _, mark, after = self.template.render(CALL_SAMPLE[:2]).rpartition(ASCII_MARK)
            before_result = self.template.render(CALL_SAMPLE, as_prompt=True).rpartition(ASCII_MARK)[2]
        except InputError:
            return None
        if not mark:
            return None
        if usual.stop not in usual.rendered:
            # GLM stops at the token that opens the next turn, and a result has a token of its own.
            next_turn = self._through_first_token(before_result.removeprefix(after.rstrip())).rstrip()
            if usual.last == usual.earlier and self._added.get(next_turn.strip()):
                return Closing(next_turn, next_turn, next_turn.strip(), after[len(after.rstrip()) :])
            return usual
        if after.endswith(usual.rendered):
            return usual
        stop = "".join(self.tokens_in(after)[-1:])
        if self._added.get(stop) and after.rstrip().endswith(stop):  # as in gpt-oss and Gemma 4
            ending = after[after.rindex(stop) :]
            return Closing(ending, ending, stop, ending)
        return Closing(usual.last, "", usual.stop, "")

    def tokens_in(self, text: str) -> list[str]:
        """Return the added tokens in a text, in order."""
        return self._added_pattern.findall(text)

    def _text_after(self, turns: list[Turn], index: int, as_prompt: bool = False) -> str:
        """Return what follows one turn's text, or the whole text if the template leaves that turn out."""
        mark = ASCII_MARK if turns[index]["role"] == "tool" else MARK
        marked: Turn = {**turns[index], "content": turns[index]["content"] + mark}
        text = self.template.render([*turns[:index], marked, *turns[index + 1 :]], as_prompt)
        return text.rpartition(mark)[2]

    def _shows_reasoning(self, turns: list[Turn]) -> bool:
        """Return whether the template itself writes the reasoning of the last turn."""
        return MARK in self.template.render([*turns[:-1], {**turns[-1], "reasoning": MARK}])

    def _find_closing(self, end_of_text: str | None) -> Closing:
        """Work out how the template closes answers, by rendering sample conversations."""
        rendered = last = self._after_last_answer()
        if self._opens_next_answer(rendered):
            last = self._through_first_token(rendered)
        following = self._between_answer_and_user(rendered)
        earlier = following[: _common_prefix_in_tags(last, following)]
        # Most templates close every answer with the same stop token.
        if in_both := self._stops_in(earlier):
            return Closing(last, earlier, in_both[-1], rendered)
        if in_last := self._stops_in(last):  # gpt-oss and OLMo 3 close their last answer with another token
            return Closing(last, self._through_first_token(following) or earlier, in_last[0], rendered)
        next_turn = self._through_first_token(following).rstrip()
        if self._added.get(next_turn.strip()) and not last.strip():  # GLM stops at the token that opens a user turn
            return Closing(next_turn, next_turn, next_turn.strip(), rendered)
        # The template has no stop token, so the end-of-text token is added.
        if end_of_text is None:
            raise InputError("the tokenizer has no eos_token, so the model could not learn to stop. Give it one.")
        return Closing(last + end_of_text, earlier, end_of_text, rendered)

    def _after_last_answer(self, as_prompt: bool = False) -> str:
        around = self.template.around(_SAMPLE, 1, as_prompt)
        if not around:
            raise InputError(
                "the model's chat template leaves answers out. Give another with train.args.chat_template_path."
            )
        return around[1]

    def _between_answer_and_user(self, default: str) -> str:
        try:
            around = self.template.around([_SAMPLE[0], _ANY_ANSWER, _SAMPLE[0]], 2, as_prompt=True)
        except InputError:  # a template for one question and one answer
            return default
        return around[0].partition(_ANY_ANSWER["content"])[2] if around else default

    def _opens_next_answer(self, closing: str) -> bool:
        """Return whether the template always opens another answer, as the first template of Llama 3.1 did."""
        last_token = self.tokens_in(closing)[-1:]
        if last_token != self.tokens_in(self.template.render(_SAMPLE[:1], as_prompt=True))[-1:]:
            return False
        return bool(last_token) and closing == self._after_last_answer(as_prompt=True)

    def _through_first_token(self, text: str) -> str:
        """Return the text up to the end of its first added token, with any white space after that."""
        match = self._added_pattern.search(text)
        if not match:
            return ""
        return text[: len(text) - len(text[match.end() :].lstrip())]

    def _stops_in(self, text: str) -> list[str]:
        """Return the tokens in a text that could stop generation: the special ones, or else any added ones."""
        tokens = self.tokens_in(text)
        return [token for token in tokens if self._added[token]] or tokens


def any_of(tokens: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of the tokens, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def common_prefix_length(first: Any, second: Any) -> int:
    """Return how many first items two texts or lists share. Comparing slices is far quicker than a loop over items."""
    shared, limit = 0, min(len(first), len(second))
    middle = limit
    while shared < limit:
        if first[shared:middle] == second[shared:middle]:
            shared = middle
        else:
            limit = middle - 1
        middle = (shared + limit + 1) // 2
    return shared


def _start_of_suffix(other: str, text: str) -> int:
    """Return the offset in `text` from which it ends in the same way as `other`."""
    return len(text) - (len(other) if text.endswith(other) else common_prefix_length(other[::-1], text[::-1]))


def _common_prefix_in_tags(first: str, second: str) -> int:
    """Return the length of the common prefix in whole tags, so that `<think>` and `</think>` have nothing in common."""
    shared = first[: common_prefix_length(first, second)]
    return len(shared if shared in (first, second) else _UNFINISHED_TAG.sub("", shared))
