"""Hub sets, through the real clients and a stand-in for the Hub on loopback."""

import hashlib
import http.server
import io
import itertools
import json
import os
import re
import threading
import time
import urllib.parse

import pyarrow
import pyarrow.parquet
import pytest

from podlaunch.runs.storage.tokenized import pin_commits
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import rows, tokenized
from support.hub import point_client_at

COMMIT = "1" * 40
DOLLY = [
    {"instruction": f"q{number}", "context": "c" * number, "response": "a", "category": "x"} for number in range(3)
]
GOZARU = [{"index": "0", "category": "x", "instruction": "質問", "input": "", "output": "ござる"}]
SUBSETS = "".join(f"- {{config_name: {name}, data_files: {name}/*}}\n" for name in ("one", "two"))


def parquet(objects):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), out := io.BytesIO())
    return out.getvalue()


def lines(*texts):
    return "".join(f"{json.dumps({'text': text})}\n" for text in texts).encode()


def numbered(start, end):
    return [f"row {number}" for number in range(start, end)]


SETS = {
    "shards": {
        **{f"train-{shard}.jsonl": lines(*numbered(10 * shard, 10 * shard + 10)) for shard in range(4)},
        "test.jsonl": lines("held out"),
    },
    "dolly": {"dolly.jsonl": "\n".join(map(json.dumps, DOLLY)).encode()},
    "gozaru": {"gozaru.json": json.dumps(GOZARU).encode()},
    "table": {"train.csv": b"prompt,completion\nNA,007\n", "test.csv": b"prompt,completion\nq,a\nq,\n"},
    "mixed": {"chat_train.jsonl": lines("a"), "test.jsonl": lines("b"), "tools.jsonl": lines("c"), "README.md": b"Hi"},
    "late": {
        "train.jsonl": b'{"prompt": "q", "completion": "a", "label": true}\n' * 500
        + b'{"prompt": "q", "completion": "a", "label": false}\n'
    },
    "wiki": {
        "README.md": f"---\nconfigs:\n{SUBSETS}---\n".encode(),
        **{f"{name}/train.parquet": parquet([{"text": name}]) for name in ("one", "two")},
    },
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        found = re.fullmatch(r"(/api)?/datasets/me/(\w+)(?:/([\w-]+)/[^/]+/?(.*))?", path)
        if not found or found[2] not in SETS:
            return self.reply(b"{}", 404, "RepoNotFound")
        files, action, name = SETS[found[2]], found[3], found[4]
        request = f"{self.command} {found[2]}/{name if action == 'resolve' else action or 'info'}"
        self.server.requests.append(request)
        if statuses := self.server.faults.get(request):
            return self.reply(b"{}", statuses.pop())
        if action == "resolve":
            return self.reply(files[name]) if name in files else self.reply(b"{}", 404, "EntryNotFound")
        listed = [{"type": "file", "path": path, "size": len(body), "oid": COMMIT} for path, body in files.items()]
        listed += [{"type": "directory", "path": path[:3], "oid": COMMIT} for path in files if "/" in path]
        if action == "paths-info":
            asked = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            answer = [entry for entry in listed if entry["path"] in asked]
        elif action == "tree":
            below = [entry for entry in listed if entry["path"].startswith(f"{name}/".lstrip("/"))]
            deep = "recursive=true" in self.path.lower()
            answer = [entry for entry in below if deep or os.path.dirname(entry["path"]) == name]
        else:
            answer = {"id": f"me/{found[2]}", "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
        return self.reply(json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def reply(self, body, status=200, error=""):
        headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        if status == 200 and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            body, status = body[int(wanted[1]) : int(wanted[2]) + 1], 206
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(here, monkeypatch):
    """The stand-in, with empty caches. Retries do not wait."""
    import datasets  # slow to import

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.faults = [], {}
        url, cache = f"http://127.0.0.1:{server.server_port}", here / "hf"
        point_client_at(url, cache, monkeypatch)
        settings = {
            "HF_ENDPOINT": url,
            "HUB_DATASETS_URL": url + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "HF_DATASETS_CACHE": cache / "datasets",
            "DOWNLOADED_DATASETS_PATH": cache / "downloads",
            "EXTRACTED_DATASETS_PATH": cache / "extracted",
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,  # or `datasets` reports each load to a server of its own
            "USE_PARQUET_EXPORT": True,  # the default, which the code under test has to turn off
        }
        for name, value in settings.items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def read(name, keys, wanted=None):
    """Return a set's rows, or the message of its error. With `wanted`, read only so many, as a plan does."""
    try:
        found = rows.read(rows.Source(name, **keys), may_stop_early=bool(wanted))
        return [each.row for each in itertools.islice(found, wanted)]
    except (InputError, ConnectionError) as error:
        return str(error)


def warnings_of(name, **keys):
    return rows.check(rows.Source(name, **keys)).warnings()


def test_each_kind_of_set_gives_its_rows_or_says_what_is_wrong(hub):
    def chat(asked, said):
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]

    dolly = [chat("q0", "a"), chat("q1\n\nc", "a"), chat("q2\n\ncc", "a")]
    cases = [
        ("me/dolly", {}, dolly),
        ("me/dolly", {"limit": 2}, dolly[:2]),
        ("me/dolly", {"split": "train[1:]"}, dolly[1:]),
        ("me/gozaru", {"limit": 64}, [chat("質問", "ござる")]),
        ("me/table", {}, [chat("NA", "007")]),
        ("me/table", {"split": "train[-1:]+test[:1]"}, [chat("NA", "007"), chat("q", "a")]),
        ("me/wiki", {"subset": "two", "split": "train[-1:]", "limit": 1}, ["two"]),
        ("me/wiki", {"subset": "two"}, ["two"]),
        ("me/table", {"split": "test"}, "me/table: test.csv:3: completion: expected text"),
        ("me/table", {"split": "tset"}, "Did you mean 'test'?"),
        ("me/dolly", {"split": "trian[:1]"}, "Did you mean 'train'?"),
        ("me/wiki", {}, "['one', 'two']. Set train.data.subset."),
        ("me/absent", {}, "neither a file here nor a data set that the Hub lets you read"),
    ]
    for name, keys, expected in cases:
        found = read(name, keys)
        assert expected in found if isinstance(expected, str) else expected == found


def test_the_check_names_what_a_set_holds_besides_and_looks_past_its_first_row(hub):
    mixed = warnings_of("me/mixed")
    assert mixed[0].startswith("me/mixed: tools.jsonl belongs to none of the set's splits")
    assert mixed[1:] == ["not used in training: the split test of me/mixed"]
    assert warnings_of("me/shards", also_read="test") == []
    assert warnings_of("me/dolly") == ["not used in training: 'category'"]
    with pytest.raises(InputError, match=r"^me/late: train, row 501: label: this marks an unwanted answer"):
        warnings_of("me/late")


def test_a_slice_is_read_without_the_rest_of_its_set(hub):
    def downloaded():
        return {request.removeprefix("GET shards/") for request in hub.requests if re.match("GET.*jsonl", request)}

    cases = [("train[:3]", None), ("train[8:12]+train[:1]", None), ("train[:50%]", 2), ("train[2:-5]", 2)]
    found = [read("me/shards", {"split": split}, wanted) for split, wanted in cases]
    assert found == [numbered(0, 3), [*numbered(8, 12), "row 0"], numbered(0, 2), numbered(2, 4)]
    assert downloaded() == {"train-0.jsonl", "train-1.jsonl"}
    # Where this one starts depends on the length of its split, but not on the other splits.
    assert read("me/shards", {"split": "train[90%:]"}, 99) == numbered(36, 40)
    assert "test.jsonl" not in downloaded()


def test_a_slice_has_the_same_rows_whether_it_is_streamed_or_downloaded(hub):
    slices = {
        "train[:13%]": numbered(0, 5),
        "train[:-90%]": numbered(0, 4),
        "train[1:-37]": numbered(1, 3),
        "train[5:10%]": numbered(2, 4),
        "train[-2:] + test": [*numbered(38, 40), "held out"],
        "train[39:1_000]": ["row 39"],
    }
    for wanted in (99, None):
        assert {split: read("me/shards", {"split": split}, wanted) for split in slices} == slices


def test_temporary_errors_are_retried_and_no_row_comes_twice(hub):
    hub.faults = {"GET shards/info": [429], "GET shards/train-2.jsonl": [502] * 30, "GET dolly/dolly.jsonl": [503]}
    hub.faults["GET gozaru/info"] = [502] * 1000
    cases = [("me/shards", {"limit": 40}), ("me/dolly", {}), ("me/gozaru", {})]
    shards, dolly, gozaru = (read(name, keys) for name, keys in cases)
    assert shards == numbered(0, 40) and len(dolly) == 3 and "me/gozaru: the Hub does not answer" in gozaru
    assert [request for request, statuses in hub.faults.items() if statuses] == ["GET gozaru/info"]


def test_a_set_is_tokenized_once_for_each_commit(hub, here, make_tokenizer, monkeypatch):
    def was_cached():
        return tokenized.of(rows.Source("me/table"), make_tokenizer(), None, {}, cache=here / "cache").was_cached

    assert not was_cached()
    hub.requests.clear()
    assert was_cached() and hub.requests == ["GET table/info"]
    monkeypatch.setitem(globals(), "COMMIT", "2" * 40)
    assert not was_cached()


def test_an_earlier_download_does_not_stand_in_for_another_commit(hub, monkeypatch):
    import datasets

    assert read("me/wiki", {"subset": "one"}) == ["one"]
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert read("me/wiki", {"subset": "one", "revision": COMMIT}) == ["one"]
    assert "the Hub does not answer" in read("me/wiki", {"subset": "one", "revision": "2" * 40})


def test_a_run_keeps_the_commit_that_it_first_saw(hub, here, save, monkeypatch):
    job = load_job(save("launch.yaml", "train: {model: me/model, data: me/table}")).job
    first = pin_commits(here / "data.json", job)
    monkeypatch.setitem(globals(), "COMMIT", "2" * 40)
    assert pin_commits(here / "data.json", job) == first == {"me/table@main": "1" * 40}
