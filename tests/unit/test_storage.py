"""The table of run storages, and shared code working with a kind of storage that it has never heard of."""

import dataclasses
from types import SimpleNamespace

import pytest

from podlaunch import api
from podlaunch.errors import InputError, RefusedError
from podlaunch.runs import record
from podlaunch.runs.controller.restore_point import RestorePoint
from podlaunch.runs.record import Attempt, Header, Progress, RunRecord
from podlaunch.runs.results import collected, removal
from podlaunch.runs.storage import ownership, table
from podlaunch.runs.storage.base import RunStorage, StoredRun
from podlaunch.runs.storage.bucket import BucketStorage
from podlaunch.runs.storage.folder import FolderStorage
from podlaunch_payload import records
from podlaunch_payload.helper import files
from podlaunch_payload.store import commits
from podlaunch_payload.store.base import FolderStore
from podlaunch_payload.store.commits import Claim, Manifest, StepId


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_HOME", str(tmp_path / "home"))

    def make(url=""):
        folder, results = record.runs_folder() / "r", tmp_path / "runs" / "r"
        folder.parent.mkdir(parents=True, exist_ok=True)
        record.make_folder(folder)
        header = Header("r", "r-1", 0, "local", "", 1, str(tmp_path), str(results), str(results / "store"), url)
        records.save(folder / "run.json", header)
        records.save(folder / "progress.json", Progress("stopped", exit_code=1))
        return RunRecord(folder)

    return make


@pytest.fixture
def vault(tmp_path, monkeypatch):
    """Add a made-up storage to the table, and return its store."""

    class VaultStorage(RunStorage):
        is_shared = True
        store = FolderStore(tmp_path / "vault")
        restore = collector = None  # these tests start no attempt

        @staticmethod
        def handles(url):
            return url.startswith("vault://")

        def checkpoint_location(self, step):
            return f"{self.run.header.bucket}/{step.prefix}"

        def remove(self, force, note_leftover):
            files.remove(self.store.root)
            note_leftover("The vault's backups.")

    monkeypatch.setattr(table, "STORAGES", [VaultStorage, *table.STORAGES])
    return VaultStorage.store


def put_part(store, prefix, path):
    part = commits.part_key(prefix, 0)
    store.write(f"{part}/{path}", b"weights")
    store.write(commits.manifest_key(prefix, 0), records.encode(Manifest(0, 1, files.describe(store.path(part)))))


@pytest.mark.parametrize(
    ("url", "kind"), [("", FolderStorage), ("s3://b/r", BucketStorage), ("gs://b/r", BucketStorage)]
)
def test_a_run_gets_the_storage_for_its_url_once(make_run, url, kind):
    run = make_run(url)
    assert type(table.storage_of(run)) is kind and table.storage_of(run) is table.storage_of(run)


def test_an_unknown_storage_is_an_error_and_not_a_folder(make_run):
    with pytest.raises(InputError, match="stored at the-vault"):
        table.storage_of(make_run("the-vault"))


def test_an_attempt_keeps_its_folder_after_the_run_has_moved_to_a_bucket(make_run):
    run = make_run()
    folder = table.storage_of(run)
    run.header = dataclasses.replace(run.header, bucket="s3://b/r")
    assert type(table.storage_of(run)) is BucketStorage
    assert table.storage_of_attempt(run, SimpleNamespace(store=None)) is folder
    assert table.storage_of_attempt(run, SimpleNamespace(store=SimpleNamespace(url="s3://b/r"))) is table.storage_of(
        run
    )


def test_a_folder_collects_again_what_was_deleted_from_it(make_run):
    storage, attempt = table.storage_of(make_run()), Attempt(1, collected=True)
    put_part(storage.store, commits.results_prefix(1), "model/weights")
    assert not storage.needs_collecting(attempt)
    storage.store.delete("attempt-1/results/worker-0/model/weights")
    assert storage.needs_collecting(attempt)


@pytest.mark.parametrize(("run_id", "is_own"), [("r-1", True), ("r-2", False)])
def test_a_folder_is_deleted_only_with_the_run_that_it_names(make_run, run_id, is_own):
    storage = table.storage_of(make_run())
    storage.store.write("run.json", records.encode(StoredRun("r", run_id, 1, {})))
    assert storage.owns_mirror() is is_own


def test_a_new_storage_lists_its_checkpoints_and_has_its_model_found(make_run, vault):
    run = make_run("vault://v/r")
    assert not collected.has_model(run, Attempt(1))
    put_part(vault, StepId(1, 5).prefix, "weights")
    put_part(vault, commits.results_prefix(1), "model/weights")
    assert collected.has_model(run, Attempt(1))
    assert [(each.step, each.path) for each in api.checkpoints("r")] == [(5, "vault://v/r/attempt-1/step-5")]


def test_only_a_shared_storage_can_be_taken_over(make_run, vault):
    shared, local = table.storage_of(make_run("vault://v/r")), table.storage_of(make_run())
    for storage in (shared, local):
        commits.claim(storage.store, Claim(2, "another machine's", 1, "", None))
    ownership.refuse_if_taken(local, Attempt(1))
    with pytest.raises(RefusedError, match="taken over"):
        ownership.refuse_if_taken(shared, Attempt(1))


def test_removing_a_run_empties_a_new_storage_and_passes_on_what_is_left(make_run, vault):
    run = make_run("vault://v/r")
    vault.write("run.json", b"{}")
    assert "The vault's backups." in removal.remove(None, run)
    assert not vault.root.exists() and not run.folder.exists()


def test_a_later_attempt_without_a_checkpoint_says_that_it_starts_over(make_run):
    run, events = make_run(), []
    run.also_report = events.append
    definition, pinned = SimpleNamespace(imported=None, estimate=None), SimpleNamespace(sha256="", lock="")
    resume = RestorePoint(run, definition, Attempt(2, wanted_step=0), [], None, None).claim_and_restore(pinned)
    assert resume.step is None and [event.message for event in events] == ["Starting from step 0, with no checkpoint"]
