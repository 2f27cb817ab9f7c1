"""Saves that keep the script's own name and path are committed, and put back there on every host."""

import pytest

LOOP = """
from podlaunch_payload.agent import rank_saves

done = int(Path("out/latest").read_text()) if Path("out/latest").exists() else 0
seen = sorted(str(path) for path in Path("out").rglob("*") if path.is_file())
tell(f"start-{ATTEMPT}-{WORKER}", [done, seen, sys.argv[1:], os.environ.get("LAUNCH_RESUME_FROM"), os.getcwd()])
for step in range(done + 1, 7):
    rank_saves.go_on()
    if step == 4 and ATTEMPT == 1:
        pause("fail")
        sys.exit(1)
    if step % 2 == 0 and WORKER in SAVERS:
        with rank_saves.saving(step, f"out/step_{step}", "test"):
            Path(f"out/step_{step}").mkdir(parents=True)
            Path(f"out/step_{step}/rank-{WORKER}").write_text(str(step))
        if WORKER == SAVERS[0]:
            Path("out/latest").write_text(str(step))
"""


@pytest.mark.parametrize(
    ("savers", "store"),
    [
        ([0], "folder"),
        pytest.param([0, 1], "folder", marks=pytest.mark.heavy),
        pytest.param([1], "bucket", marks=pytest.mark.heavy),
    ],
)
def test_every_host_finds_the_newest_save_where_the_script_left_it(launch, request, savers, store):
    keys = {"store": request.getfixturevalue("cloud").storage.make("s3://mine")} if store == "bucket" else {}
    launch.job(
        f"SAVERS = {savers}\n{LOOP}",
        args=["--seed", "1"],
        checkpoints={"resume_args": ["--resume={checkpoint}"], **keys},
        limits={"max_restarts": 1},
    )
    launch("run", "-d")
    launch.wait_for_commit(2)
    launch.allow("fail")
    launch("attach")

    for worker in (0, 1):
        assert launch.heard(f"start-1-{worker}")[:4] == [0, [], ["--seed", "1"], None]
        done, seen, arguments, variable, folder = launch.heard(f"start-2-{worker}")
        assert (done, seen) == (2, ["out/latest", *(f"out/step_2/rank-{saver}" for saver in savers)])
        assert variable == f"{folder}/out/step_2"
        assert arguments == ["--seed", "1", f"--resume={variable}"]
    # The job exits straight after its last save, and the host that saves nothing may be the first to do so.
    newest = launch.json("checkpoints")[-1]
    assert (newest["step"], newest["saved_as"]) == (6, ["out/step_6"])
    assert (launch.results() / f"output/out/step_6/rank-{savers[0]}").read_text() == "6"
    assert not [
        event["message"] for event in launch.events("warning") if "checkpoint" in event["message"].split(".")[0]
    ]
