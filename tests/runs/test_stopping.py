"""A run can be stopped whatever state it is in, and the stop says what may be left."""

import json

import pytest

from support.stopping import WAIT, freeze, in_every_python, waiting_job
from support.waiting import is_alive, wait_for

AGENT, CONTROLLER = "podlaunch_payload.agent start", "podlaunch.runs.controller"
BREAK_THE_CONTROLLER = """
import sys, time
if "podlaunch.runs.controller" in sys.orig_argv:
    from podlaunch.runs.controller.watch import Watch
    Watch.until_over = lambda *_: {}
"""


def assert_stopped_by_force(launch, pids):
    stopped = launch.json("stop", "r", "--force", timeout=150)
    assert stopped["state"] == "stopped" and not any(map(is_alive, pids))
    wait_for(lambda: not launch.processes(AGENT))
    return stopped


def test_frozen_agents_are_stopped_though_the_hosts_clocks_have_moved(launch):
    pids = waiting_job(launch)
    wait_for(lambda: all(launch.status_on_host(worker)["started"] for worker in (0, 1)))
    freeze(launch.processes("podlaunch_payload.agent"))
    for worker in (0, 1):  # a process's start time is the clock now, less its age
        status = launch.status_on_host(worker)
        (launch.attempt_folder(worker) / "status.json").write_text(json.dumps(status | {"pid_started": 120.0}))
    assert_stopped_by_force(launch, pids)


@pytest.mark.heavy
@pytest.mark.long
def test_frozen_agents_are_a_stall(launch):
    code = 'tell(f"pid-1-{WORKER}", os.getpid())\nwhile True: print("at work"); time.sleep(0.2)'
    pids = waiting_job(launch, code=code, limits={"stall_seconds": 8})
    freeze(launch.processes(AGENT))
    assert "its agent was frozen" in launch("attach", expect=1, timeout=150).stderr
    assert launch.json("status")["state"] == "failed" and not any(map(is_alive, pids))


@pytest.mark.heavy
@pytest.mark.long
def test_a_job_that_finished_under_frozen_agents_has_succeeded(launch):
    pids = waiting_job(launch, limits={"stall_seconds": 10})
    freeze(launch.processes(AGENT))
    launch.allow("go")
    wait_for(lambda: not any(map(is_alive, pids)))
    assert launch.json("attach", timeout=150)["state"] == "succeeded"


@pytest.mark.heavy
@pytest.mark.long
def test_an_agent_that_no_signal_wakes_is_killed(launch):
    # The agent blocks for good when it opens this pipe to read the step.
    code = f'os.mkfifo(Path(os.environ["LAUNCH_ATTEMPT_DIR"], "step")); signal.signal(15, signal.SIG_IGN); {WAIT}'
    assert_stopped_by_force(launch, waiting_job(launch, code=code))
    assert "was killed" in launch.status_on_host(0)["warnings"][0]


@pytest.mark.heavy
@pytest.mark.long
def test_frozen_daemons_on_this_machine_do_not_hold_up_a_stop(launch):
    pids = waiting_job(launch)
    for name in (CONTROLLER, "podlaunch.localhosts.server"):
        freeze(launch.processes(name))
    freeze(launch.processes("podlaunch.ssh.pool"))
    assert assert_stopped_by_force(launch, pids)["message"] == ""


@pytest.mark.heavy
@pytest.mark.long
def test_a_frozen_helper_does_not_keep_the_job_running(launch):
    pids = waiting_job(launch)
    helpers = [child for server in launch.processes("podlaunch.localhosts.server") for child in server.children()]
    freeze(helpers)
    try:
        assert "unreachable" not in assert_stopped_by_force(launch, pids)["hosts"]
    finally:
        for helper in filter(lambda helper: is_alive(helper.pid), helpers):
            helper.kill()


def test_no_metrics_line_crashes_anything_that_reads_it(launch):
    launch.job(
        """
        lines = [b"[" * 2000, b'{"a":' * 5000, b"\\xff\\xfe", b"null", b"[1]", b'"text"', b"x" * 3_000_000]
        lines += [b'{"step": %s, "loss": %s}' % (odd, odd) for odd in (b"1e999", b"NaN", b"9" * 400, b"[]", b"-1")]
        lines += [b'{"peak_memory": %s, "step_seconds": %s}' % (odd, odd) for odd in (b"Infinity", b"9" * 400, b"{}")]
        with open(os.environ["LAUNCH_METRICS"], "ab", buffering=0) as metrics:
            metrics.write(b"\\n".join([b'{"step": 3, "loss": 0.5}', *lines, b"[" * 2000, b""]))
        """
    )
    ended = launch.json("run", timeout=150)
    assert (ended["state"], ended["step"], ended["message"]) == ("succeeded", 3, "")
    assert (launch.results() / "report.html").exists() and not (launch.home / "runs/r/controller.log").read_text()
    for command in (["status", "--watch"], ["report"], ["rm", "r", "--force", "-y"]):
        launch(*command)


