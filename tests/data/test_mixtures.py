"""Lists of sources: what an epoch draws, what is evaluated, and how each command follows them."""

import dataclasses
import json
import random
from collections import Counter
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

from podlaunch import api
from podlaunch.checkpoints.layouts import layout_of
from podlaunch.cli.commands.data import command
from podlaunch.deploy.bundles import Bundle
from podlaunch.errors import InputError
from podlaunch.rehearse import small_job
from podlaunch.runs import job_files
from podlaunch.runs.definition import Definition
from podlaunch.runs.submit import changes, checking, data_checks
from podlaunch.sizing.job_inputs import JobInputs
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.train.data import dataset, mixture, templates

WEIGHTED = "[{path: a.jsonl, weight: 3}, {path: b.jsonl, weight: 1}]"


def texts(letter, count):
    return [{"text": f"{letter}{number}"} for number in range(count)]


@pytest.fixture
def job(save, here, make_tokenizer):
    make_tokenizer().save_pretrained(here / "model")
    save("model/config.json", "{}")
    save("a.jsonl", texts("a", 8))
    save("b.jsonl", texts("b", 10))

    def settle(data, *overrides):
        return load_job(save("launch.yaml", f"train:\n  model: model\n  data: {data}\n"), overrides).job.train

    return settle


@pytest.fixture
def built(make_tokenizer):
    def texts_of_sets(recipe, seed=42):
        tokenizer = make_tokenizer()
        sets = dataset.build(recipe, tokenizer, None, seed)
        return [[tokenizer.decode(row["input_ids"], skip_special_tokens=True) for row in rows or ()] for rows in sets]

    return texts_of_sets


@pytest.mark.parametrize(
    ("sizes", "weights", "expected"),
    [
        ([8, 10], [None, None], [8, 10]),
        ([8, 10], [3, 1], [30, 10]),
        ([100, 10], [3, 1], [100, 33]),
        ([7, 3], [0.7, 0.3], [7, 3]),
        ([8, 10], [3, None], [30, 10]),
        ([5], [9], [5]),
    ],
)
def test_an_epoch_is_the_shortest_draw_that_has_the_shares_and_every_row(sizes, weights, expected):
    assert mixture.rows_drawn(sizes, weights) == expected


def test_no_weights_leave_a_row_out():
    chance = random.Random(0)
    for _ in range(200):
        sizes, weights = [chance.randint(1, 999) for _ in "abc"], [chance.uniform(0.01, 9) for _ in "abc"]
        drawn = mixture.rows_drawn(sizes, weights)
        assert min(count - size for count, size in zip(drawn, sizes, strict=True)) == 0


def test_an_epoch_that_would_fill_memory_is_refused():
    with pytest.raises(InputError, match=r"train.data\[1\] has so small a weight .* `limit`"):
        mixture.rows_drawn([10, 1_000_000], [1, 0.001])


def test_the_draw_has_the_shares_and_repeats_rows_evenly(job, built):
    training, _ = built(recipe := job(WEIGHTED))
    counts = Counter(training)
    assert sorted(counts[f"a{number}"] for number in range(8)) == [3, 3, 4, 4, 4, 4, 4, 4]
    assert [counts[f"b{number}"] for number in range(10)] == [1] * 10
    assert built(recipe, seed=1)[0] != training
    # A resumed run builds the draw again, so it may never change.
    assert training[:8] == ["a1", "a4", "b4", "a4", "b7", "a6", "b9", "a5"]


def test_without_weights_the_sources_are_joined_and_shuffled(job, built):
    training, _ = built(job("[a.jsonl, b.jsonl]"))
    assert sorted(training) == [row["text"] for row in texts("a", 8) + texts("b", 10)]
    assert {text[0] for text in training[:8]} == {"a", "b"}


def test_a_list_of_one_trains_as_the_source_alone(job, built):
    assert built(job("[{path: b.jsonl, eval: 2}]")) == built(job("{path: b.jsonl, eval: 2}"))


