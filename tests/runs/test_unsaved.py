"""A job that may be restarted is warned while it runs if it saves no checkpoint."""

import pytest

from support.waiting import wait_for

pytestmark = pytest.mark.heavy
AT_ONCE = {"LAUNCH_UNSAVED_SECONDS": "0.001"}


def test_the_warnings_come_once_while_the_job_runs_and_a_restart_says_that_it_starts_over(launch):
    launch.job(
        """
        pause("save")
        if WORKER:
            (folder := Path("saved")).mkdir()
            Path(os.environ["LAUNCH_SCRATCH"], "downloaded.safetensors").write_text("base")
            (folder / f"ckpt_{ATTEMPT}.pt").write_text("weights")
        pause("fail")
        sys.exit(2 - ATTEMPT)
        """,
        limits={"max_restarts": 1},
    )
    launch("run", "-d", env=AT_ONCE)
    wait_for(lambda: launch.events("warning"))
    launch.allow("save")
    wait_for(lambda: len(launch.progress()["attempts"][0]["warnings"]) == 2)
    assert launch.json("status")["state"] == "running"
    launch.allow("fail")
    launch("attach")
    nothing, files, starting_over = launch.json("status")["warnings"][:3]
    assert "No file in the job's folder" in nothing
    assert "saved/ckpt_1.pt (7 B)" in files and 'saved/ckpt_{step}.pt"' in files and "downloaded" not in files
    assert starting_over.startswith("attempt 2 begins at step 0") and "SCRATCH/downloaded" in starting_over
    assert sum("would begin at step 0" in event["message"] for event in launch.events("warning")) == 2
