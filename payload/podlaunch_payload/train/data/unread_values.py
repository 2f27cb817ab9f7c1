"""Classifies the values that parsing a row did not read, by their names and contents alone.

Every unread value is reported, whatever its name. The names here only decide which values are errors, how the error
describes them, and which are metadata. `relevance` judges the other values by comparing them with their row.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from podlaunch_payload.train.data import columns

# What a value was found in. A "text row" is a plain-text row, and an "answer" is an assistant turn.
Container = Literal["row", "text row", "turn", "answer"]

_INDEX = re.compile(r"\[\d+\]")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
# Three words in a row, or six characters of a script that is written without spaces.
_PROSE = re.compile(r"[^\W\d_][,.]? +[^\W\d_]+[,.]? +[^\W\d_]|[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{6}")
# A function call, an operator between spaces, or a second line.
_CODE = re.compile(r"\w\([^()\n]{0,200}\)|\w [=+*<>]=? \w|\S ?\r?\n\s{0,40}\S")
# Names of metadata, which describes a row or a turn and is not part of its content. Only the last word counts.
_METADATA = re.compile(
    r"(\w+_)?(id|uid|uuid|hash|url|uri|link|path|file|filename|title|name|author|agent|annotator|model|generator"
    r"|source|src|origin|dataset|subset|split|(sub)?categor(y|ie)|topic|subject|domain|task|type|tag|keyword|label"
    r"|licen[cs]e|copyright|citation|timestamp|time|date|datetime|created|updated|at|version|score|rating|level"
    r"|difficulty|lang|language|country|header|meta|metadata|info)s?"
)
_MAX_SOURCE_NAME = 200
_BETTER_ANSWER = r"(chosen|preferred)(_(response|messages|output|completion|answer))?"
_BOOLEAN_WORDS = {"true": 1.0, "on": 1.0, "false": 0.0, "off": 0.0}


class UnreadValue(NamedTuple):
    """A value that is not empty and was not read.

    `parent` is the turn or part that holds it, such as `messages[1]`, and is empty for a field of the row. `is_content`
    marks a whole part or turn that is not text, whose `name` is then its type.
    """

    parent: str
    name: str
    value: Any
    container: Container
    is_content: bool = False

    @property
    def place(self) -> str:
        """Where it is in this row, such as `messages[1].name`."""
        if self.is_content:
            return self.parent
        return f"{self.parent}.{self.name}" if self.parent else self.name

    @property
    def path(self) -> str:
        """Its name in reports and in `train.data.ignore`. This is `place` without indices, such as `messages.name`."""
        return f"{_INDEX.sub('', self.parent)}.{self.name}" if self.parent else self.name


@dataclass(frozen=True)
class Kind:
    """A kind of unread value, with the texts for its error or warning.

    `problem` is empty for a kind that is never an error. `advice` is the next step, other than ignoring the field.
    `parts` are the parts of a row that such a field might be mapped to. If a mapping works, it replaces the advice.
    """

    problem: str
    advice: str
    parts: tuple[str, ...] = ()


def is_empty(value: Any) -> bool:
    """Return whether a value holds nothing. Parquet gives every row and turn the same keys, and fills in nulls."""
    if isinstance(value, str):
        # The length is tested first, to avoid copying a long text.
        return len(value) < 50 and value.strip() in ("", "[]", "{}", "null")
    if isinstance(value, dict | list):
        pending = [value]
        while pending:  # no recursion, since a value may be nested deeply
            inner = pending.pop()
            if isinstance(inner, dict | list):
                pending += inner.values() if isinstance(inner, dict) else inner
            elif not is_empty(inner):
                return False
        return True
    return value is None or (isinstance(value, float) and math.isnan(value))


def texts(value: Any) -> list[str]:
    """Return every string in a value, at any depth, except those under metadata keys."""
    strings, pending = [], [value]
    while pending:
        inner = pending.pop()
        if isinstance(inner, str):
            strings.append(inner)
        elif isinstance(inner, dict):
            pending += (item for key, item in inner.items() if not _is_metadata(str(key)))
        elif isinstance(inner, list):
            pending += inner
    return strings


def own_texts(unread: UnreadValue) -> list[str]:
    """Return the texts of a value that a row could repeat. The roles in a list of turns are not among them."""
    strings = [str(unread.value)] if isinstance(unread.value, int | float) else texts(unread.value)
    return [text.strip() for text in strings if text not in columns.ROLES]


def is_in(row_texts: Sequence[str], unread: UnreadValue) -> bool:
    """Return whether a value has some text, and all of it is also in `row_texts`."""
    value_texts = own_texts(unread)
    missing = [text for text in value_texts if not any(text in row_text for row_text in row_texts)]
    return bool(value_texts) and all(
        any(wanted in _normalized(row_text) for row_text in row_texts) for wanted in map(_normalized, missing)
    )


def _normalized(text: str) -> str:
    """Return a text without capitals and white space, in which copies of it often differ."""
    return "".join(text.lower().split())


def holds_text(unread: UnreadValue) -> bool:
    """Return whether a value holds prose or code, as opposed to metadata, a number or a few words."""
    if _is_metadata(unread.name):
        # A row's `source` says where the row came from, unless it is long enough to be the text to translate or edit.
        is_source = not unread.parent and snake_case(unread.name) in ("source", "src") and isinstance(unread.value, str)
        return is_source and len(unread.value) > _MAX_SOURCE_NAME and _is_prose_or_code(unread.value)
    return any(map(_is_prose_or_code, texts(unread.value)))


def names_better_answer(name: str) -> bool:
    """Return whether a field with this name holds the better answer of a preference pair."""
    return bool(re.fullmatch(_BETTER_ANSWER, snake_case(name)))


@functools.lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    return columns.fold(_WORD_START.sub("_", name)).replace("-", "_")


@functools.lru_cache(maxsize=1024)
def _is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(snake_case(name)))


def _is_prose_or_code(text: str) -> bool:
    is_proper_name = len(text) < 50 and text.isascii() and text.istitle()
    return not is_proper_name and bool(_PROSE.search(text) or _CODE.search(text))


def number(value: Any) -> float | None:
    """Return the number that a value stands for, or None. True is 1 and false is 0, and text is parsed."""
    if isinstance(value, str) and value.strip().lower() in _BOOLEAN_WORDS:
        return _BOOLEAN_WORDS[value.strip().lower()]
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _always(_: UnreadValue) -> bool:
    return True


def _is_off(unread: UnreadValue) -> bool:
    return number(unread.value) == 0


def _is_unwanted(unread: UnreadValue) -> bool:
    """Return whether a label marks an unwanted answer. In a plain-text row, a label is only the text's class."""
    return unread.container != "text row" and (_is_off(unread) or _is_one_of("bad", "rejected", "undesirable")(unread))


