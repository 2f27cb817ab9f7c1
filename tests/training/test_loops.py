"""Loops that scripts write themselves, on accelerate or torch.distributed.checkpoint, and that never name podlaunch."""

import json
from dataclasses import dataclass

import pytest

from podlaunch_payload.agent import hardlinks, named_saves, results
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.helper import files
from support.older import MIDDLE, OLDEST
from support.project import Project
from support.training import source_of, use_one_host, weights
from support.waiting import wait_for

pytestmark = [pytest.mark.timeout(900), pytest.mark.heavy]

LONG = pytest.mark.long
RESUME_ARGS = {"resume_args": ["--resume", "{checkpoint}"]}


def warnings_of(launch):
    return [event["message"] for event in launch.events("warning") if "Restarting" not in event["message"]]


def saved_as(launch):
    return {checkpoint["step"]: checkpoint["saved_as"] for checkpoint in launch.json("checkpoints", "r")}


def accelerate_job(launch, layout, *args, **keys):
    keys = {"environment": "cpu", "limits": {"max_restarts": 2}} | keys
    launch.job(source_of("accelerate_loop.py"), args=["--layout", layout, *args], **keys)


def run_and_kill(launch, *commits):
    """Run the job, and have a rank of each attempt killed once that attempt has committed its step of `commits`."""
    launch("run", "-d")
    for attempt, step in enumerate(commits, 1):
        launch.wait_for_commit(step)
        launch.allow(f"kill-{attempt}")
    launch("attach", "r")


def losses_by_step(launch, run="r"):
    return [(record["step"], record["loss"]) for record in launch.metrics(run)]


@pytest.mark.parametrize(
    ("layout", "environment", "engine", "zero", "last"),
    [
        ("fixed", "cpu", "plain", [], "out/state"),
        pytest.param("automatic", str(MIDDLE), "plain", [], "out/checkpoints/checkpoint_3", marks=LONG),
        pytest.param("main-only", str(OLDEST), "torchrun", [], "out/step_8", marks=LONG),
        pytest.param("steps", "cpu", "deepspeed", ["--zero", "2"], "out/step_8", marks=LONG),
    ],
    ids=["fixed", "automatic", "main-only", "deepspeed"],
)
def test_an_accelerate_loop_goes_on_from_its_last_save_after_each_killed_rank(
    launch, layout, environment, engine, zero, last
):
    checkpoints = {} if layout == "automatic" else RESUME_ARGS
    accelerate_job(launch, layout, *zero, environment=environment, engine=engine, checkpoints=checkpoints)
    launch("run", "--name", "whole")
    # Two restarts, since a host's second save has the other host's files of the first in its folder.
    accelerate_job(
        launch, layout, *zero, "--stops", "3", "7", environment=environment, engine=engine, checkpoints=checkpoints
    )
    run_and_kill(launch, 2, 6)

    assert [launch.heard(f"start-{attempt}-{rank}") for attempt in (2, 3) for rank in (0, 1)] == [2, 2, 6, 6]
    assert saved_as(launch)[8] == [last]
    assert losses_by_step(launch) == losses_by_step(launch, "whole")
    assert [step for step, _ in losses_by_step(launch)] == list(range(1, 9))
    assert launch.json("status", "r")["step"] == 8
    assert list(files.walk(launch.results() / "model")) == ["model.safetensors"]
    assert (
        weights(launch) == weights(launch, "whole") == (launch.results() / "output/out/model.safetensors").read_bytes()
    )
    assert not [warning for warning in warnings_of(launch) if "starts over" in warning]
    if layout == "automatic":
        assert launch.heard("kept-0") == launch.heard("kept-1") == ["checkpoint_2", "checkpoint_3"]


@LONG
def test_a_loop_that_never_loads_its_save_gets_one_warning_and_its_new_saves_are_committed(launch):
    accelerate_job(launch, "steps", "--stops", "7", "3", limits={"max_restarts": 1})
    launch("run", "-d")
    launch.wait_for_commit(6)
    launch.allow("kill-1")
    launch.heard("start-2-0")
    wait_for(lambda: [event["step"] for event in launch.events("checkpoint")][-1:] == [2], "the new step 2")
    launch.allow("kill-2")
    launch("attach", "r", expect=1)

    assert launch.heard("start-2-1") == 0
    (warning,) = [warning for warning in warnings_of(launch) if "starts over" in warning]
    assert "checkpoint 6 was put back at out/step_6" in warning and "checkpoints.resume_args" in warning
    assert list(saved_as(launch).items())[-1] == (2, ["out/step_2"])


