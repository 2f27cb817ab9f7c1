"""Rows with tools, calls, results, reasoning and template settings: how they are read, and which tokens are trained."""

import dataclasses
import datetime
import itertools
import json
import re
import types

import pyarrow
import pyarrow.parquet
import pytest

from podlaunch import api
from podlaunch.errors import InputError
from podlaunch.runs.definition import Definition
from podlaunch.runs.submit import data_checks
from podlaunch.sizing.modelfiles import ModelFiles
from podlaunch.sizing.tokenizing import TokenCounter
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.train.data import precheck, rows, tokens
from podlaunch_payload.train.data.tokens import IGNORED, Encoder, Loss, RowWarning

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 7}}}
FUNCTION = {"name": "weather", "description": "Forecasts.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
ARGUMENTS = {"city": "Oslo", "days": 2}
CALL = {"name": "weather", "arguments": ARGUMENTS}
AS_TEXT = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
ASKED, SAID = {"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "No."}
CALLED, RESULT = {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": '{"mm": 0}'}
LOOP = [ASKED | {"tools": [TOOL]}, CALLED, RESULT, SAID]
WHY = "The user wants a forecast."

TOOLS = "{% if tools %}<|start|>tools:{{ tools | tojson }}<|end|>{% endif %}"
THINKS = "{% if m.thinking %}({{ m.thinking }}){% endif %}"
CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
TURNS = "{% for m in messages %}<|start|>{{ m.role }}:" + THINKS + "{{ m.content }}" + CALLS + "<|end|>{% endfor %}"
AGENT = "{{ mood }}" + TOOLS + TURNS + "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
LAST_THINKS = AGENT.replace("if m.thinking", "if m.thinking and loop.last")
WRITTEN = '[weather {"city": "Oslo", "days": 2}]'


def sharegpt(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


def in_parts(roles, key, *parts):
    return [{"role": role, key: [part]} for role, part in zip(itertools.cycle(roles), parts)]


def without_ids(turns):
    def plain(turn):
        calls = [{key: call[key] for key in CALL} for call in turn.get("tool_calls", [])]
        kept = {key: value for key, value in turn.items() if key not in ("name", "tool_call_id")}
        return kept | ({"tool_calls": calls} if calls else {})

    return [plain(turn) for turn in turns]


def trained(tokenizer, encoded):
    groups = itertools.groupby(encoded.labels, lambda label: label != IGNORED)
    return [tokenizer.decode(list(labels)) for is_trained, labels in groups if is_trained]


@pytest.fixture
def job(save, here, make_tokenizer):
    def write(rows, template=AGENT, **data):
        make_tokenizer(template).save_pretrained(here / "model")
        save("model/config.json", "{}")
        save("d.jsonl", rows)
        return save("launch.yaml", json.dumps({"train": {"model": "model", "data": {"path": "d.jsonl"} | data}}))

    return write


FORMS = {
    "OpenAI": {
        "tools": [TOOL],
        "messages": [
            ASKED,
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "1", "type": "function", "function": AS_TEXT}],
            },
            RESULT | {"tool_call_id": "1"},
            SAID,
        ],
    },
    "transformers": {
        "tools": [TOOL],
        "messages": [
            ASKED,
            {"role": "assistant", "tool_calls": [{"function": CALL}]},
            {"role": "tool", "name": "weather", "content": {"mm": 0}},
            SAID,
        ],
    },
    "older OpenAI": {
        "functions": [FUNCTION],
        "messages": [ASKED, {"role": "assistant", "function_call": AS_TEXT}, RESULT | {"role": "function"}, SAID],
    },
    "ShareGPT": {
        "tools": json.dumps([FUNCTION]),
        "conversations": sharegpt(
            ("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", '{"mm": 0}'), ("gpt", "No.")
        ),
    },
    "ms-swift": {
        "tools": [json.dumps(TOOL)],
        "messages": [
            ASKED,
            {"role": "tool_call", "content": json.dumps(AS_TEXT)},
            RESULT | {"role": "tool_response"},
            SAID,
        ],
    },
    "Responses": {
        "tools": [{"type": "function"} | FUNCTION],
        "input": [
            ASKED,
            {"type": "function_call", "call_id": "1"} | AS_TEXT,
            {"type": "function_call_output", "call_id": "1", "output": '{"mm": 0}'},
            SAID,
        ],
    },
    "Anthropic": {
        "tools": [{"name": "weather", "description": "Forecasts.", "input_schema": SCHEMA}],
        "messages": in_parts(
            ("user", "assistant"),
            "content",
            {"type": "text", "text": "Rain?"},
            {"type": "tool_use", "id": "1", "name": "weather", "input": ARGUMENTS},
            {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": '{"mm": 0}'}]},
            {"type": "text", "text": "No."},
        ),
    },
    "Bedrock": {
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "weather", "description": "Forecasts.", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": in_parts(
            ("user", "assistant"),
            "content",
            {"text": "Rain?"},
            {"toolUse": {"toolUseId": "1", "name": "weather", "input": ARGUMENTS}},
            {"toolResult": {"toolUseId": "1", "content": [{"json": {"mm": 0}}]}},
            {"text": "No."},
        ),
    },
    "Gemini": {
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": in_parts(
            ("user", "model"),
            "parts",
            {"text": "Rain?"},
            {"functionCall": {"name": "weather", "args": ARGUMENTS}},
            {"functionResponse": {"name": "weather", "response": {"mm": 0}}},
            {"text": "No."},
        ),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_tool_use_is_read_whole(save, read, form):
    path = save("d.jsonl", [FORMS[form]])
    assert [without_ids(row) for row in read(path)] == [LOOP]
    assert rows.check(rows.Source(str(path))).warnings() == []


@pytest.mark.parametrize(
    "row",
    [
        *({"messages": [ASKED, SAID | {key: WHY}]} for key in ("reasoning_content", "thinking", "reasoning")),
        {"messages": [ASKED, SAID | {"reasoning": WHY, "reasoning_content": WHY}]},
        {"messages": [ASKED, SAID | {"content": [{"type": "thinking", "thinking": WHY}, "No."]}]},
        {"messages": [ASKED, SAID | {"content": [{"text": WHY, "thought": True}, "No."]}]},
        {"messages": [ASKED, SAID | {"content": [{"reasoningContent": {"reasoningText": {"text": WHY}}}, "No."]}]},
        {"input": [ASKED], "output": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": WHY}]}, SAID]},
        {"question": "Rain?", "reasoning": WHY, "answer": "No."},
    ],
)
def test_each_form_of_reasoning_is_read(save, read, row):
    assert read(save("d.jsonl", [row])) == [[ASKED, SAID | {"reasoning": WHY}]]


def test_reasoning_that_the_answer_already_holds_is_not_added_again(save, read):
    inline = SAID | {"content": f"<think>{WHY}</think>No."}
    assert read(save("d.jsonl", [{"messages": [ASKED, inline | {"reasoning_content": WHY}]}])) == [[ASKED, inline]]


def test_other_fields_for_tools_and_reasoning_are_suggested_and_mapped(save, read):
    path = save("d.jsonl", [{"prompt": "Rain?", "completion": "No.", "my_cot": WHY, "my_tools": [TOOL]}])
    with pytest.raises(InputError, match=r"columns: \{reasoning: my_cot\}.*columns: \{tools: my_tools\}"):
        read(path)
    expected = [ASKED | {"tools": [TOOL]}, SAID | {"reasoning": WHY}]
    assert read(path, columns={"reasoning": "my_cot", "tools": "my_tools"}) == [expected]


def test_the_entries_of_one_answer_are_joined_unless_their_weights_differ(save, read):
    call = {"from": "function_call", "value": json.dumps(CALL)}
    said = sharegpt(("human", "Rain?"), ("gpt", "No."))
    thought = call | {"value": f"<think>\n{WHY}\n</think>\n{json.dumps([CALL, CALL])}"}
    chats = ([*said, call, call], [*said, call | {"weight": 0}], [said[0], thought])
    assert read(save("d.jsonl", [{"conversations": chat} for chat in chats])) == [
        [ASKED, SAID | {"tool_calls": [CALL, CALL]}],
        [ASKED, SAID, CALLED | {"weight": 0}],
        [ASKED, CALLED | {"tool_calls": [CALL, CALL], "reasoning": WHY}],
    ]


def calling(name, arguments, **schema):
    tool = {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": schema}}}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    return {"tools": [tool], "messages": [ASKED, call, RESULT, SAID]}


@pytest.mark.parametrize("name", ["d.parquet", "exported.jsonl"])
def test_the_nulls_that_arrow_fills_in_are_removed(save, read, here, name):
    given = [
        calling("weather", {"city": "Oslo"}, city={"type": "string", "enum": ["Oslo"]})
        | {"chat_template_kwargs": {"a": 1}},
        calling("add", {"x": 1, "y": [0.5]}, x={"type": "integer"}, y={"type": "array"})
        | {"chat_template_kwargs": {"b": 2}},
    ]
    table = pyarrow.Table.from_pylist(given)
    pyarrow.parquet.write_table(table, here / "d.parquet")
    save("exported.jsonl", table.to_pylist())
    assert table.to_pylist() != given and read(here / name) == read(save("d.jsonl", given))


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_arguments_keep_their_types_and_their_own_nulls(save, read, form):
    arguments = {"n": 3, "x": 0.5, "digits": "3", "on": False, "none": None, "empty": "", "list": [1, None]}
    ((_, call, *_),) = read(save("d.jsonl", [calling("f", form(arguments), **dict.fromkeys(arguments, SCHEMA))]))
    assert json.dumps(call["tool_calls"][0]["arguments"]) == json.dumps(arguments)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (calling("f", '{"a": '), "messages[1].tool_calls[0].function.arguments: expected a JSON object"),
        (calling("f", "[1]"), "messages[1].tool_calls[0].function.arguments: expected a JSON object"),
        (calling("f", '{"a": "\\ud83d"}'), "arguments: holds half of an emoji"),
        ({"messages": [ASKED, SAID | {"tool_calls": [{"id": "a"}]}]}, "tool_calls[0]: has the key id, but no name"),
        ({"messages": [ASKED, {"role": "function_call", "content": "Oslo"}]}, "messages[1].content: expected a call"),
        ({"messages": [ASKED, SAID], "tools": ["hammer"]}, "tools[0]: expected a tool with a name"),
        ({"messages": [ASKED, SAID], "chat_template_kwargs": "on"}, "chat_template_kwargs: expected a JSON object"),
        ({"messages": [ASKED, SAID | {"thinking": WHY, "reasoning": "Hm"}]}, "messages[1].reasoning: reasoning is not"),
        ({"messages": [ASKED, SAID, ASKED, SAID], "reasoning": WHY}, "reasoning: reasoning is not read"),
        ({"messages": [ASKED, CALLED, RESULT | {"weight": 1}, SAID]}, "messages[2].weight: this loss weight"),
        ({"input": [ASKED, {"type": "reasoning", "encrypted_content": "x"}, SAID]}, "input[1]: this reasoning has no"),
        ({"text": "Rain?", "tools": [TOOL]}, "tools: tools, calls and results are not read"),
        (
            {"messages": [ASKED, CALLED, RESULT | {"content": [{"type": "image", "source": "a"}]}, SAID]},
            "messages[2].content[0]: only text is trained on",
        ),
    ],
)
def test_bad_agent_data_is_named(save, read, row, expected):
    with pytest.raises(InputError, match=rf"d\.jsonl:1: .*{re.escape(expected)}"):
        read(save("d.jsonl", [row]))


def test_an_argument_that_arrow_has_made_a_date_is_refused(read, here):
    table = pyarrow.Table.from_pylist([calling("f", {"day": datetime.date(2024, 1, 1)}, day={"type": "string"})])
    pyarrow.parquet.write_table(table, here / "d.parquet")
    with pytest.raises(InputError, match=r"arguments: cannot be written as JSON .*Store it as a JSON string"):
        read(here / "d.parquet")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (LOOP, [f"{WRITTEN}<|end|>", "No.<|end|>"]),
        (LOOP[:2], [f"{WRITTEN}<|end|>"]),
        (LOOP[:3], [f"{WRITTEN}<|end|>"]),
        ([ASKED, CALLED | {"weight": 0}, RESULT, SAID], ["No.<|end|>"]),
        ([ASKED, CALLED, RESULT, SAID | {"weight": 0}], [f"{WRITTEN}<|end|>"]),
        (
            [
                ASKED,
                SAID | {"reasoning": "Hm", "tool_calls": [CALL, CALL]},
                RESULT,
                RESULT,
                SAID | {"reasoning": "Dry"},
            ],
            [f"(Hm)No.{WRITTEN}{WRITTEN}<|end|>", "(Dry)No.<|end|>"],
        ),
    ],
)
def test_calls_and_reasoning_are_trained_and_results_are_context(make_tokenizer, row, expected):
    tokenizer = make_tokenizer(AGENT)
    encoded = Encoder(tokenizer)(row)
    assert (trained(tokenizer, encoded), encoded.warnings) == (expected, [])
    assert tokenizer.decode(encoded.input_ids).count('{"mm": 0}') == row.count(RESULT)


