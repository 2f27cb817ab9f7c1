"""The rows and the arguments of DPO and KTO, and the errors that name another objective."""

import json
import re

import pytest

from podlaunch import api, engines, paths
from podlaunch.errors import InputError, RefusedError
from podlaunch.runs.submit import checking, device_batch
from podlaunch.runs.submit.device_batch import Batch
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.train import arguments, fields
from podlaunch_payload.train.data import examples, precheck, rows
from podlaunch_payload.train.objectives import OBJECTIVES
from podlaunch_payload.yamlfile import Document
from support.models import LLAMA_8B, write_job
from support.preferences import said

TEMPLATE = (
    "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.reasoning_content ~ '~' if m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ '</s>' if m.role == 'assistant' else '|' }}{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
ASKED, GOOD, BAD = said("user", "Why?"), said("assistant", "Good."), said("assistant", "Bad.")
EARLIER = said("user", "Hi") + said("assistant", "Ho")
ANSWERS = {"chosen": "Good.", "rejected": "Bad."}
PAIR = {"prompt": "Why?", **ANSWERS}
LABELLED = {"prompt": "Why?", "completion": "Good.", "label": True}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
CALL = [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}]
HH = "\n\nHuman: Hi\n\nAssistant: Ho\n\nHuman: Why?\n\nAssistant:"
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}, {"from": "human", "value": "Why?"}]
ONE, TWO = "u:Why?|a:", "u:Hi|a:Ho</s>u:Why?|a:"


@pytest.fixture(scope="module")
def tokenizer(make_tokenizer):
    return make_tokenizer(TEMPLATE)


@pytest.fixture
def encode(save, tokenizer):
    """Returns the trainer's columns as text, with context inside an answer in brackets, and the warnings."""

    def as_text(ids):
        marked = "".join(f"[{tokenizer.decode(~id_)}]" if id_ < 0 else tokenizer.decode(id_) for id_ in ids)
        return marked.replace("][", "")

    def run(objective, content, name="d.jsonl", max_length=None, **keys):
        source = rows.Source(str(save(name, content)), objective=OBJECTIVES[objective], **keys)
        tally = examples.Tally()
        found = [
            tuple(as_text(value) if isinstance(value, list) else value for value in example.columns.values())
            for example in examples.stream(source, tokenizer, max_length, tally)
            if example.is_usable
        ]
        return found, "\n".join(tally.warnings() + tally.unused.warnings())

    return run


@pytest.fixture
def job(here, save, tokenizer):
    tokenizer.save_pretrained(here / "model")
    save("model/config.json", "{}")

    def load(objective, content=None, **train):
        save("d.jsonl", content or [{"dpo": PAIR, "kto": LABELLED}.get(objective, {"text": "a"})])
        train = {"model": "model", "data": "d.jsonl", "objective": objective, **train}
        return load_job(save("launch.yaml", json.dumps({"train": train}))).job

    return load


