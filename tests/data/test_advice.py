"""A field that the model needs is never passed over as metadata, and the advice about it works when followed."""

import re

import pytest
import yaml

from podlaunch.errors import InputError
from podlaunch_payload.train.data import examples, rows
from podlaunch_payload.train.data.columns import conflicting_parts

Q, A = "Capital of Peru?", "Lima."
SYSTEM = {"role": "system", "content": "Be brief."}
ASKED, SAID = {"role": "user", "content": Q}, {"role": "assistant", "content": A}
CHAT, PAIR = {"messages": [ASKED, SAID]}, {"prompt": Q, "completion": A}
WRONG = SAID | {"content": "Quito."}
AGAIN = ASKED | {"content": "And Chile?"}
PROSE = "Peru lies on the coast."
CODE = "def f(x):\n    return x +"
QA = {"question": Q, "answer": A}


def asked(text):
    return [ASKED | {"content": text}, SAID]


def warnings_of(path, **keys):
    return rows.check(rows.Source(str(path), **keys)).warnings()


def advised(message, key):
    return [yaml.safe_load(found) for found in re.findall(rf"train\.data\.{key}: (\{{.*?\}}|\[.*?\])", message)]


def refusal_of(read, path, **keys):
    with pytest.raises(InputError) as refusal:
        read(path, **keys)
    return str(refusal.value)


# A row that is refused, and what it is read as once the advised mapping is set.
MAPPABLE = [
    ({"prompt": Q, "chosen": [ASKED, SAID], "rejected": [ASKED, WRONG]}, [ASKED, SAID]),
    ({"prompt": [ASKED], "chosen": [SAID], "rejected": [WRONG]}, [ASKED, SAID]),
    ({"system": SYSTEM["content"], "prompt": Q, "chosen": A, "rejected": "No."}, [SYSTEM, ASKED, SAID]),
    ({"conversations": [ASKED], "chosen": SAID, "rejected": WRONG}, [ASKED, SAID]),
    ({"chosen": "Human: Hi\n\nAssistant: Hello", "rejected": "Human: Hi"}, "Human: Hi\n\nAssistant: Hello"),
    (QA | {"article": PROSE}, asked(f"{Q}\n\n{PROSE}")),
    (QA | {"DB schema": "CREATE TABLE city (name TEXT)"}, asked(f"{Q}\n\nCREATE TABLE city (name TEXT)")),
    (QA | {"contexts": [PROSE, "An atlas."]}, asked(f"{Q}\n\n{PROSE}\n\nAn atlas.")),
    (QA | {"choices": ["Lima", "Quito"]}, asked(f"{Q}\n\nLima\n\nQuito")),
    (
        {"instruction": Q, "code": CODE, "output": f"{CODE} 1"},
        [asked(f"{Q}\n\n{CODE}")[0], SAID | {"content": f"{CODE} 1"}],
    ),
    (QA | {"chat_history": [["And Chile?", "Quito."]]}, [AGAIN, WRONG, ASKED, SAID]),
    (QA | {"earlier": [AGAIN, WRONG]}, [AGAIN, WRONG, ASKED, SAID]),
    (QA | {"system_message": SYSTEM["content"]}, [SYSTEM, ASKED, SAID]),
    (CHAT | {"context": SYSTEM["content"]}, [SYSTEM, ASKED, SAID]),
    ({"messages": [ASKED], "response": A}, [ASKED, SAID]),
    ({"text": Q, "translation": A}, [ASKED, SAID]),
    ({"text": f"{PROSE} {A}", "summary": A}, asked(f"{PROSE} {A}")),
    (QA | {"text": PROSE}, asked(f"{Q}\n\n{PROSE}")),
]
# Rows that no mapping can read whole.
UNMAPPABLE = [
    {"question": "Is 2 even?", "A": "1", "B": "2", "C": "3", "D": "5", "answer": "B"},
    {"question": Q, "opa": "Lima", "opb": "Quito", "answer": "a"},
    {"question": Q, "choices": ["Quito", "Lima"], "answer": 1},
    CHAT | {"documents": [{"title": "Peru", "text": PROSE}]},
    CHAT | {"history": [[Q, "Quito."]]},
    {"messages": [SYSTEM, ASKED, SAID], "context": PROSE},
    QA | {"article": PROSE, "code": CODE},
    {"input": {"messages": [ASKED]}, "preferred_output": [SAID], "non_preferred_output": [WRONG]},
]


@pytest.mark.parametrize(("row", "expected"), MAPPABLE)
def test_the_advised_mapping_puts_the_field_into_the_row(save, read, row, expected):
    path = save("d.jsonl", [row])
    (columns,) = advised(refusal_of(read, path), "columns")
    assert read(path, columns=columns) == [expected]
    assert all(warning.startswith("not used") for warning in warnings_of(path, columns=columns))


