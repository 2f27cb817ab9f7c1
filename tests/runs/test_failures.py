import os
import shutil
import signal

import pytest

from support.waiting import is_alive, linux_only, wait_for

HANG = 'tell(f"pid-{WORKER}", os.getpid()); pause()'


def failure_of(done):
    return done.stderr[done.stderr.index("error: run") :]


def started(launch, code=HANG, *flags, **keys):
    launch.job(code, **keys)
    launch("run", "-d", *flags)
    return [launch.heard(f"pid-{worker}") for worker in (0, 1)]


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        ('raise ValueError("distinctive")', ["rank 1 failed with exit code 1", "ValueError: distinctive"]),
        pytest.param(
            'print("last words"); sys.exit(7)',
            ["rank 1 failed with exit code 7", "last words"],
            marks=pytest.mark.heavy,
        ),
        ("os.kill(os.getpid(), 9)", ["rank 1 was killed by SIGKILL", "ran out of memory"]),
        pytest.param(
            "import threading; threading.Thread(target=pause).start(); 1 / 0",
            ["rank 1 failed", "ZeroDivisionError"],
            marks=pytest.mark.heavy,
        ),
        pytest.param(
            'open("/dev/full", "wb", 0).write(b"x")',
            ["rank 1 failed", "Next: The disk is full", "host-1/scratch"],
            marks=[linux_only, pytest.mark.heavy],
        ),
    ],
)
def test_the_failing_rank_leads_the_message(launch, failure, expected):
    launch.job(f'tell("pid", os.getpid()) or pause() if WORKER == 0 else pause("pid")\n{failure}')
    message = failure_of(launch("run", expect=1))
    assert message.startswith(f"error: run r failed: worker 1 (local-1): {expected[0]}")
    assert all(words in message for words in expected)
    assert "worker 0 (local-0): stopped by podlaunch" in message
    assert not is_alive(launch.heard("pid"))


def test_a_peers_broken_connection_does_not_lead_though_it_came_first(launch):
    launch.job(
        """
        if WORKER == 0:
            import atexit
            atexit.register(tell, "echoed")
            raise RuntimeError("[gloo] Connection closed by peer")
        pause("echoed")
        print("the real cause")
        os._exit(3)
        """
    )
    message = failure_of(launch("run", expect=1))
    assert "worker 1 (local-1): rank 1 failed with exit code 3\n    the real cause" in message.split("\nworker 0")[0]
    assert "worker 0 (local-0): as a result" in message


def test_hosts_stop_each_other_without_the_laptop(launch):
    pids = started(launch)
    for victim in ("podlaunch.runs.controller", "podlaunch.ssh.pool", "podlaunch.localhosts.server"):
        launch.kill(victim)
    os.kill(pids[1], signal.SIGSEGV)
    wait_for(lambda: not launch.processes(), "everything on the hosts to end")
    assert launch.status_on_host(0)["ending"]["cause"] == "peer"
    assert "rank 1 was killed by SIGSEGV" in failure_of(launch("attach", expect=1))


def test_a_killed_supervisor_takes_its_job_along_without_the_laptop(launch):
    pids = started(launch)
    launch.kill("podlaunch.runs.controller")
    os.kill(launch.status_on_host(1)["pid"], signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, pids)))
    assert launch.status_on_host(0)["ending"]["cause"] == "peer"
    assert "worker 1 (local-1): the agent died" in failure_of(launch("attach", expect=1))


@pytest.mark.heavy
def test_the_controller_clears_up_after_an_agent_that_is_wholly_gone(launch):
    pids = started(launch)
    agents = launch.processes(f"podlaunch_payload.agent start {launch.attempt_folder(1)}")
    for step in ("suspend", "kill"):
        for agent in agents:
            getattr(agent, step)()
    assert "worker 1 (local-1): the agent died" in failure_of(launch("attach", expect=1))
    assert not any(map(is_alive, pids))


@pytest.mark.heavy
def test_a_frozen_rank_trips_the_stall_limit(launch):
    code = 'tell(f"pid-{WORKER}", os.getpid()); os.kill(os.getpid(), signal.SIGSTOP) if WORKER else pause()'
    pids = started(launch, code, limits={"stall_seconds": 3})
    assert "limits.stall_seconds" in failure_of(launch("attach", expect=1))
    assert not any(map(is_alive, pids))


def test_max_hours_stops_the_run_and_counts_across_attempts(launch):
    launch.job(HANG, limits={"max_hours": 0.0003})
    assert "reached its limit" in launch("run", expect=1).stderr
    assert launch.json("status")["state"] == "stopped"
    assert "used up its limits" in launch("resume", expect=2).stderr


@pytest.mark.heavy
def test_a_wiped_host_fails_the_run_and_its_job_ends(launch):
    pids = started(launch)
    launch.attempt_folder(1).rename(launch.root / "gone")
    assert "worker 1 (local-1): the run's folder is gone" in failure_of(launch("attach", expect=1))
    wait_for(lambda: not any(map(is_alive, pids)))


def test_a_model_with_empty_tensors_fails_the_run(launch):
    launch.job(
        """
        header = json.dumps({"w": {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}}).encode()
        (OUTPUT / "model").mkdir()
        (OUTPUT / "model/model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
        """
    )
    assert "w is empty" in failure_of(launch("run", expect=1))
    assert not (launch.results() / "model").exists()
    assert "has no model" in launch("generate", "r", "hello", expect=2).stderr


def test_results_that_cannot_be_stored_stay_on_the_hosts_and_hold_down(launch):
    started(launch, 'tell(f"pid-{WORKER}"); pause("go"); (OUTPUT / "prize").write_text("kept")', "--down")
    obstacle = launch.results() / "store/attempt-1/results"
    obstacle.write_text("not a folder")
    launch.allow("go")
    assert "launch collect r" in failure_of(launch("attach", expect=1))
    assert "exist nowhere else" in launch("down", "-y", expect=2).stderr
    obstacle.unlink()
    assert launch.json("collect")["state"] == "succeeded"
    assert (launch.results() / "output/prize").read_text() == "kept"


@pytest.mark.heavy
def test_an_unreachable_host_is_not_taken_for_dead(launch, site):
    servers = site.adopt_new()
    pids = started(launch, 'tell(f"pid-{WORKER}", os.getpid()); pause("go"); print("done")', "--stack", "site")
    other_laptop = {"LAUNCH_HOME": str(launch.root / "other")}
    site.adopt("node0", "node1", env=other_laptop)
    assert "busy with run r" in launch("run", "-s", "site", "--name", "x", env=other_laptop, expect=2).stderr
    shutil.rmtree(launch.root / "other")

    servers[1].stop()
    wait_for(lambda: launch.progress()["hosts"] == ["running", "unreachable"])
    assert launch.json("status")["hosts"] == ["running", "unreachable"]
    assert all(map(is_alive, pids))
    launch.allow("go")
    wait_for(lambda: not any(map(is_alive, pids)))
    servers[1].start()
    assert "[1] done" in launch("attach").stdout


@pytest.mark.heavy
def test_stop_says_so_when_no_host_answers_and_takes_effect_when_one_does(launch, site):
    servers = site.adopt_new()
    pids = started(launch, HANG, "--stack", "site")
    for server in servers:
        server.stop()
    assert "may still be running" in launch("stop", expect=3).stderr
    servers[0].start()
    wait_for(lambda: not any(map(is_alive, pids)))
    assert "not every host confirmed" in launch("stop", "--force", expect=3).stderr
    servers[1].start()
    assert launch.json("collect")["state"] == "stopped"
