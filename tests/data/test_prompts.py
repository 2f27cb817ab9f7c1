"""The rows and the settings of GRPO and distillation, as far as they need no torch."""

import dataclasses
import datetime
import decimal
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from podlaunch import api
from podlaunch.checkpoints import layouts
from podlaunch.deploy.bundles import Bundle
from podlaunch.errors import InputError, RefusedError
from podlaunch.runs.definition import Definition
from podlaunch.runs.submit import changes, checking
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.train.data import dataset, precheck, rows, templates
from podlaunch_payload.train.objectives import OBJECTIVES, generating
from podlaunch_payload.train.objectives.prompt_rows import Form
from support.preferences import said

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|start|>assistant:' ~ mood | default('') if add_generation_prompt }}"
)
LLAMA = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 300}
GRPO = OBJECTIVES["grpo"]


@pytest.fixture
def job(save, here, make_tokenizer):
    """Writes a job, and returns its recipe. Its rows are repeated until they fill a batch."""
    for name in ("model", "teacher"):
        make_tokenizer(TEMPLATE).save_pretrained(here / name)
        save(f"{name}/config.json", json.dumps(LLAMA | {"num_hidden_layers": 2}))

    def write(*given, objective="grpo", data=None, train=None, top=None, **args):
        save("d.jsonl", list(given or [{"prompt": "q"}]) * 16)
        own = {"rewards": ["think_format_reward"]} if objective == "grpo" else {"teacher": "teacher"}
        train = (
            {"objective": objective, "model": "model", "data": {"path": "d.jsonl"} | (data or {}), "args": args}
            | own
            | (train or {})
        )
        return load_job(save("launch.yaml", json.dumps({"train": train, **(top or {})}))).job.train

    return write


def first_prompt():
    return "".join(span.text for span in api.inspect_data(show=1).shown[0].spans)


def as_trl_gets(recipe):
    """Return the rows that the trainer makes from the tokenized data set."""
    stored = list(dataset.build(recipe, precheck.load_tokenizer(recipe, None), None, 0)[0])
    form = Form.of((row["is_text"] for row in stored), (json.loads(row["column_names"]) for row in stored))
    return list(map(form.stored_row, stored))


def parsed(save, row, objective="grpo", **keys):
    return next(rows.read(rows.Source(str(save("d.jsonl", [row])), objective=OBJECTIVES[objective], **keys))).row


@pytest.mark.parametrize(
    ("row", "columns", "contents", "is_text"),
    [
        ({"prompt": "q"}, {}, ["q"], True),
        ({"Question": "q", "answer": "a"}, {}, ["q"], True),
        ({"problem": "q", "solution": "s"}, {}, ["q"], True),
        ({"input": "q"}, {}, ["q"], True),
        ({"instruction": "q", "input": "c", "output": "a"}, {}, ["q\n\nc"], True),
        ({"prompt": "q", "question": "other"}, {}, ["q"], True),
        ({"prompt": "q", "text": "other"}, {}, ["q"], True),
        ({"prompt": "q", "system": "s"}, {}, ["s", "q"], False),
        ({"prompt": said("user", "q")}, {}, ["q"], False),
        ({"prompt": said("user", "q"), "messages": said("user", "q") + said("assistant", "a")}, {}, ["q"], False),
        ({"messages": said("user", "q") + said("assistant", "a") + said("user", "r")}, {}, ["q", "a", "r"], False),
        ({"prompt": json.dumps(said("user", "q"))}, {}, ["q"], False),
        ({"prompt": "[1, 2]"}, {}, ["[1, 2]"], True),
        ({"conversations": [{"from": "human", "value": "q"}]}, {}, ["q"], False),
        ({"ask": "q", "notes": "c"}, {"prompt": "ask", "context": "notes"}, ["q\n\nc"], True),
        ({"chat": said("user", "q")}, {"messages": "chat"}, ["q"], False),
        ({"prompt": "q"}, {"text": "prompt"}, ["q"], True),
    ],
)
def test_a_prompt_is_found_under_the_usual_names(save, row, columns, contents, is_text):
    prompt = parsed(save, row, columns=columns)
    assert ([turn["content"] for turn in prompt.turns], prompt.is_text) == (contents, is_text)