def test_a_call_of_weight_0_is_context_even_if_prompts_are_trained(make_tokenizer):
    tokenizer = make_tokenizer(AGENT)
    encoded = Encoder(tokenizer, loss=Loss(assistant_only=False))([ASKED, CALLED | {"weight": 0}, RESULT, SAID])
    assert (
        tokenizer.decode([id_ for id_, label in zip(encoded.input_ids, encoded.labels, strict=True) if label < 0])
        == f"{WRITTEN}<|end|>"
    )


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning", "thought"])
def test_reasoning_is_passed_under_the_name_that_the_template_reads(make_tokenizer, key):
    tokenizer = make_tokenizer(AGENT.replace("m.thinking", f"m.{key}"))
    assert trained(tokenizer, Encoder(tokenizer)([ASKED, SAID | {"reasoning": "Hm"}])) == ["(Hm)No.<|end|>"]


def test_reasoning_that_the_template_removes_from_earlier_answers_is_reported(make_tokenizer):
    tokenizer, thought = make_tokenizer(LAST_THINKS), SAID | {"reasoning": "Hm"}
    encoded = Encoder(tokenizer)([ASKED, thought, ASKED, thought])
    assert trained(tokenizer, encoded) == ["No.<|end|>", "(Hm)No.<|end|>"]
    assert encoded.warnings == [RowWarning.REASONING_DROPPED]
    encoded = Encoder(tokenizer)([ASKED, thought, ASKED])
    assert (trained(tokenizer, encoded), encoded.warnings) == (["(Hm)No.<|end|>"], [RowWarning.LATER_TURNS_DROPPED])


