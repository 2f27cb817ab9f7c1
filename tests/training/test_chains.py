"""Runs that start from the model of an earlier run, with the built-in trainer on real hosts."""

import json
import math
import shutil

import pytest

from support import preferences
from support.project import SCRIPTS
from support.training import QUICK, losses, use_one_host, weights

pytestmark = pytest.mark.heavy
STEPS = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, "per_device_train_batch_size": 2}


@pytest.fixture
def train(launch, tiny):
    """Runs a job of 4 steps. Only a job on the base model gives a chat template, since that model has none."""
    launch.write("chat.jinja", preferences.TEMPLATE)
    pairs = preferences.rows_of("turns", range(16))
    rows = {
        "sft": [{"messages": pair["prompt"] + pair["chosen"]} for pair in pairs],
        "dpo": pairs,
        "kto": preferences.rows_of("labelled-turns", range(16)),
        **{objective: [{"prompt": pair["prompt"]} for pair in pairs] for objective in ("grpo", "distill")},
    }
    for objective, content in rows.items():
        launch.write(f"{objective}.jsonl", "".join(json.dumps(row) + "\n" for row in content))

    def run(name, model=None, objective="sft", job=None, args=None, **keys):
        args = STEPS | (args or {}) | ({} if model else {"chat_template_path": "chat.jinja"})
        keys = {"model": model or str(tiny.wide), "data": f"{objective}.jsonl", "method": "lora"} | keys
        launch.write_job({"engine": "torchrun", "train": keys | {"objective": objective, "args": args}} | (job or {}))
        return launch("run", "--name", name)

    return run


def adapter_config(launch, run):
    return json.loads((launch.results(run) / "model/adapter_config.json").read_text())


def assert_export_is_the_sum(launch, tiny, run, *stages):
    launch("export", run, "--merge", "--to", f"{run}-merged")
    adapters = [launch.results(stage) / "model" for stage in stages]
    done = tiny.run(SCRIPTS / "chain_sum.py", tiny.wide, launch.folder / f"{run}-merged", *adapters)
    from_sum, from_base = json.loads(done.stdout)
    print("from the sum:", from_sum, "from the base:", from_base)
    assert from_sum < 1e-6 and from_base > 1e-3
    assert (launch.folder / f"{run}-merged/chat_template.jinja").read_text() == preferences.TEMPLATE


def assert_resumes_exactly_on_emptied_hosts(launch, run):
    unbroken = weights(launch, run)
    for inputs in launch.home.glob("stacks/*/local/host-*/scratch/podlaunch/inputs"):
        shutil.rmtree(inputs)
    launch("resume", run, "--step", "2", "-y")
    assert weights(launch, run) == unbroken


def assert_starts_at_its_reference(launch, run, loss=math.log(2)):  # noqa: B008
    """The policy equals the reference only if both are the earlier run's model, or neither is."""
    (_, first), *_, (_, last) = losses(launch, run)
    print(run, "first loss:", first, "last:", last)
    assert first == pytest.approx(loss, abs=1e-5) and last != first


def chosen_log_probability(launch, run):
    return launch.metrics(run)[0]["logps/chosen"]


def test_dpo_continues_an_adapter_and_the_export_holds_both_stages(launch, tiny, train):
    use_one_host(launch)
    train("a")
    train("b", "run:a", "dpo")
    assert_starts_at_its_reference(launch, "b")
    assert_export_is_the_sum(launch, tiny, "b", "b")


@pytest.mark.long
def test_a_qlora_job_on_a_model_with_new_tokens_is_planned_and_rehearsed(launch, train):
    use_one_host(launch)
    train("a", special_tokens=["user:"])
    launch.write_job({"engine": "torchrun", "train": {"model": "run:a", "data": "sft.jsonl", "method": "qlora"}})
    assert launch.json("plan", "--stack", "local")["fits"]
    assert "merging or continuing its adapter" in " ".join(launch("rehearse").stdout.split())