@pytest.mark.parametrize(
    ("objective", "row", "expected"),
    [
        ("grpo", {"prompt": "q", "completion": "a"}, "trl uses this name.*`objective: sft`"),
        ("grpo", {"prompt": "q", "completion": "a", "label": True}, "`objective: kto`"),
        ("grpo", {"prompt": "q", "chosen": "a", "rejected": "b"}, r"`objective: dpo`.*ignore: \[chosen, rejected\]"),
        ("grpo", {"messages": said("user", "q") + said("assistant", "a")}, "ends with an answer.*`objective: sft`"),
        ("grpo", {"text": "once"}, "`objective: sft`.*columns: {text: text}"),
        ("grpo", {"prompt": "q", "trainer_state": 1}, "trainer_state: trl uses this name itself"),
        ("grpo", {"prompt": "q", "images": ["a.png"]}, "only text is trained on"),
        ("grpo", {"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "only text is trained on"),
        ("grpo", {"prompt": " "}, "the prompt is empty"),
        ("grpo", {"prompt": None}, "the prompt is empty"),
        ("grpo", {"ask": "q"}, "a row needs its prompt.*has ask"),
        ("distill", {"question": "q", "answer": "a"}, r"`objective: sft`.*ignore: \[answer\]"),
        ("distill", {"prompt": "q", "context": "c"}, "add {context: context} to train.data.columns"),
    ],
)
def test_a_row_that_is_not_only_a_prompt_is_refused(save, objective, row, expected):
    with pytest.raises(InputError, match=f"d.jsonl:1: .*{expected}"):
        parsed(save, row, objective)


def test_prompts_under_another_objective_name_these_two(save):
    with pytest.raises(InputError, match="`objective: grpo` or `objective: distill`"):
        parsed(save, {"prompt": "q"}, "sft")


def test_a_job_that_is_not_strict_takes_the_turns_before_the_answer_and_says_so(job):
    job({"messages": said("user", "q") + said("assistant", "a"), "id": 1}, objective="distill", data={"strict": False})
    assert first_prompt() == "<|start|>user:q<|end|><|start|>assistant:"
    answer, unused = api.inspect_data().warnings
    assert "the answer at the end of 'messages' is left out" in answer and "'id'" in unused


def test_a_string_gets_the_chat_template_unless_it_is_mapped_as_text(job):
    job({"prompt": "q"})
    assert first_prompt() == "<|start|>user:q<|end|><|start|>assistant:"
    job({"prompt": "q"}, data={"columns": {"text": "prompt"}})
    assert first_prompt() == "q"


def test_tools_and_template_settings_reach_the_prompt_and_a_rows_own_win(job):
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
    job({"prompt": "q", "tools": [tool]}, chat_template_kwargs={"mood": "calm"})
    assert '"add"' in first_prompt() and first_prompt().endswith("assistant:calm")
    job({"prompt": "q", "chat_template_kwargs": {"mood": "glad"}}, chat_template_kwargs={"mood": "calm"})
    assert first_prompt().endswith("assistant:glad")


def test_the_jobs_template_settings_become_the_saved_templates_defaults(make_tokenizer):
    tokenizer = make_tokenizer("\n{{ mood }} {{ flags | tojson }}")
    templates.set_defaults(tokenizer, {"mood": "it's \n%}", "flags": {"on": [False, None]}})
    assert tokenizer.apply_chat_template(said("user", "q"), tokenize=False) == '\nit\'s \n%} {"on": [false, null]}'
    assert tokenizer.apply_chat_template(said("user", "q"), tokenize=False, mood="calm").startswith("\ncalm")


def test_what_the_template_cannot_show_in_a_prompt_is_an_error_or_a_warning(job):
    row = {"prompt": "q", "chat_template_kwargs": {"tone": "dry"}}
    job(row)
    with pytest.raises(InputError, match="never reads 'tone'"):
        api.inspect_data()
    job(row, data={"strict": False})
    assert "never reads 'tone'" in api.inspect_data().warnings[0]


def test_columns_reach_rewards_with_their_types_and_a_missing_one_is_none(job):
    columns = {"answer": 10**30, "share": 1.0, "code": "007", "facts": {"n": [1, 2.5, None, True]}}
    first, second = as_trl_gets(job({"prompt": "q", **columns}, {"prompt": "r", "answer": "x", "other": []}))[:2]
    assert repr(first) == repr({"prompt": "q", **dict(sorted((columns | {"other": None}).items()))})
    assert second == dict.fromkeys(columns) | {"prompt": "r", "answer": "x", "other": []}


def test_values_that_json_cannot_hold_reach_rewards_too(job, here):
    row = {"prompt": "q", "day": datetime.date(2020, 1, 2), "price": decimal.Decimal("1.10"), "raw": [b"\xff"]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), here / "d.parquet")
    assert as_trl_gets(job(data={"path": "d.parquet"})) == [row]


def test_if_one_prompt_is_turns_rewards_get_turns_for_all(job):
    given = as_trl_gets(job({"prompt": "q"}, {"prompt": said("user", "r")}))
    assert [row["prompt"] for row in given[:2]] == [said("user", "q"), said("user", "r")]


def test_a_long_prompt_is_left_out_and_not_cut(job):
    job({"prompt": "q"}, {"prompt": "long" * 20}, max_prompt_length=40)
    summary = api.inspect_data()
    assert (summary.usable_rows, summary.truncated_rows) == (16, 0)
    assert "16 of 32 rows are left out" in summary.warnings[0] and "max_prompt_length" in summary.warnings[0]


def test_a_prompt_and_its_completion_have_to_fit_the_context():
    args = {"max_completion_length": 30}
    assert generating.check_context("m", {"max_position_embeddings": 100}, 70, args) == []
    assert "max_prompt_length to 70" in generating.check_context("m", {"max_position_embeddings": 100}, 71, args)[0]
    with pytest.raises(InputError, match="exceed the 100 positions"):
        generating.check_context("m", {"n_positions": 100}, 71, args)


@pytest.mark.parametrize("name", ["grpo", "distill"])
def test_every_field_has_a_rule(name):
    assert OBJECTIVES[name].pinned_fields().keys() <= OBJECTIVES[name].field_rules.groups.keys()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"use_vllm": True}, "use_vllm: podlaunch does not size"),
        ({"num_generations": 1}, "at least 2"),
        ({"loss_type": "dr-grpo"}, "Did you mean 'dr_grpo'"),
        ({"reward_weights": [1, 2]}, "it has 2, and train.rewards has 1"),
        ({"reward_weights": ["a"]}, "a list of numbers"),
        ({"generation_batch_size": 8, "steps_per_generation": 1}, "Keep one of the two"),
        ({"sync_ref_model": True}, "no reference model"),
        ({"sync_ref_model": True, "beta": 0.1, "train": {"method": "lora"}}, "cannot move"),
        ({"temperature": 0}, "above 0"),
        ({"generation_kwargs": '{"do_sample": false}'}, "all be the same"),
        ({"generation_kwargs": {"max_new_tokens": 9}}, "Set max_completion_length"),
        ({"max_completion_length": None}, "needs a limit"),
        ({"train": {"method": "scratch"}}, "can already write"),
        ({"train": {"method": "lora", "lora": {"target_modules": ["lm_head"]}}}, "would not be trained"),
        ({"train": {"rewards": []}}, "needs a reward function"),
        ({"train": {"teacher": "teacher"}}, "teacher: goes with `objective: distill`"),
        ({"train": {"objective": "sft"}}, "rewards: goes with `objective: grpo`"),
        ({"objective": "distill", "train": {"teacher": None}}, "needs a teacher"),
        ({"objective": "distill", "train": {"teacher": "."}}, "train.teacher: .* no readable config.json"),
        ({"objective": "distill", "train": {"special_tokens": ["<new>"]}}, "no probabilities for new tokens"),
        ({"objective": "distill", "teacher_model_revision": "v1"}, "this is a folder"),
        ({"objective": "distill", "teacher_model_name_or_path": "a/b"}, "set train.teacher instead"),
        ({"objective": "distill", "beta": 2}, "from 0 to 1"),
    ],
)
def test_settings_that_cannot_work_are_refused_when_the_job_is_read(job, keys, expected):
    with pytest.raises(InputError, match=expected):
        job(**keys)


