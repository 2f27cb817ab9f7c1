"""Rows are recognised by their fields, or mapped."""

import json
import re

import pytest

from podlaunch.errors import InputError

SYSTEM, ASKED, SAID = (
    {"role": role, "content": content} for role, content in (("system", "s"), ("user", "q"), ("assistant", "a"))
)
WITH_CONTEXT = [{"role": "user", "content": "q\n\nc"}, SAID]


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"messages": [ASKED, SAID], "prompt": "unread"}, {}, [ASKED, SAID]),
        ({"messages": json.dumps([ASKED, SAID])}, {}, [ASKED, SAID]),
        ({"messages": str([ASKED, SAID])}, {}, [ASKED, SAID]),
        ({"messages": [ASKED | {"content": [{"type": "text", "text": "q"}]}, SAID]}, {}, [ASKED, SAID]),
        (
            {"system": "s", "conversations": [{"from": "Human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            {},
            [SYSTEM, ASKED, SAID],
        ),
        ({"Prompt ": "q", "completion": "a", "id": "unread", "messages": None}, {}, [ASKED, SAID]),
        ({"prompt": [ASKED], "completion": [SAID]}, {}, [ASKED, SAID]),
        ({"index": "0", "category": "x", "instruction": "q", "input": "c", "output": "a"}, {}, WITH_CONTEXT),
        ({"instruction": "q", "context": "c", "response": "a", "category": "x"}, {}, WITH_CONTEXT),
        ({"instruction": "q", "context": "", "response": "a"}, {}, [ASKED, SAID]),
        ({"instruction": "q", "input": float("nan"), "output": "a", "history": [["q", "a"]]}, {}, [ASKED, SAID] * 2),
        ({"input": "q", "output": "a"}, {}, [ASKED, SAID]),
        ({"질문": "q", "답변": "a"}, {}, [ASKED, SAID]),
        ({"text": "t", "instruction": "q", "output": "a"}, {}, [ASKED, SAID]),
        ({"text": "t", "instruction": "q", "output": "a"}, {"text": "text"}, "t"),
        ({"Ask": "q", "say": "a", "text": "unread"}, {"prompt": "ask", "completion": "say"}, [ASKED, SAID]),
        ({"ask": "q", "doc": "c", "answer": "a"}, {"prompt": "ask", "context": "doc"}, WITH_CONTEXT),
        ({"messages": [ASKED, SAID], "persona": "s"}, {"system": "persona"}, [SYSTEM, ASKED, SAID]),
        ({"body": "t", "prompt": "q", "completion": "a"}, {"text": "body"}, "t"),
        ({"data": [ASKED, SAID]}, {"messages": "data"}, [ASKED, SAID]),
    ],
)
def test_shapes(save, read, row, columns, expected):
    assert read(save("d.jsonl", [row]), columns=columns) == [expected]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"title": "a"}, "a row needs `messages`"),
        ({"prompt": "a"}, "a row needs its completion in a field named completion or output"),
        ({"instruction": "q", "input": ""}, "output: expected text, found nothing"),
        ({"input": "c", "output": "a"}, "has 'input' but no instruction"),
        ({"question": "q", "output": "a", "answer": "b"}, "both 'output' and 'answer' could be the completion"),
        ({"question": "q", "answer": {"a": "b"}}, "answer: expected text, found {"),
        ({"conversations": [{"from": "asistant", "value": ""}]}, "conversations[0].from: 'asistant' is not a role"),
        ({"conversations": [{"from": "human"}]}, "conversations[0].value: expected text"),
        ({"messages": [ASKED, {"role": "tool", "content": None}]}, "messages[1]: this tool result has no content"),
        ({"messages": [ASKED | {"content": [{"type": "image"}]}]}, "messages[0].content[0]: only text"),
        ({"messages": [ASKED]}, "messages: no assistant turn follows a prompt"),
        ({"messages": "hello"}, "messages: expected a list of turns"),
        ({"text": "cut \ud83d"}, "text: holds half of an emoji"),
        ("just text", "a row must be a JSON object"),
    ],
)
def test_bad_rows_are_named_by_line_and_field(save, read, row, expected):
    good = json.dumps({"instruction": "q", "input": "c", "output": "a"})
    with pytest.raises(InputError, match=re.escape(f"d.jsonl:3: {expected}")):
        read(save("d.jsonl", f"{good}\n\n{json.dumps(row)}\n"))


def test_a_misspelt_column_is_an_error_and_rows_past_the_limit_are_not_read(save, read):
    path = save("d.jsonl", [{"ask": "q", "answer": "a"}, {"ask": "q", "doc": "c", "answer": "a"}, {}])
    assert read(path, columns={"prompt": "ask", "context": "doc"}, limit=2) == [[ASKED, SAID], WITH_CONTEXT]
    for columns, meant in (({"prompt": "asks"}, "ask"), ({"prompt": "ask", "context": "docs"}, "doc")):
        with pytest.raises(InputError, match=f"Did you mean '{meant}'"):
            read(path, columns=columns, limit=2)