def test_held_out_rows_are_never_drawn_and_each_is_evaluated_once(job, built, save):
    save("test.jsonl", texts("t", 3))
    save("c.jsonl", texts("c", 2))
    overrides = ["train.data.2={path: c.jsonl, weight: 1}", "train.data.eval=test.jsonl", "train.data.0.eval=2"]
    training, evaluation = built(job(WEIGHTED, *overrides))
    assert [text[0] for text in evaluation] == list("aattt") and not set(evaluation) & set(training)
    assert Counter(text[0] for text in training) == {"a": 30, "b": 10, "c": 10} and len(set(training)) == 6 + 10 + 2


@pytest.mark.parametrize("order", ["[chat.csv, a.jsonl]", "[a.jsonl, chat.csv]"])
def test_a_base_model_gets_a_template_if_any_source_has_chats(job, save, make_tokenizer, order):
    save("chat.csv", "prompt,completion\nq,a\n")
    dataset.build(job(order), tokenizer := make_tokenizer(), None, 0)
    assert tokenizer.chat_template == templates.PLAIN_TEMPLATE


def test_the_summary_describes_each_source_and_the_sets_that_training_gets(job, built, save, here):
    save("sheet.csv", "Ticket;Reply\nq;a\nr;b\ns;c\n")
    sheet = "{path: sheet.csv, weight: 1, limit: 2, columns: {prompt: Ticket, completion: Reply}}"
    recipe = job(f"[{{path: a.jsonl, weight: 3, eval: 2}}, {sheet}, {{path: b.jsonl, weight: 2}}]")
    summary = api.inspect_data(show=1)
    assert [(Path(one.path).name, one.rows, one.drawn_rows, one.repeats) for one in summary.sources] == [
        ("a.jsonl", 8, 15, 2.5),
        ("sheet.csv", 2, 5, 2.5),
        ("b.jsonl", 10, 10, 1),
    ]
    assert [one.share for one in summary.sources] == pytest.approx([3 / 6, 1 / 6, 2 / 6])
    assert [one.tokens for one in summary.sources] == [8 * 3, 2 * 30, 10 * 3]
    assert summary.sources[1].token_share == pytest.approx(150 / 225)
    assert (summary.rows, summary.train_rows, summary.eval_rows) == (20, *map(len, built(recipe)))
    assert [(row.source, Path(row.place).name) for row in summary.shown] == [
        (0, "a.jsonl:1"),
        (1, "sheet.csv:2"),
        (2, "b.jsonl:1"),
    ]
    assert summary.warnings == []


def test_the_command_prints_a_table_of_the_sources(job, here):
    job(WEIGHTED)
    lines = [line.split() for line in CliRunner().invoke(command).stdout.splitlines()]
    assert lines[-2:] == [
        ["0", "3", "8", "24", "0", "30", "75.0%", "75.0%", "3.75"],
        ["1", "1", "10", "30", "0", "10", "25.0%", "25.0%", "1.00"],
    ]
    (only,) = json.loads(CliRunner().invoke(command, ["--json", "--set", "train.data=b.jsonl"]).stdout)["sources"]
    assert (only["path"], only["rows"], only["share"]) == (str(here / "b.jsonl"), 10, 1)


def test_a_plan_and_a_rehearsal_count_what_an_epoch_draws(job, save, here):
    save("b.jsonl", [{"text": f"{number:09}"} for number in range(110)])
    recipe = job(WEIGHTED, "train.data.1.eval=100")
    api.inspect_data()
    size = JobInputs(recipe, "").data
    assert (size.rows, size.held_out, size.tokens, size.lengths) == (140, 100, 30 * 3 + 110 * 10, [[3, 30], [10, 110]])
    small = small_job.with_few_rows(recipe, here, size, 2)
    assert [(data.limit, data.eval, data.weight) for data in small.mixture] == [(96, None, 3), (96, 2, 1)]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("[{path: a.jsonl, weight: 3}, b.jsonl]", "train.data[1] has no weight, so it counts as 1 and gets 25.0%"),
        ("{path: a.jsonl, weight: 3}", "train.data has one source, so its weight has no effect"),
        ("[{path: a.jsonl, weight: 20}, {path: b.jsonl, weight: 1}]", "a.jsonl 25 times"),
        ("[a.jsonl, '*.jsonl']", "a.jsonl is read by train.data[0] and train.data[1]"),
    ],
)
def test_surprising_mixtures_get_a_warning_also_before_a_run(job, data, expected):
    recipe = job(data)
    (warning,) = api.inspect_data().warnings
    assert expected in warning and recipe.warnings() + data_checks.local_warnings(recipe) == [warning]


