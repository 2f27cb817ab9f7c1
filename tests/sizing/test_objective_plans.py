"""Plans for DPO, KTO, GRPO and distillation. The sizes that they expect are worked out from Llama 3.1's dimensions."""

import json
import re

import pytest
from click.testing import CliRunner

from podlaunch import api
from podlaunch.cli import main
from podlaunch.runs.submit import checking
from podlaunch.sizing.counting import shape_of
from support.models import LLAMA_8B, LLAMA_70B, write_job

pytestmark = pytest.mark.heavy

PARAMETERS, TEACHERS_PARAMETERS = 8_030_261_248, 70_553_706_496
CACHE_OF_A_TOKEN = 32 * 2 * 1024 * 2  # layers, keys and values, their width, and bf16
SMALL = LLAMA_8B | {"num_hidden_layers": 2, "hidden_size": 1024, "intermediate_size": 2048}
BILLION = SMALL | {"num_hidden_layers": 134}
LONG, SHORT = "word " * 9000, "word " * 40  # a short prompt is padded to 128 tokens
ROWS = {
    "dpo": {"prompt": "Hi.", "chosen": f"Yes {LONG}", "rejected": f"No {LONG}"},
    "kto": {"prompt": "Hi.", "completion": LONG, "label": True},
    "grpo": {"prompt": SHORT},
    "distill": {"prompt": SHORT},
}


@pytest.fixture
def job(here):
    def write(objective, config=LLAMA_8B, method="full", stage=None, teacher=LLAMA_8B, rows=128, engine=None, **args):
        train = {"objective": objective} | ({"strategy": stage} if isinstance(stage, dict) else {})
        train |= {"strategy": {"zero_stage": stage}} if isinstance(stage, int) else {}
        if objective == "grpo":
            (here / "rewards.py").write_text("def length(completions, **_):\n    return list(map(len, completions))\n")
            train["rewards"] = ["rewards.py:length"]
        if objective == "distill":
            (here / "teacher").mkdir(exist_ok=True)
            (here / "teacher/config.json").write_text(json.dumps(teacher))
            train["teacher"] = "teacher"
        write_job(here, config, rows=0, method=method, train=train, job={"engine": engine} if engine else {}, **args)
        row = {name: text[:6000] if isinstance(text, str) else text for name, text in ROWS[objective].items()}
        (here / "rows.jsonl").write_text((json.dumps(row) + "\n") * rows)

    return write


def parts(stack="p5"):
    return api.plan(stack=stack).memory.device.parts


@pytest.mark.parametrize(
    ("objective", "settings", "expected"),
    [
        ("dpo", {"stage": 2}, 2 * PARAMETERS),
        ("dpo", {"stage": 3}, 2 * PARAMETERS / 8),
        ("kto", {"stage": 1, "per_device_train_batch_size": 2}, 2 * PARAMETERS),
        ("dpo", {"stage": 2, "method": "lora"}, None),
        ("dpo", {"stage": 2, "precompute_ref_log_probs": True}, None),
        ("grpo", {"stage": 3}, None),
        ("grpo", {"stage": 3, "beta": 0.04}, 2 * PARAMETERS / 8),
        ("grpo", {"stage": 3, "beta": 0.04, "method": "lora"}, None),
    ],
)
def test_a_device_holds_its_part_of_the_reference_model(job, objective, settings, expected):
    job(objective, **{"per_device_train_batch_size": 1} | settings)
    assert parts().get("reference model") == expected


@pytest.mark.parametrize(
    ("objective", "args", "keeps_layers"),
    [("dpo", {}, True), ("kto", {}, False), ("grpo", {}, False), ("grpo", {"gradient_accumulation_steps": 2}, True)],
)
def test_zero_3_keeps_layers_for_reuse_only_between_like_passes(job, objective, args, keeps_layers):
    job(objective, stage=3, **args)
    slice_and_head = 2 * (PARAMETERS / 8 + 128256 * 4096)
    assert parts()["weights"] - slice_and_head == 1e9 * keeps_layers


def test_without_deepspeed_the_reference_has_32_bits_and_autocast_copies_it(job):
    job("dpo", SMALL, engine="torchrun")
    plan = api.plan(stack="p5")
    assert plan.memory.device.parts["reference model"] == 4 * plan.parameters
    assert plan.memory.device.parts["reference pass"] > 2 * shape_of(SMALL).multiplied_parameters


def test_an_offloaded_reference_goes_to_host_memory(job):
    job("dpo", stage={"offload_optimizer": "cpu", "offload_param": "cpu"})
    memory = api.plan(stack="p5").memory
    assert (memory.host.parts["reference model"], memory.device.parts["reference model"]) == (2 * PARAMETERS, 0)


