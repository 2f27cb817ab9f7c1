"""Writes the prompts within a plain conversation without running the chat template for each.

Most templates put fixed text, which depends only on the roles, around each turn's text. Those frames are found by
rendering marks. They are used for a conversation only if they give the very text that the template gave for all of it.
"""

import functools
import re
from typing import NamedTuple

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import templates
from podlaunch_payload.train.data.templates import Template
from podlaunch_payload.train.data.turns import Turn

_NUMBERED_MARK = re.compile("\ue000Turn(\\d+)\ue001")


class _Frames(NamedTuple):
    """The text before each turn's text, and after the last. The flags say what happens to white space around a text."""

    texts: list[str]
    keeps_space: bool
    strips_space: bool

    def around(self, contents: list[str]) -> str:
        parts = [""] * (2 * len(contents) + 1)
        parts[::2], parts[1::2] = self.texts, contents
        return "".join(parts)


class FramedTemplate(Template):
    """A template that fills in frames where it has them, and otherwise renders."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._frames_of = functools.lru_cache(maxsize=1024)(self._find_frames)
        self._sought = templates.texts_sought(template.source_of_plain())

    def suits(self, turns: list[Turn], rendered: str) -> bool:
        """Return whether the template has done nothing to the turns' text but frame it. `rendered` is its result."""
        contents = [turn["content"] for turn in turns]
        if not all(map(str.strip, contents)) or any(map("\0".join(contents).__contains__, self._sought)):
            return False
        return self._filled(turns, as_prompt=False) == rendered

    def render(self, turns: list[Turn], as_prompt: bool = False) -> str:
        return self._filled(turns, as_prompt) or self._template.render(turns, as_prompt)

    def _filled(self, turns: list[Turn], as_prompt: bool) -> str | None:
        if not (frames := self._frames_of(tuple([turn["role"] for turn in turns]), as_prompt)):
            return None
        contents = [turn["content"] for turn in turns]
        if frames.keeps_space:
            return frames.around(contents)
        stripped = list(map(str.strip, contents))
        return frames.around(stripped) if frames.strips_space or stripped == contents else None

    def _find_frames(self, roles: tuple[str, ...], as_prompt: bool) -> _Frames | None:
        """Return the frames for turns with these roles, or None unless the template shows each turn once, in order."""

        def render(contents: list[str]) -> str:
            turns: list[Turn] = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]
            return self._template.render(turns, as_prompt)

        marks = [f"\ue000Turn{number}\ue001" for number in range(len(roles))]
        padded = [f"\n\t {mark} \t\n" for mark in marks]
        try:
            text, padded_text = render(marks), render(padded)
        except InputError:
            return None
        parts = _NUMBERED_MARK.split(text)
        if parts[1::2] != list(map(str, range(len(roles)))):
            return None
        frames = _Frames(parts[::2], keeps_space=False, strips_space=padded_text == text)
        return frames._replace(keeps_space=padded_text == frames.around(padded))