def test_a_plan_does_not_blame_a_remote_source_for_a_local_fault(job, save):
    recipe = job("[a.jsonl, org/set]")
    save("a.jsonl", "not a row")
    with pytest.raises(InputError, match=r"a\.jsonl:1"):
        _ = JobInputs(recipe, "").data


def test_a_split_that_another_source_reads_is_not_called_skipped(job, save):
    save("set/train.jsonl", texts("s", 2))
    save("set/extra.jsonl", texts("e", 2))
    recipe = job("[set, {path: set, split: extra}]")
    assert api.inspect_data().warnings == data_checks.local_warnings(recipe) == []


def test_evaluation_rows_that_any_source_trains_on_get_a_warning(job, built, save, here, capsys):
    save("test.csv", "text\nnew\nb7\nb2\n")
    recipe = job("[{path: a.jsonl, eval: test.csv}, b.jsonl]")
    (warning,) = api.inspect_data().warnings
    assert warning.startswith(f"2 of 3 evaluation rows of {here}/test.csv also occur in the training data")
    assert f"first at {here}/test.csv:3, which equals {here}/b.jsonl:8" in warning
    assert data_checks.local_warnings(recipe) == [warning]
    built(recipe)
    assert capsys.readouterr().out == f"warning: {warning}\n"
    assert api.inspect_data(overrides=["train.data.1.limit=2"]).warnings == []


@pytest.mark.parametrize("seed", [0, 42])
def test_held_out_rows_with_a_copy_in_training_are_counted(job, built, save, seed):
    save("a.jsonl", texts("a", 20) + texts("a", 10))
    recipe = job("{path: a.jsonl, eval: 0.5}")
    training, evaluation = built(recipe, seed)
    (warning,) = api.inspect_data(overrides=[f"train.args.seed={seed}"]).warnings
    assert warning.startswith(f"{sum(text in training for text in evaluation)} of 15 rows held out of ")
    (before_run,) = data_checks.local_warnings(recipe)
    assert before_run.startswith("20 of 30 rows of ") and "a held-out row may also be trained on" in before_run


@pytest.mark.parametrize(
    ("data", "override", "expected"),
    [
        ("[]", "name=x", "train.data: the list is empty"),
        ("\n    - a.jsonl\n    - {path: b.jsonl, wieght: 2}", "name=x", r":5: train.data\[1\].wieght: .* 'weight'"),
        ("\n    - a.jsonl\n    - c.jsonl", "name=x", r":5: train.data\[1\].path: .*c.jsonl"),
        ("[a.jsonl, {weight: 2}]", "name=x", r"train.data\[1\].path: this key is required"),
        ("[a.jsonl, [b.jsonl]]", "name=x", r"train.data\[1\]: expected a set of `key: value` lines"),
        ("{path: [a.jsonl, b.jsonl]}", "name=x", "train.data.path: .* write `data: \\[A, B\\]`"),
        (WEIGHTED, "train.data.1.columns.text=body", r"train.data\[1\]: .*b.jsonl:1: .*'body'"),
        (WEIGHTED, "train.data.1=*.jsnl", r"\*.jsnl matches no file"),
        (WEIGHTED, "train.data.1.weight=0", r"--set: train.data\[1\].weight: expected greater than 0"),
        (WEIGHTED, "train.data.1.weight=true", "not a true-or-false setting"),
        (WEIGHTED, "train.data.1.sheet=2024", r"train.data\[1\].sheet: has an effect only on a workbook"),
        (WEIGHTED, "train.data.eval=8", r"train.data\[0\].eval: leaves none of 8 rows"),
        (WEIGHTED, "train.data.3.weight=1", "train.data has no item 3. They count from 0, and 2 adds one"),
        (WEIGHTED, "train.data.path=a.jsonl", "Name an item, as in train.data.0.path"),
    ],
)
def test_an_error_names_the_source(job, data, override, expected):
    with pytest.raises(InputError, match=expected):
        job(data, override)


