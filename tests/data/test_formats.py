"""However a file was saved, it gives the rows of a clean one, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import re
import subprocess
import sys
import tracemalloc

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podlaunch.errors import InputError
from podlaunch_payload.train.data import rows
from podlaunch_payload.train.data.formats import jsonfile

HEADER = ["prompt", "completion"]
CELLS = [["NA", "007"], ['Say "hi", then; stop', "one\ntwo"], ["안녕하세요", "  こんにちは"], ["null", "1.50"]]
OBJECTS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def chats(pairs):
    return [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in pairs]


def delimited(table, separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(table)
    return out.getvalue()


def workbook(formats=None, **sheets):
    book = openpyxl.Workbook()
    for title, table in sheets.items():
        sheet = book.create_sheet(title)
        for cells in table:
            sheet.append(cells)
        for cell, style in (formats or {}).items():
            sheet[cell].number_format = style
    book.save(out := io.BytesIO())
    return out.getvalue()


def parquet(objects):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), out := io.BytesIO())
    return out.getvalue()


CSV = delimited([HEADER, *CELLS])
SAVED = {
    "clean.csv": CSV,
    "EXCEL.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": delimited([HEADER, *CELLS], ";"),
    "hint.csv": "sep=;\n" + delimited([HEADER, *CELLS], ";"),
    "headers.csv": delimited([[" Prompt", "COMPLETION\xa0"], *CELLS]),
    "titled.csv": delimited([["Text"], ["Made on Monday, by me", ""], [], HEADER, [], *CELLS, ["", " "]]),
    "indexed.csv": delimited([["", *HEADER, ""], *([number, *cells, ""] for number, cells in enumerate(CELLS))]),
    "joined.csv": "".join("\ufeff" + delimited([HEADER, cells]) for cells in CELLS),
    "utf16.csv": CSV.encode("utf-16"),
    "unmarked.csv": CSV.encode("utf-16-le"),
    "unmarked-big-endian.csv": CSV.encode("utf-16-be"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "clean.tsv": delimited([HEADER, *CELLS], "\t"),
    "excel-unicode.txt": delimited([HEADER, *CELLS], "\t").encode("utf-16"),
    "clean.jsonl": JSONL,
    "windows.jsonl": ("\n" + JSONL + "\n \n").replace("\n", "\r\n").encode("utf-16"),
    "notepad.jsonl.txt": JSONL,
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "numbers.jsonl": JSONL.replace('"1.50"', "1.50"),
    "array.json": json.dumps(OBJECTS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS, "note": "x"}),
    "clean.xlsx": workbook(Rows=[HEADER, *CELLS]),
    "titled.xlsx": workbook(Notes=[["Read me"]], Rows=[["My rows"], [], [None, *HEADER], *([None, *c] for c in CELLS)]),
    "clean.parquet": parquet(OBJECTS),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(save, read, name):
    assert read(save(name, SAVED[name])) == chats(CELLS)


BAD = [
    ("d.csv", 'Title\nprompt,completion\n"a\nb",c\n\nd,\n', "d.csv:6: row 5: completion: expected text, found nothing"),
    ("d.csv", "prompt,completion\nHello, you,Hi\n", "d.csv:2: has 3 cells under a header of 2"),
    ("d.csv", 'prompt,completion\na,b\n"open,c\nd,e\n', "d.csv:3: a quoted cell is not closed"),
    ("d.csv", "prompt,completion,Completion\na,b,c\n", "d.csv:2: Completion: 2 columns have this name"),
    ("d.csv", "Title\nFrage;Antwort\na;b\n", "this one has Frage, Antwort. Rename them, or map them"),
    ("d.csv", "prompt,completion\na,b\n질문,답\n".encode("cp949"), "d.csv:3: not UTF-8 text. Save it as UTF-8"),
    ("d.csv", "Frage,Art\na,text\nb,image\n", "d.csv:2: a row needs `messages`"),
    ("d.csv", "prompt,completion\n", "d.csv has no rows"),
    ("d.csv", "", "d.csv has no rows"),
    ("d.csv", SAVED["clean.xlsx"], "d.csv is not text but a workbook"),
    ("d.csv.gz", SAVED["packed.csv.gz"][:-20], "incomplete gzip file"),
    ("d.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}', "d.jsonl:3: not valid JSON"),
    ("d.jsonl", "{'text': 'a'}", "d.jsonl:1: not valid JSON at column 2"),
    ("d.jsonl", '{"text": ' + "[" * 100_000, "d.jsonl:1: nested too deeply"),
    ("d.json", '[\n{"text": "a"},\n{"text": null}]', "d.json:3: row 2: text: expected text"),
    ("d.json", '[{"text": "a"},', "ends after row 1 with no `]`"),
    ("d.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "Keep one list"),
    ("d.xlsx", workbook(A=[["T"], HEADER, ["a", "#N/A"]]), "sheet A, row 3: completion: holds Excel's error #N/A"),
    ("d.xlsx", workbook(A=[HEADER, ["a", "=1+1"]]), "row 2: completion: a formula with no saved result"),
    ("d.xlsx", workbook({"B2": "d-mmm"}, A=[HEADER, ["a", datetime.date(2024, 1, 2)]]), "Excel made a date"),
    ("d.xlsx", workbook(A=[HEADER, ["a", 1234567890123456789]]), "keeps only 15 digits"),
    ("d.xlsx", workbook(A=[HEADER], B=[HEADER]), "several sheets hold rows: A, B. Choose one with train.data.sheet"),
    ("d.xlsx", CSV, "cannot be read as a workbook"),
    ("d.parquet", parquet([*OBJECTS, {"prompt": "a"}]), "d.parquet: row 5: completion: expected text"),
    ("d.parquet", SAVED["clean.parquet"][:-9], "d.parquet cannot be read"),
    ("d.docx", "x", "this kind of file is not read"),
]


@pytest.mark.parametrize(("name", "content", "expected"), BAD, ids=[case[2] for case in BAD])
def test_bad_files(save, read, name, content, expected):
    with pytest.raises(InputError, match=re.escape(expected)):
        read(save(name, content))


@pytest.mark.parametrize(("encoding", "word"), [("cp949", "안녕"), ("cp932", "表示")])
def test_a_named_encoding(save, read, encoding, word):
    assert read(save("d.csv", f"text\n{word}\n".encode(encoding)), encoding=encoding) == [word]


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_overrides_the_named_encoding(save, read, marked):
    assert read(save("d.csv", "text\n안녕\n".encode(marked)), encoding="cp1252") == ["안녕"]


def test_tables_as_typed_by_hand(save, read):
    assert read(save("d.csv", 'prompt, completion\na, "b, c"\n')) == chats([("a", "b, c")])
    assert read(save("d.tsv", 'prompt\tcompletion\n"Hi" he said\t5" nails\n')) == chats([('"Hi" he said', '5" nails')])


def test_a_table_inside_a_cell_is_no_header(save, read):
    cell = "Like so:\n| question | answer |\n| a | b |"
    assert read(save("d.csv", delimited([["text"], [cell]]))) == [cell]


def test_text_is_a_row_a_line(save, read):
    assert read(save("d.txt", "Words, text, more\r\n\r\n  007\u2028NA\r\n")) == ["Words, text, more", "  007\u2028NA"]


def test_cells_read_as_excel_shows_them(save, read):
    cells = [7, 1.5, 0.125, 0.1 + 0.2, 1234.0, True, datetime.date(2024, 1, 2), "a_x000D_\nb"]
    table = [["text", "unread"], *([cell, "#REF!"] for cell in cells)]
    path = save("d.xlsx", workbook({"A2": "000", "A3": "0.00", "A4": "0%"}, Old=[["text"], ["x"]], New=table))
    assert read(path, sheet="new") == ["007", "1.50", "13%", "0.3", "1234", "TRUE", "2024-01-02", "a\nb"]


def test_a_folders_files_are_split_by_name(save, read, here):
    for name in ("all/b", "all/a", "all/.hidden", "set/data/train-1", "set/data/train-0", "set/dev/part", "set/notes"):
        save(f"{name}.txt", name)
    assert read(here / "all") == ["all/a", "all/b"]
    assert read(here / "set") == ["set/data/train-0", "set/data/train-1"]
    assert read(here / "set", split="validation") == ["set/dev/part"]
    with pytest.raises(InputError, match="no file for the split 'test'"):
        read(here / "set", split="test")


@pytest.mark.parametrize("marked", ["eval", "unit_test_generation", "dev/part"])
def test_unmarked_files_are_the_training_split_where_none_is_marked_so(save, read, here, marked):
    skipped = save(f"set/{marked}.txt", "held out")
    with pytest.raises(InputError, match=r"Add one for training, or rename one\.$"):
        read(here / "set")
    save("set/part1.txt", "learnt")
    assert read(here / "set") == ["learnt"]
    (warning,) = rows.check(rows.Source(str(here / "set"))).warnings()
    assert warning.startswith(f"{skipped} is skipped")
    assert rows.check(rows.Source(str(here / "set"), also_read=str(skipped))).warnings() == []


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff") | st.sampled_from('",;\t\n\\'))


@settings(max_examples=60)
@given(st.lists(st.tuples(TEXT.filter(str.strip), TEXT.filter(str.strip)), min_size=1), st.integers(1, 40))
def test_any_text_survives_any_format_and_any_buffer_size(tmp_path_factory, read, pairs, chunk):
    objects = [dict(zip(HEADER, pair, strict=True)) | {"seen": False} for pair in pairs]
    saved = [("d.csv", delimited([HEADER, *pairs], separator)) for separator in ",;\t"]
    saved += [("d.json", json.dumps(objects)), ("d.jsonl", "\n".join(map(json.dumps, objects)))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonfile, "_CHUNK", chunk)
        for name, content in saved:
            (path := tmp_path_factory.getbasetemp() / name).write_bytes(content.encode())
            assert read(path) == chats(pairs)


@pytest.mark.parametrize("name", ["d.json", "d.csv"])
def test_reading_holds_a_small_part_of_the_file(save, name):
    row = {"text": "word " * 2000}
    path = save(name, json.dumps([row] * 2000) if name == "d.json" else "text\n" + f"{row['text']}\n" * 2000)
    tracemalloc.start()
    try:
        assert rows.count(rows.Source(str(path))) == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_checking_a_job_imports_no_heavy_library():
    code = "import sys, podlaunch_payload.train.data.datasource; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"transformers", "datasets", "pyarrow", "openpyxl", "jinja2", "huggingface_hub"} & set(loaded)
