"""Renders conversations with a model's chat template, the same way in training and at inference."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import messages
from podlaunch_payload.train.data.messages import Message, ToolForm
from podlaunch_payload.train.data.tools import Call
from podlaunch_payload.train.data.turns import Turn, is_plain

if TYPE_CHECKING:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

# For base models, which come without a template. It is saved with the model, so inference matches training.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for turn in messages %}"
    "{{ '### ' + turn['role'] | capitalize + ':\\n' + turn['content'] }}"
    "{{ eos_token if turn['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
# Replaces a turn's text, to find what the template puts around it. No real text has these private-use characters.
MARK = "\ue000text\ue001"
# A mark for names, arguments and results, which a template may write as JSON with other characters escaped.
ASCII_MARK = "zq7mark"
# The date that templates get. With today's, the tokens would differ between hosts, attempts and inference. This date is
# the default in Llama 3's template.
_DATE = datetime.datetime(2024, 7, 26)
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
# The sets of roles whose text a template may expect as a list of parts. The likeliest set comes first.
_ROLES_WITH_PARTS = ((), ("system", "user", "assistant"), ("user", "assistant"), ("system", "user"), ("user",))
# Variables that transformers sets itself, or takes as its own arguments. A row cannot pass them to the template.
_RESERVED = frozenset(
    ("messages", "tools", "add_generation_prompt", "continue_final_message", "raise_exception", "strftime_now")
)

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "a"}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "a", "parameters": _PARAMETERS}}
_CALL: Call = {"name": "f", "arguments": {"x": ASCII_MARK}}
_SAMPLE_ID = "call_with_a_long_id"
# A question, a call and its result.
CALL_SAMPLE: list[Turn] = [
    {"role": "user", "content": "a", "tools": [_TOOL]},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": MARK},
]
_CALL_WITH_ID: list[Turn] = [
    CALL_SAMPLE[0],
    {**CALL_SAMPLE[1], "tool_calls": [{**_CALL, "id": _SAMPLE_ID}]},
    CALL_SAMPLE[2],
]
_ALL_TOOL_MARKS = 3

# Takes the keywords `messages` and `add_generation_prompt`, and any other variables of the template.
Render = Callable[..., str]


class Template:
    """A chat template.

    It passes each turn in the form that the template expects, which it finds by rendering samples. `source` returns the
    template's Jinja text for a row's tools, since a model may have a second template for rows that have some.
    """

    def __init__(self, render: Render, source: Callable[[Any], str]) -> None:
        self._render, self._source = render, source

    @classmethod
    def of(cls, tokenizer: Any) -> "Template":
        def render(messages: list[Any], **variables: Any) -> str:
            options = {"tokenize": False, "strftime_now": _DATE.strftime}
            return str(tokenizer.apply_chat_template(messages, **options, **variables))

        return cls(render, lambda tools: str(tokenizer.get_chat_template(tools=tools)))

    @classmethod
    def of_source(cls, default: str, for_tools: str, special_tokens: dict[str, str]) -> "Template":
        """Return a template that needs only Jinja. `for_tools` is its text for rows that have tools."""
        renders = {source: compiled(source, special_tokens) for source in {default, for_tools}}

        def source(tools: Any) -> str:
            return for_tools if tools else default

        return cls(lambda **variables: renders[source(variables.get("tools"))](**variables), source)

    def inputs(self, turns: list[Turn]) -> tuple[list[Message], dict[str, Any]]:
        """Return a conversation as `apply_chat_template` takes it: the messages, and the keyword arguments."""
        if is_plain(turns):
            return messages.of_text(turns, self._roles_with_parts), {}
        written = messages.of_agent(turns, self._roles_with_parts, self._tool_form, self._reasoning_key)
        # Any other name could be taken for an argument of `apply_chat_template`.
        allowed = {"tools", *self.variables_read(turns)}
        return written, {name: value for name, value in messages.variables(turns).items() if name in allowed}

    def variables_read(self, turns: list[Turn]) -> frozenset[str]:
        """Return the names under `chat_template_kwargs` that can have an effect on a conversation's text."""
        return _variables_in(self._source(turns[0].get("tools")))

    def source_of_plain(self) -> str:
        """Return the Jinja text that renders conversations without tools."""
        return self._source(None)

    def render(self, turns: list[Turn], as_prompt: bool = False) -> str:
        """Return the text of a conversation. With `as_prompt`, the text ends by opening the next answer."""
        try:
            written, variables = self.inputs(turns)
            return self._render(messages=written, add_generation_prompt=as_prompt, **variables)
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
        joined = f"{turns[0]['content']}\n\n{turns[1]['content']}".lstrip("\n")
        first: Turn = {**turns[0], "role": "user", "content": joined}
        return [first, *turns[2:]], self.render([first, *turns[2:]], as_prompt)

    def around(self, turns: list[Turn], index: int, as_prompt: bool = False) -> tuple[str, str] | None:
        """Return what the template puts before and after one turn's text, or None if it leaves that text out."""
        marked: list[Turn] = [*turns[:index], {**turns[index], "content": MARK}, *turns[index + 1 :]]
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
                written = messages.of_text(sample, roles_with_parts)
                text = self._render(messages=written, add_generation_prompt=sample[-1]["role"] == "user")
            except Exception:  # the template expects another form, or takes no system turn
                continue
            # Where a template prints the list itself, the mark is escaped and so is not found.
            shown |= {turn["role"] for turn in sample if turn["content"] in text}
        return len(shown)

    @functools.cached_property
    def _tool_form(self) -> ToolForm:
        """The first form in which the template shows a call and its result, or else the one that shows the most."""
        scores = {}
        for form in messages.TOOL_FORMS:
            scores[form] = self._count_tool_marks(form)
            if scores[form] == _ALL_TOOL_MARKS:
                break
        form = max(scores, key=scores.__getitem__)
        # Some templates find a result's call by its id. But the model should not learn to write ids that were made up.
        without_ids = form._replace(ids="none")
        if form.ids == "missing" and _SAMPLE_ID in self._try_form(_CALL_WITH_ID, form):
            return without_ids if self._count_tool_marks(without_ids, CALL_SAMPLE) == scores[form] else form
        return form

    def _count_tool_marks(self, form: ToolForm, sample: list[Turn] = _CALL_WITH_ID) -> int:
        """Count the marks of a sample's call when it is last, and of that call and its result in the next prompt."""
        texts = (self._try_form(sample[:2], form), self._try_form(sample, form))
        return sum(mark in text for text in texts for mark in (ASCII_MARK, MARK))

    @functools.cached_property
    def _reasoning_key(self) -> str:
        """The key from which the template reads an answer's reasoning."""
        sample: list[Turn] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "a", "reasoning": MARK},
        ]
        shown = (key for key in messages.REASONING_KEYS if MARK in self._try_form(sample, ToolForm(), key))
        return next(shown, messages.REASONING_KEYS[0])

    def _try_form(self, sample: list[Turn], form: ToolForm, reasoning_key: str = "") -> str:
        """Return the text of a sample, or "" if the template refuses this form."""
        written = messages.of_agent(sample, self._roles_with_parts, form, reasoning_key)
        as_prompt = sample[-1]["role"] != "assistant"
        try:
            return self._render(messages=written, add_generation_prompt=as_prompt, **messages.variables(sample))
        except Exception:
            return ""


