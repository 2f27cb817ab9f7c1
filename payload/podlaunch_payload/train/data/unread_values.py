"""Judges what reading a row has left over: whether the model would learn something else without it.

Every leftover is reported, whatever its name. The names here only decide which ones are errors, how the error
describes them, and which are metadata. `relevance` judges the rest, beside the row that they were left out of.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from podlaunch_payload.train.data import columns

Holder = Literal["row", "text row", "turn", "answer"]

_INDEX = re.compile(r"\[\d+\]")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
# Three words in a row, or six characters of a script that is written without spaces.
_PROSE = re.compile(r"[^\W\d_][,.]? +[^\W\d_]+[,.]? +[^\W\d_]|[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{6}")
# A call, an operator between spaces, or a second line.
_CODE = re.compile(r"\w\([^()\n]{0,200}\)|\w [=+*<>]=? \w|\S ?\r?\n\s{0,40}\S")
# The last word of a name for what describes a row or a turn, and is no part of it.
_METADATA = re.compile(
    r"(\w+_)?(id|uid|uuid|hash|url|uri|link|path|file|filename|title|name|author|agent|annotator|model|generator"
    r"|source|src|origin|dataset|subset|split|(sub)?categor(y|ie)|topic|subject|domain|task|type|tag|keyword|label"
    r"|licen[cs]e|copyright|citation|timestamp|time|date|datetime|created|updated|at|version|score|rating|level"
    r"|difficulty|lang|language|country|header|meta|metadata|info)s?"
)
_LONGEST_SOURCE = 200
_BETTER_ANSWER = r"(chosen|preferred)(_(response|messages|output|completion|answer))?"
_SWITCHES = {"true": 1.0, "on": 1.0, "false": 0.0, "off": 0.0}


class Leftover(NamedTuple):
    """A value that is not empty and was not read. `within` is where its turn or part lies, such as `messages[1]`.

    `is_content` marks a whole part or turn that is not text. Its `name` is then its type.
    """

    within: str
    name: str
    value: Any
    holder: Holder
    is_content: bool = False

    @property
    def place(self) -> str:
        if self.is_content:
            return self.within
        return f"{self.within}.{self.name}" if self.within else self.name

    @property
    def path(self) -> str:
        """Its name in reports and in `train.data.ignore`, which is the same in every turn."""
        return f"{_INDEX.sub('', self.within)}.{self.name}" if self.within else self.name


@dataclass(frozen=True)
class Kind:
    """A kind of data that cannot be trained on. `advice` is the next step, apart from ignoring the field.

    `parts` are the parts of a row as which such a field might be mapped. A mapping that works replaces the advice.
    """

    what: str
    advice: str
    parts: tuple[str, ...] = ()


def is_empty(value: Any) -> bool:
    """Whether a value holds nothing. Parquet gives every row and turn each key that any has, and fills in nulls."""
    if isinstance(value, str):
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
    """Every string in a value, at any depth, but for those under a key for metadata."""
    found, pending = [], [value]
    while pending:
        inner = pending.pop()
        if isinstance(inner, str):
            found.append(inner)
        elif isinstance(inner, dict):
            pending += (each for key, each in inner.items() if not _is_metadata(str(key)))
        elif isinstance(inner, list):
            pending += inner
    return found


def holds_text(left: Leftover) -> bool:
    """Whether a leftover holds prose or code, as opposed to metadata, a number or a few words."""
    if _is_metadata(left.name):
        # A row's `source` names where it came from, unless it is long enough to be the text to work on.
        is_source = not left.within and snake_case(left.name) in ("source", "src") and isinstance(left.value, str)
        return is_source and len(left.value) > _LONGEST_SOURCE and _is_text(left.value)
    return any(map(_is_text, texts(left.value)))


def names_better_answer(name: str) -> bool:
    return bool(re.fullmatch(_BETTER_ANSWER, snake_case(name)))


@functools.lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    return columns.fold(_WORD_START.sub("_", name)).replace("-", "_")


@functools.lru_cache(maxsize=1024)
def _is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(snake_case(name)))


def _is_text(text: str) -> bool:
    is_proper_name = len(text) < 50 and text.isascii() and text.istitle()
    return not is_proper_name and bool(_PROSE.search(text) or _CODE.search(text))


def number(value: Any) -> float | None:
    """The number that a value stands for, with true as 1 and false as 0. JSON and tables give numbers as text."""
    if isinstance(value, str) and value.strip().lower() in _SWITCHES:
        return _SWITCHES[value.strip().lower()]
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _always(_: Leftover) -> bool:
    return True


def _is_off(left: Leftover) -> bool:
    return number(left.value) == 0


def _is_unwanted(left: Leftover) -> bool:
    """Beside plain text, a label is the text's class."""
    return left.holder != "text row" and (_is_off(left) or _is_one_of("bad", "rejected", "undesirable")(left))


def _is_no_number(left: Leftover) -> bool:
    """A count or a flag, as in `images: 2`, only describes the row."""
    return left.is_content or number(left.value) is None


def _is_prose(left: Leftover) -> bool:
    return left.holder != "text row" and holds_text(left)


def _is_in_turn(left: Leftover) -> bool:
    return left.holder in ("turn", "answer")


