"""trl's stock trainers under the start-up hook, resumed on ranks that each have their own folders and caches."""

import os

import pytest

from podlaunch.checkpoints import layouts, to_model
from podlaunch_payload.agent.modelcheck import check_model
from podlaunch_payload.helper import files
from support.ranks import assert_equal, serving, trainer_on

pytestmark = [pytest.mark.timeout(900), pytest.mark.heavy, pytest.mark.slow]
long = pytest.mark.long

MOVING = {"sync_ref_model": True, "ref_model_sync_steps": 2, "beta": 0.1}
PRECOMPUTED = {"precompute_ref_log_probs": True}
# Four steps use each generation's rollouts, and are an epoch.
REUSED = {"steps_per_generation": 2, "num_iterations": 2, "rows": 4}
# An epoch has three batches, so its second step is short. Rollouts last for a step and a half.
UNEVEN = {"gradient_accumulation_steps": 2, "steps_per_generation": 3, "rows": 6}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
BY_EPOCH = {"eval_strategy": "epoch"}
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 9.0}


@pytest.fixture(scope="module")
def server(tiny):
    # TRL_SOURCE can name a folder that holds another release of trl.
    with serving(tiny.python, "trl_cases", os.environ.get("TRL_SOURCE"), DS_ACCELERATOR="cpu") as process:
        yield process


@pytest.fixture
def train(server, tiny, tmp_path):
    return trainer_on(server, tmp_path, base=str(tiny.model))


def case(label, name, steps, *settings, marks=long, **more):
    merged = {"name": name} | {key: value for each in settings for key, value in each.items()} | more
    return pytest.param(merged, steps, id=f"{name}-{label}", marks=marks)


CASES = [
    case("moving", "DPO", [4], MOVING, marks=()),
    case("moving-zero2", "DPO", [4], MOVING, zero=2, bf16=True),
    case("moving-zero3", "DPO", [4], MOVING, zero=3, marks=()),
    case("lora-by-epoch", "DPO", [3], BY_EPOCH, method="lora", logging_strategy="epoch"),
    case("qlora", "DPO", [4], EVALUATED, method="qlora", bf16=True, marks=()),
    case("qlora-zero2", "DPO", [4], method="qlora", bf16=True, zero=2),
    case("moving", "KTO", [4], MOVING),
    case("lora-zero3", "KTO", [4], method="lora", zero=3),
    case("qlora", "KTO", [4], method="qlora", bf16=True),
    case("reused", "GRPO", [1, 2, 3, 4, 5, 6], REUSED, EVALUATED),
    case("uneven-by-epoch", "GRPO", [2, 3], UNEVEN, BY_EPOCH, log_completions=True, marks=()),
    case("moving-zero2", "GRPO", [3], REUSED, MOVING, zero=2, bf16=True),
    case("moving-zero3", "GRPO", [3], REUSED, MOVING, zero=3),
    case("lora-zero3", "GRPO", [3], REUSED, method="lora", zero=3, beta=0.1),
    case("qlora", "GRPO", [5], REUSED, method="qlora", bf16=True),
    case("adaptive-entropy", "GRPO", [5], REUSED, ADAPTIVE),
    case("moving", "RLOO", [3, 5], REUSED, MOVING),
    case("evaluated", "Distillation", [4], EVALUATED, marks=()),
    case("lora-zero2", "Distillation", [4], BY_EPOCH, method="lora", zero=2, gradient_accumulation_steps=3),
    case("zero3", "Distillation", [4], zero=3),
    case("qlora", "Distillation", [4], method="qlora", bf16=True),
    case("by-epoch", "SFT", [3, 4], BY_EPOCH, logging_steps=5),
]


@pytest.mark.parametrize(("settings", "steps"), CASES)
def test_a_resumed_trainer_logs_and_learns_what_an_unbroken_one_does(train, settings, steps):
    unbroken = train(settings)
    assert all(record["grad_norm"] > 0 for record in unbroken.logs if "grad_norm" in record)
    for step in steps:
        assert_equal(train(settings, unbroken, step), unbroken)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        case("full", "DPO", [4], PRECOMPUTED, EVALUATED, marks=()),
        case("zero2", "DPO", [4], PRECOMPUTED, zero=2, bf16=True),
        case("zero3", "DPO", [4], PRECOMPUTED, zero=3),
        case("lora", "KTO", [4], PRECOMPUTED, method="lora"),
        case("zero3", "KTO", [4], PRECOMPUTED, EVALUATED, zero=3),
    ],
)
def test_precomputed_log_probabilities_reach_every_host_and_are_computed_once(train, settings, steps):
    unbroken = train(settings)
    resumed = train(settings, unbroken, *steps)
    assert_equal(resumed, unbroken)
    assert "log-probabilities of 12 rows come from the checkpoint" in resumed.output


