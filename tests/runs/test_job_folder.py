"""Files that a job writes into its own folder come back, or keep the stack up."""


def test_files_in_the_jobs_folder_survive_down(launch):
    launch.job("os.mkdir('final'); Path('final/weights').write_text('kept')", setup="echo downloaded > corpus")
    launch("run", "--down")
    assert [path.name for path in (launch.results() / "output").rglob("*")] == ["final", "weights"]
    assert not list(launch.home.glob("stacks/**/weights"))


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
    assert "Still on this host: weights (3.00 GB)" in said and "Stack local stays up" in said
    assert launch.json("status")["state"] == "succeeded" and (launch.results() / "output/scores.json").exists()
    assert "launch collect r" in launch("down", "-y", expect=2).stderr

    (launch.attempt_folder(1) / "left-behind/weights").write_text("trained")  # so that the test copies no 3 GB
    launch("collect")
    assert sorted(path.read_text() for path in (launch.results() / "output").rglob("weights")) == ["", "trained"]
    launch("down", "-y")


def test_hosts_that_were_taken_down_by_force_hold_nothing_afterwards(launch):
    launch.job("open('weights', 'w').truncate(3 * 10**9)")
    assert "nothing to collect" not in launch("run").stderr
    launch("down", "-y", "--force")
    launch("up")
    launch("down", "-y")