@pytest.mark.long
def test_merging_an_adapter_starts_from_the_same_model_as_continuing_it(launch, tiny, train):
    use_one_host(launch)
    train("a", lora={"r": 4})
    train("b", "run:a", "dpo")
    assert_starts_at_its_reference(launch, "b")
    assert adapter_config(launch, "b")["base_model_name_or_path"] == str(tiny.wide)
    assert adapter_config(launch, "b")["r"] == 4 and not list(launch.results("b").rglob("ref"))

    # The first batch shows that merging and continuing begin with the same model.
    train("c", "run:a", "dpo", lora={"r": 2}, ask=["What is 8?"])
    assert_starts_at_its_reference(launch, "c")
    assert chosen_log_probability(launch, "c") == pytest.approx(chosen_log_probability(launch, "b"), rel=1e-5)
    assert adapter_config(launch, "c")["base_model_name_or_path"] == "run:a"
    assert (launch.results("c") / "answers.jsonl").exists()
    assert_export_is_the_sum(launch, tiny, "c", "a", "c")
    assert "Add --merge" in launch("export", "c", "--to", "alone").stderr


@pytest.mark.long
def test_a_chain_of_five_on_two_hosts_resumes_exactly_and_exports_every_stage(launch, tiny, train):
    train("a")
    train("b", "run:a", "dpo")
    assert_export_is_the_sum(launch, tiny, "b", "b")
    train("c", "run:b", lora={"r": 2})
    train("d", "run:c", "kto", ask=["What is 8?"])
    assert_starts_at_its_reference(launch, "d", 0.5)
    assert_resumes_exactly_on_emptied_hosts(launch, "d")
    assert_export_is_the_sum(launch, tiny, "d", "b", "d")
    asked = json.loads((launch.results("d") / "answers.jsonl").read_text())
    assert launch.json("generate", "d", "What is 8?", "--on", "here") == asked

    train("e", "run:d", method="full", args={"learning_rate": 0.0})
    assert weights(launch, "e") == (launch.folder / "d-merged/model.safetensors").read_bytes()
    assert launch.json("status", "e")["origins"][0]["came_from"] == ["run:c", "run:b", "run:a", str(tiny.wide)]


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [
        {"job": {"engine": "deepspeed"}, "strategy": {"zero_stage": 3}},
        {"job": {"engine": "deepspeed"}, "strategy": {"zero_stage": 2}, "method": "qlora"},
    ],
    ids=["zero-3", "qlora"],
)
def test_a_continued_adapter_is_its_own_reference_when_sharded_or_quantized(launch, train, keys):
    train("a", lora={"use_dora": "method" in keys})
    train("b", "run:a", "dpo", **keys)
    assert_starts_at_its_reference(launch, "b")
    assert_resumes_exactly_on_emptied_hosts(launch, "b")


@pytest.mark.long
def test_xla_merges_the_adapter_and_starts_where_the_earlier_run_ended(launch, tiny, train):
    use_one_host(launch)
    train("a", lora={"r": 4})
    on_xla = {"engine": "xla-spmd", "env": QUICK}
    train("b", "run:a", job=on_xla, args={"max_length": 64, "save_steps": 4})
    assert launch.json("status", "b")["origins"][0]["adapter"] == "merged" and adapter_config(launch, "b")["r"] == 4
    assert losses(launch, "b")[0][1] < losses(launch, "a")[0][1] - 0.5
    assert_export_is_the_sum(launch, tiny, "b", "a", "b")


@pytest.mark.long
def test_new_tokens_and_a_teacher_come_along(launch, train):
    use_one_host(launch)
    train("a", special_tokens=["user:"])
    train("b", "run:a", "distill", teacher="run:a", args={"max_completion_length": 4})
    assert losses(launch, "b")[0][1] == pytest.approx(0, abs=1e-6)
    assert [origin["adapter"] for origin in launch.json("status", "b")["origins"]] == ["merged", "merged"]
    launch.write_job({"engine": "torchrun", "train": {"model": "run:b", "data": "sft.jsonl", "method": "lora"}})
    assert 258 in launch.json("data")["shown"][0]["input_ids"]
