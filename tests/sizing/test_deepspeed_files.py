"""A user's DeepSpeed file, as `plan` and `run` read it before any host bills."""

import dataclasses
import json

import pytest

from podlaunch import api
from podlaunch.api import rehearsing
from podlaunch.checkpoints.layouts import layout_of
from podlaunch.deploy.bundles import Bundle
from podlaunch.provision import stacks
from podlaunch.rehearse import small_job
from podlaunch.runs import definition, job_files
from podlaunch.runs.submit import changes, checking, fit
from podlaunch.sizing.data_size import DataSize
from podlaunch_payload.train import strategy
from podlaunch_payload.train.dsconfig import matching, reading
from podlaunch_payload.train.dsconfig.table import table
from support.models import LLAMA_8B, write_job

SMALL = LLAMA_8B | {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 1000}
GATHER = "stage3_gather_16bit_weights_on_model_save"
MICRO, ACCUMULATION, BATCH = "train_micro_batch_size_per_gpu", matching.ACCUMULATION, matching.BATCH


def zero(stage=2, **keys):
    return {"zero_optimization": {"stage": stage, **keys}}


def adam(kind="AdamW", **params):
    return {"optimizer": {"type": kind, "params": params}}


def schedule(kind="WarmupDecayLR", **params):
    return {"scheduler": {"type": kind, "params": {"total_num_steps": "auto"} | params}}


@pytest.fixture
def write(here):
    def job_with(config, model=SMALL, job=None, **args):
        (here / "ds.json").write_text(config if isinstance(config, str) else json.dumps(zero() | config))
        write_job(here, model, words=20, job=job, train={"strategy": {"deepspeed": "ds.json"}}, **args)

    return job_with


def on_hosts(stack="p4d"):
    """Returns the configuration and the arguments that Trainer would get."""
    (recipe,) = [text for path, text in api.dry_run(stack=stack).hosts[0].files.items() if path.endswith("recipe.json")]
    train = json.loads(recipe)["train"]
    return strategy.Strategy(**train["strategy"]).config(), train["args"]


@pytest.mark.parametrize(
    "spelling", [GATHER, "gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save"]
)
@pytest.mark.parametrize("value", [True, False, "auto"])
def test_the_hosts_get_one_gather_key(write, spelling, value):
    write(zero(3, **{spelling: value}))
    assert on_hosts()[0]["zero_optimization"] == {"stage": 3, GATHER: True}


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        (zero(cpu_offload=True), zero(offload_optimizer={"device": "cpu"})),
        (zero(cpu_offload=False), zero()),
        (zero(offload_optimizer=None), zero()),
        (
            zero(3, cpu_offload=True, cpu_offload_params=True, cpu_offload_use_pin_memory=False),
            zero(3, **{name: {"device": "cpu", "pin_memory": False} for name in reading.OFFLOADS}),
        ),
        (zero(3, max_reuse_distance=0), zero(3, stage3_max_reuse_distance=0)),
        (zero("3", prefetch_bucket_size="auto"), zero(3, stage3_prefetch_bucket_size="auto")),
        ({"zero_optimization": True, "allgather_size": 5e8}, zero(1, allgather_bucket_size=500_000_000)),
        ({"zero_optimization": None}, zero(0)),
        ({"bfloat16": {"enabled": "false"}}, {"bf16": {"enabled": False}}),
    ],
)
def test_an_older_spelling_plans_and_runs_as_the_newer(write, older, newer):
    seen = []
    for config in (older, newer):
        write(config)
        seen.append((api.plan(stack="p4d"), on_hosts()))
    assert seen[0] == seen[1]


def test_comments_and_trailing_commas_are_read(write):
    write('{\n  // three\n  "zero_optimization": {"stage": 3, /* big */ "sub_group_size": 1e14,},  # done\n}')
    assert on_hosts()[0]["zero_optimization"] == {"stage": 3, "sub_group_size": 10**14, GATHER: True}


def test_the_older_offload_key_is_planned_and_has_its_op_built(write, here):
    write(zero(cpu_offload=True))
    assert api.plan(stack="p4d").strategy.offload_optimizer == "cpu"
    assert strategy.ops_for(reading.read("ds.json", here)) == ["cpu_adam"]


