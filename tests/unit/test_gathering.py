"""What a host gathers of the files that a job wrote into its own folder."""

import errno
import os

import pytest

from podlaunch_payload import records
from podlaunch_payload.agent import changes, final_model, results
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.protocol import SavedModel
from podlaunch_payload.helper import files


def put(root, *paths, content="x"):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(content)


def contents(root):
    return {path: (root / path).read_text() for path in files.walk(root)} if root.exists() else {}


@pytest.fixture
def folder(tmp_path):
    folder = AttemptFolder(tmp_path)
    put(folder.code, "train.py", "notes.txt", "from-setup/data")
    changes.record_initial_files(folder)
    return folder


def test_new_and_changed_files_are_gathered_but_not_code_caches_or_links(folder):
    put(folder.code, "final/model.safetensors", "out/eval_results.json", ".hidden")
    put(folder.code, "notes.txt", content="y")
    os.utime(folder.code / "notes.txt", (0, 0))  # of the same size, and written while the clock was wrong
    put(folder.code, "__pycache__/a.pyc", "env/pyvenv.cfg", "env/lib/a.py", "cache/CACHEDIR.TAG", "repo/.git/HEAD")
    (folder.code / "corpus").symlink_to(folder.code / "from-setup")
    assert results.gather(folder, [], set()) == []
    gathered = {".hidden", "final/model.safetensors", "notes.txt", "out/eval_results.json"}
    assert contents(folder.results / "output").keys() == gathered
    assert not folder.left_behind.exists()


def test_checkpoints_unwanted_files_and_the_model_are_not_gathered_as_output(folder):
    put(folder.code, "out/checkpoint-5/w", "out/config.json", "out/all_results.json", "data/a", "plots/a", "plots/b")
    records.save(folder.saved_models / "last.json", SavedModel(str(folder.code / "out"), 1, True, {}))
    results.gather(folder, ["!data/", "plots", "!plots/b"], {folder.code / "out/checkpoint-5"})
    assert contents(folder.results).keys() == {"model/config.json", "output/out/all_results.json", "output/plots/a"}


@pytest.mark.parametrize("outputs", [[], ["*"]])
def test_no_file_takes_the_place_of_another(folder, outputs):
    put(folder.output, "same", "file", "folder/a", content="from the output folder")
    put(folder.code, "same", "file/a", "folder", content="from the job's folder")
    results.gather(folder, outputs, set())
    gathered = contents(folder.results / "output")
    assert {gathered[path] for path in ("same", "file", "folder/a")} == {"from the output folder"}
    assert {gathered[f"job-folder/{path}"] for path in ("same", "file/a", "folder")} == {"from the job's folder"}


def test_earlier_models_in_folders_of_one_name_are_all_gathered(folder):
    for order, stage in enumerate(["sft", "dpo", "kto"]):
        put(folder.code, f"{stage}/final/weights", content=stage)
        saved = SavedModel(str(folder.code / stage / "final"), order, False, {})
        records.save(folder.saved_models / f"{stage}.json", saved)
    results.gather(folder, [], set())
    expected = {"output/sft/final/weights": "sft", "output/dpo/final/weights": "dpo", "model/weights": "kto"}
    assert contents(folder.results) == expected


def test_what_is_over_the_limit_is_named_and_crowds_no_result_out(folder, monkeypatch):
    monkeypatch.setattr(changes, "MAX_BYTES", 100)
    monkeypatch.setattr(changes, "MAX_FILES", 4)
    put(folder.code, "final/weights", "listed", content="x" * 101)
    put(folder.code, "final/config.json", "scores.json", content="x" * 40)
    put(folder.code, *(f"shards/{number}" for number in range(9)))
    (warning,) = results.gather(folder, ["listed"], set())
    assert "Left on this host: final/weights (0.0 MB), 7 files in shards/" in warning
    gathered, left = contents(folder.results / "output"), contents(folder.left_behind)
    assert {"listed", "scores.json", "final/config.json"} <= gathered.keys()
    assert sorted([*gathered, *left]) == sorted(changes.written_by_job(folder))


def test_a_loops_final_model_is_collected_whatever_its_size_and_is_not_said_to_be_left_behind(folder, monkeypatch):
    monkeypatch.setattr(changes, "MAX_BYTES", 5)
    put(folder.code, "out/config.json")
    put(folder.code, "out/pytorch_model.bin", content="many weights")
    final_model.record(folder, folder.code / "out", ["pytorch_model.bin"])
    assert results.gather(folder, [], set()) == []
    assert contents(folder.results).keys() == {"model/config.json", "model/pytorch_model.bin", "output/out/config.json"}
    assert not folder.left_behind.exists()


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_checkpoint_on_another_disk_is_copied_only_at_the_end_and_only_whole(folder, monkeypatch, is_deleted):
    def refuse(*_, **__):
        raise OSError(errno.EXDEV, "another disk")

    monkeypatch.setattr(os, "link", refuse)
    put(disk := folder.root / "disk", "0.distcp", "1.distcp")
    final_model.record_checkpoint(folder, {path.relative_to(folder.root): path for path in disk.iterdir()})
    assert [path.resolve().parent for path in final_model.sources(folder).values()] == [disk.resolve()] * 2
    if is_deleted:
        (disk / "1.distcp").unlink()
    results.gather(folder, [], set())
    assert contents(folder.results / "model") == ({} if is_deleted else {"disk/0.distcp": "x", "disk/1.distcp": "x"})


def test_a_final_model_that_the_script_has_moved_is_only_output(folder):
    put(folder.code, "final/pytorch_model.bin")
    final_model.record(folder, folder.code / "temporary", ["pytorch_model.bin"])
    results.gather(folder, [], set())
    assert contents(folder.results).keys() == {"output/final/pytorch_model.bin"}