def test_the_token_that_ends_a_call_is_trained_and_stops_generation(make_tokenizer):
    tokenizer = make_tokenizer(AGENT.replace(CALLS + "<|end|>", CALLS + "{{ '<s>' if m.tool_calls else '<|end|>' }}"))
    assert trained(tokenizer, Encoder(tokenizer)(LOOP)) == [f"{WRITTEN}<s>", "No.<|end|>"]
    generation = types.SimpleNamespace(eos_token_id=None)
    tokens.add_trained_stop_tokens(generation, tokenizer)
    assert tokenizer.convert_ids_to_tokens(generation.eos_token_id) == ["</s>", "<|end|>", "<s>"]


@pytest.mark.parametrize(
    ("call", "result", "expected"),
    [
        ("{{ '=' + c.function.arguments }}", "", '={"city": "Oslo", "days": 2}<|end|><|start|>tool:'),
        ("{{ c.function.arguments.city }}{{ c.function.arguments | tojson | trim }}", "{{ m.name }}", "tool:weather"),
        (
            "{{ c.function | tojson }}{{ c.id if c.id | length == 9 else raise_exception('bad id') }}",
            "{{ m.tool_call_id }}",
            "call00001<|end|><|start|>tool:call00001",
        ),
        ("{{ c.function | tojson }}{{ c.id }}", "{{ m.tool_call_id }}", "}}<|end|><|start|>tool:{"),
    ],
    ids=["arguments as text", "the result's name", "ids of nine characters", "no id is made up"],
)
def test_calls_are_passed_in_the_form_that_the_template_needs(make_tokenizer, call, result, expected):
    calls = "{% for c in m.tool_calls %}" + call + "{% endfor %}"
    tokenizer = make_tokenizer(AGENT.replace(CALLS, calls).replace(THINKS, result))
    assert expected in tokenizer.decode(Encoder(tokenizer)(LOOP).input_ids)