def _is_turn_setting(left: Leftover) -> bool:
    """A key such as `training_id` only describes its turn, but `train_label` may switch it off."""
    return _is_in_turn(left) and (not _is_metadata(left.name) or left.name.lower().endswith("label"))


def _is_one_of(*values: str) -> Callable[[Leftover], bool]:
    return lambda left: isinstance(left.value, str) and left.value.lower() in values


TOOL_USE = Kind(
    "tool calls are not supported yet, nor are tools and their results",
    "Write them into the text of the turns, or remove the row",
)
REASONING = Kind("reasoning in a field of its own is not supported yet", "Write it into the answer's text")
PREFERENCE = Kind(
    "this is preference data, as for DPO, and only supervised fine-tuning is supported",
    "To learn the better answers alone, write each row as `messages` that end with that answer",
)
_TEMPLATE_SETTINGS = Kind("a row's own settings for the chat template are not supported yet", "Remove it")
_KTO = Kind(
    "this marks an unwanted answer, as in KTO data, and the answer would be learnt all the same",
    "Remove the rows with unwanted answers",
)
_MEDIA = Kind("only text is trained on, and this is an image, audio, video or a file", "Remove the row")
_TREE = Kind(
    "these rows are single messages, as in OASST's trees, and would be learnt as unrelated texts",
    "Join each conversation into one row of `messages`; in OASST, follow parent_id to message_id",
)
_TOKEN_IDS = Kind("this is tokenized data, and podlaunch tokenizes text itself", "Give the text instead")
_WEIGHT = Kind(
    "this loss weight or mask cannot be applied: an assistant turn is trained whole (1) or not at all (0), "
    "and other turns never are",
    "Put `weight: 0` or `weight: 1` on the assistant turns instead",
)
_NOT_TEXT = Kind("only text is trained on, and this is something else", "Remove it")
_ANSWER_TEXT = Kind("this text is not read, so the answer would lack it", "Move it into `content`")

# A kind, a pattern for the whole of a name in snake case, and what must be true of the leftover. The first match wins.
_SIGNS: tuple[tuple[Kind, str, Callable[[Leftover], bool]], ...] = (
    (TOOL_USE, r"(\w+_)?tools|functions|tool_config", _is_no_number),
    (TOOL_USE, r"(\w+_)?(tool|function)_(calls?|use|results?|responses?|call_output|declarations)", _is_no_number),
    (TOOL_USE, r"recipient", lambda left: _is_in_turn(left) and left.value != "all"),
    (REASONING, r"(redacted_)?(reasoning|thinking|think|thoughts?)(_content|_details|_blocks)?", _is_no_number),
    (REASONING, r"(\w+_)?(reasoning|thinking|thoughts?|cot|rationale)(_\w+)?", _is_prose),
    (REASONING, r"analysis|scratchpad", lambda left: left.holder == "answer"),
    (REASONING, r"channel", _is_one_of("analysis")),
    (_TEMPLATE_SETTINGS, r"chat_template_kwargs|enable_thinking", _always),
    (PREFERENCE, _BETTER_ANSWER, _is_no_number),
    (PREFERENCE, r"(rejected|non_preferred)(_(response|messages|output|completion|answer))?", _is_no_number),
    (_KTO, r"label|kto_tag|desirable", _is_unwanted),
    (_MEDIA, r"(input_)?(image|img|video|audio)s?(_(url|path|file|base64)s?)?", _is_no_number),
    (_MEDIA, r"(file|inline)_data|input_file|pixel_values", _always),
    (_TREE, r"role|from|speaker", lambda left: left.holder == "text row" and _is_one_of(*columns.ROLES)(left)),
    (_TREE, r"message_tree_id", lambda left: left.holder == "text row"),
    (_TOKEN_IDS, r"input_ids|(completion|assistant|loss)_masks?", lambda left: not _is_in_turn(left)),
    (_TOKEN_IDS, r"labels", lambda left: "-100" in str(left.value)),
    (_WEIGHT, r"(sample_|loss_)?weight|loss_scale", lambda left: number(left.value) not in (None, 1)),
    (_WEIGHT, r"train|trainable|loss", _is_off),
    (_WEIGHT, r"(\w+_)?(weights?|loss|train|training|trainable|learn|mask|masked)(_\w+)?", _is_turn_setting),
)


def kind_of(left: Leftover) -> Kind | None:
    """The kind of data that a leftover is, or None if it is not known to change what is learnt."""
    for kind, applies in _signs_of(left.name):
        if applies(left):
            return kind
    if isinstance(left.value, dict) and {"bytes", "path"} <= left.value.keys():  # how `datasets` stores media
        return _MEDIA
    if left.is_content:
        return _NOT_TEXT
    return _ANSWER_TEXT if left.holder == "answer" and holds_text(left) else None


def of_fields(fields: Mapping[str, Any], holder: Holder, within: str = "") -> list[Leftover]:
    return [Leftover(within, str(name), value, holder) for name, value in fields.items() if not is_empty(value)]


@functools.lru_cache(maxsize=1024)
def _signs_of(name: str) -> list[tuple[Kind, Callable[[Leftover], bool]]]:
    # A capital starts a word in toolUse, but not in CoT.
    spellings = (columns.fold(name).replace("-", "_"), snake_case(name))
    return [(kind, applies) for kind, pattern, applies in _SIGNS if any(re.fullmatch(pattern, s) for s in spellings)]