def _is_not_number(unread: UnreadValue) -> bool:
    """Return False for a count or a flag, such as `images: 2`, which only describes the row."""
    return unread.is_content or number(unread.value) is None


def _is_prose(unread: UnreadValue) -> bool:
    return unread.container != "text row" and holds_text(unread)


def _is_in_turn(unread: UnreadValue) -> bool:
    return unread.container in ("turn", "answer")


def _is_turn_setting(unread: UnreadValue) -> bool:
    """Return whether a key may control its turn's loss: `train_label` may, but `training_id` is only metadata."""
    return _is_in_turn(unread) and (not _is_metadata(unread.name) or unread.name.lower().endswith("label"))


def _is_one_of(*values: str) -> Callable[[UnreadValue], bool]:
    return lambda unread: isinstance(unread.value, str) and unread.value.lower() in values


TOOL_USE = Kind(
    "tools, calls and results are not read in this form or place",
    "Give a conversation its `tools`, an assistant turn its `tool_calls`, and each result a turn with the role `tool`",
    ("tools",),
)
REASONING = Kind(
    "reasoning is not read in this form or place",
    "Give it as text under `reasoning_content`, in the assistant turn that it belongs to",
    ("reasoning",),
)
PREFERENCE = Kind(
    "this is preference data, as for DPO, which supervised fine-tuning cannot use",
    "To learn the better answers alone, write each row as `messages` that end with that answer",
)
_TEMPLATE_SETTINGS = Kind(
    "settings for the chat template are not read in this form or place",
    "Give them as an object under `chat_template_kwargs`, beside the row's conversation",
)
_KTO = Kind(
    "this marks an unwanted answer, as in KTO data, and the answer would be trained on anyway",
    "Remove the rows with unwanted answers",
)
_MEDIA = Kind("only text is trained on, and this is an image, audio, video or a file", "Remove the row")
_TREE = Kind(
    "these rows are single messages, as in OASST's trees, and would be trained on as unrelated texts",
    "Join each conversation into one row of `messages`; in OASST, follow parent_id to message_id",
)
_TOKEN_IDS = Kind(
    "this is tokenized data, which is not read here",
    "To learn a row's ids and not its text, use `objective: sft` and train.data.columns: {input_ids: input_ids}",
)
_WEIGHT = Kind(
    "this loss weight or mask cannot be applied: an assistant turn is trained whole (1) or not at all (0), "
    "and other turns never are",
    "Put `weight: 0` or `weight: 1` on the assistant turns instead",
)
_NOT_TEXT = Kind("only text is trained on, and this is something else", "Remove it")
_ANSWER_TEXT = Kind("this text is not read, so the answer would lack it", "Move it into `content`")

