"""Sealing, committing and resuming, with the fast trainer."""

import json
import shutil

from support.counter import assert_as_if_unbroken, stopped_after_two_commits
from support.waiting import wait_for


def test_resume_runs_the_same_code_on_a_wiped_host_and_prunes(launch):
    store = launch.root / "drive"
    stopped_after_two_commits(launch, checkpoints={"keep": 2, "store": str(store)})
    assert sorted(path.name for path in (store / "r/attempt-1/step-4").iterdir()) == [
        *("worker-0", "worker-0.json", "worker-1", "worker-1.json")
    ]
    launch("ssh", "-w", "1", "--", 'rm -rf "$LAUNCH_SCRATCH/podlaunch"')
    launch.write("job.py", "raise SystemExit('edited since')")
    status = launch.json("resume")
    assert (status["state"], status["attempt"], status["step"]) == ("succeeded", 2, 6)
    assert_as_if_unbroken(launch)
    assert [record["attempt"] for record in launch.metrics()] == [1, 1, 1, 1, 2, 2]
    assert launch.steps() == [4, 6] and not (store / "r/attempt-1/step-2").exists()
    assert sorted(path.name for path in (launch.results() / "checkpoints").iterdir()) == [
        "checkpoint-4",
        "checkpoint-6",
    ]
    assert {"shard-0.json", "shard-1.json"} <= {
        path.name for path in (launch.results() / "checkpoints/checkpoint-6").iterdir()
    }
    log = launch("logs", "-w", "0").stdout
    assert log.index("step 5") < log.index("attempt 2") < log.index("resumed at 4")
    assert not list(launch.home.glob("stacks/**/shard-*.json"))


def test_checkpoints_with_a_changed_a_cut_and_a_missing_file_are_skipped_with_a_warning(launch):
    plan = {f"1:{step + 1}": "pause" for step in (2, 4, 6, 8)}
    launch.job(env={"STEPS": "10", "PLAN": json.dumps(plan)}, checkpoints={"keep": 5})
    launch("run", "-d")
    for step in (2, 4, 6):
        launch.wait_for_commit(step)
        launch.allow(f"go-1:{step + 1}")
    launch.wait_for_commit(8)
    assert "continues from step 8" in launch("stop").stdout
    changed, cut, missing = (launch.results() / f"store/attempt-1/step-{n}/worker-1/shard-1.json" for n in (4, 6, 8))
    changed.write_text(changed.read_text().swapcase())
    cut.write_text("")
    missing.unlink()

    whole = [each["step"] for each in launch.json("checkpoints", "--verify", expect=None) if not each["damaged"]]
    assert whole == [2]
    for step in (4, 6, 8):
        assert f"checkpoint {step} is damaged" in launch("resume", "--step", step, "-y", expect=2).stderr
    done = launch("resume")
    assert all(f"checkpoint {step} is damaged" in done.stderr for step in (4, 6, 8)) and "resumed at 2" in done.stdout
    assert_as_if_unbroken(launch, steps=10)


def test_with_every_checkpoint_damaged_starting_over_must_be_asked_for(launch):
    stopped_after_two_commits(launch)
    for shard in launch.results().glob("store/*/step-*/worker-0/shard-0.json"):
        shard.write_text("")
    assert "--step 0" in launch("resume", expect=2).stderr
    launch("resume", "--step", "0", "-y")
    assert_as_if_unbroken(launch)


def test_resuming_from_an_older_step_asks_and_abandons_later_ones(launch):
    stopped_after_two_commits(launch)
    assert "from 2, 4" in launch("resume", "--step", "3", expect=2).stderr
    assert "abandons the checkpoints of steps 4" in launch("resume", "--step", "2", expect=2).stderr
    launch("resume", "--step", "2", "-y")
    assert_as_if_unbroken(launch)
    assert [(each["attempt"], each["step"]) for each in launch.json("checkpoints")] == [(1, 2), (2, 4), (2, 6)]


def test_a_step_that_one_host_never_finished_is_not_committed(launch):
    launch.job(
        """
        for step in (1, 2):
            (OUTPUT / f"checkpoint-{step}").mkdir()
            if WORKER == 0:
                (OUTPUT / f"checkpoint-{step}/weights").write_text("whole")
            if (step, WORKER) == (2, 1):
                pause("saved")
                os.kill(os.getpid(), 9)
            (OUTPUT / f"checkpoint-{step}/.done").touch()
        tell("saved")
        pause()
        """
    )
    launch("run", expect=1)
    assert launch.json("checkpoints")[0]["bytes"] == 5 and launch.steps() == [1]
    assert not (launch.results() / "output/checkpoint-2").exists()


def test_saves_made_while_the_laptop_is_away_are_pruned_on_the_hosts_and_collected_later(launch):
    launch.job(env={"STEPS": "40", "PLAN": json.dumps({"1:1": "pause"})})
    launch("run", "-d")
    launch.heard("at-1:1-0"), launch.heard("at-1:1-1")
    launch.kill("podlaunch.runs.controller")
    launch.allow("go-1:1")
    wait_for(lambda: all(launch.status_on_host(worker)["ended"] for worker in (0, 1)))
    for worker in (0, 1):
        folder = launch.attempt_folder(worker)
        assert sorted(path.name for path in folder.glob("sealed/*/")) == ["step-38", "step-40"]
        shutil.rmtree(folder / "output/checkpoint-40")  # as a trainer's own rotation would
    launch("attach")
    assert launch.steps() == [38, 40]


def test_checkpoints_without_a_mark_are_kept_as_output(launch):
    launch.job('(OUTPUT / "checkpoint-3").mkdir(); (OUTPUT / "checkpoint-3/w").write_text("w")')
    assert ".done" in launch("run").stderr
    assert launch.steps() == [] and (launch.results() / "output/checkpoint-3/w").exists()


def test_max_restarts_resumes_a_failed_run_so_many_times(launch):
    launch.job(env={"PLAN": json.dumps({"1:3": "crash", "2:5": "crash"})}, limits={"max_restarts": 1})
    launch.allow("go-1:3"), launch.allow("go-2:5")
    status = launch.json("run", expect=1)
    assert (status["state"], status["attempt"]) == ("failed", 2)
    launch("resume")
    assert_as_if_unbroken(launch)
