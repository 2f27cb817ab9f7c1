"""For any row, every piece of its text is in the token ids, was cut by `max_length`, or is reported."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podlaunch.errors import InputError
from podlaunch_payload.train.data import examples, rows

TURN = "<|start|>{{ m.role }}\n{{ m.content }}<|end|>"
OPENING = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATES = {
    "none": None,
    "usual": "{% for m in messages %}" + TURN + "{% endfor %}" + OPENING,
    "drops system turns": "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}" + OPENING,
    "no stop token": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}",
}
# The warning for the text that a template cannot hold.
LOSSES = {"drops system turns": "system turn", "no stop token": "turns after the last"}
# Each becomes a text that is found nowhere else in the row.
WORD, SENTENCE = "word", "sentence"
KNOWN = "id name label system context input history text prompt output Content value thinking tools images weight"
KEYS = st.sampled_from(KNOWN.split()) | st.text("abcXY_", min_size=1, max_size=4)
TEXT = st.sampled_from([WORD, SENTENCE])
VALUES = st.recursive(
    TEXT | TEXT | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)
EXTRAS = st.just({}) | st.just({}) | st.dictionaries(KEYS, VALUES, max_size=2)


def with_extras(*shapes):
    return st.builds(lambda extra, own: extra | own, EXTRAS, st.one_of(*map(st.fixed_dictionaries, shapes)))


PARTS = st.lists(with_extras({"text": TEXT}, {"type": st.just("text"), "value": TEXT}), min_size=1, max_size=2)


def turn(role):
    role = st.just(role)
    return with_extras(
        {"role": role, "content": TEXT | PARTS},
        {"from": role, "value": TEXT, "weight": st.sampled_from([0, None])},
        {"role": role, "parts": PARTS},
    )


def turns(*orders):
    return st.one_of(*(st.tuples(*map(turn, order.split())).map(list) for order in orders))


CHATS = turns("user assistant", "system user assistant", "user assistant user assistant", "user assistant user")
ROWS = with_extras(
    {"messages": CHATS},
    {"conversations": CHATS, "system": TEXT},
    {"contents": CHATS, "systemInstruction": with_extras({"parts": PARTS})},
    {"prompt": TEXT | turns("user", "user assistant user"), "completion": TEXT | turns("assistant")},
    {"instruction": TEXT, "input": TEXT, "output": TEXT, "history": st.just([[WORD, WORD]])},
    {"text": TEXT},
)


def filled(value, pieces, numbers, keys=()):
    """Returns the value with its texts made unique, and enters each in `pieces` with the keys that lead to it."""
    if isinstance(value, dict):
        return {key: filled(inner, pieces, numbers, (*keys, key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [filled(inner, pieces, numbers, keys) for inner in value]
    if value in (WORD, SENTENCE):
        value = f"[{next(numbers)}]" + " is a sentence" * (value == SENTENCE)
        pieces[value] = keys
    return value


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_piece_of_text_is_in_the_ids_or_cut_or_reported(tmp_path, make_tokenizer, template):
    tokenizer, path = make_tokenizer(TEMPLATES[template]), tmp_path / "d.jsonl"

    @settings(max_examples=100)
    @given(ROWS, st.sampled_from([None, None, 60]))
    def check(shape, max_length):
        pieces, tally = {}, examples.Tally()
        path.write_text(json.dumps(filled(shape, pieces, itertools.count())) + '\n{"text": "usable"}')
        try:
            example, _ = examples.stream(rows.Source(str(path)), tokenizer, max_length, tally)
        except InputError as error:
            assert str(error).startswith(f"{path}:1: ")
            return
        said = " ".join(tally.unused.warnings() + tally.warnings())
        if not example.is_usable:
            assert "are left out" in said
            return
        (sequence,) = example.sequences
        kept, whole = tokenizer.decode(sequence.input_ids[: sequence.kept]), tokenizer.decode(sequence.input_ids)
        for piece, keys in pieces.items():
            is_cut = piece in whole and f"are cut at {max_length} tokens" in said
            is_named = any(f"'{'.'.join(keys[:depth])}'" in said for depth in range(1, len(keys) + 1))
            is_dropped = template in LOSSES and LOSSES[template] in said
            assert piece in kept or is_cut or is_named or is_dropped, (piece, keys, said)

    check()
