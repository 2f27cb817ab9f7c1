"""Renders conversations with a model's chat template, the same way in training and at inference."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Collection
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.turns import Turn

# For base models, which come without a template. It is saved with the model, so inference matches training.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for turn in messages %}"
    "{{ '### ' + turn['role'] | capitalize + ':\\n' + turn['content'] }}"
    "{{ eos_token if turn['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
# Stands in for a turn's text, to see what the template puts around it.
MARK = "\ue000text\ue001"
# With today's date, the ids would differ between hosts, attempts and inference. This is Llama 3's own default.
_DATE = datetime.datetime(2024, 7, 26)
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
# The roles whose text a template may want as a list of parts, the likeliest first.
_ROLES_WITH_PARTS = ((), ("system", "user", "assistant"), ("user", "assistant"), ("system", "user"), ("user",))

# Takes the keywords `messages` and `add_generation_prompt`.
Render = Callable[..., str]


class Template:
    """A chat template that is given each turn's text in the form that it reads: a string, or a list of parts."""

    def __init__(self, render: Render) -> None:
        self._render = render

    @classmethod
    def of(cls, tokenizer: Any) -> "Template":
        def render(messages: list[Any], add_generation_prompt: bool) -> str:
            options = {"add_generation_prompt": add_generation_prompt, "strftime_now": _DATE.strftime}
            return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))

        return cls(render)

    def render(self, turns: list[Turn], as_prompt: bool = False) -> str:
        try:
            return self._render_with_parts(turns, as_prompt, self._roles_with_parts)
        except Exception as error:  # a template is a program, and can fail in any way
            problem = str(error).rstrip(".")
            raise InputError(f"the model's chat template refuses it: {problem}. {_advice(turns)}") from None

    def accepted(self, turns: list[Turn], as_prompt: bool = False) -> tuple[list[Turn], str]:
        """Returns the turns as the template takes them, and their text.

        If the template refuses a system turn, its text leads the first user turn.
        """
        try:
            return turns, self.render(turns, as_prompt)
        except InputError:
            if [turn["role"] for turn in turns[:2]] != ["system", "user"] or _out_of_turn(turns):
                raise
        first: Turn = {"role": "user", "content": f"{turns[0]['content']}\n\n{turns[1]['content']}".lstrip("\n")}
        return [first, *turns[2:]], self.render([first, *turns[2:]], as_prompt)

    def around(self, turns: list[Turn], index: int, as_prompt: bool = False) -> tuple[str, str] | None:
        """Returns what the template puts before and after one turn's text, or None if it leaves that text out."""
        marked: list[Turn] = [*turns[:index], {"role": turns[index]["role"], "content": MARK}, *turns[index + 1 :]]
        before, found, after = self.render(marked, as_prompt).rpartition(MARK)
        return (before, after) if found else None

    @functools.cached_property
    def _roles_with_parts(self) -> Collection[str]:
        """Given a string, a template for images may fail, or may show nothing. So each form is tried."""
        return max(_ROLES_WITH_PARTS, key=self._turns_shown)

    def _turns_shown(self, roles_with_parts: Collection[str]) -> int:
        turns: list[Turn] = [{"role": role, "content": MARK + role} for role in ("system", "user", "assistant")]
        shown = set[str]()
        for tried in (turns, turns[:2], turns[1:]):
            try:
                text = self._render_with_parts(tried, tried[-1]["role"] == "user", roles_with_parts)
            except Exception:  # this form is not the one, or the template takes no system turn
                continue
            # Where a template prints the list itself, the mark is escaped and so is not found.
            shown |= {turn["role"] for turn in tried if turn["content"] in text}
        return len(shown)

    def _render_with_parts(self, turns: list[Turn], as_prompt: bool, roles_with_parts: Collection[str]) -> str:
        messages = [
            {"role": role, "content": [{"type": "text", "text": said}] if role in roles_with_parts else said}
            for role, said in ((turn["role"], turn["content"]) for turn in turns)
        ]
        return self._render(messages=messages, add_generation_prompt=as_prompt)


def prepare(tokenizer: Any) -> None:
    """Gives the tokenizer the template that it will be saved with."""
    template = tokenizer.chat_template or PLAIN_TEMPLATE
    if isinstance(template, dict):
        tokenizer.chat_template = {name: _with_fixed_date(source) for name, source in template.items()}
    else:
        tokenizer.chat_template = _with_fixed_date(template)


def compiled(template: str, special_tokens: dict[str, str]) -> Render:
    """Compiles a template with Jinja alone, for where transformers is too slow to import."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    unmarked = re.sub(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})", r"\1\2with\3", template)
    given = {"strftime_now": _DATE.strftime, "tools": None, "documents": None}
    return sandbox.from_string(unmarked, special_tokens | given).render


def check_syntax(template: str, place: str) -> None:
    """Raises InputError if the template is empty or is not valid Jinja."""
    import jinja2

    if not template.strip():
        raise InputError(f"{place} is empty. Write a chat template into it.")
    try:
        compiled(template, {})
    except jinja2.TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise InputError(f"{place}:{error.lineno} is not valid Jinja: {problem}. Mend it.") from None


def _with_fixed_date(template: str) -> str:
    return _CLOCK_CALL.sub(lambda call: json.dumps(_DATE.strftime(call[2]), ensure_ascii=False), template)


def _out_of_turn(turns: list[Turn]) -> int | None:
    """The number of the first turn that breaks the order: system if any, then user and assistant by turns."""
    first = int(turns[0]["role"] == "system")
    later = enumerate(turns[first:])
    return next((first + at + 1 for at, turn in later if turn["role"] != ("user", "assistant")[at % 2]), None)


def _advice(turns: list[Turn]) -> str:
    if number := _out_of_turn(turns):
        return f"Turn {number} ({turns[number - 1]['role']}) is out of order: join it to its neighbour, or remove it."
    return "Change the row, or choose another model."
