"""When a named save counts as whole, and what it holds: the ranks' and the agents' own code, without processes."""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podlaunch.checkpoints import layouts, restore
from podlaunch_payload import records
from podlaunch_payload.agent import changes, drafts, finish, hardlinks, named_saves, put_back, rank_saves, save_paths
from podlaunch_payload.agent.layout import HostFolders
from podlaunch_payload.agent.protocol import Ending, HostAssignment, Peer, SaveNews, Status
from podlaunch_payload.helper import files
from podlaunch_payload.store import stages
from podlaunch_payload.store.commits import Commit, Manifest, StepId
from podlaunch_payload.store.stages import Named, Origin, Restored, Resume

LARGE = 20  # files of this many bytes are linked and not copied
PIDS = itertools.count(1)


@pytest.fixture(autouse=True, scope="module")
def small_files_are_tiny():
    with mock.patch.object(drafts, "SMALL_BYTES", LARGE - 1):
        yield


class Attempt:
    """Hosts whose ranks and agents act only when they are told to."""

    def __init__(self, root, hosts=1, ranks=1, number=1):
        self.root, self.number, self.ranks = root, number, ranks
        self.folders = [HostFolders(root / f"host-{n}", root, "").attempt("r", n, number) for n in range(hosts)]
        self.news = [SaveNews()] * hosts
        self.agents = [named_saves.NamedSaves(folder, self._exchange(n)) for n, folder in enumerate(self.folders)]
        self.pids = [next(PIDS) for _ in range(hosts * ranks)]
        for folder in self.folders:
            folder.code.mkdir(parents=True)
            folder.output.mkdir()
            changes.record_initial_files(folder)

    def _exchange(self, host):
        def exchange(news):
            self.news[host] = news
            return self.news[:host] + self.news[host + 1 :]

        return exchange

    @contextlib.contextmanager
    def rank(self, rank=0):
        folder = self.folders[rank // self.ranks]
        variables = {"LAUNCH_ATTEMPT_DIR": str(folder.root), "RANK": str(rank)}
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch("os.getpid", lambda: self.pids[rank]),
            contextlib.chdir(folder.code),
        ):
            yield

    def go_on(self, *ranks):
        for rank in ranks or range(len(self.pids)):
            with self.rank(rank):
                rank_saves.go_on()

    def write(self, path, text, rank=0):
        with self.rank(rank):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(text)

    def save(self, step, path, rank=0, name=None):
        with self.rank(rank), rank_saves.saving(step, path, "test"):
            self.write(f"{path}/{name or f'rank-{rank}'}", str(step).rjust(LARGE), rank)

    def sweep(self, outcome=None):
        for agent in self.agents * 3:
            agent.sweep(outcome)

    def part(self, step, host=0):
        part = self.folders[host].sealed_step(step)
        return {path: (part / path).read_text().strip() for path in files.walk(part)} if part.exists() else None

    def commit(self, step):
        manifests = [
            Manifest(
                n, len(self.folders), files.describe(folder.sealed_step(step)), hardlinks.save_of(folder, step).origin
            )
            for n, folder in enumerate(self.folders)
        ]
        return Commit(StepId(self.number, step), manifests)

    def restart(self, *steps):
        """Return the next attempt, with these steps restored and put back."""
        later = Attempt(self.root, len(self.folders), self.ranks, self.number + 1)
        for host, folder in enumerate(later.folders):
            restored = []
            for commit in map(self.commit, steps):
                step = commit.id.step
                for entry, key in restore.keys_for(commit, host).items():
                    (target := folder.restored(step) / entry.path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(self.folders[int(key[-1])].sealed_step(step) / entry.path, target)
                restored.append(Restored(step, commit.origin, restore.of_other_hosts(commit, host)))
            records.save(folder.resume, Resume(restored))
            put_back.put_back(folder)
        return later

    def job_folder(self, host=0):
        code = self.folders[host].code
        return {path: (code / path).read_text().strip() for path in files.walk(code)}

    def warnings(self):
        return "\n".join(hardlinks.new_warnings(self.folders[0], set()))

    def output(self, outcome, keep):
        folder = self.folders[0]
        order = HostAssignment("r", 1, 0, [Peer("", 0)], 1, [], [], {}, "", [], "", keep=keep)
        finish.seal_results(folder, order, status := Status(ending=Ending(outcome, "finished", 0)))
        return sorted(path.removeprefix("output/") for path in files.walk(folder.results)), status


@pytest.fixture
def job(tmp_path):
    return Attempt(tmp_path)


def test_a_save_holds_what_the_script_adds_before_it_goes_on(job):
    job.write("out/notes.txt", "older")
    os.utime(job.folders[0].code / "out/notes.txt", (0, 0))
    job.save(5, "out/step_5")
    job.sweep()
    assert job.part(5) is None
    job.write("out/step_5/step.json", "5")
    job.write("out/newest", "step_5")
    job.write("out/train.log", "saved")
    (job.folders[0].code / "out/latest").symlink_to("step_5")
    job.go_on()
    job.sweep()
    assert job.part(5) == {"out/step_5/rank-0": "5", "out/step_5/step.json": "5", "out/newest": "step_5"}
    assert (job.restart(5).folders[0].code / "out/latest").readlink() == Path("step_5")


@pytest.mark.parametrize(("saved", "renamed", "found"), [("tmp", "tmp", "ckpt"), ("tmp/state", "tmp", "ckpt/state")])
def test_a_save_is_followed_to_its_final_name(job, saved, renamed, found):
    job.save(5, saved)
    (job.folders[0].code / renamed).rename(job.folders[0].code / "ckpt")
    job.go_on()
    job.sweep()
    assert job.part(5) == {f"{found}/rank-0": "5"}


def test_saving_to_one_path_again_leaves_the_earlier_save_and_the_files_that_are_written_once(job):
    job.write("ckpt/base", "b".rjust(LARGE))
    for step in (1, 2, 3):
        job.save(step, "ckpt")
        job.write("ckpt/step", str(step))
        job.write("ckpt/average", str(step).rjust(LARGE))
        job.go_on()
    job.sweep()
    for step in (1, 2, 3):
        assert job.part(step) == {f"ckpt/{name}": str(step) for name in ("rank-0", "step", "average")} | {
            "ckpt/base": "b"
        }


def test_the_saves_of_one_step_are_one_checkpoint(job):
    job.save(4, "step_4")
    job.save(4, "epoch_0")
    job.go_on()
    job.sweep()
    assert job.commit(4).origin.named.paths == ["step_4", "epoch_0"]


def test_a_save_into_a_folder_of_other_things_takes_only_its_own_files(job):
    job.write("train.py", "code")
    job.save(1, "out/step_1")
    for path in files.walk(job.folders[0].code):
        os.utime(job.folders[0].code / path, (0, 0))
    job.save(2, "out")
    job.go_on()
    job.sweep()
    os.utime(job.folders[0].code / "out/rank-0", (0, 0))
    job.save(3, ".")
    job.go_on()
    job.sweep()
    assert (job.part(2), job.part(3)) == ({"out/rank-0": "2"}, {"rank-0": "3"})


def test_an_asynchronous_save_counts_only_once_it_has_finished(job):
    with job.rank():
        save = rank_saves.begin(1, "ckpt", "test")
    job.write("ckpt/weights", "half")
    job.go_on()
    job.sweep()
    assert job.part(1) is None
    job.write("ckpt/weights", "whole")
    save.finish()
    job.go_on()
    job.sweep()
    assert job.part(1) == {"ckpt/weights": "whole"}


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_rank_that_saves_nothing_must_have_gone_past_the_save(tmp_path, goes_on):
    """Otherwise it may have been killed just before it would have written its own files."""
    job = Attempt(tmp_path, ranks=2)
    job.go_on()
    job.save(1, "ckpt")
    job.go_on(0, *[1] * goes_on)
    job.sweep("failed")
    assert job.part(1) == ({"ckpt/rank-0": "1"} if goes_on else None)


@pytest.mark.parametrize(
    ("names", "fits"),
    [
        (["last.ckpt"], True),
        (["step-5/.metadata", "step-5/__0_0.distcp"], True),
        (["step_5/optimizer.bin", "step_5/random_states_0.pkl"], True),
        (["last.ckpt/checkpoint/zero_pp_rank_0_mp_rank_00_optim_states.pt", "other.ckpt"], False),
        (["rank-0.pt"], False),
    ],
)
def test_only_saves_that_are_known_to_fit_may_move_to_other_ranks(names, fits):
    assert (not layouts.layout_of(names).obstacle) == fits


def test_a_save_that_raised_gets_no_empty_part_in_its_place(tmp_path):
    job = Attempt(tmp_path, hosts=2)
    job.save(1, "ckpt")
    with job.rank(1), contextlib.suppress(OSError), rank_saves.saving(1, "ckpt", "test"):
        raise OSError("the disk is full")
    job.go_on()
    job.sweep("succeeded")
    assert (job.part(1, 0), job.part(1, 1)) == ({"ckpt/rank-0": "1"}, None)


@pytest.mark.parametrize(
    ("added", "is_staged"),
    [({"step": "2", "average": "2" * LARGE * 2}, True), ({"step": "2", "average": "2" * LARGE}, False), ({}, False)],
    ids=["all", "half of a file", "none"],
)
def test_a_job_that_dies_after_a_save_keeps_it_only_if_its_own_files_are_there_too(job, added, is_staged):
    job.save(1, "step_1")
    job.write("step_1/step", "1")
    job.write("step_1/average", "1" * LARGE * 2)
    job.go_on()
    job.save(2, "step_2")
    for name, text in added.items():
        job.write(f"step_2/{name}", text)
    job.sweep("failed")
    assert (job.part(2) is not None) == is_staged


def test_a_save_before_a_long_evaluation_counts_once_no_host_is_saving(tmp_path, monkeypatch):
    job, now = Attempt(tmp_path, hosts=2), [0.0]
    monkeypatch.setattr(named_saves.time, "monotonic", lambda: now[0])
    job.save(1, "ckpt")
    with job.rank(1):
        slow = rank_saves.begin(1, "ckpt", "test")
    for now[0] in range(100):
        job.sweep()
    assert job.part(1) is None
    slow.finish()
    job.sweep()
    now[0] += named_saves.QUIET_SECONDS
    job.sweep()
    assert (job.part(1, 0), job.part(1, 1)) == ({"ckpt/rank-0": "1"}, {})


def test_a_quiet_save_does_not_count_while_its_ranks_are_being_killed(job, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(named_saves.time, "monotonic", lambda: now[0])
    job.save(1, "ckpt")
    job.write("ckpt/average", "half".rjust(LARGE))
    job.agents[0].is_ending = True
    for now[0] in (0, 100):
        job.sweep()
    job.sweep("failed")
    assert job.part(1) is None


def test_a_save_is_given_up_if_the_script_wrote_over_it_before_the_next_one_began(job):
    for step in (1, 2):
        job.write("ckpt/average", str(step).rjust(LARGE + step))
        job.save(step, "ckpt")
        job.go_on()
    job.sweep()
    assert (job.part(1), job.part(2)) == (None, {"ckpt/average": "2", "ckpt/rank-0": "2"})


def test_an_asynchronous_save_is_given_up_if_the_next_one_began_at_its_path(job):
    with job.rank():
        first = rank_saves.begin(1, "ckpt", "test")
    job.go_on()
    job.save(2, "ckpt")
    first.finish()
    job.go_on()
    job.sweep()
    assert (job.part(1), job.part(2)) == (None, {"ckpt/rank-0": "2"})


def test_the_last_save_of_one_process_does_not_hold_up_the_saves_of_the_next(job):
    job.save(1, "ckpt")
    job.pids = [next(PIDS)]
    job.go_on()
    job.save(2, "ckpt")
    job.go_on()
    job.sweep()
    assert (job.part(1), job.part(2)) == ({"ckpt/rank-0": "1"}, {"ckpt/rank-0": "2"})


def test_other_hosts_hear_of_the_best_save_among_many_that_are_staged_at_once(tmp_path):
    job = Attempt(tmp_path, hosts=2)
    for step in range(1, 8):
        job.save(step, f"step_{step}" if step > 1 else "best")
        job.go_on()
    job.sweep()
    assert job.part(1, 1) == job.part(7, 1) == {}


def test_records_that_a_power_failure_emptied_do_not_keep_an_attempt_from_ending(job):
    job.save(1, "ckpt")
    folder = job.folders[0]
    for path in (folder.drafts / "step-1.json", folder.put_back, folder.rank_positions / "0"):
        path.write_bytes(bytes(20))
    job.sweep("failed")
    assert job.part(1) is None and job.output("failed", 1)[1].ended


@pytest.fixture
def other_disk(tmp_path):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second disk")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        yield Path(root)


def test_a_save_on_another_disk_is_left_to_the_script_if_there_is_no_room_to_copy_it(job, other_disk, monkeypatch):
    monkeypatch.setattr(files, "LEAST_FREE_BYTES", 1 << 60)
    job.save(1, other_disk / "ckpt")
    job.go_on()
    job.sweep()
    assert job.part(1) is None and "has no room for a copy" in job.warnings()
    job.restart()
    assert os.listdir(other_disk) == ["ckpt"]


def test_a_copy_of_another_hosts_unfinished_file_is_never_staged(tmp_path, other_disk):
    job, shared = Attempt(tmp_path, hosts=2), other_disk / "ckpt"
    for step in (1, 2):
        with job.rank(1):
            slow = rank_saves.begin(step, shared, "test")
        job.write(shared / "rank-1", "half")
        job.save(step, shared)
        job.go_on(0)
        job.write(shared / "rank-1", str(step))
        slow.finish()
        job.go_on(1)
    job.sweep()
    assert job.part(1, 0) is None
    assert list(job.part(2, 0).values()) == list(job.part(2, 1).values()) == ["2", "2"]


def test_a_rank_that_has_moved_to_another_host_leaves_no_old_shard_behind(job):
    for rank in (0, 1):
        job.save(1, "ckpt", name=f"__{rank}_0.distcp")
    job.sweep("succeeded")
    job = job.restart(1)
    job.save(2, "ckpt", name="__0_0.distcp")
    job.sweep("succeeded")
    assert job.part(2) == {"ckpt/__0_0.distcp": "2"}


def test_a_restored_save_that_joins_a_later_checkpoint_keeps_its_shards(job):
    job.save(1, "best", name="__0_0.distcp")
    job.sweep("succeeded")
    job = job.restart(1)
    with job.rank():
        rank_saves.begin(2, "best", "test", is_written=True).finish()
    job.sweep("succeeded")
    assert job.part(2) == {"best/__0_0.distcp": "1"}


def test_a_save_into_the_folder_around_a_restored_one_leaves_that_whole(tmp_path):
    job = Attempt(tmp_path, hosts=2)
    for rank in (0, 1):
        job.save(1, "out/step_1", rank)
    job.sweep("succeeded")
    job = job.restart(1)
    job.save(2, "out")
    assert sorted(job.job_folder()) == ["out/rank-0", "out/step_1/rank-0", "out/step_1/rank-1"]


def test_the_other_saves_of_a_script_that_marks_its_checkpoints_are_not_set_aside(job):
    own = job.folders[0].scratch / "own"
    job.save(500, own)
    folder = Attempt(job.root, number=2).folders[0]
    records.save(folder.resume, Resume([Restored(1, Origin())]))
    put_back.put_back(folder)
    assert own.exists()


def test_a_script_that_marks_its_checkpoints_keeps_doing_so(job):
    checkpoint = job.folders[0].output / "checkpoint-1"
    job.save(1, checkpoint)
    (checkpoint / ".done").touch()
    job.go_on()
    job.save(2, "export")
    job.sweep("succeeded")
    assert (job.part(1), job.part(2), job.warnings()) == (None, None, "")


def test_a_save_with_a_lower_step_is_reported(job):
    for step in (5, 3):
        job.save(step, f"step_{step}")
        job.go_on()
        job.sweep()
    assert "step_3 is not above the steps that were saved before it" in job.warnings()


def test_another_hosts_files_do_not_stay_in_a_folder_that_is_saved_again(tmp_path):
    job = Attempt(tmp_path, hosts=2)
    for rank in (0, 1):
        job.save(1, "ckpt", rank)
    job.sweep("succeeded")
    job = job.restart(1)
    assert job.job_folder(0) == job.job_folder(1) == {"ckpt/rank-0": "1", "ckpt/rank-1": "1"}
    for rank in (0, 1):
        job.save(2, "ckpt", rank)
    job.sweep("succeeded")
    assert job.restart(2).job_folder(0) == {"ckpt/rank-0": "2", "ckpt/rank-1": "2"}


def test_the_newest_save_of_each_series_is_kept_and_put_back(job):
    for step, path in enumerate(["step_1", "best", "step_3", "best", "step_5"], 1):
        job.save(step, path, name=f"of-{step}")
        job.write("latest", path)
        job.go_on()
    job.sweep()
    assert stages.lasting_steps({step: job.commit(step).origin for step in range(1, 6)}) == {4, 5}
    assert job.restart(4, 5).job_folder() == {
        "best/of-2": "2",
        "best/of-4": "4",
        "step_5/of-5": "5",
        "latest": "step_5",
    }


def test_names_that_never_repeat_do_not_keep_every_checkpoint():
    origins = {step: Origin(named=Named("test", ["x" * step])) for step in range(1, 20)}
    assert stages.lasting_steps(origins) == {17, 18, 19}


def test_a_later_save_outside_the_attempts_folder_is_set_aside_at_a_restart(job):
    saves = job.folders[0].scratch / "saves"
    job.save(1, saves / "step_1")
    job.go_on()
    job.sweep()
    with job.rank():
        rank_saves.begin(2, saves / "step_2", "test")
    job.write(saves / "step_2/rank-0", "half")
    later = job.restart(1)
    assert sorted(os.listdir(saves)) == [".step_2.before-attempt-2", "step_1"]
    assert "$LAUNCH_SCRATCH/saves/step_2 was saved after step 1" in later.warnings()


def test_hosts_that_share_a_disk_wait_for_each_others_files(tmp_path):
    job = Attempt(tmp_path, hosts=2)
    shared = tmp_path / "shared/ckpt"
    job.go_on()
    with job.rank(1):
        slow = rank_saves.begin(1, shared, "test")
    job.write(shared / "rank-1", "half")
    job.save(1, shared)
    job.go_on(0)
    job.sweep()
    job.write(shared / "rank-1", "1")
    slow.finish()
    job.go_on(1)
    job.sweep()
    assert list(job.part(1, 0).values()) == list(job.part(1, 1).values()) == ["1", "1"]


@pytest.mark.parametrize("outcome", ["succeeded", "failed"])
@pytest.mark.parametrize("keep", [1, 3])
def test_saves_join_the_output_while_they_fit_and_are_left_behind_if_not_kept(job, monkeypatch, outcome, keep):
    monkeypatch.setattr(changes, "MAX_BYTES", 2 * LARGE + 5)
    for step in (1, 2, 3):
        job.save(step, f"out/step_{step}")
        job.go_on()
    job.write("plot.png", "png")
    job.sweep(outcome)
    collected, status = job.output(outcome, keep)
    assert collected == ["out/step_2/rank-0", "out/step_3/rank-0", "plot.png"]
    is_left = (outcome, keep) == ("succeeded", 1)
    assert status.has_left_files == (job.folders[0].left_behind / "out/step_1/rank-0").exists() == is_left
    assert status.spent_steps == {f"code/out/step_{step}": step for step in (1, 2, 3)}


@pytest.mark.parametrize(
    ("place", "shown"),
    [
        ("code/a/b", "a/b"),
        ("code/HOME/b", "HOME/b"),
        ("code", "."),
        ("output/b", "{output_dir}/b"),
        ("/mnt/b", "/mnt/b"),
    ],
)
def test_a_stored_path_leads_back_to_its_file(job, place, shown):
    folder = job.folders[0]
    stored = save_paths.stored_path(folder, folder.root / place)
    assert (save_paths.on_host(folder, stored), save_paths.shown(stored)) == (folder.root / place, shown)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from([[0], [3], [0, 2], [0, 1, 2, 3]]), st.booleans(), st.lists(st.integers(0, 5), max_size=90))
def test_no_order_of_events_stages_a_torn_save_or_loses_a_whole_one(savers, is_one_path, schedule):
    """Four ranks on two hosts save at every step, and are killed at the end of the schedule."""

    def script(rank):
        for step in range(1, 5):
            rank_saves.go_on()
            begun[rank] = step
            while min(begun) < step:  # the step's collective
                yield
            if rank in savers:
                path = "ckpt" if is_one_path else f"step_{step}"
                save = rank_saves.begin(step, path, "test")
                job.write(f"{path}/rank-{rank}", "half".rjust(LARGE), rank)
                yield
                job.write(f"{path}/rank-{rank}", str(step).rjust(LARGE), rank)
                save.finish()
            yield

    with tempfile.TemporaryDirectory() as root:
        job, begun = Attempt(Path(root), hosts=2, ranks=2), [0] * 4
        scripts = [script(rank) for rank in range(4)]
        for actor in [*range(4), *schedule]:
            if actor < 4:
                with job.rank(actor):
                    next(scripts[actor], None)
            else:
                job.agents[actor - 4].sweep()
        job.sweep("failed")
        for step in range(1, 5):
            parts = [job.part(step, host) for host in (0, 1)]
            if None in parts:
                assert min(begun) <= step
            else:
                whole = {f"rank-{rank}": str(step) for rank in savers}
                assert {Path(path).name: text for part in parts for path, text in part.items()} == whole
