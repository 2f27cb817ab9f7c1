"""Every file name has a key of its own in a bucket, and keys that the first release stored still open."""

import itertools
import os

import pytest

from podlaunch_payload.helper import files
from podlaunch_payload.store.access import BucketAccess
from podlaunch_payload.store.bucket import BucketStore, file_key

NAMES = ["a\n", "a%0A", "a%250A", "a%25", "a%", "a%20", "a ", "a#[1]?", "a%23%5B1%5D%3F", "a+", "é", "%C3%A9"]
NOT_UTF_8 = [os.fsdecode(b"a\xff"), "a%ED%B3%BF"]


def test_no_two_names_share_a_key():
    pieces = ["%", "25", "0A", "\n", "ED", "%B3", "%BF", "\udcff"]
    names = {"".join(each) for length in range(1, 6) for each in itertools.product(pieces, repeat=length)}
    assert len({file_key("part", name) for name in names}) == len(names)


@pytest.mark.parametrize("name", ["model.safetensors", "a b/100%.txt", "a%20b", "a%25", "é"])
def test_an_ordinary_name_is_its_own_key(name):
    assert file_key("part", name) == f"part/{name}"


@pytest.fixture
def store(cloud):
    access = BucketAccess(cloud.storage.make("s3://mine/runs"), "us-east-1", cloud.urls["aws"])
    return BucketStore(access, lambda: {"access_key_id": "made-up", "secret_access_key": "made-up"})


def tree(root, names):
    root.mkdir()
    for number, name in enumerate(names):
        (root / name).write_text(f"{number:03}")  # of one size, so that only the bytes tell them apart
    return files.describe(root)


def test_files_come_back_under_their_own_names_also_from_older_keys(store, cloud, tmp_path):
    tree(tmp_path / "new", NAMES + NOT_UTF_8)
    (tmp_path / "new/empty%0A").touch()
    entries = files.describe(tmp_path / "new")
    store.send(tmp_path / "new", entries[:3], "new")  # an upload that was cut off
    store.send(tmp_path / "new", entries, "new")
    assert len(store.listing("new")) == len(entries) and store.missing_files("new", entries) == []
    store.fetch("new", entries, tmp_path / "new-back")
    assert files.describe(tmp_path / "new-back") == entries

    entries = tree(tmp_path / "old", ["b\n", "a%0A", "a%250A"])
    for key, name in {"b%0A": "b\n", "a%0A": "a%0A", "a%250A": "a%250A"}.items():
        cloud.storage.put(f"{store.url}/old/{key}", (tmp_path / "old" / name).read_bytes())
    assert store.missing_files("old", entries) == [] and all(store.holds("old", entry) for entry in entries)
    store.fetch("old", entries, tmp_path / "old-back")
    assert files.describe(tmp_path / "old-back") == entries

    store.fetch("old", store.listing("old"), tmp_path / "input")
    assert sorted(os.listdir(tmp_path / "input")) == ["a%0A", "a%250A", "b%0A"]
