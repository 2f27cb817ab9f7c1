"""Saves that match a job's pattern are staged only when whole. Hosts are folders, and the test plays the script."""

import io
import os
import shutil
import subprocess
import threading
import time
import zipfile

import pytest

from podlaunch_payload import records
from podlaunch_payload.agent import hardlinks, put_back
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.pattern_saves import SETTLE_SECONDS, JobView, PatternSaves
from podlaunch_payload.agent.patterns import SavePattern
from podlaunch_payload.agent.protocol import Ending
from podlaunch_payload.store.stages import Named, Origin, Restored, Resume


class Host:
    def __init__(self, root):
        self.folder = AttemptFolder(root / "podlaunch/runs/r-1/worker/attempt-2")
        self.folder.code.mkdir(parents=True)
        self.folder.output.mkdir()
        self.warning_files, self.warnings_read = set(), []

    def write(self, name, text="", mode="w"):
        """Write a file, at a later time of the disk's clock than anything before."""
        clock = self.folder.root / "clock"
        clock.touch()
        before = clock.stat().st_mtime_ns
        while clock.stat().st_mtime_ns == before:
            clock.touch()
        (path := self.folder.code / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(text)
        return path

    def resume(self, step, paths, own, others=()):
        restored = Restored(step, Origin(named=Named("checkpoints.pattern", paths)), list(others))
        for name in [*own, *others]:
            (path := self.folder.restored(step) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("old")
        records.save(self.folder.resume, Resume([restored]), durable=False)
        put_back.put_back(self.folder)

    def staged(self):
        parts = {step: self.folder.sealed_step(step) for step in self.folder.staged_steps()}
        return {
            step: {str(path.relative_to(part)): path.read_text() for path in part.rglob("*") if path.is_file()}
            for step, part in parts.items()
        }

    def named(self, step):
        return hardlinks.save_of(self.folder, step).origin.named

    def warnings(self):
        self.warnings_read += hardlinks.new_warnings(self.folder, self.warning_files)
        return "\n".join(self.warnings_read)


class Job:
    """The agents of all hosts, with a clock that the test moves."""

    def __init__(self, root):
        self.hosts = [Host(root / str(worker)) for worker in range(2)]
        self.now, self.printed_at, self.is_sound = time.monotonic(), 0, True
        self.news, self.watchers, self.has_told = {}, [], threading.Event()

    def start(self, paths, done, hosts=1, covers_all=False, ranks=1, atomic=False):
        pattern = SavePattern([paths] if isinstance(paths, str) else paths, done, atomic, covers_all)
        view = JobView(lambda: self.printed_at, lambda: self.is_sound, lambda: self.now)
        for worker, host in enumerate(self.hosts[:hosts]):
            self.watchers.append(PatternSaves(host.folder, pattern, worker, ranks, self._exchange_for(worker), view))
        return self.hosts[0] if hosts == 1 else self.hosts

    def _exchange_for(self, worker):
        def exchange(news):
            self.news[worker] = news
            self.has_told.set()
            return {other: theirs for other, theirs in self.news.items() if other != worker}

        return exchange

    def sweep(self, ending=None):
        for watcher in self.watchers * (len(self.watchers) + 1):
            watcher.sweep(ending)

    def wait_for_a_look(self):
        """Wait until an agent that is copying has looked at the job. It tells its news before each look."""
        for _ in range(2):
            self.has_told.clear()
            assert self.has_told.wait(10)

    def wait(self, prints=False):
        self.sweep()
        self.now += 1.1 * SETTLE_SECONDS
        self.printed_at = self.now if prints else self.printed_at
        self.sweep()

    def go_on(self):
        self.wait(prints=True)
        self.now += 1.1 * SETTLE_SECONDS
        self.sweep()

    def end(self, outcome, at=None):
        self.is_sound = False
        self.sweep(Ending(outcome, "rank", at or time.time()))
        for watcher in self.watchers:
            watcher.finish()
        assert not [path for host in self.hosts for path in host.folder.sealed.glob(".*")]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_a_file_that_is_written_over_is_copied_and_counts_once_the_script_goes_on(job):
    host = job.start("out/ckpt.pt", "ckpt.pt")
    host.write("out/ckpt.pt", "first")
    job.wait()
    job.wait()
    assert host.staged() == {}  # the script may be hanging in its clean-up after an error
    job.go_on()
    host.write("out/ckpt.pt", "sec")
    job.end("failed")
    assert host.staged() == {1: {"out/ckpt.pt": "first"}}
    assert "out/ckpt.pt was not committed, because the job ended before it had gone on" in host.warnings()


def test_an_error_that_is_printed_late_is_not_going_on(job):
    host = job.start("ckpt.pt", "ckpt.pt")
    host.write("ckpt.pt", "ha")
    job.wait(prints=True)
    job.is_sound = False
    job.wait()
    job.end("failed")
    assert host.staged() == {}


@pytest.mark.parametrize("prints", [True, False])
def test_a_job_that_goes_on_and_is_stopped_while_its_save_is_copied_keeps_that_save(job, monkeypatch, prints):
    host, copy, told = job.start("ckpt.pt", "ckpt.pt"), shutil.copy2, []

    def copy_slowly(source, target):
        for _ in range(2):
            job.now += 1.1 * SETTLE_SECONDS
            job.printed_at = job.now if prints else 0
            job.wait_for_a_look()
        told.append(job.news[0].is_copying)
        job.is_sound = False
        copy(source, target)

    monkeypatch.setattr(shutil, "copy2", copy_slowly)
    host.write("ckpt.pt", "large")
    job.sweep()
    job.end("stopped")
    assert host.staged() == ({1: {"ckpt.pt": "large"}} if prints else {})
    assert told == [True] and not job.news[0].is_copying


def test_a_save_that_a_stop_may_have_cut_short_is_not_even_copied(job, monkeypatch):
    host, copied = job.start("ckpt.pt", "ckpt.pt"), []
    monkeypatch.setattr(shutil, "copy2", lambda source, _: copied.append(source))
    host.write("ckpt.pt", "ha")
    job.end("stopped")
    assert not copied and "ckpt.pt was not committed, because the job ended before" in host.warnings()


def test_a_silent_scripts_save_counts_at_its_next_save_or_its_success(job):
    host = job.start("ckpt.pt", "ckpt.pt")
    host.write("ckpt.pt", "first")
    job.sweep()
    host.write("ckpt.pt", "second")
    job.sweep()
    assert list(host.staged()) == [1]
    job.end("succeeded")
    assert host.staged() == {1: {"ckpt.pt": "first"}, 2: {"ckpt.pt": "second"}} and not host.warnings()


def test_a_save_that_is_made_while_the_job_is_stopped_does_not_vouch_for_the_one_that_was_cut_short(job):
    host = job.start("model_*.pt", "model_*.pt")
    stopped_at = host.write("model_5.pt", "ha").stat().st_ctime_ns / 1e9
    job.sweep()
    os.utime(host.write("model_last.pt", "whole"), (stopped_at + 1, stopped_at + 1))
    job.end("stopped", stopped_at)
    assert host.staged() == {}


@pytest.mark.parametrize("held", ["ckpt/done", "ckpt/weights"])
def test_a_file_that_is_still_open_is_not_whole(job, held):
    host = job.start("ckpt", "done")
    host.write("ckpt/weights", "w")
    host.write("ckpt/done", "d")
    with (
        (host.folder.code / held).open("a") as file,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file),
    ):
        job.go_on()
        assert host.staged() == {}
    job.go_on()
    assert list(host.staged()) == [1]


def test_a_save_that_becomes_whole_after_a_later_one_does_not_count_as_the_newer(job):
    host = job.start("model_*", "model_*")
    with host.write("model_a", "a").open("a") as file, subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file):
        host.write("model_b", "b")
        job.go_on()
    job.end("succeeded")
    assert host.staged() == {1: {"model_b": "b"}}