def prepare(tokenizer: Any) -> None:
    """Give the tokenizer the template that it will be saved with: its own or the plain one, with a fixed date."""
    _rewrite(tokenizer, _with_fixed_date)


def set_defaults(tokenizer: Any, variables: Mapping[str, Any]) -> None:
    """Write default values for some variables into the tokenizer's template, so that they hold at inference too."""
    # Python's literals are Jinja's too. Jinja drops the line break after each tag.
    lines = "".join(f"{{%- set {name} = {name} | default({value!r}) %}}\n" for name, value in variables.items())
    _rewrite(tokenizer, lambda source: lines + source)


def _rewrite(tokenizer: Any, change: Callable[[str], str]) -> None:
    template = tokenizer.chat_template or PLAIN_TEMPLATE
    if isinstance(template, dict):
        tokenizer.chat_template = {name: change(source) for name, source in template.items()}
    else:
        tokenizer.chat_template = change(template)


def compiled(template: str, special_tokens: dict[str, str]) -> Render:
    """Compile a template with Jinja alone, for callers that cannot wait for transformers to be imported."""
    variables = {"strftime_now": _DATE.strftime, "tools": None, "documents": None}
    return _sandbox().from_string(_unmarked(template), special_tokens | variables).render


def _sandbox() -> "ImmutableSandboxedEnvironment":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own filter sorts keys and escapes HTML. That of transformers does neither.
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return sandbox


def _unmarked(template: str) -> str:
    """Replace `{% generation %}`, which is transformers' own tag, with a block that renders the same text."""
    return re.sub(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})", r"\1\2with\3", template)


@functools.lru_cache(maxsize=8)
def _variables_in(template: str) -> frozenset[str]:
    import jinja2.meta

    return frozenset(jinja2.meta.find_undeclared_variables(_sandbox().parse(_unmarked(template)))) - _RESERVED


def texts_sought(template: str) -> set[str]:
    """Return the texts that a template looks for in others, such as `</think>`. A plain word is taken for a key."""
    from jinja2 import nodes

    tree = _sandbox().parse(_unmarked(template))
    sought = [side for test in tree.find_all(nodes.Compare) for side in (test.expr, test.ops[0].expr)]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and not call.node.attr.endswith("strip"):
            sought += call.args[:1]
    sought += (applied.args[0] for applied in tree.find_all(nodes.Filter) if applied.name == "replace" and applied.args)
    constants = (node.value for node in sought if isinstance(node, nodes.Const))
    return {text for text in constants if isinstance(text, str) and text and not text.isidentifier()}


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
    if any(turn["role"] == "tool" for turn in turns):  # calls and results may repeat any number of times
        return None
    start = 1 if turns[0]["role"] == "system" else 0
    for number, (turn, role) in enumerate(zip(turns[start:], itertools.cycle(("user", "assistant"))), start + 1):
        if turn["role"] != role:
            return number
    return None


def _advice(turns: list[Turn]) -> str:
    if number := _first_out_of_order(turns):
        return f"Turn {number} ({turns[number - 1]['role']}) is out of order: join it to its neighbour, or remove it."
    if not is_plain(turns):
        return "Change the row, or give a template that can show it with train.args.chat_template_path."
    return "Change the row, or choose another model."