def test_a_teacher_has_its_own_size_on_the_device_and_the_disk(job):
    job("distill", method="qlora", teacher=LLAMA_70B)
    plan = api.plan(stack="p5")
    assert (plan.fits, plan.teacher_parameters) == (False, TEACHERS_PARAMETERS)
    assert plan.memory.device.parts["teacher"] == plan.memory.scratch.parts["teacher"] == 2 * TEACHERS_PARAMETERS
    # Only ZeRO-3 divides the teacher, and it cannot take 4-bit weights.
    assert plan.changes[0].overrides == ["train.method=lora"]
    sharded = api.plan(stack="p5", overrides=plan.changes[0].overrides)
    assert sharded.fits and sharded.memory.device.parts["teacher"] == 2 * TEACHERS_PARAMETERS / 8


@pytest.mark.parametrize(("engine", "width"), [("torchrun", 4), ("deepspeed", 2)])
def test_only_deepspeed_casts_a_teacher_that_is_loaded_in_32_bits(job, engine, width):
    job("distill", SMALL, engine=engine, teacher_model_init_kwargs={"dtype": "float32"})
    assert parts()["teacher"] == width * PARAMETERS


@pytest.mark.parametrize("teacher", [{"model_type": "mamba"}, LLAMA_8B | {"quantization_config": {"bits": 4}}])
def test_a_teacher_that_cannot_be_counted_leaves_the_fit_unknown(job, teacher):
    job("distill", teacher=teacher)
    plan = api.plan(stack="p5")
    assert plan.fits is None and "teacher" in plan.reasons[0]


def test_dpo_has_two_sequences_a_row_and_ktos_kl_batch_keeps_no_activations(job):
    job("dpo", method="lora", per_device_train_batch_size=2, activation_checkpointing=True)
    paired = api.plan(stack="g6")
    job("kto", method="lora", per_device_train_batch_size=4, activation_checkpointing=True)
    unpaired = api.plan(stack="g6")
    assert paired.memory.device.parts["activations"] == unpaired.memory.device.parts["activations"]
    assert paired.memory.device.parts["reference pass"] == unpaired.memory.device.parts["KL batch"]
    assert (paired.tokens, paired.steps) == (2 * unpaired.tokens, 2 * unpaired.steps)


def test_ktos_kl_batch_adds_two_forward_passes_to_four(job):
    seconds = []
    for loss in ("apo_zero_unpaired", "kto"):
        job("kto", SMALL, engine="torchrun", loss_type=loss, activation_checkpointing=False)
        seconds.append(api.plan(stack="g6").step_seconds[0])
    assert seconds[1] / seconds[0] == pytest.approx(6 / 4)


@pytest.mark.parametrize(
    ("args", "sequences"),
    [
        ({}, 8),
        ({"gradient_accumulation_steps": 4}, 32),
        ({"gradient_accumulation_steps": 4, "steps_per_generation": 2}, 16),
        ({"generation_batch_size": 512}, 64),
    ],
)
def test_the_cache_holds_the_whole_generation_batch(job, args, sequences):
    job("grpo", method="lora", stage=2, max_completion_length=1920, **args)
    plan = api.plan(stack="p5")
    assert (plan.generation.sequences, plan.longest_batch) == (sequences, 2048)
    assert plan.memory.device.parts["generation cache"] == pytest.approx(sequences * 2048 * CACHE_OF_A_TOKEN, rel=0.02)


def test_a_cache_that_outgrows_training_sets_the_peak(job):
    peaks = []
    for accumulation in (16, 32):
        job("grpo", method="lora", stage=2, rows=256, gradient_accumulation_steps=accumulation)
        peaks.append(api.plan(stack="p5", overrides=["train.args.activation_checkpointing=true"]).memory.device.needed)
    assert peaks[1] - peaks[0] == pytest.approx(128 * 640 * CACHE_OF_A_TOKEN, rel=0.05)


@pytest.mark.parametrize(
    ("config", "width", "tokens"),
    [
        ({"model_type": "gemma3_text", "num_hidden_layers": 12, "sliding_window": 100}, 2048, 2 * 1000 + 10 * 100),
        ({"model_type": "mistral", "sliding_window": None}, 2048, 32 * 1000),
        ({"model_type": "qwen2", "sliding_window": 100}, 8192, 32 * 1000),
        ({"model_type": "deepseek_v3"}, 512 + 64, 61 * 1000),
    ],
)
def test_sliding_and_latent_attention_cache_less(config, width, tokens):
    model = shape_of(config)
    assert (model.cache_width, model.cached_tokens(1000)) == (width, tokens)