PAIRS = {
    "strings": (PAIR, ONE),
    "turns": ({"prompt": EARLIER + ASKED, "chosen": GOOD, "rejected": BAD}, TWO),
    "implicit": ({"chosen": EARLIER + ASKED + GOOD, "rejected": EARLIER + ASKED + BAD}, TWO),
    "implicit with system": ({"system": "S", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, "s:S|" + ONE),
    "UltraFeedback": (
        {
            "prompt": "Why?",
            "chosen": ASKED + GOOD,
            "rejected": ASKED + BAD,
            "messages": ASKED + GOOD,
            "score_chosen": 8,
        },
        ONE,
    ),
    "first question as prompt": (
        {"prompt": "Hi", "chosen": EARLIER + ASKED + GOOD, "rejected": EARLIER + ASKED + BAD},
        TWO,
    ),
    "Orca": ({"system": "S", "question": "Why?", **ANSWERS}, "s:S|" + ONE),
    "distilabel": ({"system": "", "input": "Why?", **ANSWERS}, ONE),
    "Argilla": ({"instruction": "Why?", "chosen_response": "Good.", "rejected_response": "Bad."}, ONE),
    "Alpaca": ({"instruction": "Why?", "input": "", "history": [["Hi", "Ho"]], **ANSWERS}, TWO),
    "hh-rlhf": ({"chosen": f"{HH} Good.", "rejected": f"{HH} Bad."}, TWO),
    "rm-static": ({"prompt": HH, "response": " Good.", "chosen": " Good.", "rejected": " Bad."}, TWO),
    "LLaMA-Factory": (
        {"conversations": SHAREGPT, **{side: {"from": "gpt", "value": text} for side, text in ANSWERS.items()}},
        TWO,
    ),
    "OpenAI": (
        {"input": {"messages": ASKED, "tools": TOOLS}, "preferred_output": GOOD, "non_preferred_output": BAD},
        "(f)" + ONE,
    ),
    "ms-swift": ({"messages": EARLIER + ASKED + GOOD, "rejected_response": "Bad."}, TWO),
    "plain text": ({"text": "Why?", **ANSWERS}, "Why?"),
}


@pytest.mark.parametrize(("row", "prompt"), PAIRS.values(), ids=PAIRS)
def test_each_form_of_a_pair_gives_its_prompt_and_two_answers(encode, row, prompt):
    found, warnings = encode("dpo", [row])
    assert found == [(prompt, "Good.</s>", "Bad.</s>")]
    assert not warnings or warnings.startswith("not used in training")


def test_plain_text_gets_no_template(encode):
    whole = [{"chosen": "The sky is blue", "rejected": "The sky is green"}]
    assert encode("dpo", whole) == ([("The sky is", " blue</s>", " green</s>")], "")
    assert encode("dpo", [PAIR], columns={"text": "prompt"}) == ([("Why?", "Good.</s>", "Bad.</s>")], "")
    assert encode("dpo", [PAIRS["hh-rlhf"][0]], columns={"text": "chosen"}) == ([(HH, " Good.</s>", " Bad.</s>")], "")
    assert encode("kto", [LABELLED], columns={"text": "prompt"}) == ([("Why?", "Good.</s>", True)], "")
    # The tokenizer joins " y", so the answers start where the first of them leaves the prompt's tokens.
    assert encode("dpo", [{"text": "Say ", "chosen": "yes", "rejected": "no"}])[0] == [("Say", " yes</s>", " no</s>")]


def test_calls_and_reasoning_are_scored_and_a_tools_result_is_not(encode):
    row = {"prompt": ASKED, "tools": json.dumps(TOOLS), "chosen": CALL + said("tool", "42") + GOOD, "rejected": BAD}
    assert encode("dpo", [row]) == ([("(f)" + ONE, 'f{"x": 1}</s>[t:42|a:]Good.</s>', "Bad.</s>")], "")
    mapped = {"kit": TOOLS, "messages": EARLIER + ASKED + row["chosen"], "label": 0}
    expected = [("(f)" + TWO, 'f{"x": 1}</s>[t:42|a:]Good.</s>', False)]
    assert encode("kto", [mapped], columns={"tools": "kit"}) == (expected, "")
    thought = PAIR | {"chosen_reasoning": "Hm", "rejected_thinking": "Eh"}
    assert encode("dpo", [thought]) == ([(ONE, "Hm~Good.</s>", "Eh~Bad.</s>")], "")
    assert encode("kto", [LABELLED | {"reasoning": "Hm"}]) == ([(ONE, "Hm~Good.</s>", True)], "")


def test_a_job_that_is_not_strict_finds_the_same_prompt_when_only_one_answer_has_a_call(encode):
    row = {"chosen": EARLIER + ASKED + CALL, "rejected": EARLIER + ASKED + BAD}
    assert encode("dpo", [row], strict=False) == ([(TWO, 'f{"x": 1}</s>', "Bad.</s>")], "")


@pytest.mark.parametrize(
    ("objective", "row"), [("sft", {"prompt": "Why?", "completion": "Good."}), ("kto", LABELLED)], ids=["sft", "kto"]
)
def test_a_setting_in_a_field_named_reasoning_is_not_trained_as_reasoning(encode, objective, row):
    found, warnings = encode(objective, [row | {"reasoning": "off"}])
    assert "off" not in str(found) and warnings == "not used in training: 'reasoning'"
    with pytest.raises(InputError, match="reasoning: reasoning is not read in this form"):
        encode(objective, [row | {"reasoning": "High"}])


def test_a_table_has_its_header_found_and_its_cells_of_turns_read(encode):
    as_json = json.dumps(BAD).replace('"', '""')
    table = f'My pairs\nQ,Better,Worse\nWhy?,"{ASKED + GOOD}","{as_json}"\n'  # pandas writes lists as Python
    columns = {"prompt": "q", "chosen": "better", "rejected": "worse"}
    assert encode("dpo", table, "d.csv", columns=columns)[0] == [(ONE, "Good.</s>", "Bad.</s>")]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": EARLIER + ASKED, "completion": GOOD, "label": False}, TWO),
        ({"messages": EARLIER + ASKED + GOOD, "label": False}, TWO),
        ({"conversations": [*SHAREGPT, {"from": "gpt", "value": "Good."}], "kto_tag": False}, TWO),
        ({"instruction": "Why?", "input": "", "output": "Good.", "kto_tag": "false"}, ONE),
    ],
)
def test_a_label_judges_only_the_last_answer(encode, row, prompt):
    assert encode("kto", [row])[0] == [(prompt, "Good.</s>", False)]