# Each rule is a kind, a pattern for the value's whole name in snake case, and a condition on the value. The first rule
# that matches decides.
_RULES: tuple[tuple[Kind, str, Callable[[UnreadValue], bool]], ...] = (
    (TOOL_USE, r"(\w+_)?tools|functions|tool_config", _is_not_number),
    (TOOL_USE, r"(\w+_)?(tool|function)_(calls?|use|results?|responses?|call_output|declarations)", _is_not_number),
    (TOOL_USE, r"recipient", lambda unread: _is_in_turn(unread) and unread.value != "all"),
    (REASONING, r"(redacted_)?(reasoning|thinking|think|thoughts?)(_content|_details|_blocks)?", _is_not_number),
    (REASONING, r"(\w+_)?(reasoning|thinking|thoughts?|cot|rationale)(_\w+)?", _is_prose),
    (REASONING, r"analysis|scratchpad", lambda unread: unread.container == "answer"),
    (REASONING, r"channel", _is_one_of("analysis")),
    (_TEMPLATE_SETTINGS, r"chat_template_kwargs|enable_thinking", _always),
    (PREFERENCE, _BETTER_ANSWER, _is_not_number),
    (PREFERENCE, r"(rejected|non_preferred)(_(response|messages|output|completion|answer))?", _is_not_number),
    (_KTO, r"label|kto_tag|desirable", _is_unwanted),
    (_MEDIA, r"(input_)?(image|img|video|audio)s?(_(url|path|file|base64)s?)?", _is_not_number),
    (_MEDIA, r"(file|inline)_data|input_file|pixel_values", _always),
    (_TREE, r"role|from|speaker", lambda unread: unread.container == "text row" and _is_one_of(*columns.ROLES)(unread)),
    (_TREE, r"message_tree_id", lambda unread: unread.container == "text row"),
    (_TOKEN_IDS, r"input_ids|(completion|assistant|loss)_masks?", lambda unread: not _is_in_turn(unread)),
    (_TOKEN_IDS, r"labels", lambda unread: "-100" in str(unread.value)),
    (_WEIGHT, r"(sample_|loss_)?weight|loss_scale", lambda unread: number(unread.value) not in (None, 1)),
    (_WEIGHT, r"train|trainable|loss", _is_off),
    (_WEIGHT, r"(\w+_)?(weights?|loss|train|training|trainable|learn|mask|masked)(_\w+)?", _is_turn_setting),
)


def kind_of(unread: UnreadValue) -> Kind | None:
    """Return a value's kind, or None if dropping the value is not known to change what the model learns."""
    for kind, applies in _rules_for(unread.name):
        if applies(unread):
            return kind
    if isinstance(unread.value, dict) and {"bytes", "path"} <= unread.value.keys():  # how `datasets` stores media
        return _MEDIA
    if unread.is_content:
        return _NOT_TEXT
    return _ANSWER_TEXT if unread.container == "answer" and holds_text(unread) else None


def is_agent_data(unread: UnreadValue) -> bool:
    """Return whether a value is a tool, a call, a result, reasoning or a setting for the chat template."""
    return kind_of(unread) in (TOOL_USE, REASONING, _TEMPLATE_SETTINGS)


def of_fields(fields: Mapping[str, Any], container: Container, parent: str = "") -> list[UnreadValue]:
    """Return the fields that are not empty, as unread values."""
    return [UnreadValue(parent, str(name), value, container) for name, value in fields.items() if not is_empty(value)]


@functools.lru_cache(maxsize=1024)
def _rules_for(name: str) -> list[tuple[Kind, Callable[[UnreadValue], bool]]]:
    # A capital starts a word in toolUse, but not in CoT.
    spellings = (columns.fold(name).replace("-", "_"), snake_case(name))
    return [(kind, applies) for kind, pattern, applies in _RULES if any(map(re.compile(pattern).fullmatch, spellings))]