def test_settings_reach_a_prompt_and_survive_a_joined_system_turn(make_tokenizer):
    refuses_system = "{{ raise_exception('no') if messages[0].role == 'system' }}"
    first = {"role": "system", "content": "S", "tools": [TOOL], "chat_template_kwargs": {"mood": "glad"}}
    prompt = Encoder(make_tokenizer(refuses_system + AGENT)).prompt([first, ASKED])
    assert prompt == f"glad<|start|>tools:{json.dumps([TOOL])}<|end|><|start|>user:S\n\nRain?<|end|><|start|>assistant:"


def test_a_model_s_template_for_tools_is_used_for_rows_with_tools(make_tokenizer):
    tokenizer = make_tokenizer({"default": AGENT.replace(CALLS, "").replace(TOOLS, ""), "tool_use": AGENT})
    assert trained(tokenizer, Encoder(tokenizer)(LOOP)) == [f"{WRITTEN}<|end|>", "No.<|end|>"]


FULL = {
    "tools": [TOOL],
    "chat_template_kwargs": {"mood": "glad"},
    "messages": [ASKED, SAID | {"tool_calls": [CALL, CALL], "reasoning": WHY}, RESULT, RESULT, SAID],
}
# What a template lacks, what replaces it, and how the error says so.
LACKING = [
    (TOOLS, "", "cannot show the row's tools"),
    (CALLS, "", "cannot show the tool calls of turn 2"),
    ("in m.tool_calls", "in (m.tool_calls or [])[:1]", "cannot show the tool calls of turn 2"),
    (" {{ c.function.arguments | tojson }}", "", "cannot show the tool calls of turn 2"),
    (THINKS, "", "cannot show the reasoning of turn 2"),
    ("{{ m.content }}", "{{ m.content if not m.tool_calls }}", "cannot show the text beside the tool calls of turn 2"),
    ("{{ mood }}", "{# mood #}", "never reads 'mood' of chat_template_kwargs"),
    ("in messages", "in messages if m.role != 'tool'", "cannot show the tool result of turn 3"),
]


