"""Rebuilds the damaged files of a run's record from the rest, far enough for the run to be stopped or removed."""

import contextlib
import os
import shutil
from pathlib import Path

from podlaunch.errors import InputError
from podlaunch.runs import controller_process, record, relocation
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import Attempt, Header, Progress, RunRecord
from podlaunch.runs.storage import staged_inputs
from podlaunch.runs.submit.run_name import store_of
from podlaunch_payload import records


class UnrepairableError(InputError):
    """Nothing says which run the record was of, so its hosts and its results cannot be found."""

    def __init__(self, folder: Path, damage: Exception) -> None:
        super().__init__(
            f"{damage}\nThe job of run {folder.name} may still be running: `launch status --stack STACK` shows that. "
            f"Run this in the run's project folder, or forget the run with `launch rm {folder.name} --force`."
        )
        self.folder = folder


def find_run(name: str | None) -> RunRecord:
    """Return the run as `record.find_run` does, with a header and a progress that can be read."""
    # A damaged record may be the latest run's, so no run that has ended is taken in its place.
    damaged = record.damaged_run_names() if name is None else []
    if damaged and all(run.progress().is_final for run in record.all_runs()):
        if len(damaged) > 1:
            raise InputError(f"the records of runs {', '.join(damaged)} are damaged. Name the run.")
        name = damaged[0]
    try:
        run = record.find_run(name)
    except records.NewerRecordError:
        raise
    except records.RecordError as damage:
        run = _with_new_header(record.runs_folder() / Path(name or "").name, damage)
    try:
        run.stop_request(run.progress())  # which also fails on numbers of the wrong type
    except records.NewerRecordError:
        raise
    except (records.RecordError, FileNotFoundError, TypeError):
        with controller_process.holding_by_force(run):
            _replace(run.folder / "progress.json", _progress_from_deployments(run))
    return run


def _with_new_header(folder: Path, damage: Exception) -> RunRecord:
    """Make the header again from the run's definition, and from the mark in its results folder."""
    with contextlib.suppress(InputError, OSError, ValueError):
        definition, name = Definition.load(folder), folder.name
        cluster, root = definition.cluster, staged_inputs.root_for(definition.job, definition.cluster.store)
        bucket = f"{root}/{name}" if root else ""
        for project in (Path(definition.job_file).parent, Path.cwd()):
            if mark := relocation.read_mark(results := project / "runs" / name):
                places = (str(project), str(results), str(store_of(results, definition.job)), bucket)
                stack = (cluster.stack, cluster.state_folder, len(cluster.hosts))
                created = os.stat(folder / "token").st_mtime
                _replace(folder / "run.json", Header(name, mark.run_id, created, *stack, *places, cluster.profile))
                return RunRecord(folder)
    raise UnrepairableError(folder, damage)


def _progress_from_deployments(run: RunRecord) -> Progress:
    """Return a progress in which the run is live, in its last prepared attempt. The hosts then show its real state."""
    numbers = sorted(int(path.stem.rpartition("-")[2]) for path in run.folder.glob("deployment-*.json"))
    workers = list(range(run.header.workers))
    attempts = [Attempt(number, prepared=True, started=workers, collected=number != numbers[-1]) for number in numbers]
    return Progress("running", attempts) if attempts else Progress()


def _replace(path: Path, rebuilt: Header | Progress) -> None:
    """Write a rebuilt file, and keep the damaged one beside it."""
    with contextlib.suppress(FileNotFoundError):
        shutil.copy(path, path.with_suffix(".damaged"))
    records.save(path, rebuilt)
