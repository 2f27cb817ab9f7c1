"""Works out from a row's field names which of them hold the prompt, the answer and so on."""

import functools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from podlaunch_payload.errors import InputError, nearest

# From a part of a row to the name of the field that holds it.
Columns = Mapping[Any, str]

OPTIONAL = ("context", "system", "history")
_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "user", "human", "질문", "質問"),
    "completion": ("completion", "output", "response", "answer", "assistant", "답변", "回答"),
    "context": ("context", "input"),
    "system": ("system", "system_prompt", "systeminstruction", "system_instruction"),
    "history": ("history",),
    "text": ("text",),
}
ROLE_KEYS = ("role", "from", "speaker", "author")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "chatbot", "bard", "bing", "bot", "model", "ai"), "assistant"),
}
# The tuning formats of Google's older models. These names are tried last, as other data uses them for other things.
_OTHER_PAIRS = (("input_text", "output_text"), ("text_input", "output"))
# These are read only if `columns` maps them, but a prompt is seldom whole without them.
_MAPPED_ONLY = {
    "context": ("contexts", "passage", "passages", "document", "documents", "choices", "options"),
    "system": ("instructions", "system_message"),
    "history": ("chat_history", "conversation_history", "dialog_history", "dialogue_history", "message_history"),
}
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))


class UnknownShapeError(InputError):
    """None of a row's field names make up a shape."""


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).translate(_INVISIBLE).lower().split())


def is_header(names: Sequence[str], columns: Columns) -> bool:
    folded = set(map(fold, names))
    if needed := {fold(name) for part, name in columns.items() if part not in OPTIONAL}:
        return needed <= folded
    has = {part for part, known in _NAMES.items() if folded.intersection(known)}
    is_pair = "completion" in has and ("prompt" in has or "input" in folded)
    return bool(has & {"messages", "text"}) or is_pair or any(map(folded.issuperset, _OTHER_PAIRS))


def without_effect(columns: Columns) -> tuple[str, str] | None:
    """Returns a mapped part that no row could use, and the mapped shape that has no place for it."""
    for shape, takes in (("messages", {"system"}), ("text", set())):
        if shape in columns and (others := sorted(columns.keys() - {shape, *takes})):
            return others[0], shape
    return None


def recognise(fields: Mapping[str, Any], columns: Columns, previous: Columns) -> Columns:
    """The errors do not name the row, so that the answer can be remembered for all rows that look alike."""
    empty = tuple(name for name, value in fields.items() if value is None)
    lists = tuple(name for name, value in fields.items() if isinstance(value, list))
    try:
        return _recognise(tuple(fields), empty, lists, tuple(columns.items()))
    except UnknownShapeError:
        # Part of a row like the one before: reading it that way names the field that it lacks.
        if not fields.keys() & previous.values():
            raise
        return previous


@functools.lru_cache(maxsize=1024)
def part_named(name: str) -> str | None:
    """The part of a row that a field with this name usually holds."""
    return next((part for part, known in (*_NAMES.items(), *_MAPPED_ONLY.items()) if fold(name) in known), None)


@functools.lru_cache(maxsize=256)
def _recognise(
    names: tuple[str, ...], empty: tuple[str, ...], lists: tuple[str, ...], columns: tuple[tuple[str, str], ...]
) -> Columns:
    by_folded = {fold(name): name for name in names}
    mapped = {}
    for part, column in columns:
        if column in names or fold(column) in by_folded:
            mapped[part] = column if column in names else by_folded[fold(column)]
        elif part not in OPTIONAL:
            raise InputError(f"no field '{column}' for columns.{part}. {nearest(column, names)}")
    free = {folded: name for folded, name in by_folded.items() if name not in mapped.values()}
    filled = {folded for folded, name in free.items() if name not in empty}
    if {"instruction", "output"} <= free.keys():
        filled.discard("text")  # copies of Alpaca carry both, rendered with a prompt that is not the model's
    # A mapping decides the shape, even where the rows also have a field that is known by name.
    layout = _by_own_names(set(mapped) - set(OPTIONAL) or filled, free | mapped)
    layout = layout or _by_usual_names(dict(free), mapped) or _by_services_names(free, mapped, lists)
    if not layout:
        raise UnknownShapeError(_explain(names, free, mapped))
    if "text" not in layout and not {"system", "prompt", "completion", "messages"} & mapped.keys():
        layout = layout | _system_field(layout, {folded: free[folded] for folded in filled})
    extras = OPTIONAL if "prompt" in layout else ("system",) if "messages" in layout else ()
    return layout | {part: mapped[part] for part in extras if part in mapped}