@pytest.mark.heavy
@pytest.mark.long
def test_a_job_that_puts_a_pipe_or_a_folder_in_place_of_its_metrics_still_ends(launch):
    launch.job('(os.mkdir if WORKER else os.mkfifo)(os.environ["LAUNCH_METRICS"]); time.sleep(1)')
    assert launch.json("run", timeout=150)["state"] == "succeeded"


@pytest.mark.heavy
@pytest.mark.long
def test_an_agent_that_hangs_after_the_job_is_killed_and_frees_the_stack(launch):
    # The agent reads this file only once the job has ended, and its heartbeat goes on meanwhile.
    pipe = 'Path(os.environ["LAUNCH_ATTEMPT_DIR"], "saved-models/0.json")'
    pids = waiting_job(launch, code=f"{pipe}.parent.mkdir(); os.mkfifo({pipe}); {WAIT}")
    launch.allow("go")
    wait_for(lambda: launch.progress()["state"] == "collecting")
    assert "unreachable" not in assert_stopped_by_force(launch, pids)["hosts"]
    assert launch.json("status", "--stack", "local") == []


@pytest.mark.heavy
def test_a_controller_that_keeps_crashing_fails_the_run_and_frees_the_stack(launch):
    pids = waiting_job(launch, code=f'(OUTPUT / "kept").touch(); {WAIT}')
    in_every_python(launch, BREAK_THE_CONTROLLER.format("1 / 0"))
    launch.kill(CONTROLLER)
    said = launch("attach", expect=1, timeout=150).stderr
    assert "crashed 3 times in a row: ZeroDivisionError" in said and "launch collect r" in said
    assert not any(map(is_alive, pids)) and launch.json("status", "--stack", "local") == []
    launch("collect")
    assert (launch.results() / "output/kept").exists()


@pytest.mark.heavy
@pytest.mark.long
@pytest.mark.parametrize("fault", ["time.sleep(3600)", "__import__('os')._exit(1)"])
def test_a_controller_that_hangs_or_dies_silently_does_not_hold_up_a_forced_stop(launch, fault):
    pids = waiting_job(launch)
    in_every_python(launch, BREAK_THE_CONTROLLER.format(fault))
    launch.kill(CONTROLLER)
    assert "was not collected" in assert_stopped_by_force(launch, pids)["message"]
    assert not launch.processes(CONTROLLER)


@pytest.mark.heavy
@pytest.mark.long
@pytest.mark.parametrize("damaged", ["progress.json", "run.json", "definition.json", "deployment-1.json"])
def test_a_live_run_with_a_damaged_record_is_stopped_and_removed(launch, damaged):
    pids = waiting_job(launch)
    launch.kill(CONTROLLER)
    (launch.home / "runs/r" / damaged).write_text('{"form')
    assert launch.json("stop", "--force", timeout=150)["state"] == "stopped" and not any(map(is_alive, pids))
    assert launch("rm", "r", "--force", "-y").stdout == "Run r is deleted.\n"
    assert not launch.results().exists() and not list(launch.home.glob("**/attempt-1"))


def test_a_record_that_is_past_repair_is_forgotten_with_a_warning(launch):
    (folder := launch.home / "runs/r").mkdir(parents=True)
    (folder / "run.json").write_text("[" * 2000)
    assert "may still be running" in launch("stop", "r", "--force", expect=2).stderr
    said = launch("rm", "r", "--force", "-y").stdout
    assert "untouched" in said and "deleted" not in said and not folder.exists()


@pytest.mark.heavy
@pytest.mark.long
def test_rm_force_stops_a_live_run_and_names_the_host_that_it_could_not_reach(launch, site):
    servers = site.adopt_new()
    pids = waiting_job(launch, "--stack", "site")
    assert "End it first" in launch("rm", "r", "-y", expect=2).stderr
    servers[1].stop()
    said = launch("rm", "r", "--force", "-y", timeout=150).stdout
    assert "may be left" in said and "Its files on a host: worker 1 (node1)" in said and "deleted" not in said
    wait_for(lambda: not any(map(is_alive, pids)))
    assert launch.json("status", "--all") == []