@pytest.mark.parametrize(
    ("data", "overrides", "expected"),
    [
        ("[a.jsonl, b.jsonl]", ["train.data.1.weight=2"], [{}, {"weight": 2}]),
        ("[a.jsonl, b.jsonl]", ["train.data[0].ignore=[007, x]"], [{"ignore": ["007", "x"]}, {}]),
        ("[a.jsonl, b.jsonl]", ["train.data.limit=3", "train.data.0.limit=2"], [{"limit": 2}, {"limit": 3}]),
        ("[a.jsonl, b.jsonl]", ["train.data.ignore=[x]", "train.data.0.ignore.0=y"], [{"ignore": [c]} for c in "yx"]),
        ("a.jsonl", ["train.data.0.limit=2", "train.data.1=b.jsonl"], [{"limit": 2}, {}]),
    ],
)
def test_set_changes_one_source_or_all(job, data, overrides, expected):
    sources = job(data, *overrides).mixture
    assert [Path(data.path).name for data in sources] == ["a.jsonl", "b.jsonl"]
    assert [data.model_dump(exclude_defaults=True, exclude={"path"}) for data in sources] == expected


def test_paths_in_a_list_given_to_set_start_at_the_current_folder(job, save, here):
    path = save("job/launch.yaml", "{train: {model: a/b, data: c/d}}")
    loaded = load_job(path, ["train.data=[a.jsonl, {path: 'b*.jsonl', eval: a.jsonl}]", "train.data.2=[a]*"])
    assert [data.path for data in loaded.job.train.mixture] == [
        str(here / name) for name in ("a.jsonl", "b*.jsonl", "[a]*")
    ]
    assert loaded.job.train.mixture[1].eval == str(here / "a.jsonl")


def test_each_host_gets_the_mixture_with_its_own_paths(job, save):
    save("tools/x/one.jsonl", texts("t", 2))
    job("[{path: a.jsonl, weight: 3, eval: b.jsonl}, {path: 'tools/*/*.jsonl', weight: 1}, {path: org/set, weight: 1}]")
    recipe = next(text for path, text in api.dry_run().hosts[0].files.items() if path.endswith("recipe.json"))
    local, glob, hub = json.loads(recipe)["train"]["data"]
    assert (
        local["path"].endswith("<hash>/a.jsonl") and local["eval"].endswith("<hash>/b.jsonl") and local["weight"] == 3
    )
    assert glob["path"].endswith("<hash>/*/*.jsonl") and hub["path"] == "org/set"


def test_a_checkpoint_fixes_the_weights_and_the_files_of_a_glob(job, save, here):
    job("[{path: 'a*.jsonl', weight: 3}, {path: b.jsonl, weight: 1}]")
    checked, checkpoint = checking.check(None, "local", None, []), layout_of(["trainer_state.json", "optimizer.pt"])
    fields, inputs = checked.job.model_dump(mode="json"), job_files.bundle_inputs(checked.job)
    stored = Definition(fields, checked.cluster, checked.environment, Bundle("", []), inputs, str(here / "launch.yaml"))
    stored = dataclasses.replace(stored, reads_agent_data=True)
    save("a2.jsonl", texts("late", 2))

    def amend(*overrides, sync=False, layout=checkpoint):
        return changes.amend(stored, checked.cluster, overrides, sync, layout).definition

    assert amend("train.data.1.strict=false").inputs == inputs
    with pytest.raises(api.RefusedError, match=r"train.data.0.weight cannot change.* --step 0"):
        amend("train.data.0.weight=2")
    with pytest.raises(api.RefusedError, match=r"train.data.0 has changed"):
        amend(sync=True)
    again = amend("train.data.0.weight=2", layout=None)
    assert [data.weight for data in again.job.train.mixture] == [2, 1] and again.inputs == inputs


def test_the_schema_takes_a_list_of_sources():
    validator = jsonschema.Draft202012Validator(api.job_schema())
    lists = (["a", {"path": "b", "weight": 0.5}], [], [{"path": "b", "wieght": 1}], [{"path": "b", "weight": 0}])
    assert [validator.is_valid({"train": {"model": "m", "data": data}}) for data in lists] == [True, *[False] * 3]
