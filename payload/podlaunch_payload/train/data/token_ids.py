"""Reads and checks rows that the user has tokenized: `input_ids`, and perhaps `labels` and masks."""

from collections.abc import Mapping
from typing import Any

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.data import values
from podlaunch_payload.train.data.columns import Columns, UnknownFormatError, fold, recognise
from podlaunch_payload.train.data.formats.base import Number
from podlaunch_payload.train.data.tokens import IGNORED, Encoded, Loss
from podlaunch_payload.train.data.turns import TokenIds
from podlaunch_payload.train.data.unread_values import is_empty

# trl's masks, which are 0 where a token is not trained.
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_FIELDS = ("input_ids", "labels", "attention_mask", *_LOSS_MASKS, "position_ids", "seq_lengths")
_OTHER_LABELS = (
    "a label differs from the token at its position. The trainer shifts labels by one itself, so if yours are already "
    "shifted, undo that"
)
_LOSS_SETTINGS = "train.args.assistant_only_loss and completion_only_loss have no effect on a row of token ids"


def layout_of(fields: Mapping[str, Any], columns: Columns) -> Columns | None:
    """Return the layout of a row of token ids, or None for another row. A row that also has text needs a mapping."""
    if not columns.keys() <= {"input_ids", "labels"} or not (columns or "input_ids" in map(fold, fields)):
        return None
    filled = {name: value for name, value in fields.items() if value is not None}
    if not columns and _has_text(filled):
        return None
    by_folded = {fold(name): name for name in fields}
    layout = {part: by_folded[part] for part in _FIELDS if by_folded.get(part) in filled}
    for part, name in ({"input_ids": "input_ids"} | dict(columns)).items():
        if fold(name) not in by_folded:
            raise InputError(f"no field '{name}' for columns.{part}. {nearest(name, fields)}")
        layout[part] = by_folded[fold(name)]
    return layout


def parse(fields: Mapping[str, Any], layout: Columns) -> TokenIds:
    """Return a row's ids and labels, with its masks applied and its padding removed."""
    lists = {part: _integers(fields[name], name) for part, name in layout.items()}
    ids = lists["input_ids"]
    if len(lists.pop("seq_lengths", [])) > 1:
        raise _packed_error(layout["seq_lengths"])
    for part, numbers in lists.items():
        if len(numbers) != len(ids):
            raise InputError(
                f"{layout[part]}: has {len(numbers)} values, but {layout['input_ids']} has {len(ids)}. "
                "Give one for each token."
            )
        if part in ("attention_mask", *_LOSS_MASKS) and not set(numbers) <= {0, 1}:
            raise InputError(f"{layout[part]}: a mask holds only 0 and 1. Fix it, or give each sequence its own row.")
    labels = lists.get("labels", ids)
    for mask in (lists[part] for part in _LOSS_MASKS if part in lists):
        labels = [label if is_trained else IGNORED for label, is_trained in zip(labels, mask, strict=True)]
    kept = _unpadded(lists["attention_mask"], layout["attention_mask"]) if "attention_mask" in lists else slice(None)
    if "position_ids" in lists and lists["position_ids"][kept] != list(range(len(ids[kept]))):
        raise _packed_error(layout["position_ids"])
    return TokenIds(ids[kept], labels[kept])


def encode(row: TokenIds, layout: Columns, vocabulary_size: int, loss: Loss) -> Encoded:
    """Return a row as it is. Raise InputError for an id that the tokenizer does not have."""
    trained = [label for label in row.labels if label != IGNORED]
    for part, numbers in (("input_ids", row.input_ids), ("labels", trained)):
        if numbers and not 0 <= min(numbers) <= max(numbers) < vocabulary_size:
            wrong = min(numbers) if min(numbers) < 0 else max(numbers)
            advice = f", and give {IGNORED} for a token that is not trained" if part == "labels" else ""
            raise InputError(
                f"{layout[part]}: {wrong} is not a token of this model, whose ids are 0 to {vocabulary_size - 1}. "
                f"Tokenize the text with the tokenizer of train.model{advice}."
            )
    conditions = {
        _OTHER_LABELS: any(label not in (IGNORED, id_) for id_, label in zip(row.input_ids, row.labels, strict=True)),
        _LOSS_SETTINGS: (loss.assistant_only, loss.completion_only) != (None, None),
    }
    return Encoded(row.input_ids, row.labels, [warning for warning, applies in conditions.items() if applies])


def _has_text(fields: Mapping[str, Any]) -> bool:
    try:
        recognise(fields, {}, {})
    except UnknownFormatError:
        return False
    return True


def _integers(value: Any, name: str) -> list[int]:
    given = None if is_empty(value) and not isinstance(value, list) else values.decoded(value, name)
    if isinstance(given, list) and set(map(type, given)) <= {int, bool, Number}:
        try:
            return list(map(int, given))
        except ValueError:  # a JSON number with a fraction
            pass
    raise InputError(f"{name}: expected a list of whole numbers, found {value!r:.60}. Give one for each token.")


def _unpadded(mask: list[int], name: str) -> slice:
    """Return the part of a row that is not padding. The trainer pads each batch itself."""
    count = sum(mask)
    start = mask.index(1) if count else 0
    if not all(mask[start : start + count]):
        raise InputError(
            f"{name}: has a 0 between tokens, but it can mark only padding at the ends. Remove those tokens."
        )
    return slice(start, start + count)


def _packed_error(name: str) -> InputError:
    return InputError(
        f"{name}: this row seems to be several sequences, which would be trained as one. "
        "Give each its own row, and set train.args.packing."
    )
