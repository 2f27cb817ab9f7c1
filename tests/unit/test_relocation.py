"""Which folder a run follows when its results are no longer where they were."""

import json
import os
import shutil

import pytest

from podlaunch.errors import RefusedError
from podlaunch.paths import RESULTS_MARK
from podlaunch.runs import controller_process, record, relocation
from podlaunch_payload import records


def make_run(project, name="r"):
    folder, results = record.runs_folder() / name, project / "runs" / name
    places = (str(project), str(results), str(results / "store"))
    records.save(folder / "run.json", record.Header(name, f"{name}-1", record.creation_time(), "local", "", 1, *places))
    records.save(folder / "progress.json", record.Progress("stopped"))
    definition = {"job_file": str(project / "launch.yaml"), "job_fields": {"env": {"PLACE": str(project)}}}
    (folder / "definition.json").write_text(json.dumps(definition))
    relocation.mark(results, f"{name}-1")
    write(results / "store/run.json", json.dumps({"run_id": f"{name}-1"}))
    write(project / "launch.yaml", "")
    return record.find_run(name)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("is_of_the_release", [False, True])
def test_what_was_written_at_the_old_path_joins_the_moved_store(here, is_of_the_release):
    run = make_run(here)
    if is_of_the_release:
        write(run.results / RESULTS_MARK, "")
    write(run.results / "store/logs/0.log", "one two")
    (here.parent / "far").mkdir()
    new = here.rename(here.parent / "far/away")  # and this process's working folder with it
    write(run.results / "store/logs/0.log", "one")
    write(run.results / "store/step-4/shard", "newer")

    controller_process.follow_move(run)
    assert run.results == record.find_run("r").results == new / "runs/r" and not here.exists()
    assert (run.mirror.read("logs/0.log"), run.mirror.read("step-4/shard")) == (b"one two", b"newer")
    definition = json.loads((run.folder / "definition.json").read_text())
    assert definition == {"job_file": str(new / "launch.yaml"), "job_fields": {"env": {"PLACE": str(here)}}}


def test_a_copy_of_the_project_is_not_taken_for_the_project(here):
    run = make_run(here)
    shutil.copytree(here, here.parent / "backup")
    shutil.rmtree(run.results)
    controller_process.follow_move(run)
    assert run.results == here / "runs/r" and relocation.is_deleted(run)


def test_another_runs_folder_at_the_old_path_is_left_alone(here):
    run = make_run(here)
    new = here.rename(here.parent / "renamed")
    relocation.mark(here / "runs/r", "r-2")
    write(here / "runs/r/model/weights", "theirs")
    controller_process.follow_move(run)
    assert run.results == new / "runs/r" and not (run.results / "model").exists()
    assert (here / "runs/r/model/weights").exists()


def test_a_project_folder_that_cannot_be_found_is_not_made_again(here):
    run = make_run(here)
    os.chdir(here.parent)
    (here.parent / "far").mkdir()
    here.rename(here.parent / "far/away")
    controller_process.follow_move(run)
    with pytest.raises(RefusedError, match="launch status r"):
        relocation.require(run)
    assert not here.exists()


def test_the_latest_run_of_a_renamed_folder_is_still_its_own(here):
    make_run(here)
    make_run(here.parent / "other project", "later")
    here.rename(here.parent / "renamed")
    assert record.find_run(None).name == "r"
