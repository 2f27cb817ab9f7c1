"""Two machines that want the same hosts, or the same run."""

import pytest

from support import lockstep
from support.stopping import other_machine, waiting_job
from support.waiting import is_alive, wait_for

CONTROLLER = "podlaunch.runs.controller"


def adopt_too(other, site, scratch):
    hostfile = site.project.folder / "hosts"
    other("adopt", "site", "--hostfile", hostfile, "--ssh-config", site.config, "--scratch", scratch)


@pytest.mark.heavy
def test_busy_hosts_say_whose_run_has_them_whichever_scratch_folder_it_uses(launch, site):
    site.adopt_new(1)
    (pid,) = waiting_job(launch, "--stack", "site", workers=1)
    colleague = other_machine(launch)
    colleague.job("pass", name="theirs")
    for scratch in ("scratch", "another-scratch"):
        adopt_too(colleague, site, scratch)
        said = colleague("run", "--stack", "site", expect=2).stderr
        assert "busy with run r, which " in said and "@" in said and "launch stop" not in said
    assert is_alive(pid)


@pytest.mark.heavy
@pytest.mark.long
@pytest.mark.parametrize(("sleeps", "scratch"), [(False, "another-scratch"), (True, "scratch")])
def test_a_resume_on_the_same_hosts_takes_the_run_over_and_the_first_machine_gives_way(
    launch, cloud, site, sleeps, scratch
):
    root = cloud.storage.make("s3://mine/runs")
    site.adopt_new()
    limits = {"max_restarts": 3}
    lockstep.write_job(launch, checkpoints={"store": root}, limits=limits, env={"SAVE_EVERY": "100000"})
    launch("run", "-d", "--stack", "site")
    reached = lockstep.step_of(launch, 1, 3)
    asleep = launch.processes(CONTROLLER) if sleeps else []
    for process in asleep:
        process.suspend()

    other = other_machine(launch, cloud)
    adopt_too(other, site, scratch)
    other("resume", f"{root}/r", "--stack", "site", "-d")
    assert lockstep.resumed_at(launch, 2) >= reached  # from a last save, since there was no other
    for process in asleep:
        process.resume()
    first = launch.json("attach", expect=1, timeout=150)
    assert (first["state"], first["attempt"]) == ("stopped", 1) and "@" in first["taken_over_by"]
    assert "was taken over" in launch("stop", "--force").stderr

    last = lockstep.finish_at(launch, lockstep.step_of(launch, 2) + 10)
    assert other.json("attach")["attempt"] == 2
    lockstep.assert_as_if_unbroken(other, last)
    assert launch.json("collect")["state"] == "succeeded"


@pytest.mark.heavy
@pytest.mark.long
def test_a_machine_that_wakes_to_a_failed_attempt_does_not_restart_a_run_that_has_gone_on(launch, cloud, site):
    root = cloud.storage.make("s3://mine/runs")
    site.adopt_new(1)
    code = 'tell(f"pid-{ATTEMPT}-{WORKER}", os.getpid()); pause(f"go-{ATTEMPT}"); sys.exit(ATTEMPT == 1)'
    waiting_job(
        launch, "--stack", "site", code=code, workers=1, checkpoints={"store": root}, limits={"max_restarts": 3}
    )
    launch.kill(CONTROLLER)
    launch.allow("go-1")
    wait_for(lambda: cloud.storage.keys(f"{root}/r/attempt-1/outcomes"))
    other = other_machine(launch, cloud)
    adopt_too(other, site, "scratch")
    other("resume", f"{root}/r", "--stack", "site", "-d")
    pid = launch.heard("pid-2-0")

    said = launch("attach", expect=1, timeout=150).stderr
    assert "was taken over" in said and "failed" not in said and is_alive(pid)
    launch.allow("go-2")
    assert other.json("attach")["state"] == "succeeded"
