"""Whatever a row or a data folder holds is used, named, or refused."""

import io
import json
import re
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from podlaunch import api
from podlaunch.errors import InputError
from podlaunch.runs.definition import Definition
from podlaunch.runs.submit import data_checks
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.train.data import precheck, rows

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = {"role": "user", "content": "Capital of Peru?"}
SAID = {"role": "assistant", "content": "Lima."}
CHAT = {"messages": [ASKED, SAID]}
PAIR = {"prompt": ASKED["content"], "completion": SAID["content"]}
CALL = {"name": "weather", "arguments": "{}"}
THOUGHT = "Peru is on the coast."


def answered(**keys):
    return {"messages": [ASKED, SAID | keys]}


def in_parts(part, roles=("user", "assistant"), key="content", kinds=(None, None)):
    return [
        {"role": role, key: [({"type": kind} if kind else {}) | {part: turn["content"]}]}
        for role, kind, turn in zip(roles, kinds, (ASKED, SAID), strict=True)
    ]


def warnings_of(path, **keys):
    return rows.check(rows.Source(str(path), **keys)).warnings()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, table in sheets.items():
        sheet = book.create_sheet(title)
        for cells in table:
            sheet.append(cells)
    book.save(out := io.BytesIO())
    return out.getvalue()


@pytest.fixture
def job(save, here, make_tokenizer):
    make_tokenizer().save_pretrained(here / "model")
    save("model/config.json", "{}")
    return lambda given: save("launch.yaml", json.dumps({"train": {"model": "model", "data": given}}))


TOOLS, REASONING, MEDIA, WEIGHT = (
    "results are not read",
    "reasoning is not read",
    "an image, audio",
    "loss weight or mask",
)
# A row, the place that its error names, the kind of data, and what `ignore` needs to leave an ordinary chat.
REFUSED = [
    (answered(recipient="browser"), "messages[1].recipient", TOOLS, ["recipient"]),
    (CHAT | {"tool_calls": [CALL]}, "tool_calls", TOOLS, ["tool_calls"]),
    ({"messages": [ASKED | {"tool_calls": [CALL]}, SAID]}, "messages[0].tool_calls", TOOLS, ["tool_calls"]),
    (
        answered(reasoning_details=[{"text": THOUGHT}]),
        "messages[1].reasoning_details",
        REASONING,
        ["reasoning_details"],
    ),
    (answered(channel="analysis"), "messages[1].channel", REASONING, ["channel"]),
    (PAIR | {"Complex_CoT": THOUGHT}, "Complex_CoT", REASONING, ["Complex_CoT"]),
    (answered(scratch=[{"step": THOUGHT}]), "messages[1].scratch", "the answer would lack it", ["scratch"]),
    (answered(enable_thinking=False), "messages[1].enable_thinking", "chat template", ["enable_thinking"]),
    (CHAT | {"label": False}, "label", "KTO", ["label"]),
    (PAIR | {"kto_tag": 0}, "kto_tag", "KTO", ["kto_tag"]),
    (CHAT | {"rejected_response": "Quito."}, "rejected_response", "preference data", ["rejected_response"]),
    (CHAT | {"images": ["boat.jpg"], "audios": ["a.wav"]}, "images, audios", MEDIA, ["images", "audios"]),
    (CHAT | {"scan": {"bytes": None, "path": "a.png"}}, "scan", MEDIA, ["scan"]),
    (answered(content=["Lima.", {"type": "image"}]), "messages[1].content[1]", MEDIA, ["image"]),
    (answered(content=["Lima.", {"hologram": "x"}]), "messages[1].content[1]", "something else", ["hologram"]),
    (CHAT | {"input_ids": [1], "labels": [-100]}, "input_ids, labels", "tokenized data", ["input_ids", "labels"]),
    (answered(weight=0.5), "messages[1].weight", WEIGHT, ["weight"]),
    (answered(train_detail=[{"train": False}]), "messages[1].train_detail", WEIGHT, ["train_detail"]),
    (answered(content=[{"text": "Lima.", "train": False}]), "messages[1].content[0].train", WEIGHT, ["train"]),
    ({"messages": [ASKED | {"train": True}, SAID]}, "messages[0].train", WEIGHT, ["train"]),
    (CHAT | {"weight": 0}, "weight", WEIGHT, ["weight"]),
    (PAIR | {"context": "An atlas."}, "context", "the prompt would lack it", ["context"]),
    (PAIR | {"choices": ["Quito", "Cusco"]}, "choices", "the prompt would lack it", ["choices"]),
]


