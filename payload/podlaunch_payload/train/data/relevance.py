"""Compares each unread value with its row, to decide whether it is an error, a warning or harmless.

Unread text gets a warning under any name that is not metadata. The names here turn some of those warnings into errors.
"""

import re
from collections.abc import Iterator, Sequence

from podlaunch_payload.train.data import unread_values
from podlaunch_payload.train.data.columns import ROLE_KEYS, ROLES, Columns, fold, part_named
from podlaunch_payload.train.data.turns import Row
from podlaunch_payload.train.data.unread_values import Kind, UnreadValue

# The answer to a multiple-choice question, such as `B` or `(2)`.
_ONE_LETTER = re.compile(r"\s*\(?[A-Ja-j0-9][.)]?\s*")
# Field names for a question's options, for text that a prompt refers to, for an answer, and for the answer that
# belongs to a plain text.
_OPTION = re.compile(r"[a-j]|op[a-j]|(opt|option|choice|answer|ending|sol)_?([a-j]|\d)|(\w+_)?(options|choices)")
_PROMPT_TEXT = re.compile(r"(\w+_)?(article|context|code|doc|document|paragraph|passage|schema|table)s?(_text)?")
_ANSWER_TEXT = re.compile(r"(\w+_)?(answer|completion|explanation|output|response|solution)s?")
_ANSWER_TO_TEXT = re.compile(r"(\w+_)?(summary|summaries|highlights|tldr|target|translation|translated)(_text)?")

_PROMPT_LACKS_IT = "this is not read, so the prompt would lack it"
_PARTS = {
    "context": Kind(_PROMPT_LACKS_IT, "Write it into the text of the prompt", ("context", "system")),
    "history": Kind(_PROMPT_LACKS_IT, "Write the whole conversation as one list of `messages`", ("history",)),
    "system": Kind(_PROMPT_LACKS_IT, "A row takes one system prompt, so join them", ("system",)),
}
_OPTIONS = Kind(
    "the question's options are not read, so the prompt would lack them",
    "Write them into the text of the prompt, each after its letter or number",
)
_ANSWER = Kind(
    "this seems to be the answer, and would not be trained on",
    "Write each row as `prompt` and `completion`",
    ("completion",),
)
_NO_PLACE = Kind("this is mapped under train.data.columns, but this row has no place for it", "Remove the mapping")
_OTHER_TEXT = Kind("", "To use it, write it into the row's text", ("context", "system"))
_OTHER_ANSWER = Kind("", "To use it, write it into the answer's text")
_TEXT_IN_TURN = Kind("", "To use it, move it into the turn's text")


def judge(row: Row, values: Sequence[UnreadValue], columns: Columns) -> Iterator[tuple[UnreadValue, Kind, bool]]:
    """Yield each unread value that is not harmless, with its kind and whether it is an error."""
    # A user who has mapped the answers' field has looked at the fields. So other unread parts are only warnings.
    is_answer_mapped = bool(columns.keys() & {"completion", "messages", "text"})
    options = _unread_options(row, values)
    for unread in values:
        if kind := unread_values.kind_of(unread):
            if kind is unread_values.PREFERENCE and is_answer_mapped:
                continue  # the user has chosen which answer to train on
            if kind is unread_values.REASONING and is_repeated_in(row, unread):
                continue  # the answer already holds this reasoning
            yield unread, kind, True
        elif unread in options:
            if _has_one_letter_answer(row):  # the answer means nothing without the options
                yield unread, _OPTIONS, True
            else:
                kind = _PARTS["context"] if len(options) == 1 else _OPTIONS
                yield unread, kind, _is_named_as_context(unread) and not is_answer_mapped
        elif _is_answer_to_text(unread):  # even if the text contains it, since a summary may quote the text
            yield unread, _ANSWER, not is_answer_mapped
        elif kind := _kind_of_text(row, unread, columns):
            # A context is looked for in the prompt only. If the answer quotes it, the prompt still lacks it.
            is_context = kind is _PARTS["context"] and unread.container == "row"
            if not is_repeated_in(row[:-1] if is_context else row, unread):
                yield unread, kind, kind is _NO_PLACE or (bool(kind.problem) and not is_answer_mapped)


def is_repeated_in(row: Row, unread: UnreadValue) -> bool:
    """Return whether the row already holds this value's text, as when `prompt` repeats the first user turn."""
    row_texts = [row] if isinstance(row, str) else [turn["content"] for turn in row]
    if unread.name == "text" and len(value_texts := unread_values.own_texts(unread)) == 1:
        # Copies of Alpaca also have each row as one text, in another model's prompt format.
        paragraphs = (paragraph.strip() for text in row_texts[-2:] for paragraph in text.split("\n\n"))
        if all(paragraph in value_texts[0] for paragraph in paragraphs):
            return True
    return unread_values.is_in(row_texts, unread)


def _kind_of_text(row: Row, unread: UnreadValue, columns: Columns) -> Kind | None:
    """Return the kind of an unread text, judged by its name and its form. Return None if it is harmless."""
    if unread.parent:
        return _TEXT_IN_TURN if unread_values.holds_text(unread) else None
    if fold(unread.name) in map(fold, columns.values()):
        return _NO_PLACE
    part = "history" if _is_conversation(unread) else part_named(unread.name)
    if part == "completion":
        return _ANSWER if isinstance(row, str) or (row and row[-1]["role"] == "user") else _OTHER_ANSWER
    if not part and not unread_values.holds_text(unread):
        return None
    if not part and _PROMPT_TEXT.fullmatch(unread_values.snake_case(unread.name)):
        part = "context"
    if not part and _ANSWER_TEXT.fullmatch(unread_values.snake_case(unread.name)):
        return _OTHER_ANSWER
    return _PARTS.get(part or "", _OTHER_TEXT) if unread.container == "row" else _OTHER_TEXT


def _is_conversation(unread: UnreadValue) -> bool:
    first = unread.value[0] if isinstance(unread.value, list) else None
    if not isinstance(first, dict):
        return False
    return any(fold(str(first.get(key))) in ROLES for key in ROLE_KEYS)


def _is_answer_to_text(unread: UnreadValue) -> bool:
    """Return whether a value is the answer to a plain-text row. A number, as in `target: 1`, is only a class."""
    is_named = unread.container == "text row" and _ANSWER_TO_TEXT.fullmatch(unread_values.snake_case(unread.name))
    return bool(is_named) and any(unread_values.number(text) is None for text in unread_values.texts(unread.value))


def _is_named_as_context(unread: UnreadValue) -> bool:
    return part_named(unread.name) == "context"


def _has_one_letter_answer(row: Row) -> bool:
    return not isinstance(row, str) and bool(row) and bool(_ONE_LETTER.fullmatch(row[-1]["content"]))


def _unread_options(row: Row, values: Sequence[UnreadValue]) -> list[UnreadValue]:
    """Return the fields that hold a question's options, or none if the prompt already holds them all.

    They are judged together, since a short option such as `2` is often in the question by chance.
    """
    named = [
        unread
        for unread in values
        if unread.container == "row" and _OPTION.fullmatch(unread_values.snake_case(unread.name))
    ]
    if len(named) == 1 and len(unread_values.texts(named[0].value)) < 2 and not _is_named_as_context(named[0]):
        return []
    return [] if all(is_repeated_in(row[:-1], unread) for unread in named) else named
