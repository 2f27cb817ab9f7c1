"""The early warning about a job without checkpoints: the search of a host, and when its findings call for a warning."""

import itertools
import os

import pytest

from podlaunch.checkpoints import lookalikes
from podlaunch.runs.controller.unsaved import Evidence
from podlaunch.spec.job import Job
from podlaunch_payload.helper import lookalikes as on_host

PATIENCE = 1800


class Host:
    def __init__(self, root):
        self.root, self._times = root, itertools.count(100)
        self.evidence = Evidence(Job(script="train.py"), PATIENCE)
        self.write("../order.json")

    def write(self, name, size=10, at=None):
        (path := self.root / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"w" * size)
        os.utime(path, (0, at or next(self._times)))

    def search(self):
        roots = {"": str(self.root / "job"), "{output_dir}": str(self.root / "output")}
        return on_host.search(None, roots, [], str(self.root / "order.json"), [f"{self.root}/drafts/step-*"])

    def warning(self, seconds=60):
        finding = self.evidence.add(lookalikes.group(self.search()["files"]), seconds)
        return finding and finding.message


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.mark.parametrize(
    ("file", "pattern"),
    [
        ("out/ckpt.pt", "out/ckpt.pt"),
        ("model_200.pth", "model_*.pth"),
        ("runs/v2/epoch=3-loss=0.25.ckpt", "runs/v2/epoch=*-loss=*.ckpt"),
        ("../output/step_100/global_step100/rank0.pt", "{output_dir}/step_*"),
        ("checkpoints/500/_CHECKPOINT_METADATA", "checkpoints/*"),
        ("out/streaming_train_state", "out/streaming_train_state"),
    ],
)
def test_a_finished_save_is_named_with_its_pattern_at_the_second_search(host, file, pattern):
    host.write(file)
    assert host.warning() is None
    assert f'`checkpoints: {{pattern: "{pattern}"}}`' in host.warning()


def test_a_save_that_still_grows_is_waited_for_even_past_the_waiting_time(host):
    for shard in range(3):
        host.write(f"step_5/shard-{shard}.distcp")
        assert host.warning(PATIENCE + shard) is None
    assert "step_5 (30 B)" in host.warning()


def test_saves_that_replace_each_other_between_searches_count(host):
    host.write("ckpt_1.pt")
    host.warning()
    (host.root / "job/ckpt_1.pt").unlink()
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