def test_a_file_that_is_opened_again_and_added_to_is_not_taken_for_two_saves(job):
    host = job.start("ckpt.pt", "ckpt.pt")
    host.write("ckpt.pt", "head")
    job.sweep()
    host.write("ckpt.pt", " and tail", "a")
    job.go_on()
    assert host.staged() == {1: {"ckpt.pt": "head and tail"}}


def test_half_a_zip_file_does_not_count_although_a_shell_script_hid_the_failure(job):
    host = job.start("ckpt.pt", "ckpt.pt")
    with zipfile.ZipFile(whole := io.BytesIO(), "w") as archive:
        archive.writestr("weights", "w" * 100)
    host.write("ckpt.pt", whole.getvalue()[:80], "wb")
    job.end("succeeded")
    assert host.staged() == {} and "cut short" in host.warnings()


def test_a_renamed_file_counts_at_once_if_the_job_says_so(job):
    host = job.start("ckpt-{step}.pt", "ckpt-{step}.pt", atomic=True)
    host.write("ckpt-0010.pt.tmp", "whole").rename(host.folder.code / "ckpt-0010.pt")
    host.write("ckpt-0020.pt.tmp", "ha")
    job.end("failed")
    assert host.staged() == {10: {"ckpt-0010.pt": "whole"}}