def test_settings_without_an_effect_are_named(job):
    recipe = job(vllm_mode="server", remove_unused_columns=True, entropy_target=1, sapo_temperature_neg=2, epsilon=0.3)
    named = {warning.split()[0].removeprefix("train.args.") for warning in recipe.warnings()}
    assert named == {"vllm_mode", "remove_unused_columns", "entropy_target", "sapo_temperature_neg"}
    assert "has no effect on CPUs" in job(use_transformers_continuous_batching=True).warnings()[0]


@pytest.mark.parametrize("engine", ["xla-spmd", "xla-spawn", "jax"])
def test_engines_that_compile_are_refused_with_the_reason(job, engine):
    job(top={"engine": engine})
    with pytest.raises(InputError, match=f"does not run under {engine}.*shape"):
        api.dry_run()


@pytest.mark.parametrize(
    ("args", "ranks", "rows", "expected"),
    [
        ({"per_device_train_batch_size": 4}, 2, 1, None),
        ({"per_device_train_batch_size": 4}, 3, 9, "12 completions.*multiple of 8, or set num_generations to 6"),
        ({"per_device_train_batch_size": 2, "steps_per_generation": 4}, 1, 1, None),
        ({"generation_batch_size": 24}, 2, 9, "multiple of 16"),
        ({"gradient_accumulation_steps": 4}, 2, 7, "for 8 prompts at once, and there are only 7 rows"),
        ({"per_device_eval_batch_size": 2}, 2, 9, "evaluation's batch of 4 completions"),
        ({"per_device_eval_batch_size": 2, "num_generations_eval": 4}, 2, 9, None),
    ],
)
def test_a_batch_has_to_hold_whole_groups(args, ranks, rows, expected):
    problem = GRPO.batch_problem(args, ranks, rows, evaluates=True)
    assert problem is None if expected is None else re.search(expected, problem)


