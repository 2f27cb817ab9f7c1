"""Hosts that lack a job's tokenized data get it from the bucket."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support.training import losses, use_one_host

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
TOKENIZED = "Tokenized 36 rows of data.jsonl"


@pytest.fixture
def root(launch, cloud, recipe):
    """The bucket of a job whose data no cache has seen."""
    use_one_host(launch)
    recipe("full", "plain", max_steps=2, save_strategy="no")
    rows = [json.loads(line) for line in (launch.folder / "data.jsonl").read_text().splitlines()]
    launch.write("data.jsonl", "".join(json.dumps(row | {"id": os.urandom(8).hex()}) + "\n" for row in rows))
    return cloud.storage.make("s3://mine")


def run_and_empty_the_hosts_cache(launch, cloud, root):
    """Return the finished command, and the bucket's key of the Arrow file."""
    done = launch("run", f"--set=checkpoints.store={root}")
    (rows,) = (key for key in cloud.storage.keys(root) if key.endswith("/rows.arrow"))
    shutil.rmtree(Path(launch.env["LAUNCH_CACHE"], "tokenized", Path(rows).parent.name))
    return done, rows


def test_a_second_run_on_new_hosts_tokenizes_nothing_and_rm_deletes_the_tokens(launch, cloud, root):
    first, _ = run_and_empty_the_hosts_cache(launch, cloud, root)
    second, rows = run_and_empty_the_hosts_cache(launch, cloud, root)
    assert TOKENIZED in first.stdout and "Tokenized" not in second.stdout
    assert "warning: not used in training: 'id'" in second.stdout
    assert losses(launch, "r-2") == losses(launch) and len(losses(launch)) == 2
    launch("rm", "r", "-y")
    assert rows in cloud.storage.keys(root)
    launch("rm", "r-2", "-y")
    assert not cloud.storage.keys(root)


@pytest.mark.long
def test_damaged_tokens_in_the_bucket_are_replaced(launch, cloud, root):
    _, rows = run_and_empty_the_hosts_cache(launch, cloud, root)
    sound = cloud.storage.get(f"{root}/{rows}")
    cloud.storage.put(f"{root}/{rows}", sound[::-1])
    second, _ = run_and_empty_the_hosts_cache(launch, cloud, root)
    assert "the hosts tokenize the data again" in second.stderr and TOKENIZED in second.stdout
    assert cloud.storage.get(f"{root}/{rows}") == sound and losses(launch, "r-2") == losses(launch)
