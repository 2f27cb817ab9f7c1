"""A script that knows nothing of podlaunch is killed in the middle of a save, and goes on from the one before."""

import pytest

from support.project import SCRIPTS

pytestmark = pytest.mark.heavy
long = pytest.mark.long
FIXED = {"pattern": ["out/state", "out/dataset.pkl"], "done": "state", "done_covers": "all_hosts"}
OWN_MARKERS = {"pattern": "out/step-*", "done": ".complete", "done_covers": "own_host"}
EACH_RANK = ["out/step-1/rank-0", "out/step-1/rank-1"]


def unaware_job(launch, checkpoints, **env):
    checkpoints = {"resume_args": ["{checkpoint}"], **checkpoints}
    launch.job(env=env, checkpoints=checkpoints, limits={"max_restarts": 1})
    launch.write("job.py", (SCRIPTS / "unaware.py").read_text())


@pytest.mark.parametrize(
    ("style", "keys", "store", "files"),
    [
        ("overwritten", FIXED, "folder", ["out/dataset.pkl", "out/state"]),
        (
            "one marker",
            {"pattern": "out/last", "done": ".complete", "done_covers": "all_hosts"},
            "bucket",
            ["out/last/rank-0", "out/last/rank-1"],
        ),
        ("own markers", OWN_MARKERS, "folder", EACH_RANK),
        pytest.param("ranks", {"pattern": "out/step-{step}", "done": "rank-{rank}"}, "bucket", EACH_RANK, marks=long),
        pytest.param("renamed", FIXED | {"pattern": "out/state", "atomic": True}, "folder", ["out/state"], marks=long),
    ],
)
def test_a_rank_that_is_killed_while_it_saves_goes_on_from_the_save_before(launch, request, style, keys, store, files):
    bucket = {"store": request.getfixturevalue("cloud").storage.make("s3://mine")} if store == "bucket" else {}
    unaware_job(launch, keys | bucket, STYLE=style, DIES_IN="2", GATED="1")
    launch.allow("step-1")
    launch("run", "-d")
    launch.wait_for_commit(1)
    launch.allow("step-2")
    launch("attach")

    assert [launch.heard(f"loaded-2-{worker}") for worker in (0, 1)] == [[1, files]] * 2
    first, *_, last = launch.json("checkpoints")
    assert (first["step"], first["attempt"], last["attempt"]) == (1, 1, 2)
    if store == "folder":
        assert (launch.results() / "checkpoints/checkpoint-1" / files[-1]).read_text() == "1\n1\n"
        newest = launch.results() / f"checkpoints/checkpoint-{last['step']}"
        assert [(newest / file.replace("step-1", "step-3")).read_text() for file in files] == ["3\n3\n"] * len(files)


def test_a_rehearsal_saves_kills_and_resumes_by_the_pattern(launch):
    unaware_job(launch, FIXED, STYLE="overwritten", STEP_SECONDS="1")
    checks = {check["name"]: check["status"] for check in launch.json("rehearse")["checks"]}
    assert [checks[name] for name in ("save", "resume", "compare")] == ["passed"] * 3
