"""Rows that the user has tokenized."""

import re

import pyarrow
import pyarrow.parquet
import pytest

from podlaunch.errors import InputError
from podlaunch_payload.train.data import examples, rows
from podlaunch_payload.train.data.turns import TokenIds

IDS, LABELS = [5, 6, 7], [-100, 6, 7]


@pytest.fixture
def encode(save, make_tokenizer):
    def encode(row, args=None, **keys):
        tally, source = examples.Tally(), rows.Source(str(save("d.jsonl", [row])), **keys)
        (example,) = examples.stream(source, make_tokenizer(), None, tally, args=args)
        return dict(example.columns), " ".join(tally.warnings() + tally.unused.warnings())

    return encode


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        ({"input_ids": IDS, "labels": LABELS}, LABELS),
        ({"input_ids": IDS}, IDS),
        ({"input_ids": IDS, "labels": None, "messages": None, "position_ids": [0, 1, 2]}, IDS),
        ({"input_ids": IDS, "completion_mask": [0, 1, 1]}, LABELS),
        ({"input_ids": IDS, "labels": LABELS, "assistant_masks": [True, False, True]}, [-100, -100, 7]),
        ({"input_ids": [*IDS, 0], "labels": [*LABELS, 0], "attention_mask": [1, 1, 1, 0]}, LABELS),
        ({"input_ids": [0, 0, *IDS], "attention_mask": [0, 0, 1, 1, 1]}, IDS),
    ],
)
def test_ids_are_trained_as_given_without_their_padding(encode, row, labels):
    assert encode(row) == ({"input_ids": IDS, "labels": labels}, "")


def test_ids_are_read_from_tables_and_parquet(save, read, here):
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [IDS], "labels": [LABELS]}), here / "d.parquet")
    table = save("d.csv", f'input_ids,labels\n"{IDS}","{LABELS}"\n')
    assert read(table) == read(here / "d.parquet") == [TokenIds(IDS, LABELS)]


def test_a_row_with_both_text_and_ids_needs_a_mapping(encode):
    row = {"text": "Some words of text.", "input_ids": IDS, "targets": LABELS}
    with pytest.raises(InputError, match=re.escape("train.data.columns: {input_ids: input_ids}")):
        encode(row)
    columns, warnings = encode(row, columns={"input_ids": "input_ids", "labels": "targets"})
    assert columns == {"input_ids": IDS, "labels": LABELS} and "'text'" in warnings


def test_shifted_labels_and_settings_without_effect_are_reported(encode):
    assert "already shifted" in encode({"input_ids": IDS, "labels": [6, 7, -100]})[1]
    assert "have no effect on a row of token ids" in encode({"input_ids": IDS}, {"assistant_only_loss": True})[1]


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({"input_ids": [5, 262, 7]}, "input_ids: 262 is not a token of this model, whose ids are 0 to 261"),
        ({"input_ids": [-100, 6, 7]}, "input_ids: -100 is not a token"),
        ({"input_ids": [5, 6.5, 7]}, "input_ids: expected a list of whole numbers"),
        ({"input_ids": [IDS]}, "input_ids: expected a list of whole numbers"),
        ({"input_ids": None}, "input_ids: expected a list of whole numbers"),
        ({"labels": [-1, 6, 7]}, "labels: -1 is not a token"),
        ({"labels": 1}, "labels: expected a list of whole numbers"),
        ({"labels": [6, 7]}, "labels: has 2 values, but input_ids has 3"),
        ({"attention_mask": [1, 0, 1]}, "attention_mask: has a 0 between tokens"),
        ({"attention_mask": [1, 1, 2]}, "attention_mask: a mask holds only 0 and 1"),
        ({"position_ids": [0, 1, 0]}, "position_ids: this row seems to be several sequences"),
        ({"seq_lengths": [2, 1]}, "seq_lengths: this row seems to be several sequences"),
        ({"pixel_values": [0.5]}, "pixel_values: only text is trained on"),
    ],
)
def test_bad_ids_are_named(encode, others, expected):
    with pytest.raises(InputError, match=re.escape(f"d.jsonl:1: {expected}")):
        encode({"input_ids": IDS} | others)