def test_every_value_that_trainer_compares_is_handled():
    assert sorted([*matching.SHARED, matching.GLOBAL_BATCH]) == table()["compared"]


def test_the_files_numbers_become_the_arguments(write):
    optimizer = adam(lr=1e-4, betas=[0.8, 0.95], eps=1e-6, weight_decay=0.1)
    scheduler = schedule(warmup_max_lr=1e-4, warmup_num_steps=3, total_num_steps=30)
    write({MICRO: 1, ACCUMULATION: 4, "gradient_clipping": 0.5, "fp16": {"enabled": True}} | optimizer | scheduler)
    plan, (config, args) = api.plan(stack="p4d"), on_hosts()
    assert (plan.global_batch, plan.steps, plan.warnings) == (32, 30, [])
    expected = {BATCH: 1, ACCUMULATION: 4, "max_grad_norm": 0.5, "fp16": True, "learning_rate": 1e-4}
    expected |= {"adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-6, "weight_decay": 0.1}
    assert args == expected | {"warmup_steps": 3, "max_steps": 30, "activation_checkpointing": False}
    assert {reading.value_at(config, key) for key in table()["compared"]} == {"auto"}


def test_a_batch_in_the_file_decides_whether_the_job_fits(write):
    for batch, fits in ((1, True), (512, False)):
        write({MICRO: batch}, LLAMA_8B, method="lora", packing=True)
        assert api.plan(stack="p4d").fits is fits


@pytest.mark.parametrize(
    ("config", "args", "expected"),
    [
        ({}, {}, (8, 1)),
        ({MICRO: 2}, {}, (2, 4)),
        ({}, {ACCUMULATION: 8}, (1, 8)),
        ({MICRO: 4}, {ACCUMULATION: 2}, (4, 2)),
    ],
)
def test_a_global_batch_is_shared_out_as_deepspeed_does(write, config, args, expected):
    write(config | {"train_batch_size": 64}, **args)
    sent = on_hosts()[1]
    assert (sent[BATCH], sent[ACCUMULATION]) == expected and api.plan(stack="p4d").global_batch == 64


def test_a_global_batch_that_one_stack_cannot_share_rules_out_only_that_stack(write):
    write({"train_batch_size": 8})
    plans = {plan.stack: plan for plan in api.compare()}
    assert plans["p4d"].fits and plans["p4d-x2"].fits is False and "16 ranks" in plans["p4d-x2"].reasons[0]
    with pytest.raises(api.InputError, match="train_batch_size is 8, which is not a multiple of 16 ranks"):
        api.dry_run(stack="p4d-x2", force=True)


def test_an_argument_reaches_an_optimizer_whose_file_leaves_it_out(write):
    write(adam(), learning_rate=3e-5)
    assert on_hosts()[0]["optimizer"]["params"] == {"lr": "auto"}


@pytest.mark.parametrize(
    ("config", "args", "expected"),
    [
        ({MICRO: 1}, {BATCH: 2}, f"{MICRO} is 1, but train.args.{BATCH} is 2"),
        ({"gradient_clipping": 0.5}, {"max_grad_norm": 1}, "gradient_clipping is 0.5, but"),
        (adam(betas=[0.9, 0.95]), {"adam_beta2": 0.999}, "but train.args.adam_beta2 is 0.999"),
        (adam(lr=1e-4) | schedule(warmup_max_lr=1e-3), {}, "one learning_rate for both"),
        (schedule(warmup_num_steps=10), {"warmup_steps": 0.1}, "but train.args.warmup_steps is 0.1"),
        (schedule(total_num_steps=10), {"num_train_epochs": 2}, "num_train_epochs makes 2 steps"),
        ({"bfloat16": {"enabled": True}}, {"fp16": True}, "bf16.enabled is true, but train.args.fp16"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, {}, "both true"),
        ({MICRO: "4"}, {}, "expected a whole number from 1 up"),
        (adam(), {"optim": "adafactor"}, "train.args.optim would be ignored"),
        (schedule(), {"lr_scheduler_type": "cosine"}, "train.args.lr_scheduler_type would be ignored"),
        (zero(cpu_offload=True), {"optim": "adafactor"}, "Adam in the place of train.args.optim"),
        (zero(3), {"auto_find_batch_size": True}, "auto_find_batch_size does not work with ZeRO-3"),
        (zero(overlap_com=True), {}, "overlap_com: DeepSpeed .* rejects this key. Did you mean 'overlap_comm'"),
        (zero(gradient_clipping=1), {}, "Move it to the top level"),
        ({"offload_optimizer": {"device": "cpu"}}, {}, "would ignore this key. Move it directly under zero_opt"),
        ({"gradient_accumulation_step": 4}, {}, "would ignore this key. Did you mean"),
        ({"learning_rate": 1e-4}, {}, "Write it as optimizer.params.lr"),
        ({"amp": {"enabled": "auto"}}, {}, "amp: .* removed"),
        (zero(offload_optimizer={"device": "disk"}), {}, "expected 'none', 'cpu' or 'nvme'"),
        (zero(allgather_bucket_size="auto"), {}, 'no value for "auto"'),
        (zero(3, max_live_parameters=1, stage3_max_live_parameters=2), {}, "are one setting, and they differ"),
        (zero(cpu_offload=False, offload_optimizer={"device": "cpu"}), {}, "are one setting, and they differ"),
        (adam("OneBitAdam"), {}, "has no 'OneBitAdam'"),
        (adam(learning_rate=1), {}, "AdamW does not take it"),
        ({"scheduler": {"type": "WarmupCosineLR"}}, {}, "WarmupCosineLR needs this key"),
        ('{"zero_optimization": {"stage": 3, "stage": 2}}', {}, "'stage' is set twice"),
        ('{"optimizer": "AdamW"}', {}, "not a DeepSpeed configuration"),
        ("", {}, "not a DeepSpeed configuration"),
        ("compute_environment: LOCAL_MACHINE\nnum_processes: 8", {}, "not a DeepSpeed configuration"),
        ('{\n"bf16": {"enabled": True}\n}', {}, "ds.json:2: not valid JSON"),
        ('{\n// fine\n"bf16" {}}', {}, "ds.json:3: not valid JSON"),
        ('{"bf16": /* ', {}, "ds.json:1: not valid JSON"),
        ("[" * 2000, {}, "not a DeepSpeed configuration"),
    ],
)
def test_what_would_fail_or_be_dropped_on_the_hosts_is_refused(write, config, args, expected):
    write(config, **args)
    with pytest.raises(api.InputError, match=expected):
        api.dry_run(stack="p4d")


def test_values_that_agree_are_accepted(write):
    config = {MICRO: 2} | adam(lr=1e-4) | schedule(total_num_steps=8, warmup_num_steps=1)
    write(config, learning_rate=1e-4, num_train_epochs=2, warmup_steps=0, lr_scheduler_type="linear", **{BATCH: 2})
    assert api.plan(stack="p4d").steps == 8


def test_a_harmless_key_that_is_ignored_gets_a_warning(write):
    write({"_comment": "mine", "monitor_config": {}, "activation_checkpointing": {"cpu_checkpointing": True}})
    events = []
    fit.admit(api.plan(stack="p4d"), False, events.append)
    first, second = (event.message for event in events if event.kind == "warning")
    assert "monitor_config is not a key" in first and "activation_checkpointing has no effect" in second
    assert [first, second] == rehearsing.check_job(None, "p4d", [])[2][-1].detail.splitlines()


@pytest.mark.parametrize(
    ("config", "expected"),
    [(zero(cpu_offload_param=True), "DeepSpeed ignores offload_param"), ({"overlap_comm": True}, "Move it directly")],
)
def test_a_file_that_trains_rightly_without_a_key_still_runs(write, config, expected):
    write(config)
    plan = api.plan(stack="p4d")
    assert expected in plan.warnings[0] and plan.strategy.offload_param == "none"
    assert on_hosts()[0]["zero_optimization"] == {"stage": 2}


def test_fp16_on_processors_gets_a_warning(write):
    write({"fp16": {"enabled": True}})
    assert "DeepSpeed refuses on most processors" in api.plan(stack="local").warnings[0]


def test_another_version_of_deepspeed_may_know_a_key(write, here):
    (here / "requirements.txt").write_text("deepspeed==0.16.9\ntrl\n")
    write(zero(3, mics_shard_size=2), job={"environment": "requirements.txt"})
    assert "mics_shard_size" in api.plan(stack="p4d").warnings[0]


def test_a_scripts_file_is_only_warned_of(here):
    (here / "ds.json").write_text(json.dumps(zero(overlap_com=True)))
    (here / "other.json").write_text(json.dumps({"optimizer": {"type": "adam"}, "epochs": 1}))
    (here / "job.py").touch()
    (here / "launch.yaml").write_text("script: job.py\nargs: [--deepspeed=ds.json, other.json]")
    checked = checking.check(None, "p4d", None, [])
    (warning,) = checked.sized.plan.warnings
    assert "ds.json: zero_optimization.overlap_com" in warning and not job_files.ops_needed(checked.job, here)


def test_a_rehearsal_may_cut_the_batch(write, here):
    write({"train_batch_size": 64, MICRO: 4})
    small = small_job.with_few_rows(checking.check(None, "p4d", None, []).job.train, here, DataSize(), 2)
    assert {small.strategy.config()[key] for key in ("train_batch_size", MICRO, ACCUMULATION)} == {"auto"}


def stored_run(here):
    checked = checking.check(None, "p4d", None, [])
    return definition.Definition(
        *(checked.job.model_dump(mode="json"), checked.cluster, checked.environment, Bundle("", [])),
        *(job_files.bundle_inputs(checked.job), str(here / "launch.yaml"), [], False),
        chosen=checked.sized.settings,
    )


CHECKPOINT = layout_of(
    ["trainer_state.json", *(f"global_step2/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(8))]
)


@pytest.mark.parametrize("model", [SMALL, {"model_type": "novel"}])
@pytest.mark.parametrize(
    ("stack", "overrides", "sync", "checkpoint", "expected"),
    [
        ("p4d", [], True, CHECKPOINT, (4, 2)),
        ("p4d", [f"train.args.{BATCH}=1"], False, CHECKPOINT, (1, 8)),
        ("p4d-x2", [], False, None, (4, 1)),
        ("p4d-x2", [], False, CHECKPOINT, (4, 2)),  # the hosts share out the first ranks' batch themselves
    ],
)
def test_a_resume_keeps_the_files_global_batch(write, here, model, stack, overrides, sync, checkpoint, expected):
    write({"train_batch_size": 64, MICRO: 4} | adam(lr=1e-4), model)
    amended = changes.amend(stored_run(here), stacks.describe(stack), overrides, sync, checkpoint)
    args = amended.definition.job.train.args
    assert (args[BATCH], args[ACCUMULATION], args["learning_rate"]) == (*expected, 1e-4)


def test_a_run_that_stored_its_file_as_written_can_still_be_changed(write, here):
    write({})
    stored = stored_run(here)
    fields = json.loads(json.dumps(stored.job_fields))
    fields["train"]["strategy"]["deepspeed"] = zero(cpu_offload=False) | {"bf16": {"enabled": True}, "stage": 1}
    stored = dataclasses.replace(stored, job_fields=fields)
    amended = changes.amend(stored, stacks.describe("p4d"), ["train.args.max_steps=9"], False, CHECKPOINT)
    assert amended.definition.job.train.args.items() >= {"bf16": True, "max_steps": 9}.items()


def test_another_runs_checkpoint_on_other_ranks_does_not_go_with_a_fixed_global_batch(write, here):
    write({"train_batch_size": 64})
    (shards := here / "checkpoint-2/global_step2").mkdir(parents=True)
    (shards.parent / "trainer_state.json").write_text('{"global_step": 2}')
    for rank in range(4):
        (shards / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt").touch()
    (here / "model/model.safetensors").touch()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (here / "model" / name).write_text("{}")
    with pytest.raises(api.InputError, match="saved on 4 ranks, and this stack has 8"):
        checking.prepare_inputs(checking.check(None, "p4d", None, []), shards.parent)