def test_labels_are_read_as_people_save_them(encode):
    wanted, unwanted = (
        ["TRUE", "1", "1.0", "+1", " Yes ", "good", "👍", "WAHR"],
        ["False", "0", "0.0", "-1", "n", "bad", "thumbs down", "FAUX"],
    )
    table = "prompt,completion,label\n" + "".join(f"Why?,So.,{label}\n" for label in wanted + unwanted)
    assert [label for *_, label in encode("kto", table, "d.csv")[0]] == [True] * 8 + [False] * 8


@pytest.mark.parametrize(
    ("objective", "row", "problem"),
    [
        ("dpo", PAIR | {"rejected": None}, "rejected: expected text, found nothing"),
        ("dpo", {"prompt": "Why?", "chosen": "Good."}, "a row for DPO needs `chosen` and `rejected`"),
        ("dpo", {"prompt": "Why?", "completion": "Good."}, "a row for DPO needs `chosen` and `rejected`"),
        ("dpo", ANSWERS, "no field holds the prompt"),
        ("dpo", {"chosen": ASKED + GOOD, "rejected": ASKED}, "rejected: no assistant turn follows a prompt"),
        ("dpo", PAIR | {"images": ["a.png"]}, "images: only text is trained on"),
        ("dpo", PAIR | {"reasoning": "It is the better one."}, r"reasoning: .*train.data.ignore: \[reasoning\]"),
        ("dpo", PAIR | {"passage": "The sky is blue."}, r"passage: .*train.data.columns: \{context: passage\}"),
        ("kto", LABELLED | {"label": 4}, "label: expected a label, found '?4"),
        ("kto", LABELLED | {"label": None}, "label: expected a label, found nothing"),
        ("kto", {"completion": "Good.", "label": True}, "no field holds the prompt"),
    ],
)
def test_a_damaged_row_is_named_and_suggests_no_other_objective(encode, objective, row, problem):
    with pytest.raises(InputError, match=f"d.jsonl:2: {problem}") as refusal:
        encode(objective, [PAIR if objective == "dpo" else LABELLED, row])
    assert "`objective:" not in str(refusal.value)


def test_a_prompt_under_an_unknown_name_is_not_dropped(encode):
    row = {"problem": "Why is the sky blue?", **ANSWERS}
    with pytest.raises(InputError, match=r"as in \{prompt: problem\}"):
        encode("dpo", [row])


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        (PAIR | {"rejected": "Good."}, "the chosen and the rejected answer are the same"),
        ({"chosen": ASKED + GOOD, "rejected": ASKED + GOOD}, "the chosen and the rejected answer are the same"),
        (PAIR | {"chosen": "o" * 30 + "k", "rejected": "o" * 31}, "the two answers differ only after the cut"),
        ({"chosen": ASKED + GOOD, "rejected": said("user", "How?") + BAD}, "do not follow the same prompt"),
        (PAIR | {"prompt": "Why?" * 9}, "are left out: no answer within 30 tokens"),
        (PAIR | {"chosen": ""}, "an answer is empty"),
        (PAIR | {"critique": "The first one is kinder."}, "'critique' is not read"),
    ],
)
def test_a_doubtful_pair_gets_a_warning(encode, row, warning):
    assert encode("dpo", [PAIR, PAIR | {"rejected": ""}], max_length=30)[1] == ""
    assert re.search(f"1 of 2 rows.*{warning}.*d.jsonl:2", encode("dpo", [PAIR, row], max_length=30)[1])


@pytest.mark.parametrize(
    ("wanted", "unwanted", "args", "warning"),
    [
        (4, 0, {}, "every answer is desirable"),
        (0, 4, {}, "every answer is undesirable"),
        (9, 3, {}, "9 desirable and 3 undesirable .* set train.args.undesirable_weight: 3"),
        (2, 5, {"undesirable_weight": 2}, "the undesirable ones dominate .* set train.args.desirable_weight: 5"),
        (9, 3, {"undesirable_weight": 3}, None),
        (9, 10, {}, None),
    ],
)
def test_kto_warns_of_one_label_or_a_bad_balance_before_hosts_are_made(job, wanted, unwanted, args, warning):
    recipe = job("kto", [LABELLED] * wanted + [LABELLED | {"label": False}] * unwanted, args=args).train
    for warnings in (api.inspect_data().warnings, precheck.check(recipe, None, paths.tokenized())):
        assert re.search(warning, "".join(warnings)) if warning else not warnings