def test_an_evaluations_batch_holds_a_whole_group_by_default(job):
    assert GRPO.batch_problem(job(num_generations=6, per_device_train_batch_size=6).trainer_args, 1, 9, True) is None


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"per_device_train_batch_size": 3}, "6 completions"),
        ({"per_device_train_batch_size": 64, "data": {"eval": 1}}, "for 16 prompts at once, and there are only 15"),
        ({"objective": "distill", "per_device_train_batch_size": 9}, "for 18 prompts at once"),
    ],
)
def test_a_batch_that_does_not_suit_the_stack_is_refused_before_any_host(job, keys, expected):
    job(**keys)
    with pytest.raises(InputError, match=expected):
        api.dry_run()


def resumed(overrides=(), hosts=2):
    """Return the arguments with which the folder's job resumes, from a checkpoint of two ranks, on some hosts."""
    checked = checking.check(None, "local", None, [])
    fields, path = checked.job.model_dump(mode="json"), str(Path("launch.yaml").absolute())
    stored = Definition(fields, checked.cluster, checked.environment, Bundle("", []), {}, job_file=path)
    cluster = dataclasses.replace(checked.cluster, hosts=checked.cluster.hosts[:hosts])
    layout = layouts.layout_of(["trainer_state.json", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"])
    return changes.amend(stored, cluster, overrides, False, layout).definition.job.train.args


def test_a_resume_with_a_smaller_batch_generates_as_many_completions_at_once(job):
    job(per_device_train_batch_size=4, steps_per_generation=3, top={"engine": "torchrun"})
    args = resumed(["train.args.per_device_train_batch_size=2"])
    assert (args["gradient_accumulation_steps"], args["steps_per_generation"]) == (2, 6)
    with pytest.raises(RefusedError, match="cannot change"):
        resumed(["train.args.per_device_train_batch_size=2", "train.args.gradient_accumulation_steps=2"])


@pytest.mark.heavy
def test_a_resume_on_other_hosts_is_refused_if_an_evaluation_would_split_groups(job):
    keys = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "top": {"engine": "torchrun"}}
    job(**keys)
    assert resumed(hosts=1)
    job(data={"eval": 2}, **keys)
    with pytest.raises(InputError, match="evaluation's batch of 4 completions on 1 rank"):
        resumed(hosts=1)


def change_teacher(here, change):
    path = here / "teacher/tokenizer.json"
    path.write_text(change(path.read_text()))


@pytest.mark.heavy
def test_a_teacher_needs_the_models_vocabulary(job, here, save):
    job(objective="distill")
    assert api.inspect_data().warnings == []
    change_teacher(here, lambda text: text.replace("<|end|>", "<|fin|>"))
    assert "special tokens differ from the model's: id 261 is '<|fin|>'" in api.inspect_data().warnings[0]
    change_teacher(here, lambda text: text.replace('"a": 64', '"a": 65').replace('"b": 65', '"b": 64'))
    with pytest.raises(InputError, match=r"train\.teacher: .* another vocabulary: id 64 is 'b' there, and 'a' in"):
        api.dry_run()
    save("teacher/config.json", json.dumps(LLAMA | {"vocab_size": 320}))
    with pytest.raises(InputError, match=r"vocabulary of 320 tokens, and .* has one of 300"):
        api.dry_run()


@pytest.mark.heavy
def test_hosts_get_the_teacher_and_the_rewards_under_their_own_paths(job, save):
    def on_host():
        (text,) = (text for path, text in api.dry_run().hosts[0].files.items() if path.endswith("recipe.json"))
        return json.loads(text)["train"]

    job(objective="distill")
    assert on_host()["teacher"].endswith("/inputs/<hash>/teacher")
    for name in ("tools/inside.py", "../outside.py"):
        save(name, "def f(completions, **kwargs): return [1] * len(completions)")
    job(train={"rewards": ["tools/inside.py:f", "../outside.py:f"]})
    inside, outside = (reward["file"] for reward in on_host()["rewards"])
    assert inside.endswith("/code/tools/inside.py") and outside.endswith("/inputs/<hash>/outside.py")
    assert "tools/inside.py" in api.dry_run().code