def test_zero_3_gathers_the_model_to_generate_or_else_takes_much_longer(job):
    job("grpo", LLAMA_70B, method="lora", per_device_train_batch_size=1)
    plan = api.plan(stack="p5")
    assert plan.fits is False and plan.changes[0].overrides == ["train.args.ds3_gather_for_generation=false"]
    assert api.plan(stack="p5", overrides=plan.changes[0].overrides).fits
    job("grpo", stage=3)
    gathered = api.plan(stack="p4d-x2")
    by_layer = api.plan(stack="p4d-x2", overrides=plan.changes[0].overrides)
    assert gathered.memory.device.parts["gathered weights"] == 2 * PARAMETERS
    assert "gathered weights" not in by_layer.memory.device.parts
    assert by_layer.step_seconds[0] > 5 * gathered.step_seconds[0]


@pytest.mark.parametrize(
    ("objective", "args", "steps", "completions"),
    [
        ("grpo", {}, 3 * 12, 3 * 96 * 8),  # 8 prompts a step, and 4 of the 100 are left over
        ("grpo", {"num_iterations": 2}, 3 * 24, 3 * 96 * 8),
        ("grpo", {"steps_per_generation": 4, "gradient_accumulation_steps": 2}, 3 * 6, 3 * 96 * 8),
        ("grpo", {"max_steps": 5, "steps_per_generation": 4}, 5, 2 * 256),
        ("distill", {}, 3, 3 * 64),
    ],
)
def test_steps_and_tokens_count_completions(job, objective, args, steps, completions):
    job(objective, SMALL, rows=100, teacher=SMALL, **args)
    plan = api.plan(stack="p5")
    prompt = len(SHORT) / 4 + 6  # without a tokenizer, and with an allowance for the turn's markers
    assert plan.steps == steps and plan.tokens == pytest.approx(completions * (prompt + 512), rel=0.01)


def test_prompts_that_are_too_long_are_not_counted(job, here):
    job("grpo", SMALL, rows=64, max_prompt_length=100)
    with (here / "rows.jsonl").open("a") as file:
        file.write((json.dumps({"prompt": SHORT * 10}) + "\n") * 64)
    plan = api.plan(stack="p5")
    assert (plan.rows, plan.longest_batch) == (64, 128 + 512)


def test_generating_takes_at_least_as_long_as_reading_the_weights_for_every_token(job):
    job("grpo", LLAMA_8B | {"num_hidden_layers": 8}, "lora", per_device_train_batch_size=2, num_generations=2)
    plan = api.plan(stack="g6")
    reading = 512 * 2 * plan.parameters / 300e9
    assert reading < plan.generation.step_seconds[0] < 1.5 * reading
    assert plan.generation.step_seconds[0] < plan.step_seconds[0] and "300 GB/s" in plan.assumption
    reused = api.plan(stack="g6", overrides=["train.args.num_iterations=4"])
    assert reused.generation.step_seconds[0] == pytest.approx(plan.generation.step_seconds[0] / 4)


def test_precomputing_takes_its_time_once_for_all_rows(job):
    hours = []
    for rows in (8, 256):
        job("dpo", SMALL, rows=rows, max_steps=1, precompute_ref_log_probs=True)
        hours.append(api.plan(stack="g6").hours[0])
    operations = 248 * 2 * 1024 * 2 * shape_of(SMALL).multiplied_parameters
    assert (hours[1] - hours[0]) * 3600 == pytest.approx(operations / 121e12 / 0.45, rel=0.1)


def test_checkpoints_hold_a_moving_reference_and_unused_completions(job):
    job("grpo", stage=3, beta=0.1)
    plain = api.plan(stack="p5")
    plan = api.plan(stack="p5", overrides=["train.args.sync_ref_model=true", "train.args.num_iterations=2"])
    added = plan.checkpoint_parts.keys() - plain.checkpoint_parts.keys()
    assert added == {"reference model", "completions"} and plan.checkpoint_parts["reference model"] == 2 * PARAMETERS
    assert plan.checkpoint_bytes - plain.checkpoint_bytes == sum(plan.checkpoint_parts[name] for name in added)
    assert plan.memory.device.parts["gathered weights"] == 4 * PARAMETERS  # both models, to update the reference