@pytest.mark.parametrize(("row", "place", "kind", "ignore"), REFUSED, ids=[case[1] for case in REFUSED])
def test_what_would_change_the_lesson_is_refused_until_it_is_ignored(save, read, row, place, kind, ignore):
    path = save("d.jsonl", [CHAT, row])
    with pytest.raises(InputError) as refusal:
        read(path)
    said = str(refusal.value)
    assert said.startswith(f"{path}:2: {place}: ") and kind in said
    assert said.endswith(f"set train.data.ignore: [{', '.join(ignore)}].")
    assert read(path, ignore=tuple(ignore)) == [[ASKED, SAID]] * 2
    assert warnings_of(path, ignore=tuple(ignore)) == []


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"message_id": "a", "parent_id": None, "role": "prompter", "text": "Hi"}, "role: these rows are single mess"),
        ({"message_tree_id": "a", "prompt": {"text": "Hi", "replies": []}}, "as in OASST's trees"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "chosen: this is preference data"),
        ({"messages": [ASKED], "chosen": SAID, "rejected": SAID}, "chosen, rejected: this is preference data"),
        ({"system": "Be kind.", "messages": [SYSTEM, ASKED, SAID]}, "A row takes one system prompt"),
        (
            {"messages": [ASKED, {"role": "assistant", "body": "a"}]},
            "messages[1]: has the keys role, body, but no text. A turn needs `role` and `content`",
        ),
        (
            {"conversation": [{"system": "s", "input": "q", "output": "a"}]},
            "conversation[0]: has the keys system, input, output, but no role. A turn needs `role` and `content`",
        ),
        (answered(content=[{"type": "text", "body": "a"}]), "content[0]: has the keys type, body, but no text"),
    ],
)
def test_other_kinds_of_data_are_named(save, read, row, expected):
    with pytest.raises(InputError, match=re.escape(expected)):
        read(save("d.jsonl", [row]))


def test_a_key_given_twice_is_refused_unless_its_values_agree(save, read):
    assert read(save("d.jsonl", '{"text": "a", "text": "a"}')) == ["a"]
    with pytest.raises(InputError, match="text: this key is given twice"):
        read(save("d.jsonl", '{"text": "a", "text": "b"}'))


RESPONSE = in_parts("text", kinds=("input_text", "output_text"))
GEMINI = in_parts("text", ("user", "model"), "parts")


@pytest.mark.parametrize(
    "row",
    [
        {"system": [{"text": "Be "}, {"text": "brief."}], "messages": in_parts("text")},
        {"system": "Be brief."} | CHAT,
        {"system": "Be brief."} | PAIR,
        {"system": "Be brief.", "messages": [SYSTEM, ASKED, SAID]},
        {"systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]}, "contents": GEMINI},
        {"system_instruction": {"parts": [{"text": "Be brief."}]}, "contents": GEMINI},
        {"messages": [SYSTEM, *RESPONSE]},
        {"instructions": "Be brief.", "input": RESPONSE},
        {"instructions": "Be brief.", "input": RESPONSE[:1], "output": [RESPONSE[1] | {"type": "message"}]},
        {"messages": [SYSTEM | {"loss_weight": 0.0}, *in_parts("value", kinds=("text", "text"))]},
        {"system": "Be brief.", "input_text": ASKED["content"], "output_text": SAID["content"]},
    ],
)
def test_the_tuning_formats_of_hosted_services_are_read(save, read, row):
    assert read(save("d.jsonl", [row])) == [[SYSTEM, ASKED, SAID]]


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("weight", 0, 1),
        ("Weight", 0.0, None),
        ("train", False, True),
        ("training", "false", "true"),
        ("loss", False, True),
        ("loss_weight", 0.0, 1.0),
        ("masked", True, False),
    ],
)
def test_a_turn_without_loss_is_context_in_any_spelling(save, read, key, off, on):
    path = save("d.jsonl", [{"messages": [ASKED | {key: off}, SAID | {key: off}, ASKED, SAID | {key: on}]}])
    assert read(path) == read(path, ignore=(key,)) == [[ASKED, SAID | {"weight": 0}, ASKED, SAID]]
    assert warnings_of(path) == []