def test_kto_takes_pairs_as_two_sources(job):
    parts = ({"desirable": "chosen"}, {"undesirable": "rejected"})
    job("kto", [PAIR], data=[{"path": "d.jsonl", "columns": columns} for columns in parts])
    summary = api.inspect_data()
    assert [(row.place[-15:], row.spans[1].text) for row in summary.shown] == [
        ("l:1 (desirable)", "Good.</s>"),
        ("1 (undesirable)", "Bad.</s>"),
    ]
    assert summary.train_rows == 2 and not [text for text in summary.warnings if "not used in" not in text]


ROWS_FOR = {
    "sft": [{"messages": ASKED + GOOD}],
    "dpo": [PAIR],
    "kto": [LABELLED, LABELLED | {"label": False}],
    "grpo": [{"prompt": "Why?"}],
    "distill": [{"messages": ASKED}],
}


@pytest.mark.parametrize("meant", ROWS_FOR)
@pytest.mark.parametrize("chosen", ROWS_FOR)
def test_data_of_another_shape_names_its_objective(save, read, chosen, meant):
    path, objective = save("d.jsonl", ROWS_FOR[meant]), OBJECTIVES[chosen]
    if objective.shape is OBJECTIVES[meant].shape:
        assert len(read(path, objective=objective)) == len(ROWS_FOR[meant])
        return
    with pytest.raises(InputError, match=f"d.jsonl:[12]: .*to train on such rows, use [^.]*`objective: {meant}`"):
        read(path, objective=objective)


@pytest.mark.parametrize(("chosen", "meant"), [("sft", "dpo"), ("kto", "dpo"), ("dpo", "kto"), ("dpo", "sft")])
def test_a_table_of_another_shape_names_its_objective(save, read, chosen, meant):
    tables = {"dpo": "prompt,chosen,rejected\na,b,c\n", "kto": "prompt,completion,label\na,b,0\n", "sft": "text\na\n"}
    with pytest.raises(InputError, match=f"use `objective: {meant}`"):
        read(save("d.csv", tables[meant]), objective=OBJECTIVES[chosen])


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_pinned_field_has_a_rule_and_every_own_rule_a_field(name):
    objective, shared = OBJECTIVES[name], fields.Rules().groups
    pinned, groups = objective.pinned_fields().keys(), objective.field_rules.groups
    assert pinned - groups.keys() == set()
    assert {field for field, group in groups.items() if group is not shared.get(field)} - pinned == set()


