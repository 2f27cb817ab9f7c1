"""Renders conversations with a model's chat template, the same way in training and at inference."""

import datetime
import functools
import itertools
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
# Replaces a turn's text, to find what the template puts around it. No real text has these private-use characters.
MARK = "\ue000text\ue001"
# The date that templates get. With today's, the tokens would differ between hosts, attempts and inference. This date is
# the default in Llama 3's template.
_DATE = datetime.datetime(2024, 7, 26)
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
# The sets of roles whose text a template may expect as a list of parts. The likeliest set comes first.
_ROLES_WITH_PARTS = ((), ("system", "user", "assistant"), ("user", "assistant"), ("system", "user"), ("user",))

# Takes the keywords `messages` and `add_generation_prompt`, and any other variables of the template.
Render = Callable[..., str]


class Template:
    """A chat template.

    It passes each turn's text in the form that the template expects: a string or a list of parts.
    """

    def __init__(self, render: Render) -> None:
        self._render = render

    @classmethod
    def of(cls, tokenizer: Any) -> "Template":
        def render(messages: list[Any], **variables: Any) -> str:
            options = {"tokenize": False, "strftime_now": _DATE.strftime}
            return str(tokenizer.apply_chat_template(messages, **options, **variables))

        return cls(render)

    def inputs(self, turns: list[Turn]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Return a conversation as `apply_chat_template` takes it: the messages, and the keyword arguments."""
        return [_message(turn, self._roles_with_parts) for turn in turns], _variables(turns)

    def render(self, turns: list[Turn], as_prompt: bool = False) -> str:
        """Return the text of a conversation. With `as_prompt`, the text ends by opening the next answer."""
        try:
            return self._render_with_parts(turns, as_prompt, self._roles_with_parts)
        except Exception as error:  # a template is a program, and can fail in any way
            problem = str(error).rstrip(".")
            raise InputError(f"the model's chat template refuses it: {problem}. {_advice(turns)}") from None

    def accepted(self, turns: list[Turn], as_prompt: bool = False) -> tuple[list[Turn], str]:
        """Return the turns in a form that the template accepts, and their text.

        If the template refuses a system turn, the system text is put at the start of the first user turn.
        """
        try:
            return turns, self.render(turns, as_prompt)
        except InputError:
            if [turn["role"] for turn in turns[:2]] != ["system", "user"] or _first_out_of_order(turns):
                raise
        first: Turn = {"role": "user", "content": f"{turns[0]['content']}\n\n{turns[1]['content']}".lstrip("\n")}
        return [first, *turns[2:]], self.render([first, *turns[2:]], as_prompt)

    def around(self, turns: list[Turn], index: int, as_prompt: bool = False) -> tuple[str, str] | None:
        """Return what the template puts before and after one turn's text, or None if it leaves that text out."""
        marked: list[Turn] = [*turns[:index], {"role": turns[index]["role"], "content": MARK}, *turns[index + 1 :]]
        before, mark, after = self.render(marked, as_prompt).rpartition(MARK)
        return (before, after) if mark else None

    @functools.cached_property
    def _roles_with_parts(self) -> Collection[str]:
        """The roles whose text is passed as a list of parts.

        Given a string, a template for images may fail or render nothing. So each form is tried, and the form that
        renders the most roles is used.
        """
        return max(_ROLES_WITH_PARTS, key=self._count_rendered_roles)

    def _count_rendered_roles(self, roles_with_parts: Collection[str]) -> int:
        turns: list[Turn] = [{"role": role, "content": MARK + role} for role in ("system", "user", "assistant")]
        shown = set[str]()
        for sample in (turns, turns[:2], turns[1:]):
            try:
                text = self._render_with_parts(sample, sample[-1]["role"] == "user", roles_with_parts)
            except Exception:  # the template expects another form, or takes no system turn
                continue
            # Where a template prints the list itself, the mark is escaped and so is not found.
            shown |= {turn["role"] for turn in sample if turn["content"] in text}
        return len(shown)

    def _render_with_parts(self, turns: list[Turn], as_prompt: bool, roles_with_parts: Collection[str]) -> str:
        messages = [_message(turn, roles_with_parts) for turn in turns]
        return self._render(messages=messages, add_generation_prompt=as_prompt, **_variables(turns))


def _message(turn: Turn, roles_with_parts: Collection[str]) -> dict[str, Any]:
    role, content = turn["role"], turn["content"]
    return {"role": role, "content": [{"type": "text", "text": content}] if role in roles_with_parts else content}


def _variables(turns: list[Turn]) -> dict[str, Any]:
    tools = {"tools": turns[0]["tools"]} if "tools" in turns[0] else {}
    return tools | turns[0].get("chat_template_kwargs", {})


def prepare(tokenizer: Any) -> None:
    """Give the tokenizer the template that it will be saved with: its own or the plain one, with a fixed date."""
    template = tokenizer.chat_template or PLAIN_TEMPLATE
    if isinstance(template, dict):
        tokenizer.chat_template = {name: _with_fixed_date(source) for name, source in template.items()}
    else:
        tokenizer.chat_template = _with_fixed_date(template)


def compiled(template: str, special_tokens: dict[str, str]) -> Render:
    """Compile a template with Jinja alone, for callers that cannot wait for transformers to be imported."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # `{% generation %}` is transformers' own tag. `{% with %}` is a block that renders the same text.
    unmarked = re.sub(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})", r"\1\2with\3", template)
    variables = {"strftime_now": _DATE.strftime, "tools": None, "documents": None}
    return sandbox.from_string(unmarked, special_tokens | variables).render


def check_syntax(template: str, place: str) -> None:
    """Raise InputError if the template is empty or is not valid Jinja."""
    import jinja2

    if not template.strip():
        raise InputError(f"{place} is empty. Write a chat template into it.")
    try:
        compiled(template, {})
    except jinja2.TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise InputError(f"{place}:{error.lineno} is not valid Jinja: {problem}. Fix that line.") from None


def _with_fixed_date(template: str) -> str:
    return _CLOCK_CALL.sub(lambda call: json.dumps(_DATE.strftime(call[2]), ensure_ascii=False), template)


def _first_out_of_order(turns: list[Turn]) -> int | None:
    """Return the number, from 1, of the first turn that breaks the order: optional system, user, assistant, user..."""
    start = 1 if turns[0]["role"] == "system" else 0
    for number, (turn, role) in enumerate(zip(turns[start:], itertools.cycle(("user", "assistant"))), start + 1):
        if turn["role"] != role:
            return number
    return None


def _advice(turns: list[Turn]) -> str:
    if number := _first_out_of_order(turns):
        return f"Turn {number} ({turns[number - 1]['role']}) is out of order: join it to its neighbour, or remove it."
    return "Change the row, or choose another model."