def test_only_the_wanted_answers_are_trained(job, save):
    wrong = SAID | {"content": "Quito."}
    given = [
        {"messages": [ASKED, wrong | {"weight": 0}, ASKED, SAID]},
        {"prompt": [ASKED, wrong, ASKED], "completion": [SAID]},
        answered(weight=0),
    ]
    save("d.jsonl", given)
    summary = api.inspect_data(job("d.jsonl"))
    trained = [[span.text for span in row.spans if span.kind == "trained"] for row in summary.shown]
    assert trained == [["Lima.</s>"], ["Lima.</s>"], []]
    assert all("Quito." in row.spans[0].text for row in summary.shown[:2])
    assert "1 of 3 rows are left out: every answer in them has weight 0" in summary.warnings[0]


def test_the_nulls_that_parquet_fills_in_are_not_content(save, read):
    full = {"messages": [ASKED | {"weight": 0}, SAID | {"tool_calls": [CALL]}], "tools": "[{}]", "images": ["a"]}
    plain = CHAT | {"tools": "[]", "images": [], "chat_template_kwargs": {"tools": None}}
    table = pyarrow.Table.from_pylist([plain, full])
    pyarrow.parquet.write_table(table.slice(0, 1), out := io.BytesIO())
    path = save("d.parquet", out.getvalue())
    assert read(path) == [[ASKED, SAID]] and warnings_of(path) == []


def test_harmless_extras_at_every_depth_share_one_note(save):
    given = [
        answered(id="m1", content=[{"text": "Lima.", "lang": "es"}]) | {"id": 1, "label": True, "score": 0},
        CHAT | {"id": 2, "label": "geography", "prompt": ASKED["content"], "num_tools": 0},
        {"text": "Good film.", "label": 0},
    ]
    names = "'id', 'label', 'score', 'messages.id', 'messages.content.lang', 'prompt', 'num_tools'"
    assert warnings_of(save("d.jsonl", given)) == [f"not used in training: {names}"]


def test_unread_text_that_may_be_meant_for_the_model_gets_its_own_warning(save):
    path = save("d.jsonl", [CHAT, {"messages": [ASKED | {"hint": THOUGHT}, SAID], "response": "Cusco."}])
    response, hint = warnings_of(path)
    assert response.startswith("1 of 2 rows: 'response' is not read") and response.endswith("d.jsonl:2)")
    assert hint.startswith("1 of 2 rows: 'messages.hint' is not read")
    assert warnings_of(path, ignore=("messages.hint", "Response", "respons")) == [
        "not used in training: 'respons' under train.data.ignore, which matches no unread value"
    ]


