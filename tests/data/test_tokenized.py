"""A source is tokenized in chunks and only once, with the result of reading it row by row."""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from podlaunch_payload.errors import InputError
from podlaunch_payload.train import objectives
from podlaunch_payload.train.data import cache, chunks, examples, rows, templates, tokenized, workers
from podlaunch_payload.train.data.unused import Unused
from support.waiting import is_alive, wait_for

PAIRS = [{"prompt": f"q{number}", "completion": f"a{number}"} for number in range(30)]
LONG = {"prompt": "q" * 200, "completion": "a"}
ALPACA = {"instruction": "q", "input": "c", "output": "a"}
MIXED = [
    *({"text": "t" * number} for number in range(1, 8)),
    *({"prompt": f"<|n{number % 8}|>", "completion": "a", "id": number} for number in range(20)),
    *(LONG, {"prompt": "q", "completion": "a" * 200}, {"text": ""}, ALPACA | {"note": "n"}, *PAIRS),
]


@pytest.fixture
def load(here, make_tokenizer, monkeypatch):
    """Tokenizes in this process, in chunks of a few rows."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)
    monkeypatch.setattr(workers, "_MAX_WORKERS", 0)

    def load(path, tokenizer=None, max_length=60, args=None, show=0, **keys):
        source, tokenizer = rows.Source(str(path), **keys), tokenizer or make_tokenizer()
        return tokenized.of(source, tokenizer, max_length, args or {}, cache=here / "cache", show=show)

    return load


def columns_of(found):
    import pyarrow.ipc

    return pyarrow.ipc.open_stream(str(found.path)).read_all().to_pylist()


def all_warnings(tally):
    return tally.warnings() + tally.unused.warnings()


def test_chunks_give_the_rows_counts_and_warnings_of_reading_row_by_row(load, save, make_tokenizer):
    path, tally, ignore = save("d.jsonl", MIXED), examples.Tally(), ("note", "nothing")
    expected = list(examples.stream(rows.Source(str(path), ignore=ignore), make_tokenizer(), 60, tally))
    usable = [example for example in expected if example.is_usable]
    for show, was_cached in ((2, False), (9, True)):
        found = load(path, tokenizer := make_tokenizer(), show=show, ignore=ignore)
        assert found.was_cached == was_cached and tokenizer.chat_template == templates.PLAIN_TEMPLATE
        assert columns_of(found) == [example.columns for example in usable]
        assert found.tally == tally and all_warnings(found.tally) == all_warnings(tally)
        assert [each.sequences for each in found.shown] == [each.sequences for each in (*expected[:show], expected[27])]
        assert found.place(len(usable) - 1) == usable[-1].place and len(list(found.digests())) == len(usable)
    assert sum("has the special tokens" in warning for warning in tally.warnings()) == 6


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        ([*PAIRS, {"prompt": "q"}, 7], {}, "d.jsonl:31: completion"),
        ([ALPACA, *PAIRS, {"input": "q", "output": "a"}], {}, "d.jsonl:32: has 'input' but no instruction, unlike"),
        ('{"text": "a"}\n' * 30 + '{"text": null}\n{', {}, "d.jsonl:31: text"),
        ('{"text": "a"}\n' * 30 + "{", {}, "d.jsonl:31: not valid JSON"),
        ('{"text": ' + "[" * 600 + "]" * 600 + "}", {}, "d.jsonl:1: text"),
        (PAIRS, {"columns": {"system": "sytsem"}}, "no row has a field 'sytsem'"),
        ([LONG] * 9, {}, "none of 9 rows has an answer"),
        ([], {}, "has no rows"),
    ],
)
def test_the_error_is_the_first_that_reading_row_by_row_meets(
    load, save, make_tokenizer, here, content, keys, expected
):
    path = save("d.jsonl", content)
    with pytest.raises(InputError, match=expected) as in_chunks:
        load(path, **keys)
    with pytest.raises(InputError) as row_by_row:
        list(examples.stream(rows.Source(str(path), **keys), make_tokenizer(), 60, examples.Tally()))
    assert str(in_chunks.value) == str(row_by_row.value)
    assert [path.name for path in (here / "cache").iterdir()] == ["locks"]


def test_a_copy_elsewhere_is_not_tokenized_and_is_named_in_the_warnings(load, save):
    first = load(save("one/d.jsonl", [PAIRS[0] | {"id": 1}, LONG]).parent)
    save("two/test.jsonl", PAIRS)
    copy = save("two/train.jsonl", [PAIRS[0] | {"id": 1}, LONG])
    second = load(copy.parent, show=1)
    assert second.was_cached and second.path == first.path and second.tally.unused.files == [str(copy)]
    assert [second.place(0), *(example.place for example in second.shown)] == [f"{copy}:{line}" for line in (1, 1, 2)]
    left_out, skipped, unread = all_warnings(second.tally)
    assert f"(first at {copy}:2)" in left_out and "two/test.jsonl is skipped" in skipped and "'id'" in unread


def test_whatever_changes_the_tokens_is_tokenized_again_and_nothing_else(load, save, make_tokenizer):
    path, longer, other_end = save("d.jsonl", PAIRS[:3]), make_tokenizer(), make_tokenizer()
    longer.add_tokens(["q1"])
    other_end.eos_token = "<|end|>"
    load(path)
    assert load(path, args={"learning_rate": 1}).was_cached
    changes = [{"tokenizer": each} for each in (longer, other_end, make_tokenizer(templates.PLAIN_TEMPLATE + " "))]
    changes += [{"max_length": 59}, {"args": {"completion_only_loss": False}}, {"limit": 2}, {"ignore": ("id",)}]
    changes.append({"columns": {"prompt": "completion", "completion": "prompt"}})
    assert not any(load(path, **change).was_cached for change in changes)
    before = path.stat()
    path.write_text(path.read_text().replace("a1", "a9"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not load(path).was_cached


def test_the_first_rows_of_a_large_file_are_known_by_themselves(load, save):
    rest = [{"text": "t" * 200_000}]
    load(save("a.jsonl", PAIRS[:2] + rest), limit=2)
    assert load(save("b.jsonl", PAIRS[:3] + rest), limit=2).was_cached
    assert not load(save("c.jsonl", PAIRS[1:3] + rest), limit=2).was_cached


def test_the_first_rows_tell_a_number_from_its_text(load, save):
    for answer in (7, "7"):
        path = save("d.jsonl", [{"prompt": "q", "answer": answer}, {"prompt": "q" * 200_000}])
        (row,) = columns_of(load(path, limit=1, objective=objectives.OBJECTIVES["grpo"]))
        assert json.loads(row["columns"]) == {"answer": answer}


def test_a_row_that_only_the_row_before_shows_to_be_damaged_is_refused_at_the_start_of_a_chunk(load, save):
    answers = {"chosen": "a", "rejected": "b"}
    path = save("d.jsonl", [{"prompt": "q" * chunks.CHUNK_BYTES, **answers}, answers])
    with pytest.raises(InputError, match="jsonl:2: no field holds the prompt"):
        load(path, objective=objectives.OBJECTIVES["dpo"])


@pytest.mark.parametrize("objective", objectives.OBJECTIVES.values(), ids=repr)
def test_an_objective_declares_every_argument_that_its_encoder_reads(make_tokenizer, objective):
    asked = set()

    class Watched(dict):
        def get(self, name, default=None):
            asked.add(name)
            return default

    objective.encoder(make_tokenizer(), Watched(), 60)
    # An objective that refuses one of SFT's arguments need not declare it.
    assert asked & {*objective.pinned_fields(), *objective.own_fields} <= set(objective.token_arguments)


@pytest.mark.parametrize("name", ["rows.arrow", "digests", "entry.json"])
@pytest.mark.parametrize("damage", [lambda sound: sound[:-1], lambda sound: sound.replace(sound[-3:], b"777"), None])
def test_a_damaged_entry_is_made_again(load, save, name, damage):
    path = save("d.jsonl", PAIRS[:3])
    file = load(path).path.with_name(name)
    sound = file.read_bytes()
    file.write_bytes(damage(sound)) if damage else file.unlink()
    assert not load(path).was_cached and file.read_bytes() == sound


def test_of_several_ranks_one_tokenizes(load, save, make_tokenizer):
    path, tokenizers = save("d.jsonl", PAIRS), [make_tokenizer() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda tokenizer: load(path, tokenizer), tokenizers))
    assert sorted(each.was_cached for each in found) == [False, True, True, True]


def test_a_file_that_changes_while_it_is_read_is_refused(save, make_tokenizer, here):
    source = rows.Source(str(save("d.jsonl", PAIRS)))
    with pytest.raises(InputError, match="changed while it was being read"):
        tokenized.of(source, make_tokenizer(), 60, {}, cache=here / "cache", progress=lambda _: save("d.jsonl", [LONG]))


def test_the_cache_drops_leftovers_and_then_the_idle_entries_used_longest_ago(here, monkeypatch):
    store, keys = cache.Cache(here / "cache"), [cache.key_of(number) for number in range(5)]

    def make(number):
        entry = store.find_or_make(keys[number], [], lambda folder: (folder / "file").write_bytes(bytes(10_000)))
        os.utime(entry.folder, (time.time() - 100 + number,) * 2)
        return entry

    in_use = make(0)
    make(1), make(2), store.find(keys[1], [])
    (store.root / f"{keys[4]}.draft").mkdir()
    monkeypatch.setattr(cache, "_MAX_BYTES", 35_000)
    make(3)
    assert {path.name for path in store.root.iterdir()} == {"locks", in_use.folder.name, keys[1], keys[3]}


def test_the_check_of_large_data_uses_what_tokenizing_found(load, save, here, monkeypatch):
    monkeypatch.setattr(rows, "_CHECKS_CACHED_FROM_BYTES", 0)
    source, store = rows.Source(str(save("d.jsonl", PAIRS))), cache.Cache(here / "cache")
    load(source.location)
    key = rows.content_key(source, store)
    assert cache.from_json(Unused, store.find(key, rows.local_files(source)).content).rows == 30
    # Only a check that parses nothing can report this number.
    shutil.rmtree(store.root / key)
    rows.remember_check(source, store, key, Unused(rows=7))
    copy = dataclasses.replace(source, location=str(save("copy.jsonl", PAIRS)))
    assert rows.check(copy, cache=store.root).rows == 7


@pytest.mark.heavy
def test_workers_give_the_parts_that_this_process_does_and_one_that_dies_loses_nothing(save, make_tokenizer, here):
    source = rows.Source(str(save("d.jsonl", MIXED)))
    tokenize = chunks.ChunkTokenizer(source, make_tokenizer(), 60, {})
    (chunk,) = chunks.split(rows.records(source, Unused()))
    others = set(psutil.Process().children())

    def items(pool):
        while not pool.done_by_workers:
            time.sleep(0.2)
            yield chunk
        (worker,) = set(psutil.Process().children()) - others
        worker.suspend()
        yield from (chunk, chunk)
        worker.kill()
        yield chunk

    with workers.Pool(tokenize, here / "work", limit=1) as pool:
        pool.start(1)
        parts = [part for _, part in pool.map(items(pool))]
    assert len(parts) > 3 and all((part.batch, part.tally) == (parts[0].batch, parts[0].tally) for part in parts)
    assert set(psutil.Process().children()) == others and not (here / "work").exists()


@pytest.mark.heavy
@pytest.mark.slow
def test_many_workers_keep_the_order_of_items_that_take_unequal_times(tmp_path):
    def items(pool):
        for number in itertools.count():
            yield range(number % 7 * 20_000)
            if pool.done_by_workers > 200:
                return

    with workers.Pool(sum, tmp_path / "work", limit=4) as pool:
        pool.start(4)
        results = list(pool.map(items(pool)))
    lengths = [number % 7 * 20_000 for number in range(len(results))]
    assert results == [(range(length), length * (length - 1) // 2) for length in lengths]


@pytest.mark.skipif(not workers.spare_cores(), reason="one core needs no worker")
@pytest.mark.parametrize("sent", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_a_script_without_a_main_guard_runs_once_and_leaves_no_worker(save, make_tokenizer, here, sent):
    make_tokenizer().save_pretrained(here / "model")
    save("model/config.json", '{"model_type": "llama"}')
    save("d.jsonl", "".join(json.dumps(row) + "\n" for row in PAIRS) * 10_000)
    save("launch.yaml", "train: {model: model, data: d.jsonl}")
    # A shell starts its background jobs with Ctrl-C ignored.
    interruptible = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    save("script.py", interruptible + "from podlaunch import api\nprint('once', flush=True)\napi.inspect_data()\n")
    env = os.environ | {"LAUNCH_CACHE": str(here / "cache")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, "script.py"], env=env, process_group=0, **pipes) as script:
        try:
            wait_for(lambda: list((here / "cache").glob("tokenized/*.draft/work/[0-9]*")), "a worker's first chunk")
            started = script.children()
            os.killpg(script.pid, sent)
            output, errors = script.communicate()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                script.kill()

    wait_for(lambda: not any(is_alive(worker.pid) for worker in started), "the workers to end")
    assert started and output == "once\n" and errors.count("Traceback") == (sent == signal.SIGINT)
    if sent == signal.SIGKILL:
        cache.Cache(here / "cache/tokenized").evict()
    assert not list((here / "cache").glob("tokenized/*.draft"))
