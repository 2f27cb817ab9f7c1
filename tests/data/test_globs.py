"""Globs as training data: which files they name, here, in buckets and on hosts."""

from pathlib import Path

import obstore.store
import pytest

from podlaunch.deploy import bundles
from podlaunch.errors import InputError
from podlaunch.runs import job_files
from podlaunch.runs.submit import data_checks
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.store import bucket
from podlaunch_payload.store.access import BucketAccess
from podlaunch_payload.train.data import globs, rows

FILES = ("d/b.jsonl", "d/a.jsonl", "d/B.csv", "d/.hidden.jsonl", "d/x/c.jsonl", "d/x/y/e.jsonl", "d/.old/f.jsonl")


@pytest.fixture
def job(save):
    for name in FILES:
        save(name, f"text\n{name}\n" if name.endswith(".csv") else [{"text": name}])
    return lambda data, more="": load_job(save("launch.yaml", f"train: {{model: a/b, data: {data}}}\n{more}"))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.jsonl", ["a.jsonl", "b.jsonl"]),
        ("?.*", ["B.csv", "a.jsonl", "b.jsonl"]),
        ("[!a].jsonl", ["b.jsonl"]),
        ("*/*.jsonl", ["x/c.jsonl"]),
        ("**/*.jsonl", ["a.jsonl", "b.jsonl", "x/c.jsonl", "x/y/e.jsonl"]),
        ("**/y/*", ["x/y/e.jsonl"]),
        ("x/**", ["x/c.jsonl", "x/y/e.jsonl"]),
        (".*.jsonl", [".hidden.jsonl"]),
    ],
)
def test_a_glob_names_the_same_files_here_and_in_a_bucket(job, read, here, pattern, expected):
    assert read(job(f"'d/{pattern}'").job.train.data.path) == [f"d/{name}" for name in expected]
    glob = globs.of_url(f"s3://bucket/d/{pattern}")
    keys = sorted(f"s3://bucket/{name}" for name in FILES)
    matched = [key for key in keys if key.startswith(glob.root) and glob.matches(key.removeprefix(f"{glob.root}/"))]
    assert matched == [f"s3://bucket/d/{name}" for name in expected]


def test_real_names_may_look_like_globs(job, save, read):
    save("d/[ab].jsonl", [{"text": "real"}])
    save("set [v2]/one.jsonl", [{"text": "in a real folder"}])
    assert read(job("'d/[ab].jsonl'").job.train.data.path) == ["real"]
    assert read(job("'set [v2]/*.jsonl'").job.train.data.path) == ["in a real folder"]


def test_a_link_in_a_circle_gives_no_file_twice(job, read, here):
    (here / "d/x/y/up").symlink_to(here / "d/x")
    assert read(job("'d/x/**/*.jsonl'").job.train.data.path) == ["d/x/c.jsonl", "d/x/y/e.jsonl"]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("'d/*.json'", r"launch.yaml:1: train.data.path: .*/d/\*.json matches no file"),
        ("'e/*.jsonl'", r"/e/\*.jsonl matches no file"),
        ("'d/x*'", "matches no data file, only others such as x"),
        ("{path: d, eval: 'test*'}", r"train.data.eval: .*test\* matches no file"),
        ("{path: 'd/*.jsonl', split: test}", "split: has an effect only on a Hub set or a folder"),
        ("'s3://bucket/a.jsonl?Signature=secret'", "without a query. Give one"),
    ],
)
def test_bad_globs(job, data, expected):
    with pytest.raises(InputError, match=expected):
        job(data)


def test_matches_that_are_not_read_are_reported(job, save):
    save("d/notes.docx", "")
    save("d/README.md", "")
    other, folder, harmless = data_checks.local_warnings(job("'d/*'").job.train)
    assert "notes.docx is skipped" in other + folder and "d/x is skipped: it is a folder" in other + folder
    assert harmless.startswith("not used in training: ") and harmless.endswith("README.md")


def test_a_folder_that_a_glob_matches_in_a_bucket_is_reported_from_the_copy(save, here, monkeypatch):
    monkeypatch.setattr(bucket, "S3Store", lambda *_, **__: obstore.store.MemoryStore())
    store = bucket.BucketStore(BucketAccess("s3://bucket/d"), dict)
    for name in ("a.jsonl", "spark.jsonl/x/part-0.jsonl", "spark.jsonl/part-1.jsonl", "other/b.jsonl"):
        store.write(name, b'{"text": "t"}')
    entries = bundles.matched_entries(globs.Glob(store.url, "*.jsonl"), store.listing())
    assert [entry.path for entry in entries] == ["a.jsonl", "spark.jsonl/"]
    store.fetch("", entries, here / "copy")
    (warning,) = rows.check(rows.Source(f"{here}/copy/*.jsonl")).warnings()
    assert "spark.jsonl is skipped: it is a folder" in warning


def test_hosts_get_only_the_files_that_matched_at_submission(job, save, read, here):
    job_file = job("{path: 'd/**/[ac].jsonl', eval: 'd/b*'}", "setup: 'true'")
    inputs = job_files.bundle_inputs(job_file.job)
    assert {name: [entry.path for entry in bundle.entries] for name, bundle in inputs.items()} == {
        "train.data": ["a.jsonl", "x/c.jsonl"],
        "train.eval": ["b.jsonl"],
    }
    assert not {"d/a.jsonl", "d/b.jsonl", "d/x/c.jsonl"} & set(job_files.select_code(job_file))
    save("d/c.jsonl", [{"text": "written later"}])
    bundle, host = inputs["train.data"], here / "host [1]"
    bundles.snapshot(Path(bundle.root), [entry.path for entry in bundle.entries], host / bundle.digest)
    assert read(host / bundle.location) == ["d/a.jsonl", "d/x/c.jsonl"]