def test_mapping_the_answer_settles_preference_data_but_not_kto(save, read):
    row = {"prompt": ASKED["content"], "chosen": "Lima.", "rejected": "Quito."}
    path, columns = save("d.jsonl", [row]), {"completion": "chosen"}
    assert read(path, columns=columns) == [[ASKED, SAID]]
    assert warnings_of(path, columns=columns) == ["not used in training: 'rejected'"]
    with pytest.raises(InputError, match="KTO"):
        read(save("d.csv", "prompt,chosen,label\nq,a,FALSE\n"), columns=columns)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("d.csv", ",text\n0,a\n", "not used in training: 'unnamed column 1'"),
        ("d.csv", "My rows\nprompt,completion\nq,a\n", "not used in training: 1 row above the header of"),
        ("d.csv", "x,y\nprompt,completion\nq,a\n", "1 row above the header is skipped"),
        ("d.json", json.dumps({"data": [CHAT], "version": 1}), "not used in training: 'version' beside the rows"),
        ("d.json", json.dumps({"system": "s", "data": [CHAT]}), "'system' stands beside the list of rows"),
        ("d.xlsx", workbook(A=[["text"], ["a", "Check"]]), "not used in training: 'unnamed column 2'"),
        ("d.xlsx", workbook(A=[["text"], ["a"]], Notes=[["Hi"]]), "not used in training: the sheet Notes"),
        ("d.xlsx", workbook(A=[["text"], ["a"]], B=[["Frage", "Antwort"], ["q", "a"]]), "the sheet B is skipped"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_file_holds_beside_its_rows_is_named(save, name, content, expected):
    (warning,) = warnings_of(save(name, content))
    assert expected in warning


def test_the_command_lists_the_files_read_and_warns_of_the_others(job, save, launch, here):
    for name in ("chat_train.jsonl", "tools.jsonl", "test.jsonl", "dev.jsonl", "more.xls", ".git/a.json", "README.md"):
        save(f"set/{name}", [{"text": name, "id": name}])
    path = job({"path": "set", "eval": "test"})
    done = launch("data", path)
    assert "Files    chat_train.jsonl\n         test.jsonl\n" in done.stdout
    skipped = re.findall(r"warning: \S+/set/(\S+) is skipped", done.stderr)
    assert skipped == ["more.xls", "dev.jsonl", "tools.jsonl"]
    assert done.stderr.splitlines()[3:] == ["warning: not used in training: 'id', README.md"]
    shown = launch.json("data", path)
    assert shown["files"] == [str(here / "set/chat_train.jsonl"), str(here / "set/test.jsonl")]
    assert [Path(path).name for path in shown["skipped_files"]] == skipped and shown["unused_fields"] == {"id": 2}


def test_a_folder_is_read_as_the_hosts_get_it(save, read, here):
    save("set/a.txt", "a")
    save("set/empty.csv", "text\n")
    (here / "set/linked").symlink_to(save("elsewhere/b.txt", "b").parent)
    assert read(here / "set") == ["a", "b"]
    empty, shared = sorted(warnings_of(here / "set", also_read=str(here / "set/a.txt")), reverse=True)
    assert "empty.csv has no rows" in empty and "a.txt is read for both training and evaluation" in shared


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"path": "set/train-1.jsonl", "split": "train[:1]"}, "split: has an effect only on a Hub set or a folder"),
        ({"path": "set", "split": "train[:1]"}, "only a Hub set takes a split such as"),
        ({"path": "set", "columns": {"text": "prompt", "system": "id"}}, "has no effect beside columns.text"),
        ({"path": "set", "columns": {"prompt": "id"}, "ignore": "id"}, "'id' is also columns.prompt"),
        ({"path": "set", "columns": {"context": "id"}}, "id: this is mapped under train.data.columns, but"),
    ],
)
def test_a_setting_that_could_not_be_followed_is_refused(job, save, given, expected):
    save("set/train-1.jsonl", [CHAT | {"id": "x", "prompt": "p"}])
    with pytest.raises(InputError, match=re.escape(expected)):
        load_job(job(given))


def test_the_last_row_of_large_data_is_checked_without_tokenizing_and_only_once(job, save, monkeypatch):
    monkeypatch.setattr(precheck, "_SMALL_BYTES", 10)
    save("d.jsonl", [CHAT] * 50 + [CHAT | {"id": 1}])
    recipe = load_job(job("d.jsonl")).job.train
    assert data_checks.check_usable(recipe, None) == ["not used in training: 'id'"]
    with monkeypatch.context() as patch:
        patch.setattr(rows, "read", None)
        assert data_checks.local_warnings(recipe) == ["not used in training: 'id'"]
    save("d.jsonl", [CHAT] * 50 + [answered(scratch=THOUGHT)])
    with pytest.raises(InputError, match=r"d\.jsonl:51: messages\[1\]\.scratch"):
        data_checks.check_usable(recipe, None)


def test_run_refuses_or_warns_before_it_touches_a_host(job, save, launch, monkeypatch):
    save("set/train.jsonl", [answered(channel="analysis") | {"id": 1}])
    save("set/tools.jsonl", [CHAT])
    path = job("set")
    with pytest.raises(InputError, match=REASONING):
        api.run(path)

    def stop(*_):
        raise KeyboardInterrupt

    events = []
    monkeypatch.setattr("podlaunch.runs.submit.checking.prepare_inputs", stop)
    with pytest.raises(KeyboardInterrupt):
        api.run(path, overrides=["train.data.ignore=[channel]"], force=True, report=events.append)
    skipped, note = [event.message for event in events if event.kind == "warning"][-2:]
    assert "tools.jsonl is skipped" in skipped and note == "not used in training: 'id'"


def test_a_run_from_before_fields_were_refused_goes_on_without_them(job, save):
    save("d.jsonl", [answered(scratch=THOUGHT)])
    fields = load_job(job("d.jsonl"), check_rows=False).job.model_dump(mode="json")
    with pytest.raises(InputError, match="the answer would lack it"):
        data_checks.check_usable(Definition(fields, None, None, None, {}).job.train, None)
    del fields["train"]["data"]["strict"], fields["train"]["data"]["ignore"]
    (warning,) = data_checks.check_usable(Definition(fields, None, None, None, {}).job.train, None)
    assert "'messages.scratch' is not read: this text" in warning