@long
def test_log_probabilities_are_computed_again_unless_the_rows_and_the_reference_are_the_same(train, tiny):
    settings = {"name": "DPO"} | PRECOMPUTED
    unbroken = train(settings)
    lacking = train(settings, unbroken, 4, without="log-probs-*")
    assert_equal(lacking, unbroken)
    changes = [{"rows": 13}, {"max_length": 9}, {"bf16": True}]
    for attempt in [lacking, *(train(settings | change, unbroken, 4) for change in changes)]:
        assert "come from the checkpoint" not in attempt.output


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        case("torchrun", "DPO", [4], marks=()),
        case("zero2", "DPO", [4], zero=2),
        case("zero3", "DPO", [4], zero=3),
        case("precomputed", "KTO", [4], PRECOMPUTED),
        case("reused", "GRPO", [3], REUSED, beta=0.1),
    ],
)
def test_a_continued_adapter_resumes_and_its_reference_stays_out_of_the_model(train, settings, steps):
    settings = settings | {"method": "continued"}
    unbroken = train(settings)
    assert_equal(train(settings, unbroken, *steps), unbroken)
    host = unbroken.hosts[0]
    assert (host / "out/checkpoint-4/ref").is_dir() and not (host / "model/ref").exists()
    check_model(host / "model", {})


def test_a_checkpoint_without_the_added_files_resumes_and_says_what_it_lacks(train):
    settings = {"name": "GRPO"} | REUSED | MOVING
    unbroken = train(settings)
    for without, words in (("rollouts-*", "lacks the rollouts"), ("reference-*", "lacks the reference")):
        resumed = train(settings, unbroken, 3, without=without)
        assert f"the resume from checkpoint-3 is not exact: it {words}" in resumed.output
        assert resumed.weights != unbroken.weights

    names = [name for host in unbroken.hosts for name in files.walk(host / "out/checkpoint-5")]
    added = [name for name in names if name.startswith("podlaunch_state/")]
    assert layouts.layout_of(names) == layouts.Layout(2, False, "")
    assert added and not any(map(to_model.is_of_model, added))


@long
def test_a_checkpoint_without_the_added_files_is_exact_where_new_rollouts_come_next(train):
    settings = {"name": "GRPO", "logging_steps": 1} | UNEVEN
    unbroken = train(settings)
    assert_equal(train(settings, unbroken, 2, without="podlaunch_state"), unbroken)


@long
def test_settings_that_no_checkpoint_covers_are_named_at_the_start_and_at_a_resume(train):
    settings = {"name": "GRPO", "max_steps": 2, "ignore_data_skip": True} | REUSED
    first = train(settings)
    assert "a resume may not equal an unbroken run: ignore_data_skip" in first.output
    assert "checkpoint-1 is not exact: ignore_data_skip" in train(settings, first, 1).output


@long
@pytest.mark.parametrize("ranks", [1, 4])
def test_other_ranks_keep_the_generation_batch_and_say_that_the_rollouts_are_new(train, ranks):
    settings = {"name": "GRPO"} | REUSED | MOVING
    first = train(settings)
    resumed = train(settings, first, 5, ranks=ranks)
    assert "not exact: its rollouts were made for other batch sizes or ranks, so they are generated again\n" in (
        resumed.output
    )
    assert resumed.result["generation_batch_size"] == first.result["generation_batch_size"] == 8
    assert resumed.logs[-1]["step"] == 7


@long
def test_other_ranks_load_the_moving_reference(train, tiny):
    """The wide model has no dropout, so only the order of sums differs."""
    settings = {"name": "DPO", "base": str(tiny.wide), "max_steps": 6, "learning_rate": 1e-4} | MOVING
    first = train(settings)
    kept, lost = (train(settings, first, 4, ranks=1, without=without) for without in (None, "reference-*"))
    expected = pytest.approx(first.logs[1]["loss"], rel=1e-4)
    assert kept.logs[1]["loss"] == expected and lost.logs[1]["loss"] != expected