def test_atomic_is_not_believed_once_the_file_is_seen_open(job):
    host = job.start("ckpt.pt", "ckpt.pt", atomic=True)
    with host.write("ckpt.pt", "ha").open("a") as file, subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file):
        job.sweep()
    job.end("failed")
    assert host.staged() == {} and "`checkpoints.atomic` is not used" in host.warnings()


def test_files_that_belong_together_are_never_of_two_saves(job):
    host = job.start(["state", "dataset.pkl"], "state")
    for name in ("dataset.pkl", "state"):
        host.write(name, "1")
    job.go_on()
    for name, text in (("dataset.pkl", "2"), ("state", "2"), ("dataset.pkl", "3")):  # the agent misses the second save
        host.write(name, text)
    job.go_on()
    assert host.staged() == {1: {"state": "1", "dataset.pkl": "1"}}
    assert host.named(1).paths == ["state", "dataset.pkl"]


def test_a_done_file_that_is_not_written_last_gets_a_warning(job):
    host = job.start(["model", "optimizer"], "model")
    for text in "123":
        host.write("model", text)
        job.sweep()
        host.write("optimizer", text)
        job.go_on()
    assert host.staged() == {} and "optimizer was changed after model was written" in host.warnings()


def test_an_empty_marker_counts_at_once_after_the_first_and_even_if_the_job_dies(job):
    host = job.start("ckpt/step-{step}", ".complete")
    for step in (1, 2, 3):
        host.write(f"ckpt/step-{step}/weights", str(step))
        host.write(f"ckpt/step-{step}/.complete")
    host.write("ckpt/step-4/weights", "ha")
    job.end("failed")
    assert list(host.staged()) == [2, 3]
    assert host.staged()[3] == {"ckpt/step-3/weights": "3", "ckpt/step-3/.complete": ""}


def test_a_done_file_that_had_content_before_is_not_whole_while_empty(job):
    host = job.start("step-{step}", "meta.json")
    host.write("step-1/meta.json", "{}")
    job.go_on()
    host.write("step-2/meta.json")
    job.wait()
    job.end("failed")
    assert list(host.staged()) == [1]


def test_a_folder_that_the_script_has_begun_to_remove_is_not_whole(job):
    host = job.start("step-{step}", "done")
    for name in ("a", "b", "done"):
        host.write(f"step-1/{name}")
    host.write("other")
    (host.folder.code / "step-1/a").unlink()
    job.end("succeeded")
    assert host.staged() == {}


def test_a_save_outlasts_the_scripts_rotation(job):
    host = job.start("model_*.pt", "model_*.pt")
    host.write("model_a.pt", "a")
    job.go_on()
    host.write("model_b.pt", "b")
    job.sweep()
    (host.folder.code / "model_a.pt").rename(host.folder.code / "model_old.pt")
    (host.folder.code / "model_b.pt").unlink()
    job.go_on()
    job.end("succeeded")
    assert host.staged() == {1: {"model_a.pt": "a"}, 2: {"model_b.pt": "b"}}


def test_a_temporary_name_that_matches_gives_way_to_the_final_one(job):
    host = job.start("model_*", "model_*")
    temporary = host.write("model_5.tmp", "whole")
    job.sweep()
    temporary.rename(temporary.with_suffix(".pt"))
    job.go_on()
    assert host.staged() == {1: {"model_5.pt": "whole"}}


@pytest.mark.parametrize("is_link", [False, True])
def test_one_done_file_for_all_saves_marks_the_last_that_came_before_it(job, is_link):
    host = job.start("ckpt/iter_{step}", "ckpt/latest")
    host.write("ckpt/iter_1/weights", "1")
    (host.folder.code / "ckpt/latest").symlink_to("iter_1") if is_link else host.write("ckpt/latest", "1")
    host.write("ckpt/iter_2/weights", "ha")
    job.go_on()
    job.end("succeeded")
    assert host.staged() == {1: {"ckpt/iter_1/weights": "1", **({} if is_link else {"ckpt/latest": "1"})}}
    assert host.named(1).links == ({"ckpt/latest": "ckpt/iter_1"} if is_link else {})


