"""A run from start to end: what the script sees, what is collected, and who may die meanwhile."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys

from support.waiting import is_alive, wait_for

AWKWARD = ["two words", "it's", '"q"', "$HOME", "a&b;[c]", "line\nbreak", "안녕", "", '{"k": 1}', "007", "{question}"]


def test_the_script_gets_its_arguments_variables_and_inputs_exactly(launch):
    launch.write("../elsewhere/corpus/part one.txt", "rows")
    launch.job(
        """
        tell(f"seen-{WORKER}", [sys.argv[1:], dict(os.environ), Path(sys.argv[-2], "part one.txt").read_text()])
        """,
        args=[*AWKWARD, "{corpus}", "--out={output_dir}"],
        env={f"V{index}": value for index, value in enumerate(AWKWARD)},
        inputs={"corpus": "../elsewhere/corpus"},
    )
    launch("run", env={"NOT_ASKED_FOR": "1"})
    for worker in (0, 1):
        args, env, corpus = launch.heard(f"seen-{worker}")
        assert args[:-2] == [env[f"V{index}"] for index in range(len(AWKWARD))] == AWKWARD
        assert corpus == "rows" and args[-2].startswith(env["LAUNCH_SCRATCH"])
        assert args[-1] == f"--out={env['LAUNCH_OUTPUT_DIR']}"
        own = [env[f"LAUNCH_{name}"] for name in ("RUN", "ATTEMPT", "WORKER", "NUM_WORKERS", "HOSTS")]
        assert own == ["r", "1", str(worker), "2", "127.0.0.1,127.0.0.1"]
        assert not {"LAUNCH_RESUME_FROM", "NOT_ASKED_FOR"} & env.keys()


def test_results_are_the_union_of_the_hosts_and_can_be_collected_again(launch):
    launch.write("pkg/__init__.py", "")
    launch.write(
        "pkg/train.py",
        """
        from kit import *
        print(f"hello from {WORKER}")
        (OUTPUT / f"only-{WORKER}").write_text("mine")
        (OUTPUT / "same").write_text("same")
        (OUTPUT / "differs").write_text(str(WORKER))
        Path("plots").mkdir()
        Path("plots/loss.txt").write_text("plot")
        """,
    )
    launch.job(script=None, module="pkg.train", outputs=["plots/"])
    status = launch.json("run")
    assert [status[key] for key in ("name", "state", "attempt", "step")] == ["r", "succeeded", 1, 0]
    expected = {"only-0": "mine", "only-1": "mine", "same": "same", "differs": "0", "worker-1/differs": "1"}
    for loss in (None, "output", ""):
        if loss is not None:
            shutil.rmtree(launch.results() / loss)
            launch("collect")
        output = launch.results() / "output"
        found = {str(path.relative_to(output)): path.read_text() for path in output.rglob("*") if path.is_file()}
        assert found == expected | {"plots/loss.txt": "plot"}
        assert launch("logs").stdout == "[0] hello from 0\n[1] hello from 1\n"
    assert launch("logs", "r", "--worker", "1").stdout == "hello from 1\n"


def test_a_name_is_used_once(launch):
    launch.job("pass")
    assert [launch.json("run")["name"] for _ in range(2)] == ["r", "r-2"]
    assert "is taken" in launch("run", "--name", "r", expect=2).stderr
    assert launch.json("status")["name"] == "r-2"
    assert "Did you mean 'r-2'" in launch("status", "r-3", expect=2).stderr
    assert "has succeeded" in launch("resume", "r", expect=2).stderr


def test_the_job_outlives_cli_controller_pool_and_link_and_no_line_is_lost_or_doubled(launch):
    launch.job(
        """
        for phase in range(3):
            for number in range(2000):
                print(phase, number)
            tell(f"printed-{phase}-{WORKER}", os.getpid())
            pause(f"go-{phase}")
        """
    )
    watcher = launch.spawn("run")
    assert watcher.stdout.readline().endswith("0 0\n")
    os.killpg(watcher.pid, signal.SIGINT)
    assert "Detached" in watcher.communicate()[1] and watcher.returncode == 130
    for phase in (0, 1):
        for victim in ("podlaunch.runs.controller", "podlaunch.ssh.pool", "podlaunch.localhosts.server"):
            launch.kill(victim)
        launch.allow(f"go-{phase}")
        assert all(is_alive(launch.heard(f"printed-{phase + 1}-{worker}")) for worker in (0, 1))
        assert launch.json("status")["state"] == "running"
        assert len(launch.processes("podlaunch.runs.controller")) == 1
    follower = launch.spawn("logs", "-f", "--worker", "0")
    launch.allow("go-2")
    lines = [f"{phase} {number}" for phase in range(3) for number in range(2000)]
    assert follower.communicate()[0].splitlines() == lines
    assert [line[4:] for line in launch("attach").stdout.splitlines() if line.startswith("[1] ")] == lines
    wait_for(lambda: not launch.processes("podlaunch_payload") and not launch.processes("runs.controller"))


def test_stop_ends_every_descendant_and_nothing_else(launch):
    launch.job(
        """
        stubborn = "import os,signal,time; signal.signal(15, signal.SIG_IGN); print(os.getpid(), flush=True)"
        stubborn += "; time.sleep(600)"
        daemon = f"import os; os.fork() and os._exit(0); os.setsid(); {stubborn}"
        children = [subprocess.Popen([sys.executable, "-c", code], env={}, stdout=-1) for code in (stubborn, daemon)]
        signal.signal(15, lambda *_: tell(f"warned-{WORKER}", True))
        tell(f"pids-{WORKER}", [os.getpid(), *(int(child.stdout.readline()) for child in children)])
        pause()
        """
    )
    launch("run", "-d")
    pids = launch.heard("pids-0") + launch.heard("pids-1")
    (bystander,) = launch.json("ssh-all", "-w", "0", "--", "python3 -c 'import time; time.sleep(600)' & echo $!")
    assert launch.json("stop", "-y")["state"] == "stopped"
    assert not any(map(is_alive, pids))
    assert launch.heard("warned-0") and launch.heard("warned-1")
    assert is_alive(bystander["stdout"])
    os.kill(int(bystander["stdout"]), signal.SIGKILL)


def test_what_a_successful_job_leaves_running_is_ended(launch):
    launch.job('tell(f"pid-{WORKER}", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)')
    launch("run")
    assert not is_alive(launch.heard("pid-0")) and not is_alive(launch.heard("pid-1"))


def test_stop_during_deploy_ends_the_setup(launch):
    launch.job("pass", setup='echo $$ > "$SIGNALS/draft$$"; mv "$SIGNALS/draft$$" "$SIGNALS/setup"; sleep 600')
    launch("run", "-d")
    pid = launch.heard("setup")
    assert launch.json("stop")["state"] == "stopped"
    assert not is_alive(pid)


def test_a_busy_stack_refuses_a_second_run_and_down(launch):
    launch.job('tell("begun"); pause("go"); (OUTPUT / "prize").touch()')
    launch("run", "-d", "--name", "first")
    launch.heard("begun")
    assert "busy with run first" in launch("run", "--name", "second", expect=2).stderr
    assert "run first is live" in launch("down", "-y", expect=2).stderr
    assert "is still running" in launch("resume", "first", expect=2).stderr
    launch.allow("go")
    launch("attach", "first")
    launch("run", "--name", "second", "--down")
    assert not launch.json("stacks")[0]["up"]


def test_secrets_reach_the_job_and_nothing_else(launch):
    secret = "tok_" + os.urandom(12).hex()
    launch.job(
        """
        import hashlib
        token = os.environ["MY_TOKEN"]
        print("whole", token)
        for character in token + "\\n":
            os.write(1, character.encode())
            time.sleep(0.002)
        tell(f"digest-{WORKER}", hashlib.sha256(token.encode()).hexdigest())
        pause("go")
        raise RuntimeError(f"bad token {token}")
        """,
        secrets=["MY_TOKEN"],
        setup='echo "setup sees $MY_TOKEN"',
    )
    assert "MY_TOKEN is not set" in launch("run", expect=2).stderr
    launch.env["MY_TOKEN"] = secret
    shown = launch("run", "--dry-run").stdout + launch("run", "-d").stderr
    assert launch.heard("digest-0") == launch.heard("digest-1") == hashlib.sha256(secret.encode()).hexdigest()
    assert not [process for process in launch.processes() if secret in " ".join(process.cmdline())]
    launch.allow("go")
    ended = launch("attach", expect=1)
    assert "bad token ***" in ended.stderr and "setup sees ***" in ended.stderr
    assert launch("logs", "-w", "0").stdout.startswith("whole ***\n***\n")
    assert secret not in shown + ended.stdout + ended.stderr
    assert not [path for path in launch.root.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def test_a_progress_bar_shows_in_time_without_flooding_the_log(launch):
    launch.job(
        """
        for number in range(50_001):
            sys.stdout.write(f"\\rbar {number}")
        pause("go")
        print("\\n\\x1b[31mred\\x1b[0m [bold]")
        """
    )
    launch("run", "-d")
    log = launch.results() / "logs/worker-0.log"
    wait_for(lambda: log.exists() and "bar 50000" in log.read_text())
    assert "bar 50000" in launch("logs", "-w", "0").stdout
    launch.allow("go")
    assert "[0] red [bold]\n" in launch("attach").stdout
    assert len(log.read_text().splitlines()) < 100


def test_the_api_does_what_the_cli_does(launch):
    launch.job()
    program = """
import dataclasses, json
from podlaunch import api
events = []
ended = api.wait(api.run(overrides=["env.STEPS=2"]).name, report=events.append)
echoed = [result.stdout.decode() for result in api.ssh_all(["cat"], stdin=b"in")]
print(json.dumps([ended.state, [c.step for c in api.checkpoints()], echoed, sorted({e.kind for e in events})]))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=launch.folder, env=launch.env, capture_output=True)
    assert done.stderr == b""
    state, steps, echoed, kinds = json.loads(done.stdout)
    assert (state, steps, echoed) == ("succeeded", [2], ["in", "in"])
    assert {"phase", "start", "log", "checkpoint"} <= set(kinds)
