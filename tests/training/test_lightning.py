"""Scripts that use Lightning, on the newest release and on an older one, and under both of its names."""

import json
import shutil
from pathlib import Path

import pytest

from support.project import SCRIPTS
from support.training import python_of, run_python
from support.waiting import wait_for

pytestmark = [pytest.mark.timeout(1500), pytest.mark.heavy]
NEWEST, OLDER = (Path(__file__).parents[1] / "environments" / name for name in ("lightning", "lightning-older"))


def write_job(launch, environment, package, **env):
    launch.job(
        engine="torchrun", environment=str(environment), env={"PACKAGE": package, **env}, limits={"max_restarts": 1}
    )
    shutil.copy(SCRIPTS / "lightning_job.py", launch.folder / "job.py")
    shutil.copy(SCRIPTS / "lightning_net.py", launch.folder)


def assert_ended_whole(launch, first_step):
    first, second = launch.heard("ended-0"), launch.heard("ended-1")
    assert first == second and first["trained"] == list(range(first_step, 16))
    assert first["best"][0] == first["best"][1] != first["final"]
    metrics = launch.metrics()
    assert [record["step"] for record in metrics if "loss" in record] == list(range(1, 17))
    assert [(record["step"], record["eval_loss"]) for record in metrics if "eval_loss" in record] == [
        (4, 3),
        (8, 1),
        (12, 2),
        (16, 4),
    ]
    results, status = launch.results(), launch.json("status")
    assert (status["state"], status["attempt"], status["step"], status["warnings"]) == ("succeeded", 2, 16, [])
    saved = results / "output/lightning_logs/version_1/checkpoints"
    assert {path.name for path in saved.iterdir()} == {"epoch=1-step=8.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"}
    assert (results / "model/model.ckpt").read_bytes() == (saved / "epoch=1-step=8.ckpt").read_bytes()
    assert [each["step"] for each in launch.json("checkpoints") if each["best"]] == [8]


@pytest.mark.parametrize(
    ("environment", "package"),
    [(NEWEST, "lightning.pytorch"), pytest.param(OLDER, "pytorch_lightning", marks=pytest.mark.long)],
    ids=["newest", "older"],
)
def test_an_ordinary_script_survives_a_killed_rank_on_two_hosts(launch, environment, package):
    write_job(launch, environment, package, KILL="1")
    launch("run", "-d")
    launch.heard("held-1")
    launch.wait_for_commit(8)
    wait_for(lambda: launch.progress()["step"] == 10)
    launch.allow("go on")
    launch("attach")
    assert_ended_whole(launch, 8)


@pytest.mark.long
def test_a_stop_gets_a_last_save_within_the_epoch(launch):
    write_job(launch, NEWEST, "pytorch_lightning")
    launch("run", "-d")
    launch.heard("held-0"), launch.heard("held-1")
    stopping = launch.spawn("stop")
    wait_for((launch.attempt_folder(1) / "last-step").exists)
    launch.allow("go on")
    assert stopping.wait() == 0 and 11 in launch.steps()
    launch("resume", "--step", "11", "-y")
    assert_ended_whole(launch, 11)


