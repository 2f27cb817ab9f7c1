"""What a plan chose, when a run is resumed with changes."""

import subprocess

import pytest

from podlaunch import api
from podlaunch.checkpoints.layouts import layout_of
from podlaunch.deploy.bundles import Bundle
from podlaunch.provision import stacks
from podlaunch.runs import definition, job_files
from podlaunch.runs.record import Header, RunRecord
from podlaunch.runs.submit import changes, checking, resumption
from support.models import LLAMA_70B, write_job

SHARDS = [f"global_step2/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(16)]


@pytest.fixture
def amend(here):
    write_job(here, LLAMA_70B, max_length=8192, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    checked = checking.check(None, "p4d-x2", None, [])
    stored = definition.Definition(
        *(checked.job.model_dump(mode="json"), checked.cluster, checked.environment, Bundle("", [])),
        *(job_files.bundle_inputs(checked.job), str(here / "launch.yaml"), [], False),
        chosen=checked.sized.settings,
    )

    def change(*overrides, stack="p4d-x2", sync=False, has_checkpoint=True):
        layout = layout_of(["trainer_state.json", *SHARDS]) if has_checkpoint else None
        return changes.amend(stored, stacks.describe(stack), overrides, sync, layout)

    return change


def layout(amended):
    strategy = amended.definition.job.train.strategy
    return strategy.zero_stage, strategy.offload_optimizer, strategy.offload_param


def test_a_checkpoint_keeps_its_strategy(amend):
    assert layout(amend(sync=True)) == layout(amend("train.args.max_length=64")) == (3, "cpu", "none")
    assert layout(amend("train.strategy.offload_param=cpu")) == (3, "cpu", "cpu")
    moved = amend(stack="p4d")
    assert layout(moved) == (3, "cpu", "none") and moved.plan.fits is False
    with pytest.raises(api.RefusedError, match="the checkpoint depends on it"):
        amend("train.strategy.zero_stage=2")


def test_without_a_checkpoint_it_is_chosen_anew(amend):
    assert layout(amend(stack="p4d", has_checkpoint=False)) == (3, "nvme", "cpu")
    assert layout(amend("train.method=lora", has_checkpoint=False)) == (3, "none", "none")
    assert amend("engine=torchrun", has_checkpoint=False).definition.job.train.strategy is None


def test_what_the_user_then_names_is_not_chosen_again(amend):
    amended = amend("train.args.gradient_checkpointing=false")
    assert amended.definition.job.train.args.keys() & {"activation_checkpointing"} == set()
    assert amended.plan.fits is False and list(amended.definition.chosen) == ["strategy"]


def test_a_move_to_other_hardware_changes_the_environment_also_beside_a_new_limit(amend):
    assert amend("limits.max_cost=5", stack="local", has_checkpoint=False).definition.job.environment == "cpu"


def test_a_refit_equals_amending_for_those_hosts(amend):
    overrides = ["train.args.max_length=64"]
    amended = amend(*overrides, has_checkpoint=False)
    refitted = changes.refit(amended, stacks.describe("p4d"), overrides, False)
    assert refitted.definition == amend(*overrides, stack="p4d", has_checkpoint=False).definition != amended.definition


@pytest.mark.slow
def test_a_sync_records_the_commit_that_its_code_is_copied_from(amend, here, tmp_path):
    def git(*words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
        return subprocess.check_output(command, cwd=here, text=True).strip()

    git("init", "-q")
    git("commit", "--allow-empty", "-m", "before the hosts are asked for")
    amended = amend(sync=True)
    git("commit", "--allow-empty", "-m", "while they are being made")
    folder = tmp_path / "record"
    folder.mkdir()
    run = RunRecord(folder, Header("r", "r-1", 0, "p4d-x2", "", 2, str(here), str(folder), str(folder / "store")))
    resumption._save_definition(run, amended, 2)
    assert definition.Definition.load(folder).commit == git("rev-parse", "HEAD")


def test_a_run_from_before_agent_data_leaves_it_out_until_it_starts_over(here):
    write_job(here, LLAMA_70B)
    lenient = ["train.data.strict=false"]
    checked = checking.check(None, "p4d-x2", None, lenient)
    stored = definition.Definition(
        *(checked.job.model_dump(mode="json"), checked.cluster, checked.environment, Bundle("", [])),
        *(job_files.bundle_inputs(checked.job), str(here / "launch.yaml"), lenient, False),
        chosen=checked.sized.settings,
    )
    for saved, ignored in ((layout_of(["trainer_state.json", *SHARDS]), ["agent_data"]), (None, [])):
        amended = changes.amend(stored, checked.cluster, [], True, saved)
        assert amended.definition.job.train.data.ignore == ignored