@pytest.mark.parametrize("row", UNMAPPABLE)
def test_no_mapping_is_advised_where_none_would_work(save, read, row):
    said = refusal_of(read, save("d.jsonl", [row]))
    assert advised(said, "columns") == [] and "write" in said.lower()


@pytest.mark.parametrize("row", [*(case[0] for case in MAPPABLE), *UNMAPPABLE])
def test_every_advised_setting_is_accepted(save, read, row):
    path = save("d.jsonl", [row])
    said = refusal_of(read, path)
    for columns in advised(said, "columns"):
        assert not conflicting_parts(columns) and read(path, columns=columns)
    for ignore in advised(said, "ignore"):
        assert read(path, ignore=tuple(ignore))


@pytest.mark.parametrize(("row", "expected"), MAPPABLE[3:5])
def test_a_mapping_that_fails_is_not_advised_again(save, read, row, expected):
    path = save("d.jsonl", [row])
    (columns,) = advised(refusal_of(read, path, columns={"completion": "chosen"}), "columns")
    assert read(path, columns=columns) == [expected]


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        (f"{Q}\n", [ASKED, SAID], asked(f"{Q}\n")),
        (Q, [SYSTEM, ASKED, SAID], [SYSTEM, ASKED, SAID]),
        ([SYSTEM, ASKED], [ASKED, SAID], [SYSTEM, ASKED, SAID]),
        (Q, [ASKED, SAID, AGAIN, WRONG], [ASKED, SAID, AGAIN, WRONG]),
        (Q, [AGAIN, WRONG, ASKED, SAID], [AGAIN, WRONG, ASKED, SAID]),
        (
            [AGAIN, WRONG, ASKED],
            [AGAIN, WRONG, ASKED, SAID],
            [AGAIN, WRONG | {"weight": 0, "in_prompt": True}, ASKED, SAID],
        ),
        (Q, [WRONG, ASKED, SAID], [ASKED, WRONG, ASKED, SAID]),
    ],
)
def test_turns_that_a_completion_repeats_are_given_once(save, read, prompt, completion, expected):
    assert read(save("d.jsonl", [{"prompt": prompt, "completion": completion}])) == [expected]


@pytest.mark.parametrize(
    "extra", [{"zzz": PROSE}, {"zzz": "print(x)"}, {"zzz": [{"body": PROSE}]}, {"source": PROSE * 10}]
)
@pytest.mark.parametrize("row", [PAIR, CHAT, {"text": Q}])
def test_unread_text_under_any_name_gets_a_warning_of_its_own(save, row, extra):
    path, (name,) = save("d.jsonl", [row | extra]), extra
    (warning,) = warnings_of(path)
    assert f"'{name}' is not read" in warning and "train.data.ignore" in warning
    for columns in advised(warning, "columns"):
        assert warnings_of(path, columns=columns) == []
    assert warnings_of(path, ignore=(name,)) == []


@pytest.mark.parametrize("row", [case[0] for case in MAPPABLE[5:14]] + UNMAPPABLE[:-1])
def test_these_fields_are_only_warnings_where_the_job_is_not_strict(save, row):
    assert "is not read" in warnings_of(save("d.jsonl", [row]), strict=False)[0]


METADATA = dict.fromkeys(("id", "name", "model", "source", "created_at", "title", "category", "license"), PROSE)
METADATA |= {"url": "https://example.org/a?b=c", "meta": {"note": PROSE}, "publisher": "New York Times", "score": 1}


@pytest.mark.parametrize(
    "row",
    [
        PAIR | METADATA | {"code": "en", "schema": "v2", "a": 1},
        {"text": Q, "target": 1} | METADATA,
        CHAT | {"prompt": Q.lower()},
        {"messages": [ASKED, SAID | METADATA | {"training_id": "x", "reasoning_model": PROSE}]},
        {"messages": [ASKED | METADATA, SAID]},
        {"question": "A: Lima, or B: Quito?", "A": "Lima", "B": "Quito", "answer": "A"},
    ],
)
def test_metadata_and_copies_share_one_line(save, row):
    (warning,) = warnings_of(save("d.jsonl", [row]))
    assert warning.startswith("not used in training")


def test_an_opening_assistant_turn_is_named_unless_it_is_marked_as_context(save, make_tokenizer):
    openings = ([WRONG | {"weight": 0}], [SYSTEM, WRONG], [WRONG])
    path = save("d.jsonl", [{"messages": [*opening, ASKED, SAID]} for opening in openings])
    tokenizer, tally = make_tokenizer(), examples.Tally()
    found = examples.stream(rows.Source(str(path)), tokenizer, None, tally)
    trained = [tokenizer.decode([label for label in example.columns["labels"] if label >= 0]) for example in found]
    assert ["Quito." in text for text in trained] == [False, True, False]
    (warning,) = tally.warnings()
    assert warning.startswith("1 of 3 rows: an assistant turn opens") and warning.endswith("d.jsonl:3)")
