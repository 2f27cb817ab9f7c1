"""The table of objectives. A made-up pairwise objective shows that shared code follows an entry."""

import json

import pytest

from podlaunch import api
from podlaunch.errors import InputError
from podlaunch.runs.definition import Definition
from podlaunch.spec import schema
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.train.data import dataset, tokens
from podlaunch_payload.train.objectives import OBJECTIVES
from podlaunch_payload.train.objectives.base import Cost, EncodedRow, Objective
from support.models import LLAMA_8B, write_job

SIDES = ("better", "worse")
PAIR = {"better": "good", "worse": "so bad"}


class Pairwise(Objective):
    """Each row has a better and a worse text, and a frozen copy of the model scores both."""

    name = "pairwise"
    parts = SIDES
    engines = frozenset({"torchrun"})
    config_class = "PairConfig"
    token_arguments = ()
    trainer = "no_such_module:build"

    def is_header(self, names, columns):
        return all(columns.get(side, side) in names for side in SIDES)

    def parse_row(self, place, fields, context):
        layout = {side: context.columns.get(side, side) for side in SIDES}
        if not fields.keys() >= set(layout.values()):
            raise InputError("a pair needs both sides.")
        return {side: fields[name] for side, name in layout.items()}, layout

    def sequences(self, row):
        return list(row.values())

    def encoder(self, tokenizer, args, max_length):
        encode_text = tokens.Encoder(tokenizer, max_length)

        def encode(row, layout):
            sides = {side: encode_text(text) for side, text in row.items()}
            return EncodedRow(sides, {f"{side}_ids": sides[side].input_ids for side in SIDES} | {"margin": 0.5})

        return encode

    def cost(self, args, is_adapter):
        return Cost(2, model_copies=1 if is_adapter else 2, extra_forward_passes=1, has_tiled_loss=True)

    def pinned_fields(self):
        types = {"beta": "float", "max_length": "int", "activation_checkpointing": "bool"}
        return {name: {"types": [kind], "choices": []} for name, kind in types.items()}


@pytest.fixture
def pairwise(monkeypatch):
    monkeypatch.setitem(OBJECTIVES, Pairwise.name, Pairwise())


@pytest.fixture
def job(here, save, make_tokenizer):
    make_tokenizer().save_pretrained(here / "model")
    save("model/config.json", "{}")

    def load(rows, **train):
        save("d.jsonl", rows)
        return load_job(save("launch.yaml", json.dumps({"train": {"model": "model", "data": "d.jsonl", **train}}))).job

    return load


def test_an_unknown_objective_is_an_error_that_lists_the_choices(job, pairwise):
    with pytest.raises(
        InputError, match=r"train.objective: 'sfft' is not an objective. Choose from: sft, dpo, .*pairwise"
    ):
        job([PAIR], objective="sfft")


def test_only_an_objective_other_than_the_default_is_stored(job, pairwise):
    unnamed = job([{"text": "a"}])
    stored = unnamed.model_dump(mode="json")
    assert "objective" not in stored["train"]
    assert job([{"text": "a"}], objective="sft").model_dump(mode="json") == stored
    assert Definition(stored, None, None, None, {}).job == unnamed and unnamed.train.objective == "sft"
    assert job([PAIR], objective="pairwise").model_dump()["train"]["objective"] == "pairwise"


def test_the_job_check_follows_the_objective(job, pairwise):
    assert job([PAIR], objective="pairwise", args={"beta": "0.1"}).train.args == {"beta": 0.1}
    for rows, train, problem in (
        ([PAIR, {"text": "a"}], {}, "d.jsonl:2: a pair needs both sides"),
        ([PAIR], {"args": {"packing": True}}, "train.args.packing: not a field of PairConfig"),
        ([PAIR], {"data": {"path": "d.jsonl", "columns": {"text": "a"}}}, "Choose from: better, worse"),
    ):
        with pytest.raises(InputError, match=problem):
            job(rows, objective="pairwise", **train)
    with pytest.raises(InputError, match="not a field of SFTConfig"):
        job([{"text": "a"}], args={"beta": 0.1})
    recipe = schema.job_schema()["$defs"]["Recipe"]["properties"]
    assert recipe["objective"]["enum"] == list(OBJECTIVES) and "beta" in recipe["args"]["properties"]


def test_launch_data_and_the_training_set_follow_the_objective(job, pairwise, save, make_tokenizer):
    save("d.csv", "A title\nyes,no\ngood,so bad\n")
    recipe = job([], objective="pairwise", data={"path": "d.csv", "columns": {"better": "yes", "worse": "no"}}).train
    summary = api.inspect_data()
    shown = {row.place.rpartition("/")[2]: row.spans[0].text for row in summary.shown}
    assert shown == {"d.csv:3 (better)": "good</s>", "d.csv:3 (worse)": "so bad</s>"}
    assert (summary.rows, summary.tokens, summary.trained_tokens, summary.lengths.max) == (1, 5 + 7, 4 + 6, 7)
    assert summary.columns == {"better": "yes", "worse": "no"}
    training, _ = dataset.build(recipe, make_tokenizer(), None, 0)
    better, worse = (row.input_ids for row in summary.shown)
    assert list(training) == [{"better_ids": better, "worse_ids": worse, "margin": 0.5}]


def plan(here, objective, method, engine="torchrun"):
    small = LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 1000}
    args = {"max_length": 512, "activation_checkpointing": True}
    write_job(here, small, method=method, job={"engine": engine}, train={"objective": objective}, **args)
    row = dict.fromkeys(SIDES if objective == "pairwise" else ["text"], "word " * 600)
    (here / "rows.jsonl").write_text((json.dumps(row) + "\n") * 64)
    return api.plan(stack="g6")  # one GPU, so a step is all arithmetic


@pytest.mark.parametrize(("method", "frozen_copies"), [("lora", 0), ("full", 1)])
def test_the_plan_follows_the_objectives_cost(here, pairwise, method, frozen_copies):
    single, paired = (plan(here, name, method) for name in ("sft", "pairwise"))
    assert (paired.tokens, paired.steps, paired.global_batch) == (2 * single.tokens, single.steps, single.global_batch)
    one, two = single.memory.device.parts, paired.memory.device.parts
    assert two["activations"] == pytest.approx(2 * one["activations"])
    assert two["weights"] == one["weights"]
    assert two.get("reference model", 0) == pytest.approx(frozen_copies * 4 * single.parameters)
    assert two["optimizer"] == one["optimizer"]
    assert paired.step_seconds[0] > 2 * single.step_seconds[0]


def test_an_engine_that_the_objective_lacks_is_refused(here, pairwise):
    refused = plan(here, "pairwise", "lora", engine="deepspeed")
    assert refused.fits is False
    assert "engine: `objective: pairwise` does not run under deepspeed. Use torchrun" in refused.reasons[0]


def test_the_schema_accepts_the_values_of_every_objective_for_a_field_that_they_share(pairwise, monkeypatch):
    monkeypatch.setattr(Pairwise, "pinned_fields", lambda _: {"loss_type": {"types": ["list"], "choices": ["hinge"]}})
    loss_type = schema.job_schema()["$defs"]["Recipe"]["properties"]["args"]["properties"]["loss_type"]
    assert loss_type["type"][:2] == ["string", "array"] and {"nll", "kto", "hinge"} <= set(loss_type["examples"])