@pytest.mark.parametrize(
    ("pattern", "done", "name"),
    [
        ("step-{step}", "rank-{rank}.pt", "step-5/rank-%d.pt"),
        ("step-{step}/rank-{rank}", "state", "step-5/rank-%d/state"),
        ("rank-{rank}/step-{step}.pt", "step-{step}.pt", "rank-%d/step-5.pt"),
    ],
)
def test_a_file_for_each_rank_is_needed_from_every_rank(job, pattern, done, name):
    host = job.start(pattern, done, ranks=2)
    host.write(name % 0, "0")
    job.go_on()
    assert host.staged() == {}
    host.write(name % 1, "1")
    job.go_on()
    assert host.staged() == {5: {name % 0: "0", name % 1: "1"}}


def test_files_that_came_with_the_code_are_no_save(job):
    for name in ("ckpt/step-9/weights", "ckpt/step-9/done"):
        job.hosts[0].write(name, "shipped")
    host = job.start("ckpt/step-{step}", "done")
    job.go_on()
    host.write("ckpt/step-9/weights", "ha")
    job.end("succeeded")
    assert host.staged() == {}


@pytest.mark.parametrize("saver", [0, 1])
def test_a_save_of_one_host_gets_an_empty_part_from_the_other_and_the_next_number(job, saver):
    for worker, host in enumerate(job.hosts):
        host.resume(7, ["ckpt.pt"], *((["ckpt.pt"], []) if worker == 0 else ([], ["ckpt.pt"])))
    hosts = job.start("ckpt.pt", "ckpt.pt", hosts=2, covers_all=True)
    job.go_on()
    hosts[saver].write("ckpt.pt", "new")
    job.sweep()
    assert [host.staged() for host in hosts] == [{}, {}]
    job.go_on()
    assert (hosts[saver].staged(), hosts[1 - saver].staged()) == ({8: {"ckpt.pt": "new"}}, {8: {}})
    assert hosts[0].named(8).paths == hosts[1].named(8).paths == ["ckpt.pt"]


def test_a_file_that_every_host_writes_is_taken_from_the_leader_alone(job):
    hosts = job.start("ckpt.pt", "ckpt.pt", hosts=2, covers_all=True)
    hosts[1].write("ckpt.pt", "ha")
    hosts[0].write("ckpt.pt", "whole")
    job.go_on()
    assert [host.staged() for host in hosts] == [{1: {"ckpt.pt": "whole"}}, {1: {}}]
    assert "only worker 0's is committed" in hosts[1].warnings() and not hosts[0].warnings()


def test_a_job_that_fails_is_told_that_its_saves_had_no_done_file(job):
    host = job.start("ckpt.pt", "typo")
    host.write("ckpt.pt", "whole")
    job.end("failed")
    assert "because they have no typo" in host.warnings()


def test_what_was_put_back_from_another_host_is_left_out_of_the_next_save(job):
    first, second = ["ckpt/config", "ckpt/done", "ckpt/rank-0"], ["ckpt/rank-1"]
    job.hosts[0].resume(3, ["ckpt"], first, second)
    job.hosts[1].resume(3, ["ckpt"], second, first)
    hosts = job.start("ckpt", "done", hosts=2, covers_all=True)
    hosts[0].write("ckpt/rank-0", "new")
    hosts[1].write("ckpt/rank-1", "new")
    job.go_on()
    assert hosts[0].staged() == {}  # the done file is still the old one
    hosts[0].write("ckpt/done", "new")
    job.go_on()
    assert hosts[0].staged() == {4: {"ckpt/config": "old", "ckpt/done": "new", "ckpt/rank-0": "new"}}
    assert hosts[1].staged() == {4: {"ckpt/rank-1": "new"}}


def test_a_host_that_is_already_at_its_next_save_adds_no_part(job):
    hosts = job.start("ckpt", "done", hosts=2, covers_all=True)
    hosts[0].write("ckpt/done", "1")
    os.utime(hosts[1].write("ckpt/rank-1", "2"), (time.time() + 1, time.time() + 1))
    job.go_on()
    assert [list(host.staged()) for host in hosts] == [[1], []]


