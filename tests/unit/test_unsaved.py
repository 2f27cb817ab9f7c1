"""The early warning about a job without checkpoints: the search of a host, and when its findings call for a warning."""

import itertools
import os

import pytest

from podlaunch import api
from podlaunch.checkpoints import lookalikes
from podlaunch.errors import InputError
from podlaunch.runs.controller.unsaved import Evidence
from podlaunch.spec import save_pattern
from podlaunch.spec.job import Job
from podlaunch.spec.jobfile import load_job
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.helper import lookalikes as on_host

PATIENCE = 1800


class Host:
    def __init__(self, root):
        self.root, self._times = root, itertools.count(100)
        self.evidence = Evidence(Job(script="train.py"), 2, PATIENCE)
        self.write("../order.json")

    def write(self, name, size=10, at=None):
        (path := self.root / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"w" * size)
        os.utime(path, (0, at or next(self._times)))

    def search(self):
        roots = {"": str(self.root / "code"), "{output_dir}": str(self.root / "output")}
        return on_host.search(None, roots, [], str(self.root / "order.json"), [f"{self.root}/drafts/step-*"])

    def warning(self, seconds=60):
        finding = self.evidence.add(lookalikes.group(self.search()["files"]), seconds)
        return finding and finding.message


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path / "attempt")


@pytest.mark.parametrize(
    ("file", "pattern", "done"),
    [
        ("out/ckpt.pt", "out/ckpt.pt", "ckpt.pt"),
        ("model_200.pth", "model_*.pth", "model_*.pth"),
        ("ckpt_0200_rank1.pt", "ckpt_{step}_rank{rank}.pt", "ckpt_{step}_rank{rank}.pt"),
        ("runs/v2/epoch=3-loss=0.25.ckpt", "runs/v2/epoch=*-loss=*.ckpt", "epoch=*-loss=*.ckpt"),
        (
            "../output/step_100/global_step100/rank0.pt",
            "{output_dir}/step_{step}",
            "{output_dir}/step_{step}/global_step{step}/rank0.pt",
        ),
        ("checkpoints/500/_CHECKPOINT_METADATA", "checkpoints/{step}", "_CHECKPOINT_METADATA"),
        ("out/streaming_train_state", "out/streaming_train_state", "streaming_train_state"),
    ],
)
def test_a_finished_save_is_named_at_the_second_search_with_keys_that_match_it(host, here, file, pattern, done):
    host.write(file)
    assert host.warning() is None
    keys = host.warning().split("`")[1]
    (here / "train.py").touch()
    (here / "launch.yaml").write_text(f"script: train.py\n{keys}")
    checkpoints = load_job(here / "launch.yaml", []).job.checkpoints
    assert (checkpoints.pattern, checkpoints.done) == ([pattern], done)
    saves, folder = save_pattern.for_agent(checkpoints, 2), AttemptFolder(host.root)
    (found,) = saves.done_files(folder, saves.matches(folder)[0])
    assert found.path.samefile(folder.code / file)


def test_a_save_that_still_grows_is_waited_for_even_past_the_waiting_time(host):
    for shard in range(3):
        host.write(f"step_5/shard-{shard}.distcp")
        assert host.warning(PATIENCE + shard) is None
    assert "step_5 (30 B)" in host.warning()


def test_saves_that_replace_each_other_between_searches_count(host):
    host.write("ckpt_1.pt")
    host.warning()
    (host.root / "code/ckpt_1.pt").unlink()
    host.write("ckpt_2.pt")
    assert "ckpt_2.pt" in host.warning()


def test_a_file_with_an_ordinary_name_counts_once_it_is_written_again(host):
    host.write("net.pt")
    assert [host.warning(), host.warning()] == [None, None]
    host.write("net.pt")
    assert '"net.pt"' in host.warning()


def test_downloads_data_and_the_jobs_own_files_give_no_early_warning(host):
    for name in (
        "base/model-00001-of-00002.safetensors",
        "checkpoints/org/name/lit_model.pth",
        "sd-v1-4.ckpt",
        "data/train.bin",
        "hub/models--org--name/snapshots/abc/checkpoint-5/model.safetensors",
        "pythia/.cache/huggingface/download",
        "pythia/step3000/model.safetensors",
        "last_run.log",
    ):
        host.write(name)
    host.write("came_with_the_job/ckpt.pt", at=1)
    assert [host.warning(), host.warning(), host.warning()] == [None, None, None]


def test_a_job_with_no_such_files_is_warned_of_after_the_waiting_time(host):
    assert host.warning(PATIENCE - 1) is None
    assert "after 30 min 00 s" in (warning := host.warning(PATIENCE)) and "No file" in warning


def test_a_save_that_the_jobs_pattern_names_gets_the_whole_waiting_time(host):
    checkpoints = {"pattern": "out/step_{step}", "done": "misspelt"}
    host.evidence = Evidence(Job(script="train.py", checkpoints=checkpoints), 1, PATIENCE)
    host.write("out/step_5/weights.pt")
    assert [host.warning(), host.warning()] == [None, None]
    warning = host.warning(PATIENCE)
    assert 'matched no whole save. Try `checkpoints: {pattern: "out/step_{step}", done: "weights.pt"}`' in warning


def test_a_save_in_scratch_is_not_given_a_pattern_that_would_be_refused():
    saves = lookalikes.group([{"root": lookalikes.SCRATCH, "path": "ckpt.pt", "size": 1, "modified": 1}])
    assert "$LAUNCH_SCRATCH/ckpt.pt (1 B). Have the script save in its own folder" in lookalikes.advice(saves, [], 1)


def test_a_save_that_is_being_staged_ends_the_search(host):
    host.write("ckpt.pt")
    host.write("../drafts/step-5.json")
    assert host.search() == {"has_signs": True, "files": []}


def test_a_data_set_does_not_use_up_the_search_before_a_deeper_checkpoint(host, monkeypatch):
    monkeypatch.setattr(on_host, "MAX_FOLDERS", 10)
    for label in range(30):
        host.write(f"data/{label}/row.pt")
    host.write("runs/first/version_0/saved/ckpt.pt")
    found = [file["path"] for file in host.search()["files"]]
    assert "runs/first/version_0/saved/ckpt.pt" in found and len(found) < 10


def test_a_bad_waiting_time_is_refused_before_the_run(here, monkeypatch):
    monkeypatch.setenv("LAUNCH_UNSAVED_SECONDS", "soon")
    (here / "train.py").touch()
    (here / "launch.yaml").write_text("{script: train.py, engine: plain}")
    with pytest.raises(InputError, match="LAUNCH_UNSAVED_SECONDS is 'soon'"):
        api.dry_run()