@pytest.mark.parametrize(
    ("objective", "stack", "settings", "expected", "loses_quality"),
    [
        ("dpo", "p4d", {"stage": 2, "per_device_train_batch_size": 1}, "the strategy", False),
        (
            "dpo",
            "g6",
            {"config": BILLION, "optim": "adamw_8bit", "per_device_train_batch_size": 1},
            "^precompute",
            False,
        ),
        ("kto", "g6", {"method": "qlora", "per_device_train_batch_size": 64}, "changes the loss", True),
        (
            "kto",
            "g6",
            {"method": "qlora", "per_device_train_batch_size": 64, "loss_type": "apo_zero_unpaired"},
            "batch$",
            False,
        ),
        ("grpo", "g6", {"method": "qlora", "gradient_accumulation_steps": 64}, "^generate 128 ", False),
        ("grpo", "g6", {"method": "qlora", "steps_per_generation": 64}, "^generate 128 ", True),
        (
            "grpo",
            "g6",
            {"method": "qlora", "per_device_train_batch_size": 96, "steps_per_generation": 1},
            "^take",
            False,
        ),
        (
            "distill",
            "p4d",
            {"method": "lora", "gradient_accumulation_steps": 64, "rows": 4096},
            "end completions",
            True,
        ),
    ],
)
def test_every_suggestion_fits_and_keeps_the_batch(job, objective, stack, settings, expected, loses_quality):
    job(objective, **settings)
    plan = api.plan(stack=stack)
    first = plan.changes[0]
    assert plan.fits is False and re.search(expected, first.description) and first.loses_quality == loses_quality
    for change in plan.changes:
        assert api.plan(stack=change.stack or stack, overrides=change.overrides).fits, change
    changed = api.plan(stack=stack, overrides=first.overrides)
    assert (changed.global_batch, changed.steps) == (plan.global_batch, plan.steps)


@pytest.mark.parametrize(
    ("objective", "settings", "forbidden"),
    [
        ("kto", {"method": "lora", "per_device_train_batch_size": 2, "max_length": 1500}, "batch_size=1"),
        ("dpo", {"sync_ref_model": True, "per_device_train_batch_size": 1}, "lora|precompute"),
        ("grpo", {"method": "qlora", "num_generations": 512, "gradient_accumulation_steps": 64}, "generation_batch"),
    ],
)
def test_no_change_is_suggested_that_the_objective_would_refuse(job, objective, settings, forbidden):
    job(objective, rows=8, **settings)
    plan = api.plan(stack="g4dn")
    assert plan.fits is False and plan.changes
    assert not any(re.search(forbidden, change.flags) for change in plan.changes if not change.stack)
    assert all(api.plan(stack=change.stack or "g4dn", overrides=change.overrides).fits for change in plan.changes)


def test_the_output_names_the_parts_and_says_that_the_time_is_a_bound(job):
    job("distill", SMALL, stage=3)
    shown = " ".join(CliRunner().invoke(main.launch, ["plan", "--stack", "p5"]).stdout.split())
    for part in ("teacher 1.9", "teacher 15.0", "teacher pass", "generation cache", "prefill", "gathered weights"):
        assert part in shown
    assert "8 completions at a time on a device" in shown and shown.count("or less if completions end early") == 2


@pytest.fixture
def checkpoint(here):
    """A checkpoint that four ranks have saved."""
    (folder := here / "checkpoint-2").mkdir()
    (folder / "trainer_state.json").write_text('{"global_step": 2}')
    for name in ("optimizer.pt", *(f"rng_state_{rank}.pth" for rank in range(4))):
        (folder / name).touch()
    return folder


def test_a_plan_on_twice_the_ranks_of_its_checkpoint_keeps_the_global_batch_and_shortens_the_step(job, checkpoint):
    job("dpo", method="lora", stage=2, per_device_train_batch_size=2, activation_checkpointing=True)
    new, moved = (checking.check(None, "p5", None, [], start).sized.plan for start in (None, checkpoint))
    assert (new.global_batch, new.steps, moved.global_batch, moved.steps) == (16, 24, 8, 48)
    assert moved.step_seconds == pytest.approx([seconds / 2 for seconds in new.step_seconds], rel=0.02)


def test_the_batch_of_an_imported_checkpoint_is_checked_for_the_ranks_that_saved_it(job, checkpoint):
    # Four ranks made a group of 8, and so do two, with more accumulation.
    job("grpo", SMALL, "lora", engine="torchrun", per_device_train_batch_size=2)
    with pytest.raises(api.InputError, match="do not make whole groups of 8"):
        checking.check(None, "local", None, [])
    checked = checking.check(None, "local", None, [], checkpoint)
    assert checking.refit(checked, checked.cluster).sized.plan.generation.sequences == 4

    # Eight ranks would make a group of 16 from this batch, but they keep the 8 completions of the four.
    job("grpo", SMALL, "lora", engine="torchrun", per_device_train_batch_size=2, num_generations=16)
    with pytest.raises(api.InputError, match="the 8 completions"):
        api.dry_run(stack="p4d", resume_from=checkpoint)
