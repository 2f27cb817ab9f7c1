"""Recognises from a row's field names which field holds the prompt, the answer and so on."""

import functools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from podlaunch_payload.errors import InputError, nearest

# Maps a part of a row, such as `prompt`, to the field that holds it. `train.data.columns` has this form, and so does
# a row's layout, which is the complete mapping that is used for that row.
Columns = Mapping[str, str]

OPTIONAL = ("context", "system", "history")
# Any conversation may have these parts. They do not decide its format.
AGENT_PARTS = ("tools", "reasoning")
# The field names that are recognised for each part.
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
# Fields with these names are read only if `columns` maps them, but a prompt is rarely complete without them.
_MAPPED_ONLY = {
    "context": ("contexts", "passage", "passages", "document", "documents", "choices", "options"),
    "system": ("instructions", "system_message"),
    "history": ("chat_history", "conversation_history", "dialog_history", "dialogue_history", "message_history"),
}
# A table for str.translate that removes byte-order marks and zero-width spaces.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))


class UnknownFormatError(InputError):
    """A row's field names match no row format."""


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """Return a field name in the form in which names are compared: lower case, with underscores for spaces."""
    return "_".join(unicodedata.normalize("NFKC", name).translate(_INVISIBLE).lower().split())


def is_header(names: Sequence[str], columns: Columns) -> bool:
    """Return whether a row with these field names would have a recognised format."""
    folded = set(map(fold, names))
    if needed := {fold(name) for part, name in columns.items() if part not in OPTIONAL + AGENT_PARTS}:
        return needed <= folded
    present = {part for part, part_names in _NAMES.items() if folded.intersection(part_names)}
    is_pair = "completion" in present and ("prompt" in present or "input" in folded)
    return bool(present & {"messages", "text"}) or is_pair or any(map(folded.issuperset, _OTHER_PAIRS))


def conflicting_parts(columns: Columns) -> tuple[str, str] | None:
    """Return a mapped part that no row could use, and the mapped part that rules it out. None if there is none."""
    for main_part, companions in (
        ("input_ids", {"labels"}),
        ("labels", {"input_ids"}),
        ("messages", {"system", *AGENT_PARTS}),
        ("text", set()),
    ):
        if main_part in columns and (others := sorted(columns.keys() - {main_part, *companions})):
            return others[0], main_part
    return None


def recognise(fields: Mapping[str, Any], columns: Columns, previous: Columns) -> Columns:
    """Return a row's layout. `columns` is the job's mapping, and `previous` is the layout of the row before.

    Errors do not name the row. The result depends only on the fields' names and types, so it is cached for similar
    rows.
    """
    empty = tuple(name for name, value in fields.items() if value is None)
    lists = tuple(name for name, value in fields.items() if isinstance(value, list))
    try:
        return _recognise(tuple(fields), empty, lists, tuple(columns.items()))
    except UnknownFormatError:
        # If the row has some of the previous row's fields, read it the same way, so that the error names the missing
        # field.
        if not fields.keys() & previous.values():
            raise
        return previous


@functools.lru_cache(maxsize=1024)
def part_named(name: str) -> str | None:
    """Return the part of a row that a field with this name usually holds."""
    return next((part for part, names in (*_NAMES.items(), *_MAPPED_ONLY.items()) if fold(name) in names), None)