@pytest.mark.parametrize(
    ("objective", "train", "problem"),
    [
        ("sft", {"args": {"desirable_weight": 2}}, "not a field of SFTConfig. It belongs to `objective: kto`"),
        ("dpo", {"args": {"packing": True}}, "not a field of DPOConfig. It belongs to `objective: sft`"),
        ("dpo", {"method": "scratch"}, "train.method: .* `objective: sft` first"),
        ("dpo", {"method": "lora", "args": {"sync_ref_model": True}}, "sync_ref_model: an adapter's reference"),
        ("kto", {"args": {"sync_ref_model": True, "precompute_ref_log_probs": True}}, "Keep one of the two"),
        ("kto", {"method": "lora", "lora": {"target_modules": ["q_proj", "lm_head"]}}, "Remove lm_head"),
        ("dpo", {"strategy": {"zero_stage": 3, "offload_param": "nvme"}}, "also has a frozen one. Offload"),
        ("dpo", {"args": {"beta": 0}}, "beta: must be above 0"),
        ("dpo", {"args": {"loss_type": "sigmod"}}, "'sigmod' is not a choice. Did you mean 'sigmoid'"),
        ("dpo", {"args": {"loss_type": ["ipo", "sft"], "loss_weights": [1]}}, "one number for each loss"),
        ("dpo", {"args": {"loss_type": "exo_pair"}}, "needs label_smoothing above 0"),
        ("dpo", {"args": {"loss_type": "aot", "use_weighting": True}}, "use_weighting: the aot loss"),
        ("dpo", {"args": {"loss_type": "apo_zero", "f_divergence_type": "forward_kl"}}, "only with reverse_kl"),
        ("dpo", {"args": {"train_sampling_strategy": "group_by_length"}}, "cannot tell the length"),
        ("kto", {"args": {"per_device_train_batch_size": 1}}, "Give at least 2, or use `loss_type: apo_zero_unp"),
        ("kto", {"args": {"train_sampling_strategy": "random"}}, "shuffled only once"),
        ("kto", {"args": {"auto_find_batch_size": True}}, "the batch cannot shrink"),
        ("dpo", {"data": {"path": "d.jsonl", "columns": {"text": "a", "system": "b"}}}, "beside columns.text"),
        ("kto", {"data": {"path": "d.jsonl", "columns": {"desirable": "a", "label": "b"}}}, "beside columns.desirable"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(job, objective, train, problem):
    with pytest.raises(InputError, match=problem):
        job(objective, **train)


@pytest.mark.parametrize(("method", "offers_nvme"), [("full", False), ("lora", True)])
def test_the_plan_keeps_parameters_off_nvme_if_the_reference_is_a_copy(job, method, offers_nvme):
    offered = engines.find("deepspeed").shardings(job("dpo", method=method).train, "gpu")
    assert any(sharding.offload_param == "nvme" for sharding in offered) == offers_nvme


def test_settings_without_effect_get_a_warning(job):
    args = {"label_smoothing": 0.1, "padding_free": True, "ref_model_sync_steps": 4, "f_alpha_divergence_coef": 2}
    warnings = job("dpo", method="lora", lora={"dropout": 0.05}, args=args).train.warnings()
    assert {text.split()[0].rpartition(".")[2] for text in warnings} == {*args, "dropout"}
    used = {"label_smoothing": 0.1, "loss_type": "robust", "disable_dropout": False}
    assert job("dpo", method="lora", lora={"dropout": 0.05}, args=used).train.warnings() == []
    assert job("dpo", method="lora", lora={"r": 4}).train.warnings() == []


def test_xla_takes_only_the_losses_that_it_has(save):
    def check(**args):
        arguments.refuse_for("xla", OBJECTIVES["dpo"], args, Document(save("launch.yaml", "train: {}"), bool).load())

    check(loss_type=["ipo", "sft"], use_weighting=False, sync_ref_model=False)
    for args in ({"loss_type": ["ipo", "aot"]}, {"ld_alpha": 0.0}, {"precompute_ref_log_probs": True}):
        with pytest.raises(InputError, match=f"train.args.{next(iter(args))}: .*on XLA"):
            check(**args)


def test_a_resume_says_when_another_batch_changes_the_loss(job):
    def warnings(of_job, ranks):
        events = []
        device_batch.check_change(of_job, Batch(4, 2), device_batch.batch_of(of_job, 2, ranks), events.append)
        return [event.message for event in events]

    args = {"per_device_train_batch_size": 4}
    kto = job("kto", args=args)
    assert warnings(kto, 2) == warnings(job("dpo", args=args), 8) == []
    assert "from 2 ranks with 4 rows each to 4 ranks with 2 rows each" in warnings(kto, 4)[0]
    assert warnings(job("dpo", args=args | {"loss_type": "aot"}), 1)
    with pytest.raises(RefusedError, match="leaves each 1 row, and its loss needs 2"):
        warnings(kto, 8)


def test_a_kto_checkpoint_of_other_ranks_is_checked_before_hosts_are_made(here):
    write_job(here, LLAMA_8B | {"num_hidden_layers": 1}, job={"engine": "torchrun"}, train={"objective": "kto"})
    (here / "rows.jsonl").write_text(json.dumps(LABELLED) + "\n")
    (here / "model/model.safetensors").touch()
    (checkpoint := here / "checkpoint-2").mkdir()
    (checkpoint / "trainer_state.json").write_text('{"global_step": 2}')
    for name in ("optimizer.pt", "rng_state.pth"):
        (checkpoint / name).touch()

    def messages(batch):
        events, overrides = [], [f"train.args.per_device_train_batch_size={batch}"]
        checking.prepare_inputs(checking.check(None, "local", None, overrides), checkpoint, events.append)
        return " ".join(event.message for event in events)

    assert "to 2 ranks with 2 rows each" in messages(4)
    with pytest.raises(RefusedError, match="its loss needs 2"):
        messages(2)


@pytest.mark.parametrize("damaged", [0, 1])
def test_a_pair_that_has_lost_its_prompt_is_refused_before_and_after_whole_ones(encode, damaged):
    content = [PAIR]
    content.insert(damaged, ANSWERS)
    with pytest.raises(InputError, match=f"d.jsonl:{damaged + 1}: no field holds the prompt"):
        encode("dpo", content)