@LONG
def test_ranks_that_a_shell_script_starts_with_accelerate_launch_are_recognised(launch):
    accelerate_job(launch, "steps", "--stops", "5", script="start.sh", checkpoints=RESUME_ARGS)
    place = "--machine_rank $LAUNCH_WORKER --main_process_ip $MASTER_ADDR --main_process_port $MASTER_PORT"
    launch.write("start.sh", f'accelerate launch --multi_gpu --num_machines 2 --num_processes 4 {place} job.py "$@"')
    run_and_kill(launch, 4)
    assert [launch.heard(f"start-2-{rank}") for rank in range(4)] == [4] * 4
    assert [step for step, _ in losses_by_step(launch)] == list(range(1, 9))
    assert saved_as(launch)[8] == ["out/step_8"] and weights(launch)


@pytest.mark.parametrize("mode", ["thread", pytest.param("process", marks=LONG)])
def test_a_background_save_counts_only_once_it_is_whole_on_every_rank(launch, mode):
    launch.job(source_of("sharded_loop.py"), environment="cpu", args=[mode, "--stop"], limits={"max_restarts": 1})
    launch("run", "-d")
    launch.wait_for_commit(2)
    for signal in ("stuck", "went-on-0", "went-on-1"):
        launch.heard(signal)
    launch.allow("kill")
    launch("attach", "r")

    assert [launch.heard(f"start-2-{rank}") for rank in (0, 1)] == [2, 2]
    assert saved_as(launch)[8] == ["checkpoint/step-8"]
    stored = {path.name for path in (launch.results() / "checkpoints/checkpoint-8").rglob("*") if path.is_file()}
    assert stored == {".metadata", "__0_0.distcp", "__1_0.distcp"}
    if mode == "process":
        resumed = launch.heard("weights-0")
        launch.job(source_of("sharded_loop.py"), environment="cpu", args=["thread"], name="whole")
        launch("run")
        assert launch.heard("weights-0") == resumed


TRACKED = """
import tensorboardX, torch, torch.distributed.checkpoint as checkpoint, wandb
from torch.utils.tensorboard import SummaryWriter

wandb.init(mode="disabled" if WORKER else "offline", dir=str(OUTPUT))
board, other_board = SummaryWriter("board"), tensorboardX.SummaryWriter("other")
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in (1, 2, 3):
    optimizer.step()
    board.add_scalar("Loss/train", torch.tensor(step / 2), step)
    other_board.add_scalar("tokens", 10 * step, global_step=step)
    wandb.log({"Loss/train": step / 2, "lr": 0.1}, step=step)
    if step == 2:
        checkpoint.save({"weight": weight}, checkpoint_id="step-2")
wandb.finish()
other_board.close()
"""


@LONG
def test_what_a_loop_logs_to_its_trackers_becomes_one_record_for_each_step(launch):
    use_one_host(launch)
    packages = ["tensorboard", "tensorboardX", "wandb"]
    launch.job(TRACKED, environment="cpu", requirements=packages, env={"WANDB_ERROR_REPORTING": "false"})
    launch("run")
    logged = [(each["step"], each["loss"], each["tokens"], each["learning_rate"]) for each in launch.metrics()]
    assert logged == [(1, 0.5, 10, 0.1), (2, 1.0, 20, 0.1), (3, 1.5, 30, 0.1)]


@dataclass
class Outcome:
    saves: dict[int, list[str]]
    records: list[dict]
    step: str | None
    model: set[str]
    output: set[str]
    warnings: list[str]