@functools.lru_cache(maxsize=256)
def _recognise(
    names: tuple[str, ...], empty: tuple[str, ...], lists: tuple[str, ...], columns: tuple[tuple[str, str], ...]
) -> Columns:
    by_folded = {fold(name): name for name in names}
    if any(part in AGENT_PARTS for part, _ in columns):
        agent = {
            part: by_folded[fold(name)] for part, name in columns if part in AGENT_PARTS and fold(name) in by_folded
        }
        others = tuple(name for name in names if name not in agent.values())
        found = _recognise(others, empty, lists, tuple(pair for pair in columns if pair[0] not in AGENT_PARTS))
        return found if "text" in found else {**found, **agent}
    mapped = {}
    for part, column in columns:
        if column in names or fold(column) in by_folded:
            mapped[part] = column if column in names else by_folded[fold(column)]
        elif part not in OPTIONAL:
            raise InputError(f"no field '{column}' for columns.{part}. {nearest(column, names)}")
    # The unmapped fields, by their folded names.
    unmapped = {folded: name for folded, name in by_folded.items() if name not in mapped.values()}
    filled = {folded for folded, name in unmapped.items() if name not in empty}
    if {"instruction", "output"} <= unmapped.keys():
        filled.discard("text")  # in copies of Alpaca, `text` repeats the row in another model's prompt format
    # The job's mapping decides the format, even if the row also has fields with recognised names.
    layout = _by_part_names(set(mapped) - set(OPTIONAL) or filled, unmapped | mapped)
    layout = layout or _by_synonyms(dict(unmapped), mapped) or _by_service_formats(unmapped, mapped, lists)
    if not layout:
        raise UnknownFormatError(_unknown_format_message(names, unmapped, mapped))
    if "text" not in layout and not {"system", "prompt", "completion", "messages"} & mapped.keys():
        layout = layout | _system_field(layout, {folded: unmapped[folded] for folded in filled})
    if "prompt" in layout:
        return layout | {part: mapped[part] for part in OPTIONAL if part in mapped}
    if "messages" in layout and "system" in mapped:
        return layout | {"system": mapped["system"]}
    return layout


def _by_part_names(given: set[str], fields: dict[str, str]) -> dict[str, str]:
    """Return the layout of a row whose fields are named `messages`, `prompt` and `completion`, or `text`.

    A context or a history is added to these formats only if the job maps it.
    """
    if "messages" in given:
        return {"messages": fields["messages"]}
    if given & {"prompt", "completion"}:
        is_pair = {"prompt", "completion"} <= fields.keys()
        return {part: fields[part] for part in ("prompt", "completion")} if is_pair else {}
    return {"text": fields["text"]} if "text" in given else {}


def _by_synonyms(unmapped: dict[str, str], mapped: dict[str, str]) -> dict[str, str]:
    """Return the layout of a row whose fields have other usual names, such as `instruction` and `output`."""

    def find(*parts: str) -> dict[str, str]:
        return {part: name for part in parts if (name := mapped.get(part) or _field_for(part, unmapped))}

    if not {"prompt", "completion"} & mapped.keys() and find("messages"):
        return find("messages", "system")
    pair = find("prompt", "completion")
    if "prompt" not in pair and "completion" in pair and "input" in unmapped:
        pair["prompt"] = unmapped.pop("input")
    if len(pair) == 2:
        return pair | find(*OPTIONAL)
    return {} if pair else find("text")


def _by_service_formats(unmapped: dict[str, str], mapped: dict[str, str], lists: tuple[str, ...]) -> dict[str, str]:
    """Return the layout of a hosted service's row: Gemini's `contents`, the Responses API's `input`, or a pair."""
    if mapped.keys() - set(OPTIONAL):
        return {}
    for name in ("contents", "input"):
        if unmapped.get(name) in lists:
            return {"messages": unmapped[name]}
    pairs = (pair for pair in _OTHER_PAIRS if unmapped.keys() >= set(pair))
    return next(({"prompt": unmapped[prompt], "completion": unmapped[answer]} for prompt, answer in pairs), {})


def _system_field(layout: dict[str, str], filled: dict[str, str]) -> dict[str, str]:
    # In the Responses API, `instructions` is the system prompt. Elsewhere that name may mean anything.
    is_response = "input" in map(fold, (layout.get("prompt", ""), layout.get("messages", "")))
    names = (*_NAMES["system"], "instructions") if is_response else _NAMES["system"]
    return next(({"system": filled[name]} for name in names if name in filled), {})


def _field_for(part: str, unmapped: dict[str, str]) -> str | None:
    """Return the field that has a recognised name for `part`. Raise InputError if several do."""
    matches = [unmapped[name] for name in _NAMES[part] if name in unmapped]
    if len(matches) > 1:
        raise InputError(
            f"both '{matches[0]}' and '{matches[1]}' could be the {part}. "
            f"Choose with train.data.columns, as in {{{part}: {matches[0]}}}."
        )
    return matches[0] if matches else None


def _unknown_format_message(names: tuple[str, ...], unmapped: dict[str, str], mapped: dict[str, str]) -> str:
    has = f"this one has {', '.join(names) or 'nothing':.300}"
    missing = [part for part in ("prompt", "completion") if part not in mapped and not _field_for(part, unmapped)]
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
