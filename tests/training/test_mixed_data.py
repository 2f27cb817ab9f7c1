"""Mixtures of files, globs and buckets, trained on real hosts."""

import itertools
import json
import shutil

import pytest

from support import preferences, prompts
from support.training import losses, use_one_host, weights

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
long = pytest.mark.long


def lines(numbers):
    rows = ({"prompt": f"What is {number}?", "completion": f"It is {number * 7}."} for number in numbers)
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_job(launch, tiny, *more, **args):
    launch.write("chats.jsonl", lines(range(8)))
    launch.write("tools/a.jsonl", lines(range(10, 13)))
    launch.write("tools/b.jsonl", lines(range(13, 16)))
    launch.write("tools/unmatched.csv", "text\nnot for hosts\n")
    launch.write("held/one.jsonl", lines([13, 99]))
    data = [
        {"path": "chats.jsonl", "weight": 3, "eval": 2},
        {"path": "tools/*.jsonl", "weight": 1, "eval": "held/*.jsonl"},
        *more,
    ]
    args = {"max_steps": 10, "save_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 2} | args
    train = {"model": str(tiny.model), "data": data, "args": args | {"learning_rate": 3e-3}}
    launch.write_job({"name": "r", "engine": "torchrun", "train": train})


def write_job_with_bucket(launch, tiny, cloud):
    root = cloud.storage.make("s3://mine")
    for name, numbers in (("x/one.jsonl", [20, 21]), ("y/two[1].jsonl", [22]), ("y/unmatched.json", [23])):
        cloud.storage.put(f"{root}/set/{name}", lines(numbers).encode())
    write_job(launch, tiny, {"path": f"{root}/set/*/*.jsonl", "weight": 1})
    return root


@long
def test_globs_in_a_bucket(launch, tiny, cloud):
    root = write_job_with_bucket(launch, tiny, cloud)
    assert [source["drawn_rows"] for source in launch.json("data")["sources"]] == [18, 6, 6]
    assert launch.json("data", "--set", f"train.data={root}/set/y/two[1].jsonl")["rows"] == 1
    assert "matches no file" in launch("data", "--set", f"train.data.2={root}/set/*.jsonl", expect=2).stderr


def test_a_mixture_resumes_bit_for_bit_after_its_project_has_moved_and_gained_a_file(launch, tiny, cloud):
    write_job_with_bucket(launch, tiny, cloud)
    assert "1 of 2 evaluation rows of " in launch("run").stderr
    unbroken = losses(launch), weights(launch)
    assert [record["step"] for record in launch.metrics() if record.get("epoch") == 1] == [8]  # 30 rows, 4 a step
    on_hosts = [path.name for path in launch.home.glob("stacks/**/host-1/**/*.*")]
    assert "two[1].jsonl" in on_hosts and not [name for name in on_hosts if name.startswith("unmatched")]
    assert "Hash of train.data.1.eval" in (launch.results() / "report.html").read_text()

    launch.write("tools/c.jsonl", lines([50]))
    launch.folder = launch.folder.rename(launch.root / "moved [2]")
    shutil.rmtree(launch.results() / "model")
    launch("resume", "--step", "6", "-y", "--set", "train.data.1.strict=false")
    assert (losses(launch), weights(launch)) == unbroken


@long
def test_one_host_and_two_draw_the_same_rows(launch, tiny):
    write_job(launch, tiny, train_sampling_strategy="sequential")
    launch.write("stacks/Pulumi.yaml", "name: two")
    launch.write("stacks/Pulumi.one.yaml", "config: {'podlaunch:kind': local, 'podlaunch:hosts': 1}")
    launch("run")
    launch("run", "--stack", "one", "--name", "alone", "--set", "train.args.per_device_train_batch_size=4")
    # Rows differ in length, so a step's number of tokens tells its rows from others.
    two, one = ([record["num_tokens"] for record in launch.metrics(run) if "loss" in record] for run in ("r", "alone"))
    assert one == two and len({after - before for before, after in itertools.pairwise(one)}) > 2


@long
def test_a_packed_mixture_is_rehearsed(launch, tiny):
    write_job(launch, tiny, packing=True, max_length=64)
    checks = {check["name"]: check for check in launch.json("rehearse")["checks"]}
    assert checks["compare"]["status"] == "passed" and "1 of 2 evaluation rows of " in checks["data"]["detail"]


@long
@pytest.mark.parametrize("shapes", [("turns", "text"), ("labelled-turns", "labelled-text")])
def test_preferences_of_two_shapes_are_mixed(launch, tiny, shapes):
    first, second = (preferences.recipe_for(launch.folder, tiny.model, shape, "lora") for shape in shapes)
    data = [first["data"] | {"weight": 1}, second["data"] | {"weight": 1, "limit": 4}]
    launch.write_job({"name": "r", "engine": "torchrun", "train": first | {"data": data}})
    launch("run")
    assert [record["epoch"] for record in launch.metrics() if "eval_loss" in record][-1] == 1  # 28 rows, 8 a step


@long
def test_grpo_mixes_sources_that_have_other_columns(launch, tiny):
    first = prompts.recipe_for(launch.folder, tiny.model)
    rows = [
        {"prompt": prompts.said("user", f"Say {word}"), "weight": 1, "facts": {"number": 1}, "word": word}
        for word in "ab"
    ]
    prompts.write_rows(launch.folder / "words.jsonl", rows)
    data = [first["data"] | {"weight": 9, "limit": 6}, {"path": "words.jsonl", "weight": 3}]
    use_one_host(launch)
    launch.write_job(
        {"name": "r", "engine": "plain", "train": first | {"data": data, "args": first["args"] | {"max_steps": 8}}}
    )
    launch("run")
    assert [record["epoch"] for record in launch.metrics() if "loss" in record][-1] == 1  # 8 prompts, 1 a step