@pytest.fixture(
    scope="module",
    params=["cpu", str(OLDEST), pytest.param(str(MIDDLE), marks=LONG)],
    ids=["pinned", "oldest", "middle"],
)
def outcome_of(request, tmp_path_factory):
    """Runs all of scripts/loop_cases.py in one process, and returns a function that ends a case as an agent would."""
    launch, root = Project(tmp_path_factory.mktemp("loops"), forks=True), tmp_path_factory.mktemp("cases")
    use_one_host(launch)
    launch.job(source_of("loop_cases.py"), environment=request.param, args=[str(root)])
    try:
        launch("run")
    finally:
        launch.close()

    def end(case):
        folder = AttemptFolder(root / case / "attempt-1")
        assert not (error := folder.root / "error").exists(), error.read_text()
        named_saves.NamedSaves(folder).sweep("succeeded")
        warnings = results.gather(folder, [], set(), named_saves.files_by_save(folder))
        results.check(folder)
        lines = folder.metrics.read_text().splitlines() if folder.metrics.exists() else []
        gathered = list(files.walk(folder.results))
        return Outcome(
            saves={save.step: save.origin.named.paths for save in named_saves.saves(folder)},
            records=[{name: value for name, value in json.loads(line).items() if name != "time"} for line in lines],
            step=folder.step.read_text() if folder.step.exists() else None,
            model={path.removeprefix("model/") for path in gathered if path.startswith("model/")},
            output={path.removeprefix("output/") for path in gathered if path.startswith("output/")},
            warnings=warnings + hardlinks.new_warnings(folder, set()),
        )

    return end


@pytest.mark.parametrize(
    ("case", "saves"),
    [
        ("accumulation", {2: "epoch_0", 4: "epoch_1"}),
        ("random_state", {1: "state"}),
        ("no_optimizer", {1: "epoch_1", 10: "step_10"}),
        ("failed_save", {}),
        ("every_way_to_save", {1: "by-id", 3: "by-writer", 4: "deprecated", 5: "in-background"}),
        ("two_optimizers", {3: "both"}),
        ("failed_background_save", {}),
        ("resumed_from_an_earlier_save", {14: "next"}),
        ("own_thread", {2: "step-2"}),
        ("compiled_optimizer", {1: "step-1"}),
    ],
)
def test_a_finished_save_is_staged_under_the_number_of_optimizer_steps(outcome_of, case, saves):
    outcome = outcome_of(case)
    assert outcome.saves == {step: [path] for step, path in saves.items()}
    assert not outcome.warnings


def test_the_step_is_shown_from_a_torch_loops_first_save_on(outcome_of):
    assert outcome_of("shown_step").step == "2"


def test_a_loop_that_loads_other_weights_than_its_save_is_told_that_it_starts_over(outcome_of):
    outcome = outcome_of("loaded_something_else")
    assert outcome.saves == {5: ["next"]}
    (warning,) = outcome.warnings
    assert "checkpoint 10 was put back at last" in warning and "checkpoints.resume_args" in warning


def test_logged_numbers_are_recorded_at_the_runs_step_and_under_the_usual_names(outcome_of):
    assert outcome_of("logged").records == [
        {"step": 2, "train_loss": 1.5, "val/loss": 2.5, "loss": 1.5, "eval_loss": 2.5},
        {"step": 3, "lr": None, "learning_rate": None, "logged_step": 3000},
    ]


def test_a_script_that_writes_its_own_metrics_does_not_get_them_twice(outcome_of):
    assert outcome_of("own_metrics").records == [{"step": 1, "loss": 1.0}]


SETTINGS = {"config.json", "generation_config.json"}


def test_the_final_model_has_its_tokenizer_but_no_checkpoint_and_stays_in_the_output(outcome_of):
    outcome = outcome_of("model_above_checkpoints")
    assert outcome.model == {"model.safetensors", "tokenizer.json", *SETTINGS}
    assert outcome.output >= {f"out/{name}" for name in (*outcome.model, "all_results.json", "step_1/optimizer.bin")}


@pytest.mark.parametrize(
    ("case", "model"),
    [
        ("adapter_in_a_checkpoint", {"adapter_model.safetensors", "adapter_config.json", "README.md"}),
        ("merged_adapter", {"model.safetensors", *SETTINGS}),
        ("models_that_are_not_final", set()),
        ("model_in_the_output_folder", {"mine.txt"}),
    ],
)
def test_only_trained_weights_that_are_saved_after_the_last_step_become_the_model(outcome_of, case, model):
    assert outcome_of(case).model == model


def test_an_unsound_final_model_gives_a_warning_and_stays_in_the_output(outcome_of):
    outcome = outcome_of("diverged_model")
    assert (outcome.model, outcome.output) == (set(), {"out/model.safetensors"})
    assert "holds NaN" in outcome.warnings[0]


@pytest.mark.parametrize("case", ["no_framework", "trainer"])
def test_other_scripts_get_nothing_that_they_did_not_ask_for(outcome_of, case):
    outcome = outcome_of(case)
    assert (outcome.saves, outcome.records, outcome.step, outcome.model) == ({}, [], None, set())
    assert outcome.output