@pytest.mark.parametrize(("old", "new", "expected"), LACKING)
def test_what_the_template_cannot_show_is_an_error_or_without_strict_a_warning(job, old, new, expected):
    given, template = [{"messages": [ASKED, SAID]}, FULL], AGENT.replace(old, new)
    pattern = rf"d\.jsonl:2: the chat template {expected}\. .*train\.args\.chat_template_path"
    with pytest.raises(InputError, match=pattern):
        api.inspect_data(job(given, template))
    lenient = job(given, template, strict=False)
    if "result" in expected:
        with pytest.raises(InputError, match=pattern):
            api.inspect_data(lenient)
    else:
        assert expected.removesuffix(" of turn 2") in " ".join(api.inspect_data(lenient).warnings)


def test_large_data_is_checked_for_each_kind_of_agent_row_before_a_run(job, monkeypatch):
    monkeypatch.setattr(precheck, "_SMALL_BYTES", 10)
    given = [FORMS["OpenAI"]] * 20 + [{"messages": [ASKED, CALLED | {"tool_calls": [CALL, CALL]}]}]
    assert data_checks.check_usable(load_job(job(given)).job.train, None) == []
    one_call = AGENT.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")
    with pytest.raises(InputError, match=r"d\.jsonl:21: the chat template cannot show the tool calls"):
        data_checks.check_usable(load_job(job(given, one_call)).job.train, None)