@pytest.fixture(
    scope="module",
    params=[
        (NEWEST, "lightning.pytorch"),
        pytest.param((OLDER, "pytorch_lightning"), marks=pytest.mark.long),
    ],
    ids=["newest", "older"],
)
def cases(request, tmp_path_factory):
    """What became of each script in lightning_cases.py."""
    environment, package = request.param
    python = python_of(environment, root := tmp_path_factory.mktemp("lightning"))
    variables = {"PACKAGE": package, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run_python(python, SCRIPTS / "lightning_cases.py", root, env=variables)
    return json.loads((root / "results.json").read_text())


def without_steps(attempt):
    return [{name: value for name, value in rank.items() if name != "trained"} for rank in attempt["ranks"]]


def assert_resumed_exactly(case, step):
    """Check that the second attempt went on from `step`, and that each rank ended as in the unbroken run."""
    assert [rank["trained"][0] for rank in case["resumed"]["ranks"]] == [step] * len(case["unbroken"]["ranks"])
    assert without_steps(case["resumed"]) == without_steps(case["unbroken"]) and not case["resumed"]["warnings"]


def test_a_resume_is_exact_wherever_the_save_was_made(cases):
    exact = {name: case for name, case in cases.items() if name.startswith("exact_")}
    assert len(exact) >= 10
    for name, case in exact.items():
        print(name)
        assert_resumed_exactly(case, case["killed"]["committed"][-1])


@pytest.mark.parametrize(
    ("name", "step"), [("best_and_last", 14), ("best_with_only_weights", 12), ("best_after_its_step_was_staged", 12)]
)
def test_every_rank_finds_a_best_checkpoint_from_before_the_restart(cases, name, step):
    assert_resumed_exactly(cases[name], step)
    assert cases[name]["resumed"]["model_step"] == 8


def test_a_link_to_the_last_checkpoint_keeps_its_name_and_is_right_on_every_host(cases):
    first, second = cases["linked_last"]["resumed"]["ranks"]
    assert first["last"] == second["last"] == first["weights"] and "last-v1.ckpt" not in first["files"]


def test_no_batches_are_skipped_for_a_sampler_that_keeps_its_own_position(cases):
    assert_resumed_exactly(cases["sampler_with_a_position"], 2)


def test_files_with_only_weights_are_not_resumed_from(cases):
    resumed = cases["only_weights"]["resumed"]
    assert resumed["ranks"][0]["trained"][0] == 0 and resumed["model_step"] == 12
    assert "cannot resume from files with save_weights_only" in resumed["warnings"][0]


def test_a_save_in_the_background_counts_only_once_whole(cases):
    assert cases["background"]["killed"]["committed"] == [3]
    assert_resumed_exactly(cases["background"], 3)


def test_sharded_checkpoints_are_resumed_tested_and_removed_on_every_host(cases):
    if "sharded" not in cases:
        pytest.skip("this release shards only on GPUs")
    case = cases["sharded"]
    assert_resumed_exactly(case, 8)
    assert [rank["files"] for rank in case["unbroken"]["ranks"]] == [["epoch=1-step=8.ckpt", "last.ckpt"]] * 2
    assert {"model.ckpt/__0_0.distcp", "model.ckpt/__1_0.distcp"} < set(case["resumed"]["model"])


def test_each_fit_is_a_stage_and_one_that_stopped_early_is_not_trained_again(cases):
    (unbroken,), (resumed,) = (cases["two_fits"][kind]["ranks"] for kind in ("unbroken", "resumed"))
    assert (resumed["first"]["trained"], resumed["trained"][0], resumed["weights"]) == ([], 4, unbroken["weights"])
    first = cases["two_fits"]["resumed"]["metrics"][0]
    assert (first["stage"], first["step"], first["run_step"]) == (2, 5, 17)


def test_a_tuners_trials_are_neither_stages_nor_resumed(cases):
    assert_resumed_exactly(cases["tuner"], 4)
    assert [record["step"] for record in cases["tuner"]["unbroken"]["metrics"]] == list(range(1, 13))
    case = cases["tuner_as_a_callback"]
    assert case["resumed"]["ranks"][0]["trained"][:3] == [0, 1, case["killed"]["committed"][-1]]
    assert without_steps(case["resumed"]) == without_steps(case["unbroken"])


def test_metrics_need_no_logger_and_no_logging(cases):
    step, _, evaluation, *_ = cases["logs"]["unbroken"]["metrics"]
    assert step["loss"] == step["train_loss"] and (step["step"], step["max_steps"], step["learning_rate"]) == (
        1,
        6,
        0.05,
    )
    assert (evaluation["step"], evaluation["val_loss"], evaluation["eval_loss"]) == (2, 3, 3)
    silent = cases["no_logs_and_own_final_save"]["unbroken"]
    assert silent["metrics"][0]["loss"] == pytest.approx(step["loss"])
    assert (silent["committed"], silent["model_step"]) == ([], 6)


def test_a_script_that_marks_its_own_checkpoints_is_left_to_that(cases):
    unbroken = cases["own_done_files"]["unbroken"]
    assert (unbroken["ranks"][0]["step"], unbroken["committed"], unbroken["model"]) == (12, [], [])


def test_devices_and_nodes_are_filled_in_unless_the_script_has_chosen(cases):
    def ranks_of(name):
        return cases[name]["unbroken"]["ranks"]

    assert ranks_of("one_device_each") == [{"ranks": [2, 2]}] * 2
    assert ranks_of("one_device_for_testing") == [{"ranks": [2, 1]}] * 2
    assert "devices=8 and num_nodes=1, but the job has 2 host(s)" in ranks_of("too_many_devices")[0]["error"]


def test_a_script_for_one_device_gets_every_prediction(cases):
    assert [rank["predicted"] == rank["rows"] for rank in cases["predicting"]["unbroken"]["ranks"]] == [True, True]


def test_the_callbacks_can_be_pickled_during_a_fit(cases):
    assert cases["pickled"]["unbroken"]["ranks"][0].get("copied")


def test_a_fabric_loop_finds_its_save_on_every_host(cases):
    case = cases["fabric"]
    assert_resumed_exactly(case, 4)
    assert (case["resumed"]["committed"], case["resumed"]["model"]) == ([6, 8], ["state.pth"])
    assert [record["step"] for record in case["resumed"]["metrics"] if "loss" in record] == [5, 6, 7, 8]
