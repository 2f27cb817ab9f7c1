"""Files that a job writes into its own folder come back, or keep the stack up."""

from pathlib import Path

import pytest


def test_files_in_the_jobs_folder_survive_down(launch):
    launch.job("os.mkdir('final'); Path('final/weights').write_text('kept')", setup="echo downloaded > corpus")
    launch("run", "--down")
    assert [path.name for path in (launch.results() / "output").rglob("*")] == ["final", "weights"]
    assert not list(launch.home.glob("stacks/**/weights"))


@pytest.mark.heavy
def test_too_much_for_one_go_keeps_the_stack_up_until_it_is_collected(launch):
    # A sparse file takes no room, and nothing reads it.
    launch.job(
        """
        Path('scores.json').write_text('{}')
        with open('weights', 'w') as file:
            file.truncate(3 * 10**9 * WORKER)
        """
    )
    said = launch("run", "--down", expect=2).stderr
    assert "Left on this host: weights (3,000.0 MB)" in said and "Stack local stays up" in said
    assert launch.json("status")["state"] == "succeeded" and (launch.results() / "output/scores.json").exists()
    assert "launch collect r" in launch("down", "-y", expect=2).stderr

    (launch.attempt_folder(1) / "left-behind/weights").write_text("trained")  # so that the test copies no 3 GB
    launch("collect")
    assert sorted(path.read_text() for path in (launch.results() / "output").rglob("weights")) == ["", "trained"]
    launch("down", "-y")


@pytest.mark.heavy
def test_hosts_that_were_taken_down_by_force_hold_nothing_afterwards(launch):
    launch.job("open('weights', 'w').truncate(3 * 10**9)")
    assert "nothing to collect" not in launch("run").stderr
    launch("down", "-y", "--force")
    launch("up")
    launch("down", "-y")


@pytest.mark.heavy
def test_status_names_what_a_detached_run_replaced_or_could_not_find(launch):
    launch.job(
        """
        (OUTPUT / 'samples.txt').write_text(f'attempt {ATTEMPT}')
        (OUTPUT / 'same.txt').write_text('every attempt')
        if ATTEMPT == 1:
            (save := OUTPUT / 'checkpoint-1').mkdir(); (save / 'w').touch(); (save / '.done').touch()
            tell(f'saved-{WORKER}'); pause(f'saved-{1 - WORKER}'); sys.exit(1)
        Path(os.environ['LAUNCH_RESUME_FROM'], 'eval.json').write_text('{}')
        if WORKER == 0:
            Path('plot.png').touch()
            Path(os.environ['LAUNCH_METRICS']).write_text(json.dumps({'step': 2, 'loss': float('nan')}))
        """,
        outputs=["plot.png", "finl/"],
        limits={"max_restarts": 1},
    )
    launch("run", "-d")
    launch("attach")
    unmatched, replaced = launch.json("status")["warnings"]
    assert "'finl/' matches nothing" in unmatched and "attempt 2 wrote output/samples.txt anew" in replaced
    assert replaced in launch("status").stderr
    assert Path(replaced.rpartition(" is in ")[2], "worker-0/output/samples.txt").read_text() == "attempt 1"
    assert [path.name for path in (launch.results() / "output/resumed-from/checkpoint-1").iterdir()] == ["eval.json"]
    assert launch.metrics() == [{"step": 2, "loss": None}]


def test_stop_names_a_save_that_it_cut_short(launch):
    launch.job("(OUTPUT / 'checkpoint-2').mkdir(); tell(f'saving-{WORKER}'); pause()")
    launch("run", "-d")
    launch.heard("saving-0")
    assert "checkpoint-2 was not finished with a .done file" in launch("stop").stderr