def _by_own_names(given: set[str], fields: dict[str, str]) -> dict[str, str]:
    """Finds the fields that are named for their parts. No context or history is added to these unasked."""
    if "messages" in given:
        return {"messages": fields["messages"]}
    if given & {"prompt", "completion"}:
        is_pair = {"prompt", "completion"} <= fields.keys()
        return {part: fields[part] for part in ("prompt", "completion")} if is_pair else {}
    return {"text": fields["text"]} if "text" in given else {}


def _by_usual_names(free: dict[str, str], mapped: dict[str, str]) -> dict[str, str]:
    def find(*parts: str) -> dict[str, str]:
        return {part: name for part in parts if (name := mapped.get(part) or _only(part, free))}

    if not {"prompt", "completion"} & mapped.keys() and find("messages"):
        return find("messages", "system")
    pair = find("prompt", "completion")
    if "prompt" not in pair and "completion" in pair and "input" in free:
        pair["prompt"] = free.pop("input")
    if len(pair) == 2:
        return pair | find(*OPTIONAL)
    return {} if pair else find("text")


def _by_services_names(free: dict[str, str], mapped: dict[str, str], lists: tuple[str, ...]) -> dict[str, str]:
    """Finds the shapes of hosted services: turns in Gemini's `contents` or the Responses API's `input`, or a pair."""
    if mapped.keys() - set(OPTIONAL):
        return {}
    for name in ("contents", "input"):
        if free.get(name) in lists:
            return {"messages": free[name]}
    pairs = (pair for pair in _OTHER_PAIRS if free.keys() >= set(pair))
    return next(({"prompt": free[prompt], "completion": free[answer]} for prompt, answer in pairs), {})


def _system_field(layout: dict[str, str], filled: dict[str, str]) -> dict[str, str]:
    # In the Responses API, `instructions` is the system prompt. Elsewhere that name may mean anything.
    is_response = "input" in map(fold, (layout.get("prompt", ""), layout.get("messages", "")))
    names = (*_NAMES["system"], *(["instructions"] if is_response else []))
    return next(({"system": filled[name]} for name in names if name in filled), {})


def _only(part: str, free: dict[str, str]) -> str | None:
    found = [free[name] for name in _NAMES[part] if name in free]
    if len(found) > 1:
        raise InputError(
            f"both '{found[0]}' and '{found[1]}' could be the {part}. "
            f"Choose with train.data.columns, as in {{{part}: {found[0]}}}."
        )
    return found[0] if found else None


def _explain(names: tuple[str, ...], free: dict[str, str], mapped: dict[str, str]) -> str:
    has = f"this one has {', '.join(names) or 'nothing':.300}"
    missing = [part for part in ("prompt", "completion") if part not in mapped and not _only(part, free)]
    if len(missing) == 1:
        return (
            f"a row needs its {missing[0]} in a field named {' or '.join(_NAMES[missing[0]][:4])}; {has}. "
            f"Add it, or map it with train.data.columns, as in {{{missing[0]}: MY_FIELD}}."
        )
    return (
        f"a row needs `messages`, `prompt` and `completion`, `instruction` and `output`, or `text`; {has}. "
        "Rename them, or map them with train.data.columns, as in {prompt: MY_QUESTION, completion: MY_ANSWER}. "
        "A table needs a header row."
    )
