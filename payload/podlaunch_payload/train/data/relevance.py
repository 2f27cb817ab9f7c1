"""Judges each of a row's leftovers beside the row itself: as an error, as worth a warning, or as harmless.

Unread text is worth a warning under any name but those of metadata. The names here only make errors of some.
"""

import re
from collections.abc import Iterator, Sequence

from podlaunch_payload.train.data import columns as shapes
from podlaunch_payload.train.data import unread_values
from podlaunch_payload.train.data.columns import Columns
from podlaunch_payload.train.data.turns import Row
from podlaunch_payload.train.data.unread_values import Kind, Leftover

_ONE_LETTER = re.compile(r"\s*\(?[A-Ja-j0-9][.)]?\s*")
_OPTION = re.compile(r"[a-j]|op[a-j]|(opt|option|choice|answer|ending|sol)_?([a-j]|\d)|(\w+_)?(options|choices)")
_PROMPT_TEXT = re.compile(r"(\w+_)?(article|context|code|doc|document|paragraph|passage|schema|table)s?(_text)?")
_ANSWER_TEXT = re.compile(r"(\w+_)?(answer|completion|explanation|output|response|solution)s?")
_ANSWER_TO_TEXT = re.compile(r"(\w+_)?(summary|summaries|highlights|tldr|target|translation|translated)(_text)?")

_WRITE_IN = "Write it into the text of the prompt"
_LACKING = "this is not read, so the prompt would lack it"
_PARTS = {
    "context": Kind(_LACKING, _WRITE_IN, ("context", "system")),
    "history": Kind(_LACKING, "Write the whole conversation as one list of `messages`", ("history",)),
    "system": Kind(_LACKING, "A row takes one system prompt, so join them", ("system",)),
}
_OPTIONS = Kind(
    "the question's options are not read, so the prompt would lack them",
    "Write them into the text of the prompt, each after its letter or number",
)
_ANSWER = Kind(
    "this seems to be the answer, and would not be learnt",
    "Write each row as `prompt` and `completion`",
    ("completion",),
)
_NO_PLACE = Kind("this is mapped under train.data.columns, but this row has no place for it", "Remove the mapping")
_OTHER_TEXT = Kind("", "To use it, write it into the row's text", ("context", "system"))
_OTHER_ANSWER = Kind("", "To use it, write it into the answer's text")
_TEXT_IN_TURN = Kind("", "To use it, move it into the turn's text")


def judge(row: Row, left: Sequence[Leftover], columns: Columns) -> Iterator[tuple[Leftover, Kind, bool]]:
    """Yields each leftover that is not harmless, with its kind and whether it is an error."""
    # Whoever chose the answers' field has looked at the fields, and so gets a warning for the other parts.
    is_chosen = bool(columns.keys() & {"completion", "messages", "text"})
    options = _unread_options(row, left)
    for each in left:
        if kind := unread_values.kind_of(each):
            is_settled = kind is unread_values.PREFERENCE and is_chosen
            if not is_settled and not (kind is unread_values.REASONING and is_repeated_in(row, each)):
                yield each, kind, True
        elif each in options:
            is_picked = _has_one_letter_answer(row)
            is_error = is_picked or (_is_named_as_context(each) and not is_chosen)
            yield each, _PARTS["context"] if len(options) == 1 and not is_picked else _OPTIONS, is_error
        elif _is_answer_to_text(each):  # even where the text has it, as it has a summary made of its own sentences
            yield each, _ANSWER, not is_chosen
        elif kind := _kind_of_text(row, each, columns):
            # An answer may quote the article or the code, which the prompt then lacks all the same.
            is_context = kind is _PARTS["context"] and each.holder == "row"
            if not is_repeated_in(row[:-1] if is_context else row, each):
                yield each, kind, kind is _NO_PLACE or (bool(kind.what) and not is_chosen)


def is_repeated_in(row: Row, left: Leftover) -> bool:
    """Whether the row has this text anyway, as where `prompt` repeats the first user turn, or the other way round."""
    said = [row] if isinstance(row, str) else [turn["content"] for turn in row]
    found = [str(left.value)] if isinstance(left.value, int | float) else unread_values.texts(left.value)
    given = [text.strip() for text in found if text not in shapes.ROLES]
    if left.name == "text" and len(given) == 1:
        # Copies of Alpaca also have each row as one text, in a prompt format that is not the model's.
        paragraphs = (paragraph.strip() for text in said[-2:] for paragraph in text.split("\n\n"))
        if all(paragraph in given[0] for paragraph in paragraphs):
            return True
    missing = [text for text in given if not any(text in whole for whole in said)]
    return bool(given) and all(any(_plain(text) in _plain(whole) for whole in said) for text in missing)


def _plain(text: str) -> str:
    """Copies of a text often differ in their capitals and spaces."""
    return "".join(text.lower().split())


def _kind_of_text(row: Row, left: Leftover, columns: Columns) -> Kind | None:
    """Returns what a leftover may be to the model, going by its name and its form. Only errors have a `what`."""
    if left.within:
        return _TEXT_IN_TURN if unread_values.holds_text(left) else None
    if shapes.fold(left.name) in map(shapes.fold, columns.values()):
        return _NO_PLACE
    part = "history" if _is_conversation(left) else shapes.part_named(left.name)
    if part == "completion":
        return _ANSWER if isinstance(row, str) or (row and row[-1]["role"] == "user") else _OTHER_ANSWER
    if not part and not unread_values.holds_text(left):
        return None
    if not part and _PROMPT_TEXT.fullmatch(unread_values.snake_case(left.name)):
        part = "context"
    if not part and _ANSWER_TEXT.fullmatch(unread_values.snake_case(left.name)):
        return _OTHER_ANSWER
    return _PARTS.get(part or "", _OTHER_TEXT) if left.holder == "row" else _OTHER_TEXT


def _is_conversation(left: Leftover) -> bool:
    first = left.value[0] if isinstance(left.value, list) else None
    if not isinstance(first, dict):
        return False
    return any(shapes.fold(str(first.get(key))) in shapes.ROLES for key in shapes.ROLE_KEYS)


def _is_answer_to_text(left: Leftover) -> bool:
    """A number under such a name, as in `target: 1`, is the text's class."""
    is_named = left.holder == "text row" and _ANSWER_TO_TEXT.fullmatch(unread_values.snake_case(left.name))
    return bool(is_named) and any(unread_values.number(text) is None for text in unread_values.texts(left.value))


def _is_named_as_context(left: Leftover) -> bool:
    return shapes.part_named(left.name) == "context"


def _has_one_letter_answer(row: Row) -> bool:
    return not isinstance(row, str) and bool(row) and bool(_ONE_LETTER.fullmatch(row[-1]["content"]))


def _unread_options(row: Row, left: Sequence[Leftover]) -> list[Leftover]:
    """Returns the fields that hold a question's options, unless the row has them all.

    They are judged together, since a short option such as `2` is often in the question by chance.
    """
    named = [each for each in left if each.holder == "row" and _OPTION.fullmatch(unread_values.snake_case(each.name))]
    if len(named) == 1 and len(unread_values.texts(named[0].value)) < 2 and not _is_named_as_context(named[0]):
        return []
    return [] if all(is_repeated_in(row[:-1], each) for each in named) else named
