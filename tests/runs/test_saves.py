"""Saves that break the checkpoint protocol are reported while the job runs, and are never deleted unstored."""

import pytest

from support.waiting import wait_for

SAVE = """
def save(name, content="w", done=True):
    (folder := OUTPUT / f"checkpoint-{name}").mkdir(exist_ok=True)
    (folder / "weights").write_text(content)
    if done:
        (folder / ".done").touch()
"""
STORES = ["folder", pytest.param("bucket", marks=[pytest.mark.heavy, pytest.mark.long])]


def checkpoints_key(request, store):
    return {"store": request.getfixturevalue("cloud").storage.make("s3://mine")} if store == "bucket" else {}


def warnings_of(launch):
    return "\n".join(event["message"] for event in launch.events("warning"))


def output_of(launch):
    return {path.parent.name: path.read_text() for path in (launch.results() / "output").glob("*/weights")}


@pytest.mark.parametrize("store", STORES)
def test_saves_that_cannot_be_committed_are_reported_at_once_and_collected(launch, request, store):
    launch.job(
        SAVE + 'save(3, done=False); save("007"); save(200); save(10); save(20); save(30); save("final")\n'
        'pause("again"); save(200, "second"); pause("end")',
        checkpoints=checkpoints_key(request, store),
    )
    launch("run", "-d")
    launch.wait_for_commit(200)
    assert launch.steps()[-1] == 200
    launch.allow("again")
    expected = [
        *(f"checkpoint-{step} is not above the steps that were saved before it" for step in (10, 20, 30)),
        "checkpoint-3 was not finished with a .done file",
        "checkpoint-final has a .done file, but is not committed",
        "checkpoint-200 was written again",
    ]
    wait_for(lambda: all(words in warnings_of(launch) for words in expected))
    assert launch.json("status")["state"] == "running"
    launch("stop", "--force")
    assert 7 in launch.steps() or "checkpoint 7 was saved but not committed" in warnings_of(launch)
    collected = {f"checkpoint-{name}": "w" for name in (3, 10, 20, 30, "final")}
    assert output_of(launch) == collected | {"checkpoint-200": "second"}


def test_a_save_that_one_host_leaves_out_is_reported_at_once_and_left_on_the_other(launch):
    launch.job(SAVE + 'WORKER or save(1)\nsave(2); pause("end"); sys.exit(1)')
    launch("run", "-d")
    wait_for(lambda: "checkpoint 1 is finished on some hosts, but not on worker 1" in warnings_of(launch))
    launch.allow("end")
    assert "checkpoint 1 was saved but not committed, since worker 1" in launch("attach", expect=1).stderr
    assert launch.steps() == [2]
    assert [path.name for path in launch.attempt_folder(0).glob("output/*")] == ["checkpoint-1"]


@pytest.mark.parametrize("store", STORES)
def test_the_best_and_a_stages_last_are_committed_though_later_saves_overtake_them(launch, request, store):
    """Saves as the Trainer hook does, with no pause in which one could be copied."""
    launch.job(
        """
        from podlaunch_payload.agent import hardlinks, layout
        from podlaunch_payload.store.stages import Origin, Stage

        folder, stages = layout.own_attempt(), [Stage(0, trainer="A"), Stage(9, trainer="B")]
        restored = [each.step for each in hardlinks.resume_of(folder).checkpoints]
        tell(f"given-{ATTEMPT}", [restored, os.environ.get("LAUNCH_RESUME_FROM", "").rpartition("/")[2]])
        for step in range(1, 21) if ATTEMPT == 1 else range(21, 31):
            (checkpoint := Path(f"out/checkpoint-{step}").absolute()).mkdir(parents=True)
            (checkpoint / "weights").write_text(str(step))
            origin = Origin(stages[:1], min(step, 3)) if step <= 9 else Origin(stages, min(step, 12))
            save = hardlinks.Save(step, origin, str(checkpoint), hardlinks.stamps_of(checkpoint))
            assert hardlinks.publish(folder, save, hardlinks.draft(folder, checkpoint, save.stamps))
        tell(f"saved-{ATTEMPT}-{WORKER}"); pause(f"saved-{ATTEMPT}-{1 - WORKER}")
        sys.exit(2 - ATTEMPT)
        """,
        checkpoints=checkpoints_key(request, store) | {"keep": 1},
        limits={"max_restarts": 1},
    )
    launch("run")
    assert launch.heard("given-2") == [[9, 20], "checkpoint-9"]
    listed = [(each["step"], each["stage"], each["stage_step"], each["best"]) for each in launch.json("checkpoints")]
    assert listed == [(3, 1, 3, True), (9, 1, 9, False), (12, 2, 3, True), (30, 2, 21, False)]
    assert ["best" in line.split() for line in launch("checkpoints").stdout.splitlines()[1:]] == [True, False] * 2
