"""`launch data`, the check before hosts are made, and the sets that training gets."""

import json
import random
from pathlib import Path

import pytest

from podlaunch import api
from podlaunch.errors import InputError
from podlaunch.runs.submit import data_checks
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.train.data import dataset, precheck
from podlaunch_payload.train.objectives import OBJECTIVES

ROWS = [{"prompt": f"q{number}", "completion": f"a{number}"} for number in range(10)]
TOO_LONG = {"prompt": "x" * 100, "completion": "never seen"}
CUT = {"prompt": "q", "completion": "z" * 100}


@pytest.fixture
def job(save, here, make_tokenizer):
    make_tokenizer().save_pretrained(here / "model")
    save("model/config.json", "{}")
    save("launch.yaml", "train:\n  model: model\n  data: d.jsonl\n  args: {max_length: 40}\n")

    def settle(rows, *overrides):
        save("d.jsonl", rows)
        return load_job(Path("launch.yaml"), overrides).job.train

    return settle


def test_the_command_marks_what_is_trained_and_keeps_text_as_text(job, launch, here):
    job([{"prompt": "\x1b[2Jq", "completion": "[b]안녕"}, ROWS[0], TOO_LONG])
    done = launch("data", here / "launch.yaml", "--show", "1", "--set", "train.args.max_length=50")
    assert "  context | \\x1b[2Jq\\n\n" in done.stdout and "  trained > [b]안녕</s>\n" in done.stdout
    assert "d.jsonl:3: 138 tokens, left out" in done.stdout and "3 read, 2 usable" in done.stdout
    assert done.stderr.startswith("warning: 1 of 3 rows are left out: no answer within 50 tokens")
    shown = launch.json("data", here / "launch.yaml")
    assert [shown[key] for key in ("rows", "usable_rows", "tokens", "trained_tokens")] == [3, 2, 40 + 32, 8 + 3]


def test_the_counts_are_those_of_the_sets_that_training_gets(job, make_tokenizer, capsys):
    recipe = job([*ROWS, TOO_LONG, CUT, {"text": ""}], "train.data.eval=0.3")
    summary = api.inspect_data(overrides=["train.data.eval=0.3"])
    training, evaluation = dataset.build(recipe, make_tokenizer(), 40, seed=1)
    labels = [row["labels"][:40] for row in (*training, *evaluation)]
    assert (summary.rows, summary.truncated_rows, summary.lengths.median, summary.lengths.max) == (13, 1, 32, 138)
    assert (summary.train_rows, summary.eval_rows) == (len(training), len(evaluation)) == (8, 3)
    assert summary.tokens == sum(map(len, labels))
    assert summary.trained_tokens == sum(label != -100 for row in labels for label in row)
    assert len(summary.warnings) == 3
    assert capsys.readouterr().out.splitlines() == [f"warning: {warning}" for warning in summary.warnings]


def test_rows_are_held_out_by_a_seeded_shuffle_of_the_usable_ones(job, make_tokenizer):
    tokenizer, order = make_tokenizer(), list(range(10))
    random.Random(42).shuffle(order)
    built = dataset.build(job([TOO_LONG, *ROWS], "train.data.eval=4"), tokenizer, 40, seed=42)
    numbers = [[int(tokenizer.decode(row["input_ids"][-2])) for row in part] for part in built]
    assert numbers == [order[4:], order[:4]]
    assert built[0].column_names == ["input_ids", "labels"] and built[0].cache_files


def test_evaluation_from_a_file_or_a_folders_split(job, save):
    job(ROWS)
    save("set/train.jsonl", ROWS)
    save("set/test.csv", "question;answer\nq;a\n")
    for overrides in (["train.data.eval=set/test.csv"], ["train.data=set", "train.data.eval=test"]):
        summary = api.inspect_data(overrides=overrides)
        assert (summary.rows, summary.train_rows, summary.eval_rows) == (10, 10, 1)


def test_the_check_counts_small_data_and_stops_early_in_large(job, monkeypatch, here):
    recipe = job([ROWS[0], TOO_LONG, ROWS[1] | {"id": 7}])
    left_out, unread = data_checks.check_usable(recipe, None)
    assert "1 of 3 rows are left out" in left_out and "d.jsonl:2" in left_out and unread == "not used in training: 'id'"
    monkeypatch.setattr(precheck, "_SMALL_BYTES", 10)
    assert data_checks.check_usable(recipe, None) == [left_out, unread]  # it has been tokenized already
    monkeypatch.setenv("LAUNCH_CACHE", str(here / "empty"))
    assert data_checks.check_usable(recipe, None) == [unread]
    with pytest.raises(InputError, match="none of 2 rows has an answer within its first 40 tokens"):
        data_checks.check_usable(job([TOO_LONG] * 2), None)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.data.eval=1", "leaves none of 1 usable rows"),
        ("train.data.encoding=korea", "'korea' is not an encoding"),
        ("train.data.sheet=2024", "train.data.sheet: has an effect only on a workbook"),
        ("train.data.columns.promt=x", "Did you mean 'prompt'"),
        ("train.args.max_length=0", "is not a number of tokens"),
        ("train.model=bare", "tokenizer"),
    ],
)
def test_bad_settings(job, save, override, expected):
    job([ROWS[0], TOO_LONG])
    save("bare/config.json", json.dumps({"model_type": "gpt2"}))
    with pytest.raises(InputError, match=expected):
        api.inspect_data(overrides=[override])


def test_settings_reach_a_host_unchanged(job, save):
    recipe = job(ROWS, "train.data.encoding=1252", "train.data.columns={prompt: prompt}")
    on_host = load_job(save("host.yaml", json.dumps({"train": {"model": "model", "data": recipe.data.model_dump()}})))
    assert on_host.job.train.data == recipe.data


def test_a_script_has_no_rows_to_show(save):
    save("launch.yaml", "module: mine\n")
    with pytest.raises(InputError, match="has no `train` section"):
        api.inspect_data()


def test_the_length_limit_follows_the_trainers_settings():
    settings = [{}, {"max_length": None}, {"truncation_mode": "keep_end"}, {"packing": True}]
    settings.append({"packing": True, "packing_strategy": "wrapped"})
    assert [OBJECTIVES["sft"].length_limit(args) for args in settings] == [1024, None, None, 1024, None]


def test_a_job_file_of_endless_values_is_refused_where_they_pass_the_limit(save):
    with pytest.raises(InputError, match=r"launch.yaml:\d{4,5}: over 10,000 keys and values"):
        load_job(save("launch.yaml", "args:\n" + "- 1\n" * 200_000))