def test_a_host_that_writes_after_the_done_file_that_should_cover_it_adds_no_part(job):
    hosts = job.start("step-{step}", "done", hosts=2, covers_all=True)
    for step in (1, 2):
        hosts[0].write(f"step-{step}/done")
        job.sweep()
        hosts[1].write(f"step-{step}/rank-1", "late")
        job.go_on()
    assert hosts[1].staged() == {} and "See `checkpoints.done_covers`" in hosts[1].warnings()


def test_a_host_that_has_removed_its_files_adds_no_empty_part(job):
    hosts = job.start("step-{step}", "done", hosts=2, covers_all=True)
    hosts[0].write("step-1/done")
    hosts[1].write("step-2/rank-1", "it keeps only its newest save")
    job.go_on()
    assert [list(host.staged()) for host in hosts] == [[1], []]


@pytest.mark.parametrize("is_read", [True, False])
def test_a_script_that_saves_again_without_reading_its_checkpoint_gets_a_warning(job, is_read):
    os.utime(probe := job.hosts[0].write("probe", "x"), (0, 0))
    if probe.read_text() and not probe.stat().st_atime:
        pytest.skip("this disk records no reads")
    job.hosts[0].resume(3, ["ckpt.pt"], ["ckpt.pt"])
    host = job.start("ckpt.pt", "ckpt.pt")
    if is_read:
        (host.folder.code / "ckpt.pt").read_text()
    host.write("ckpt.tmp", "new").rename(host.folder.code / "ckpt.pt")
    job.end("succeeded")
    assert ("without having read checkpoint 3" in host.warnings()) != is_read


def test_hosts_with_their_own_done_files_agree_on_a_number_for_each_name(job):
    hosts = job.start("epoch-*", "done", hosts=2)
    for worker, name in ((0, "a"), (1, "b"), (0, "b"), (0, "c")):
        hosts[worker].write(f"epoch-{name}/done", name)
        job.go_on()
    assert hosts[0].staged() == {step: {f"epoch-{name}/done": name} for step, name in enumerate("abc", 1)}
    assert hosts[1].staged() == {2: {"epoch-b/done": "b"}}


def test_a_host_that_never_writes_its_own_done_file_says_so(job):
    hosts = job.start("step-{step}", "done", hosts=2)
    hosts[0].write("step-1/done")
    job.end("succeeded")
    assert hosts[1].staged() == {} and "worker 1 never writes done" in hosts[1].warnings()


@pytest.mark.parametrize(
    ("paths", "written", "warning"),
    [
        (["ckpt/*"], ["out/model.pt"], "nothing that matches `checkpoints.pattern`, ckpt/*. The largest files"),
        (["ckpt/*"], ["ckpt/1/weights"], "saves such as ckpt/1 are not committed, because they have no done."),
        (["ckpt/*", "typo"], ["ckpt/1/done"], "typo in `checkpoints.pattern` matches nothing"),
    ],
)
def test_a_pattern_that_never_matched_gets_a_warning(job, paths, written, warning):
    job.hosts[0].folder.files_at_start.write_text("{}")
    host = job.start(paths, "done")
    for name in written:
        host.write(name, "x")
    job.end("succeeded")
    assert warning in host.warnings()


def test_a_pattern_in_the_output_folder_is_stored_below_that_name(job):
    host = job.start("{output_dir}/a b/ckpt.pt", "ckpt.pt")
    host.write("../output/a b/ckpt.pt", "x")
    job.end("succeeded")
    assert host.staged() == {1: {"LAUNCH_OUTPUT_DIR/a b/ckpt.pt": "x"}}


def test_the_pattern_gives_way_to_a_trainer(job):
    host = job.start("out/checkpoint-{step}", "trainer_state.json")
    host.folder.trainer_saving.touch()
    host.write("out/checkpoint-2/trainer_state.json", "{}")
    job.end("succeeded")
    assert host.staged() == {} and "`checkpoints.pattern` is not used" in host.warnings()


def test_no_copy_is_made_that_would_leave_no_room_for_the_next_save(job):
    host = job.start("ckpt.pt", "ckpt.pt")
    os.truncate(host.write("ckpt.pt"), shutil.disk_usage(host.folder.root).total)  # a sparse file
    job.end("succeeded")
    assert host.staged() == {} and "the disk has no room" in host.warnings()
