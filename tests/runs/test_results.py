"""Nothing that a job wrote is lost without a warning, and no unsound model passes."""

import shutil

import pytest

from support.waiting import wait_for

HELPERS = """
def put(path, content=b"x"):
    (OUTPUT / path).parent.mkdir(parents=True, exist_ok=True)
    (OUTPUT / path).write_bytes(content)

def tensor(name, value=b"\\0\\0\\0\\0"):
    header = json.dumps({name: {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    return len(header).to_bytes(8, "little") + header + value

INDEX = json.dumps({"weight_map": {"t0": "0.safetensors", "t1": "1.safetensors"}}).encode()
"""


def test_only_real_checkpoints_are_kept_out_of_the_output(launch):
    launch.job(
        HELPERS + 'put("checkpoint-5/w"); put("checkpoint-5/.done"); put("eval/checkpoint-3/preds")\n'
        'os.symlink("nowhere", "dangling.png")',
        outputs=["*.png"],
    )
    assert "dangling.png cannot be read" in launch("run").stderr
    assert [path.name for path in (launch.results() / "output").rglob("*")] == ["eval", "checkpoint-3", "preds"]


def test_a_step_that_only_rank_0_marked_is_kept_as_output(launch):
    launch.job(HELPERS + 'WORKER or (put("checkpoint-5/w"), put("checkpoint-5/.done"))')
    assert "checkpoint-5 has no .done file on worker 1" in launch("run").stderr
    assert launch.steps() == [] and (launch.results() / "output/checkpoint-5/w").exists()


def test_a_later_attempt_replaces_an_earlier_ones_step_and_output(launch):
    launch.job(
        HELPERS + 'put("checkpoint-5/w", b"%d" % ATTEMPT); put("checkpoint-5/.done")\n'
        'put("log" if ATTEMPT == 1 else "log/x"); tell(f"saved-{WORKER}"); pause(f"saved-{1 - WORKER}")\n'
        "sys.exit(2 - ATTEMPT)"
    )
    launch("run", expect=1)
    launch("resume")
    assert launch.steps() == [5] and (launch.results() / "checkpoints/checkpoint-5/w").read_text() == "2"
    assert (launch.results() / "output/log/x").exists()


@pytest.mark.parametrize(
    ("saving", "problem"),
    [
        pytest.param('put("model/pytorch_model.bin", b"")', "holds no weights", marks=pytest.mark.heavy),
        ('put("model/unet/m.safetensors", tensor("w", b"\\xff" * 4))', "w holds NaN"),
        pytest.param(
            'put("model/0.safetensors", tensor("t0")); put("model/m.safetensors.index.json", INDEX)',
            "t1 is missing",
            marks=pytest.mark.heavy,
        ),
        ('put(f"model/{WORKER}.safetensors", tensor(f"t{WORKER}")); put("model/m.safetensors.index.json", INDEX)', ""),
    ],
)
def test_any_scripts_model_is_checked_across_the_hosts(launch, saving, problem):
    launch.job(HELPERS + saving)
    assert problem in launch("run", expect=1 if problem else 0).stderr
    assert (launch.results() / "model").exists() != bool(problem)


@pytest.mark.heavy
def test_results_that_a_host_could_not_seal_are_gathered_again(launch):
    launch.job(HELPERS + 'put("prize"); (OUTPUT.parent / "results.json/obstacle").mkdir(parents=True)')
    assert "launch collect r" in launch("run", expect=1).stderr
    assert "exist nowhere else" in launch("down", "-y", expect=2).stderr
    launch("ssh-all", "--", 'rm -r "$LAUNCH_SCRATCH"/podlaunch/runs/*/*/attempt-1/results.json')
    assert launch.json("collect")["state"] == "succeeded" and (launch.results() / "output/prize").exists()
    launch("run", expect=1)
    launch("down", "-y", "--force")
    launch("down", "-y")


@pytest.mark.heavy
def test_a_store_that_was_moved_does_not_pass_for_an_empty_one(launch):
    launch.job("sys.exit(2 - ATTEMPT)")
    launch("run", expect=1)
    launch.results().rename(launch.root / "elsewhere")
    assert "Put it back" in launch("resume", expect=2).stderr
    launch("resume", "--step", "0")


@pytest.mark.heavy
def test_a_controller_that_dies_after_taking_the_hosts_down_leaves_the_outcome(launch):
    launch.job('(OUTPUT / "prize").touch()')
    launch("run", "--down")
    wait_for(lambda: not launch.processes("runs.controller"))
    progress = launch.home / "runs/r/progress.json"
    progress.write_text(progress.read_text().replace('"state": "succeeded"', '"state": "collecting"', 1))
    assert launch.json("attach")["state"] == "succeeded"


@pytest.mark.heavy
def test_a_restart_waits_for_a_terminal_that_has_the_secret(launch):
    launch.job('tell("begun"); pause("go"); sys.exit(2 - ATTEMPT)', secrets=["TOKEN"], limits={"max_restarts": 1})
    launch("run", "-d", env={"TOKEN": "made-up"})
    launch.heard("begun")
    wait_for(lambda: launch.progress()["hosts"] == ["running"] * 2)
    launch.kill("podlaunch.runs.controller")
    launch.allow("go")
    assert "needs the secret TOKEN" in launch("attach", expect=2).stderr
    assert launch.json("status")["state"] == "recovering"
    assert launch.json("attach", env={"TOKEN": "made-up"})["attempt"] == 2


def test_output_without_a_newline_shows_while_it_keeps_coming(launch):
    launch.job('while True: sys.stdout.write("."); time.sleep(0.1)')
    assert launch.spawn("run").stdout.readline().endswith("..\n")


@pytest.mark.heavy
def test_export_without_a_model_advises_what_can_work(launch):
    cases = {
        "checkpoints": ('put("checkpoint-5/w"); put("checkpoint-5/.done")', "`--step 5`"),
        "neither": ('put("notes")', "no model and no checkpoint"),
        "deleted-here": ('put("model/m.safetensors", tensor("w"))', "`launch collect deleted-here`"),
    }
    for name, (saving, _) in cases.items():
        launch.job(HELPERS + saving)
        launch("run", "--name", name)
    launch("down", "-y")
    shutil.rmtree(launch.results("deleted-here") / "model")
    for name, (_, advice) in cases.items():
        assert advice in launch("export", name, "--to", "copy", expect=2).stderr