def test_a_row_cannot_set_the_arguments_of_apply_chat_template(make_tokenizer):
    for name in ("chat_template", "add_generation_prompt", "tools"):
        with pytest.raises(InputError, match=f"never reads '{name}'"):
            Encoder(make_tokenizer(AGENT))([ASKED | {"chat_template_kwargs": {name: "x"}}, SAID])


BESIDE_TEXT = {
    "tools": [TOOL],
    "enable_thinking": False,
    "messages": [
        ASKED,
        {"role": "assistant", "content": ["No.", {"toolUse": CALL}], "tool_calls": [CALL], "thinking": WHY},
    ],
}


@pytest.mark.parametrize("ignore", [("agent_data",), ("tools", "enable_thinking", "toolUse", "tool_calls", "thinking")])
def test_ignored_agent_data_is_left_out(save, read, ignore):
    path = save("d.jsonl", [BESIDE_TEXT])
    assert read(path, ignore=ignore) == [[ASKED, SAID]]
    assert rows.check(rows.Source(str(path), ignore=ignore)).warnings() == []


def test_a_turn_that_is_only_an_ignored_call_is_refused_with_that_cause(save, read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    with pytest.raises(
        InputError, match=r"messages\[1\]: has no text, and train.data.ignore leaves out its tool_calls"
    ):
        read(save("d.jsonl", [{"messages": [ASKED, call]}]), ignore=("agent_data",))


def test_a_run_that_dropped_agent_data_goes_on_without_it(job):
    def first_row(definition):
        (source,) = definition.job.train.training_sources()
        return next(rows.read(source)).row

    fields = load_job(job([BESIDE_TEXT], strict=False)).job.model_dump(mode="json")
    earlier = Definition(fields, None, None, None, {})
    assert first_row(dataclasses.replace(earlier, reads_agent_data=True))[1]["reasoning"] == WHY
    assert first_row(earlier) == [ASKED, SAID]
    # Changing a limit stores the job again.
    assert dataclasses.replace(earlier, job_fields=earlier.job.model_dump(mode="json")).job == earlier.job
    del fields["train"]["data"]["strict"], fields["train"]["data"]["ignore"]
    assert first_row(Definition(fields, None, None, None, {})) == [ASKED, SAID]


@pytest.mark.parametrize("template", [AGENT, {"default": TURNS.replace(CALLS, ""), "tool_use": AGENT}])
def test_a_plan_counts_the_tokens_that_training_does(job, read, here, template):
    described = TOOL | {"function": FUNCTION | {"description": "<b>Ærlig</b> & 정확"}}
    path = job([FULL | {"tools": [described]}, {"input_ids": [1, 2, 3]}], template)
    report, files = api.inspect_data(path), ModelFiles(load_job(path).job.train, "")
    assert sum(TokenCounter(files)(read(here / "d.jsonl"))) == report.tokens
